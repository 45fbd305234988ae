"""Lets rank 0 use all ranks' KV writers, endpoints and staging buffers as one of each kind."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kvrelay.kvtransfer.nixl.agent import RemoteEndpoint
from kvrelay.kvtransfer.nixl.endpoint import FENCE_GRACE_S, KvEndpoint
from kvrelay.kvtransfer.nixl.writer import KvWriter, WriteOutcome
from kvrelay.kvtransfer.outgoing import Write
from kvrelay.kvtransfer.staging.fragments import Fragment, SlotShape, SlotWrite
from kvrelay.kvtransfer.staging.slots import Slots
from kvrelay.services.worker.ranks.executor import Executor, all_of

if TYPE_CHECKING:  # It imports torch, which a worker on the CPU does without.
    from kvrelay.kvtransfer.staging.buffer import StagingBuffer


class KvWriters:
    """Has every rank write its own heads of each page."""

    def __init__(self, executor: Executor, kv_writer: KvWriter) -> None:
        executor.add("kv_writer", kv_writer)
        self.size_bytes = kv_writer.size_bytes
        self.can_fence = all(executor.gather(kv_writer.can_fence))
        self._executor = executor

    def connect(self, target: str, endpoints: Sequence[RemoteEndpoint]) -> None:
        self._executor.call("kv_writer", "connect", target, endpoints)

    def disconnect(self, target: str) -> None:
        self._executor.call("kv_writer", "disconnect", target)

    def write(self, write: Write | SlotWrite) -> asyncio.Future[int | None]:
        """Returns a future of the size that `Sender.write_ended` takes."""
        outcomes = self._executor.call("kv_writer", "write", write)
        return asyncio.wrap_future(all_of(outcomes, WriteOutcome.together))

    async def fence(self, fetch_id: str) -> None:
        """Returns once the fetch's piece in flight can no longer read the pools."""
        await _on_all_ranks(self._executor, "kv_writer", "fence", fetch_id)


class StagingBuffers:
    """Copies a fragment to or from the same slot on every rank."""

    def __init__(
        self, executor: Executor, buffer: "StagingBuffer", part: str = "staging_buffer"
    ) -> None:
        """Each buffer of a rank needs its own name as a `part`."""
        executor.add(part, buffer)
        self._part = part
        self.slots = Slots(buffer.pool.pages)
        slot_bytes = min(executor.gather(buffer.pool.page_bytes))
        self.slot_shape = SlotShape(executor.shard.size, slot_bytes)
        self._executor = executor

    def gather(self, slot: int, fragment: Fragment) -> asyncio.Future[list[None]]:
        return _on_all_ranks(self._executor, self._part, "gather", slot, fragment)

    def scatter(self, slot: int, fragment: Fragment) -> asyncio.Future[list[None]]:
        return _on_all_ranks(self._executor, self._part, "scatter", slot, fragment)


class KvEndpoints:
    """Opens and fences a writer's windows on every rank."""

    def __init__(
        self, executor: Executor, kv_endpoint: KvEndpoint, part: str = "kv_endpoint"
    ) -> None:
        """Each endpoint of a rank needs its own name as a `part`."""
        executor.add(part, kv_endpoint)
        self._part = part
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
        self._executor.call(self._part, "sweep")

    async def _on_all_ranks(self, method: str, *arguments: object) -> list[Any]:
        return await _on_all_ranks(self._executor, self._part, method, *arguments)


def _on_all_ranks(
    executor: Executor, part: str, method: str, *arguments: object
) -> asyncio.Future[list[Any]]:
    return asyncio.wrap_future(all_of(executor.call(part, method, *arguments), list))
