"""Lets rank 0 use all ranks' host memory and disk stores as one. Each keeps its own heads."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.cache.pages import PageKey
from kvrelay.engine.runner.runner import Runner
from kvrelay.kernels.choice import INTERPRETER, TRITON
from kvrelay.services.worker.ranks.executor import Executor, all_of
from kvrelay.tiers.disk.store import DiskStore
from kvrelay.tiers.disk_threads import DiskThreads
from kvrelay.tiers.io import BufferedPage, DiskNews, OnKeys, PageCopy
from kvrelay.tiers.memory import CellMemory
from kvrelay.tiers.sizes import TierSizes


class TierIo:
    """This is the tiers' `CopyIo` and `DiskIo`. Its callbacks run on the event loop."""

    def __init__(self, executor: Executor, sizes: TierSizes) -> None:
        self.sizes = sizes
        self.after_each_end: Callable[[], None] = lambda: None
        self._executor = executor

    def now_s(self) -> float:
        return time.monotonic()

    def copy(
        self, copies: Sequence[PageCopy], on_end: Callable[[], None], *, is_urgent: bool
    ) -> None:
        self._call(lambda _: on_end(), "cells", "copy", copies, is_urgent)

    def poll(self, on_end: Callable[[Sequence[DiskNews]], None]) -> None:
        self._call(on_end, "disk", "poll")

    def read(self, pages: Sequence[BufferedPage], on_end: OnKeys) -> None:
        self._call(lambda keys: on_end(set.intersection(*keys)), "disk", "read", pages)

    def write(self, pages: Sequence[BufferedPage], on_end: OnKeys) -> None:
        self._call(lambda keys: on_end(set.intersection(*keys)), "disk", "write", pages)

    def touch(self, keys: Sequence[PageKey], on_end: Callable[[], None]) -> None:
        self._call(lambda _: on_end(), "disk", "touch", keys)

    def drop_all(self, on_end: Callable[[], None]) -> None:
        self._call(lambda _: on_end(), "disk", "drop_all")

    def _call(
        self, on_results: Callable[[list[Any]], None], part: str, method: str, *arguments: object
    ) -> None:
        def on_done(done: asyncio.Future[list[Any]]) -> None:
            on_results(done.result())
            self.after_each_end()

        results = all_of(self._executor.call(part, method, *arguments), list)
        asyncio.wrap_future(results).add_done_callback(on_done)


def open_tier_io(
    options: EngineOptions,
    kernels: str,
    runner: Runner,
    executor: Executor,
    identity: Mapping[str, str],
) -> TierIo | None:
    """Takes the tiers' memory, if there are tiers. Every rank calls this.

    `identity` names all that shapes the worker's pages and is not in their hashes.
    """
    shard = executor.shard
    sizes = TierSizes(
        page_bytes=tuple(pool.page_bytes for pool in runner.pools),
        ranks=shard.size,
        host_bytes=options.host_tier_bytes,
        disk_bytes=options.disk_tier_bytes,
    )
    if not sizes.rank_bytes:
        return None
    memory = _open_memory(sizes, kernels, runner)
    executor.add("cells", memory)
    if options.kv_disk_cache is not None:
        store = DiskStore(
            options.kv_disk_cache,
            sizes.disk_bytes,
            identity={**identity, "rank": f"{shard.rank} of {shard.size}"},
            page_bytes=sizes.page_bytes,
        )
        executor.add("disk", DiskThreads(store, memory))
    return TierIo(executor, sizes)


def _open_memory(sizes: TierSizes, kernels: str, runner: Runner) -> CellMemory:
    if kernels not in (TRITON, INTERPRETER):
        return CellMemory.on_cpu(sizes, runner.pools)
    # These import torch, which a worker on the CPU does without.
    from kvrelay.kernels.cuda.backend import TritonBackend
    from kvrelay.tiers.gpu_memory import PinnedCellMemory

    backend = runner.backend
    assert isinstance(backend, TritonBackend)
    return PinnedCellMemory(sizes, backend.device, backend.pages)
