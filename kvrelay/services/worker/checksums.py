"""Takes checksums of the pool's pages, on every rank and off the event loop."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import reduce
from operator import xor

from xxhash import xxh3_64

from kvrelay.engine.cache.pages import PageRef
from kvrelay.engine.runner.runner import Runner
from kvrelay.graph.cache_specs import CacheGroup, KvGroup
from kvrelay.kernels.memory import Bytes
from kvrelay.services.worker.ranks.executor import Executor, all_of

_DOWNLOAD_PAGES = 8  # So many pages come from a GPU at a time.


class PageChecksums:
    """A page's checksum covers its bytes on all ranks. Every rank makes one of these."""

    def __init__(self, executor: Executor, runner: Runner, groups: Sequence[CacheGroup]) -> None:
        executor.add("page_checksums", RankChecksums(runner, groups, executor.shard.rank))
        self._executor = executor

    def of(self, pages: Sequence[PageRef]) -> asyncio.Future[list[int]]:
        """The caller holds the pages until the future ends, and nothing may write to them."""
        by_rank = self._executor.call("page_checksums", "of", pages)
        return asyncio.wrap_future(all_of(by_rank, _combine))


def _combine(by_rank: list[list[int]]) -> list[int]:
    return [reduce(xor, of_one_page) for of_one_page in zip(*by_rank, strict=True)]


class RankChecksums:
    """Takes the checksums of one rank's share of each page."""

    def __init__(self, runner: Runner, groups: Sequence[CacheGroup], rank: int) -> None:
        self._runner = runner
        self._groups = groups
        self._is_on_cpu = runner.pools[0].gpu is None
        # Ranks may hold copies of one head, whose checksums must not cancel each other out.
        self._seed = rank
        self._thread = ThreadPoolExecutor(1, "checksums", initializer=runner.driver.enter_thread)

    def of(self, pages: Sequence[PageRef]) -> Future[list[int]]:
        return self._thread.submit(self._checksums, pages)

    def _checksums(self, pages: Sequence[PageRef]) -> list[int]:
        checksums = []
        for ref, page in zip(pages, self._read(pages), strict=True):
            content = self._without_padding(page, self._groups[ref.group])
            checksums.append(xxh3_64(content.data, self._seed).intdigest())
        return checksums

    def _without_padding(self, page: Bytes, group: CacheGroup) -> Bytes:
        """Padding that is never written keeps a flipped bit, or another back end's bytes, for good.

        The CPU's kernels have their own order in a KV tile, and write all of its padding.
        """
        if not group.padding or (self._is_on_cpu and isinstance(group, KvGroup)):
            return page
        numbers = page.reshape(*group.page_shape, -1).copy()
        for padding in group.padding:
            numbers[..., padding.start : padding.stop, :] = 0
        return numbers.reshape(-1)

    def _read(self, pages: Sequence[PageRef]) -> Iterator[Bytes]:
        pools = self._runner.pools
        if self._is_on_cpu:
            return (pools[ref.group].memory[ref.page] for ref in pages)
        return self._download(pages)

    def _download(self, pages: Sequence[PageRef]) -> Iterator[Bytes]:
        """Copies on the side stream, which waits for no step and allocates nothing on the GPU."""
        from kvrelay.kernels.cuda.backend import TritonBackend  # It imports torch.

        backend = self._runner.backend
        assert isinstance(backend, TritonBackend)
        for first in range(0, len(pages), _DOWNLOAD_PAGES):
            with backend.device.side_stream():
                copies = [
                    backend.device.download(backend.pages[ref.group][ref.page])
                    for ref in pages[first : first + _DOWNLOAD_PAGES]
                ]
            for copy in copies:
                yield copy.numpy()
