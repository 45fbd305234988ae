"""Hands out the room in the bounce buffers, through which pages go to and from the disk."""

from collections import Counter, abc

from kvrelay.engine.cache.pages import PageKey
from kvrelay.tiers.io import BufferedPage
from kvrelay.tiers.sizes import TierSizes


class BounceBuffers:
    """Fills one buffer after another with pages. A buffer is free again when its last page leaves.

    Each page gets consecutive cells, and a small batch takes no more room than it needs.
    """

    def __init__(self, sizes: TierSizes, first_cell: int, count: int) -> None:
        self.free = list(range(count))
        self.end_cell = first_cell + count * sizes.batch_cells
        self._first_cell = first_cell
        self._cells_each = sizes.batch_cells
        self._page_cells = sizes.page_cells
        self._pages_in = Counter[int]()  # by buffer
        self._filling = 0
        self._cells_left = 0  # in the buffer that is being filled

    def add_to_batch(self, key: PageKey, batch: list[BufferedPage]) -> bool:
        """Returns False if there is no room. A batch lies in one buffer, while another fills."""
        num_cells = self._page_cells[key.group]
        if num_cells > self._cells_left:
            if batch or not self.free:
                return False
            self._filling = self.free.pop()
            self._cells_left = self._cells_each
        start = self._first_cell + (self._filling + 1) * self._cells_each - self._cells_left
        self._cells_left -= num_cells
        self._pages_in[self._filling] += 1
        batch.append(BufferedPage(key, tuple(range(start, start + num_cells))))
        return True

    def give_back(self, batch: abc.Sequence[BufferedPage]) -> None:
        buffer = (batch[0].cells[0] - self._first_cell) // self._cells_each
        self._pages_in[buffer] -= len(batch)
        if not self._pages_in[buffer]:
            self.free.append(buffer)
            if buffer == self._filling:
                self._cells_left = 0
