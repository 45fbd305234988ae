"""One rank's cells, and the copies between them and its KV pools."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kvrelay.kernels.memory import Bytes, Pool, host_pool
from kvrelay.tiers.io import BufferedPage, Cells, PageCopy, Place
from kvrelay.tiers.sizes import TierSizes

Span = Any  # This is a run of bytes: a NumPy array on the CPU, and a tensor on a GPU.


class CellMemory:
    """Copies on two threads of its own, so that a load never queues behind the stores.

    A copy waits for no step, and none needs to: a page is stored only after the step that wrote it,
    and loaded only after the last step that used it.
    """

    def __init__(
        self,
        sizes: TierSizes,
        kv_pools: Sequence[Span],
        cells: Span,
        enter_thread: Callable[[], None] | None = None,
    ) -> None:
        """Each of `kv_pools` is [page, byte]."""
        self._sizes = sizes
        self._kv_pools = kv_pools
        self._cells = cells
        self._loads = ThreadPoolExecutor(1, "kv-tier-loads", initializer=enter_thread)
        self._stores = ThreadPoolExecutor(1, "kv-tier-stores", initializer=enter_thread)

    @classmethod
    def on_cpu(cls, sizes: TierSizes, kv_pools: Sequence[Pool]) -> "CellMemory":
        """Touches all of the memory, so that a lack of it shows at the start."""
        cells = host_pool(sizes.rank_bytes, pages=1, shared=False).memory[0]
        return cls(sizes, [pool.memory for pool in kv_pools], cells)

    def copy(self, copies: Sequence[PageCopy], is_urgent: bool) -> Future[None]:
        thread = self._loads if is_urgent else self._stores
        return thread.submit(self._copy_pages, copies, is_urgent)

    def buffer(self, page: BufferedPage) -> Bytes:
        """Returns the bytes of a page in a bounce buffer."""
        (span,) = self._spans(page.key.group, page.cells)
        return self._as_array(span)

    def _copy_pages(self, copies: Sequence[PageCopy], is_urgent: bool) -> None:
        targets: list[Span] = []
        sources: list[Span] = []
        for group, source, target in copies:
            source_spans = self._spans(group, source)
            target_spans = self._spans(group, target)
            # One side is a page of the pool or of a bounce buffer, and so is in one piece.
            if len(source_spans) == 1:
                sources += _cut_like(source_spans[0], target_spans)
                targets += target_spans
            else:
                sources += source_spans
                targets += _cut_like(target_spans[0], source_spans)
        if targets:
            self._copy_spans(targets, sources, is_urgent)

    def _spans(self, group: int, place: Place) -> list[Span]:
        if isinstance(place, int):
            return [self._kv_pools[group][place]]
        cell_bytes = self._sizes.cell_bytes
        bytes_left = self._sizes.page_bytes[group]
        spans = []
        for first_cell, count in _runs(place):
            start = first_cell * cell_bytes
            size_bytes = min(count * cell_bytes, bytes_left)
            spans.append(self._cells[start : start + size_bytes])
            bytes_left -= size_bytes
        return spans

    # A GPU overrides these two.

    def _copy_spans(self, targets: list[Span], sources: list[Span], is_urgent: bool) -> None:
        for target, source in zip(targets, sources, strict=True):
            target[:] = source  # This releases the GIL.

    def _as_array(self, span: Span) -> Bytes:
        array: Bytes = span
        return array


def _runs(cells: Cells) -> Iterator[tuple[int, int]]:
    """Yields the first cell and the length of each run of consecutive cells."""
    start = 0
    for end in range(1, len(cells) + 1):
        if end == len(cells) or cells[end] != cells[end - 1] + 1:
            yield cells[start], end - start
            start = end


def _cut_like(whole: Span, pieces: Sequence[Span]) -> Iterator[Span]:
    start = 0
    for piece in pieces:
        yield whole[start : start + len(piece)]
        start += len(piece)
