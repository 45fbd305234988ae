"""One rank's cells in pinned host memory, for KV pools that are on a GPU."""

import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.memory import Bytes
from kvrelay.tiers.io import PageCopy
from kvrelay.tiers.memory import CellMemory
from kvrelay.tiers.sizes import TierSizes

_NULL_PAGE = 0


class PinnedCellMemory(CellMemory):
    """Loads and stores have a side stream each, so neither queues behind the other or a handoff.

    A page is one run of bytes, so it needs no kernel to pack it.
    """

    def __init__(self, sizes: TierSizes, device: Device, kv_pools: Sequence[Tensor]) -> None:
        device.enter()
        cells = device.mapped(sizes.rank_bytes, dtype=torch.uint8)
        cells.numpy()[:: mmap.PAGESIZE] = 0
        super().__init__(sizes, kv_pools, cells, enter_thread=device.enter)
        self._device = device
        self._warm_up()

    def _copy_spans(self, targets: list[Tensor], sources: list[Tensor], is_urgent: bool) -> None:
        # With a call for each span, this thread would wait for the GIL again after every one.
        with self._device.side_stream("tier loads" if is_urgent else "tier stores"):
            torch._foreach_copy_(targets, sources, non_blocking=True)

    def _as_array(self, span: Tensor) -> Bytes:
        return span.numpy()

    def _warm_up(self) -> None:
        """Copies a null page out and back, so that a failure shows at the start."""
        self._device.synchronize()
        page_cells = self._sizes.page_cells
        group = page_cells.index(min(page_cells))
        cells = tuple(range(page_cells[group]))
        self.copy([PageCopy(group, _NULL_PAGE, cells)], is_urgent=False).result()
        self.copy([PageCopy(group, cells, _NULL_PAGE)], is_urgent=True).result()
