"""Which part of a page each sending rank writes to which receiving rank.

A page begins with its heads, so a run of heads is one run of bytes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.graph.cache_specs import CacheLayout, page_bytes
from kvrelay.models.shard import Shard


class Route(NamedTuple):
    """Offsets count bytes from the start of a page."""

    source_offset: int
    target_offset: int
    size_bytes: int


class Heads(NamedTuple):
    """Of one cache group."""

    total: int  # in the whole model
    size_bytes: int  # of one, in a page


def routes(groups: Sequence[Heads], source: Shard, target: Shard) -> dict[int, Route]:
    """By group. Where several sending ranks hold copies of a head, they take receivers in turn."""
    found = {}
    for index, (total, size_bytes) in enumerate(groups):
        have, need = (shard.shared_heads(total, "heads") for shard in (source, target))
        first, end = max(have.start, need.start), min(have.stop, need.stop)
        copies = max(1, source.size // total)
        if first < end and source.rank % copies == target.rank % copies:
            heads = (first - have.start, first - need.start, end - first)
            found[index] = Route(*(count * size_bytes for count in heads))
    return found


def heads_of(layout: CacheLayout, kv_dtype: str) -> list[Heads]:
    """From the whole model's layout."""
    return [
        Heads(group.heads, page_bytes(group, kv_dtype) // group.heads) for group in layout.groups
    ]
