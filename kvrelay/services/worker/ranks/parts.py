"""Lets rank 0 use all ranks' runners, KV writers and KV endpoints as if each kind were one."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from operator import itemgetter
from typing import Any

from kvrelay.engine.batch import SamplingMetadata, ScheduledBatch, ScheduledSequence, StepResults
from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.engine.request import Sampling
from kvrelay.engine.runner.runner import Runner
from kvrelay.kvtransfer.nixl.agent import RemoteEndpoint
from kvrelay.kvtransfer.nixl.endpoint import FENCE_GRACE_S, KvEndpoint
from kvrelay.kvtransfer.nixl.writer import KvWriter, WriteOutcome
from kvrelay.kvtransfer.sender import Write
from kvrelay.services.worker.ranks.executor import Executor, all_of

# A rank that is given this samples as cheaply as it can, and its token is not used.
_GREEDY = SamplingMetadata(Sampling(max_tokens=1), prompt_length=0, position=0, history=())


class Runners:
    """Runs each step on every rank. Only rank 0's results count."""

    def __init__(self, executor: Executor, runner: Runner) -> None:
        executor.add("runner", runner)
        self.own = runner
        self.max_steps_in_flight = runner.max_steps_in_flight
        self.progress = runner.progress
        self._executor = executor

    def submit(self, batch: ScheduledBatch) -> Future[StepResults]:
        """A step ends when it has on every rank. Only then may its pages be sent or reused."""
        if self._executor.shard.size == 1:
            return self.own.submit(batch)
        batch_for_others = tuple(map(self._for_other_ranks, batch))
        on_others = self._executor.call_others("runner", "submit", batch_for_others)
        return all_of([self.own.submit(batch), *on_others], itemgetter(0))

    def _for_other_ranks(self, scheduled: ScheduledSequence) -> ScheduledSequence:
        """Other ranks propose nothing, and their tokens matter only to fill placeholders."""
        if scheduled.speculation:
            scheduled = replace(scheduled, speculation=None)
        metadata = scheduled.sampling_metadata
        if metadata is None:
            return scheduled
        may_fill_placeholder = self.max_steps_in_flight > 1 and not metadata.sampling.needs_history
        return scheduled if may_fill_placeholder else replace(scheduled, sampling_metadata=_GREEDY)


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
