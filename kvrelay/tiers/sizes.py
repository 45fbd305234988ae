"""The sizes of what the tiers keep in host memory. The memory plan reads them too.

Cache groups have pages of different sizes, and share one budget. So a rank's memory is cut into
equal cells, and a page takes as many as it needs, wherever they lie. The host tier's cells come
first, and those of the disk tier's bounce buffers follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

BATCH_BYTES = 32 << 20  # One copy, read or write takes at most this much, or else one page.
READ_BUFFERS = 2
WRITE_BUFFERS = 2
_BATCH_PAGES = 512  # A bounce buffer is no larger than this many of the largest pages.
_CELL_ALIGNMENT = 4096  # Direct I/O needs this.
_MOST_CELLS_PER_SMALLEST_PAGE = 16
_TOLERATED_PADDING = 1 / 16
# Python's objects take about this much on rank 0.
_INDEX_BYTES_PER_PAGE = 400
_INDEX_BYTES_PER_CELL = 40


@dataclass(frozen=True)
class TierSizes:
    """The tiers of one worker."""

    page_bytes: tuple[int, ...]  # on one rank, for each cache group
    ranks: int = 1
    host_bytes: int = 0  # over all ranks
    disk_bytes: int = 0  # over all ranks

    @cached_property
    def cell_bytes(self) -> int:
        """This is the largest size at which no group's page needs much padding."""
        smallest = min(self.page_bytes)
        for parts in range(1, _MOST_CELLS_PER_SMALLEST_PAGE + 1):
            size = _divide_up(smallest, parts * _CELL_ALIGNMENT) * _CELL_ALIGNMENT
            if all(-each % size <= each * _TOLERATED_PADDING for each in self.page_bytes):
                break
        return size

    @cached_property
    def page_cells(self) -> Sequence[int]:
        """A page of each group takes this many cells."""
        return [_divide_up(each, self.cell_bytes) for each in self.page_bytes]

    @cached_property
    def host_cells(self) -> int:
        return self.host_bytes // self.ranks // self.cell_bytes

    @cached_property
    def batch_cells(self) -> int:
        largest = max(self.page_cells)
        return max(largest, min(BATCH_BYTES // self.cell_bytes, _BATCH_PAGES * largest))

    @property
    def bounce_bytes(self) -> int:
        """Each rank takes this much beside its share of the host tier."""
        buffers = READ_BUFFERS + WRITE_BUFFERS if self.disk_bytes else 0
        return buffers * self.batch_cells * self.cell_bytes

    @property
    def rank_bytes(self) -> int:
        """Each rank takes this much at its start, for all its cells."""
        return self.host_cells * self.cell_bytes + self.bounce_bytes

    @property
    def index_bytes(self) -> int:
        """Rank 0 takes at most this much more, once both tiers are full."""
        host_pages = self.host_cells // min(self.page_cells)
        disk_pages = self.disk_bytes // self.ranks // min(self.page_bytes)
        page_entries = (host_pages + disk_pages) * _INDEX_BYTES_PER_PAGE
        return page_entries + self.host_cells * _INDEX_BYTES_PER_CELL

    @property
    def first_group_pages(self) -> int:
        """The larger tier could hold this many pages of the first cache group."""
        return max(self.host_bytes, self.disk_bytes) // self.whole_page_bytes(0)

    def whole_page_bytes(self, group: int) -> int:
        """Returns a page's size over all ranks."""
        return self.page_bytes[group] * self.ranks


def _divide_up(amount: int, unit: int) -> int:
    return -(-amount // unit)
