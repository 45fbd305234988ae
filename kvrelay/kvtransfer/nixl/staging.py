"""Stages handoffs in host memory, for a UCX that cannot register GPU memory."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.memory import Pool


class Staging:
    """A mirror of each GPU pool in pinned host memory, which is all that other workers see.

    A page has the same number in its pool and in the mirror. So the references that protect a page
    protect its mirror too, and the handoff's protocol does not change.
    """

    def __init__(
        self, backend: TritonBackend, between_steps: Callable[[Callable[[], None]], None]
    ) -> None:
        """`between_steps` is the method of that name of the back end's runner."""
        self._between_steps = between_steps
        self._device = backend.device
        self._gpu_pools = backend.pages  # by cache group: [pages, page_bytes]
        self._mirrors = [
            self._device.mapped(*pool.shape, dtype=pool.dtype) for pool in self._gpu_pools
        ]
        self.pools = [_describe(mirror) for mirror in self._mirrors]

    def before_write(self, sources: Sequence[PageRef]) -> None:
        """Copies pages to the mirrors, and waits until they are there.

        The steps that computed them have ended, so the copy need not queue behind later steps.
        """
        with self._device.side_stream():
            for on_gpu, on_host in self._consecutive_runs(sources):
                on_host.copy_(on_gpu, non_blocking=True)

    def after_commit(self, received: Sequence[PageRef]) -> None:
        """Queues a copy of the pages to the GPU, ahead of every step that is submitted later."""

        def upload() -> None:
            for on_gpu, on_host in self._consecutive_runs(received):
                on_gpu.copy_(on_host, non_blocking=True)

        self._between_steps(upload)

    def _consecutive_runs(self, pages: Sequence[PageRef]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each run of neighbouring pages, on the GPU and in the mirror, for one copy."""
        wanted = {(ref.group, ref.page) for ref in pages}
        for group, first in sorted(wanted):
            begins_run = (group, first - 1) not in wanted
            if begins_run:
                end = first
                while (group, end) in wanted:
                    end += 1
                yield self._gpu_pools[group][first:end], self._mirrors[group][first:end]


def _describe(mirror: Tensor) -> Pool:
    pages, page_bytes = mirror.shape
    return Pool(mirror.data_ptr(), page_bytes, pages, mirror.numpy())
