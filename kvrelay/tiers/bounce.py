"""Hands out the room in the bounce buffers, through which pages go to and from the disk."""

from collections import Counter

from kvrelay.tiers.io import Cells


class BounceBuffers:
    """Fills one buffer after another with pages. A buffer is free again when its last page leaves.

    Each page gets consecutive cells, and a small batch takes no more room than it needs.
    """

    def __init__(self, first_cell: int, count: int, cells_each: int) -> None:
        self.free = list(range(count))
        self._first_cell = first_cell
        self._cells_each = cells_each
        self._pages_in = Counter[int]()  # by buffer
        self._filling = 0
        self._cells_left = 0  # in the buffer that is being filled

    def take(self, num_cells: int) -> Cells | None:
        """Returns room for one page, or None if there is none now."""
        if num_cells > self._cells_left:
            if not self.free:
                return None
            self._filling = self.free.pop()
            self._cells_left = self._cells_each
        start = self._first_cell + (self._filling + 1) * self._cells_each - self._cells_left
        self._cells_left -= num_cells
        self._pages_in[self._filling] += 1
        return tuple(range(start, start + num_cells))

    def give_back(self, cells: Cells) -> None:
        buffer = (cells[0] - self._first_cell) // self._cells_each
        self._pages_in[buffer] -= 1
        if not self._pages_in[buffer]:
            self.free.append(buffer)
            if buffer == self._filling:
                self._cells_left = 0

    def fits_in_current(self, num_cells: int) -> bool:
        """Says whether the next page would lie in the same buffer as the last one."""
        return num_cells <= self._cells_left
