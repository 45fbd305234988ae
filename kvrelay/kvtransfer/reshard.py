"""Which part of a page each sending rank writes to which receiving rank.

A page's outermost dimension is its heads, so a run of heads is one run of bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.graph.cache_specs import CacheLayout, page_bytes
from kvrelay.models.shard import Shard


class Route(NamedTuple):
    """A run of bytes to copy. The offsets count from the start of a page."""

    source_offset: int
    target_offset: int
    size_bytes: int


class Heads(NamedTuple):
    """The heads of one cache group."""

    total: int  # The whole model has this many.
    size_bytes: int  # One head takes this much of a page.

    def on_each_rank(self, ranks: int) -> int:
        return len(Shard(0, ranks).shared_heads(self.total, "heads"))


def routes(groups: Sequence[Heads], source: Shard, target: Shard) -> dict[int, Route]:
    """Returns what one rank writes to another, for each group in which they share a head.

    Where several sending ranks hold copies of a head, they take the receiving ranks in turn.
    """
    found = {}
    for group, heads in enumerate(groups):
        held = source.shared_heads(heads.total, "heads")
        needed = target.shared_heads(heads.total, "heads")
        common = range(max(held.start, needed.start), min(held.stop, needed.stop))
        copies = max(1, source.size // heads.total)
        is_this_copys_turn = source.rank % copies == target.rank % copies
        if common and is_this_copys_turn:
            found[group] = Route(
                source_offset=(common.start - held.start) * heads.size_bytes,
                target_offset=(common.start - needed.start) * heads.size_bytes,
                size_bytes=len(common) * heads.size_bytes,
            )
    return found


def heads_of(layout: CacheLayout, kv_dtype: str) -> list[Heads]:
    """`layout` is the whole model's, and not one rank's."""
    return [
        Heads(group.heads, page_bytes(group, kv_dtype) // group.heads) for group in layout.groups
    ]
