"""Lets rank 0 use all ranks' KV writers and KV endpoints as if each kind were one."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.kvtransfer.nixl.agent import RemoteEndpoint
from kvrelay.kvtransfer.nixl.endpoint import FENCE_GRACE_S, KvEndpoint
from kvrelay.kvtransfer.nixl.writer import KvWriter, WriteOutcome
from kvrelay.kvtransfer.sender import Write
from kvrelay.services.worker.ranks.executor import Executor, all_of


class KvWriters:
    """Has every rank write its own heads of each page."""

    def __init__(self, executor: Executor, kv_writer: KvWriter) -> None:
        executor.add("kv_writer", kv_writer)
        self.size_bytes = kv_writer.size_bytes
        self._executor = executor

    def connect(self, target: str, endpoints: Sequence[RemoteEndpoint]) -> None:
        self._executor.call("kv_writer", "connect", target, endpoints)

    def disconnect(self, target: str) -> None:
        self._executor.call("kv_writer", "disconnect", target)

    def write(self, write: Write) -> Future[int | None]:
        """Returns a future of the size that `Sender.write_ended` takes."""
        return all_of(self._executor.call("kv_writer", "write", write), WriteOutcome.together)


class KvEndpoints:
    """Opens and fences a writer's windows on every rank."""

    def __init__(self, executor: Executor, kv_endpoint: KvEndpoint) -> None:
        executor.add("kv_endpoint", kv_endpoint)
        self.can_fence = all(executor.gather(kv_endpoint.can_fence))
        self._executor = executor

    async def open(self, epoch: int) -> list[RemoteEndpoint]:
        return await self._on_all_ranks("open", epoch)

    async def fence(self, epoch: int) -> None:
        """Returns once nothing that is written to this epoch's endpoints can reach the pools."""
        await self._on_all_ranks("fence", epoch)
        await asyncio.sleep(FENCE_GRACE_S)

    async def release(self, epoch: int) -> None:
        """Unmaps a fenced epoch's windows, to which no write can still land."""
        await self._on_all_ranks("release", epoch)

    async def is_blocked(self) -> bool:
        return any(await self._on_all_ranks("is_blocked"))

    def sweep(self) -> None:
        self._executor.call("kv_endpoint", "sweep")

    def after_commit(self, pages: Sequence[PageRef]) -> None:
        self._executor.call("kv_endpoint", "after_commit", pages)

    async def _on_all_ranks(self, method: str, *arguments: object) -> list[Any]:
        answers = self._executor.call("kv_endpoint", method, *arguments)
        return await asyncio.wrap_future(all_of(answers, list))
