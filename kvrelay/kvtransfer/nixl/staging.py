"""Handoffs through host memory, for a UCX that cannot register a GPU's.

Each pool gets a pinned mirror, and peers see only that. Pages keep their numbers in it, so the
references that protect a page protect its mirror too, and the protocol is the same.
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.engine.runner.device_runner import DeviceRunner
from kvrelay.kernels.memory import Pool


class Staging:
    def __init__(self, runner: DeviceRunner) -> None:
        self._runner, self._device = runner, runner.backend.device
        self._pages = runner.backend.pages
        self._mirrors = [self._device.mapped(*p.shape, dtype=p.dtype) for p in self._pages]
        self.pools = [Pool(m.data_ptr(), m.shape[1], len(m), m.numpy()) for m in self._mirrors]

    def before_write(self, sources: Sequence[PageRef]) -> None:
        """Returns when they are in the mirror. The steps that computed them have ended."""
        with self._device.aside():
            for pages, mirror in self._runs(sources):
                mirror.copy_(pages, non_blocking=True)

    def after_commit(self, received: Sequence[PageRef]) -> None:
        """Returns at once. Every step that is submitted later finds them on the device."""

        def upload() -> None:
            for pages, mirror in self._runs(received):
                pages.copy_(mirror, non_blocking=True)

        self._runner.between_steps(upload)

    def _runs(self, slots: Sequence[PageRef]) -> Iterator[tuple[Tensor, Tensor]]:
        """Neighbouring pages are one copy."""
        left = {(slot.group, slot.page) for slot in slots}
        for group, first in sorted(left):
            if (group, first - 1) not in left:
                end = first
                while (group, end) in left:
                    end += 1
                yield self._pages[group][first:end], self._mirrors[group][first:end]
