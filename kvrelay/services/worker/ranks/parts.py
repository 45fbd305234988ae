"""Every rank's runner, outlet and inlet, as the one that rank 0 works with."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from operator import itemgetter

from kvrelay.engine.batch import SamplingMetadata, ScheduledBatch, ScheduledSequence, StepResults
from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.engine.request import Sampling
from kvrelay.engine.runner.runner import Runner
from kvrelay.kvtransfer.nixl.agent import RemoteEndpoint
from kvrelay.kvtransfer.nixl.endpoint import FENCE_GRACE_S, KvEndpoint
from kvrelay.kvtransfer.nixl.writer import KvWriter, Outcome
from kvrelay.kvtransfer.sender import Write
from kvrelay.services.worker.ranks.executor import Executor, all_of

_ANY_TOKEN = SamplingMetadata(Sampling(max_tokens=1), 0, 0, ())


class Runners:
    def __init__(self, executor: Executor, runner: Runner) -> None:
        executor.add("runner", runner)
        self.own, self.depth, self.progress = runner, runner.depth, runner.progress
        self._executor = executor

    def submit(self, plan: ScheduledBatch) -> Future[StepResults]:
        """It ends when it has on every rank, since only then may its pages be sent or reused."""
        if self._executor.shard.size == 1:
            return self.own.submit(plan)
        others = self._executor.call_others("runner", "submit", tuple(map(self._for_others, plan)))
        return all_of([self.own.submit(plan), *others], itemgetter(0))

    def _for_others(self, chunk: ScheduledSequence) -> ScheduledSequence:
        """Their draws matter only where they feed the next step on the device."""
        if not chunk.draw or (self.depth > 1 and not chunk.draw.sampling.needs_history):
            return chunk
        return replace(chunk, draw=_ANY_TOKEN)


class KvWriters:
    def __init__(self, executor: Executor, kv_writer: KvWriter) -> None:
        executor.add("kv_writer", kv_writer)
        self.size_bytes = kv_writer.size_bytes
        self._executor = executor

    def connect(self, target: str, endpoints: Sequence[RemoteEndpoint]) -> None:
        self._executor.call("kv_writer", "connect", target, endpoints)

    def disconnect(self, target: str) -> None:
        self._executor.call("kv_writer", "disconnect", target)

    def write(self, write: Write) -> Future[int | None]:
        """Gives what Sender.write_ended takes."""
        return all_of(self._executor.call("kv_writer", "write", write), Outcome.together)


class KvEndpoints:
    def __init__(self, executor: Executor, kv_endpoint: KvEndpoint) -> None:
        executor.add("kv_endpoint", kv_endpoint)
        self.fences = all(executor.gather(kv_endpoint.fences))
        self._executor = executor

    async def open(self, epoch: int) -> list[RemoteEndpoint]:
        return await asyncio.wrap_future(
            all_of(self._executor.call("kv_endpoint", "open", epoch), list)
        )

    async def fence(self, epoch: int) -> None:
        """Returns once nothing that is written to this epoch's endpoints can reach the pools."""
        await asyncio.wrap_future(all_of(self._executor.call("kv_endpoint", "fence", epoch), list))
        await asyncio.sleep(FENCE_GRACE_S)

    async def release(self, epoch: int) -> None:
        """Unmaps a fenced epoch's windows, to which no write can still land."""
        await asyncio.wrap_future(
            all_of(self._executor.call("kv_endpoint", "release", epoch), list)
        )

    async def is_blocked(self) -> bool:
        return await asyncio.wrap_future(
            all_of(self._executor.call("kv_endpoint", "is_blocked"), any)
        )

    def sweep(self) -> None:
        self._executor.call("kv_endpoint", "sweep")

    def after_commit(self, slots: Sequence[PageRef]) -> None:
        self._executor.call("kv_endpoint", "after_commit", slots)
