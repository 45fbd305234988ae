"""Cuts a write into fragments that fit a staging slot, and says where their bytes lie in a slot.

A slot holds a fragment as [page][head][byte], with the heads of its own rank.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvrelay.kvtransfer.outgoing import Write
from kvrelay.kvtransfer.reshard import Heads, Route, routes
from kvrelay.models.shard import Shard

WORD_BYTES = 8  # A head is cut only between words of this size, which is how a GPU copies it.


@dataclass(frozen=True)
class Fragment:
    """The same range of bytes from every head of some pages of one cache group.

    The range is the whole head, unless a page is larger than a slot, as a recurrent state may be.
    """

    group: int
    pages: tuple[int, ...]
    offset: int  # from the start of each head
    head_bytes: int


@dataclass(frozen=True, eq=False)
class SlotWrite:
    """A fragment to copy from a slot of this worker to a slot of a receiver."""

    request_id: str
    target: str
    fragment: Fragment
    source_slot: int
    target_slot: int


class SlotShape(NamedTuple):
    """The slots of one worker: it has this many ranks, with slots of this size on each."""

    ranks: int
    slot_bytes: int

    def bytes_per_head(self, heads: Heads) -> int:
        return self.slot_bytes // heads.on_each_rank(self.ranks)


def cut(
    write: Write, groups: Sequence[Heads], sender: SlotShape, receiver: SlotShape
) -> Iterator[tuple[Fragment, Fragment]]:
    """Yields each fragment of a write, with the sender's pages and with the receiver's."""
    sources = defaultdict(list)
    destinations = defaultdict(list)
    for source, destination in zip(write.sources, write.destinations, strict=True):
        sources[source.group].append(source.page)
        destinations[source.group].append(destination.page)

    for group, pages in sources.items():
        heads = groups[group]
        room_bytes = min(sender.bytes_per_head(heads), receiver.bytes_per_head(heads))
        room_bytes -= room_bytes % WORD_BYTES
        pages_per_slot = max(1, room_bytes // heads.size_bytes)
        for first in range(0, len(pages), pages_per_slot):
            chosen = slice(first, first + pages_per_slot)
            for offset in range(0, heads.size_bytes, room_bytes):
                head_bytes = min(room_bytes, heads.size_bytes - offset)
                fragment = Fragment(group, tuple(pages[chosen]), offset, head_bytes)
                yield fragment, replace(fragment, pages=tuple(destinations[group][chosen]))


def slot_routes(fragment: Fragment, heads: Heads, source: Shard, target: Shard) -> list[Route]:
    """Returns what one rank writes to another. The offsets count from the start of a slot."""
    route = routes([heads._replace(size_bytes=fragment.head_bytes)], source, target).get(0)
    if route is None:
        return []
    source_stride = heads.on_each_rank(source.size) * fragment.head_bytes
    target_stride = heads.on_each_rank(target.size) * fragment.head_bytes
    is_one_run = route.size_bytes == source_stride == target_stride
    if is_one_run:
        return [route._replace(size_bytes=len(fragment.pages) * route.size_bytes)]
    return [
        Route(
            source_offset=index * source_stride + route.source_offset,
            target_offset=index * target_stride + route.target_offset,
            size_bytes=route.size_bytes,
        )
        for index in range(len(fragment.pages))
    ]
