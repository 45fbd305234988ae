"""Every rank's runner, outlet and inlet, as the one that rank 0 works with."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from operator import itemgetter

from kvrelay.engine.batch import Chunk, Draw, Plan, Results
from kvrelay.engine.cache.kv_cache import Slot
from kvrelay.engine.request import Sampling
from kvrelay.engine.runner.runner import Runner
from kvrelay.kvtransfer.nixl.agent import Endpoint
from kvrelay.kvtransfer.nixl.endpoint import FENCE_GRACE_S, Inlet
from kvrelay.kvtransfer.nixl.writer import Outcome, Outlet
from kvrelay.kvtransfer.sender import Write
from kvrelay.services.worker.ranks.executor import Crew, all_of

_ANY_TOKEN = Draw(Sampling(max_tokens=1), 0, 0, ())


class Runners:
    def __init__(self, crew: Crew, runner: Runner) -> None:
        crew.add("runner", runner)
        self.own, self.depth, self.progress = runner, runner.depth, runner.progress
        self._crew = crew

    def submit(self, plan: Plan) -> Future[Results]:
        """It ends when it has on every rank, since only then may its pages be sent or reused."""
        if self._crew.split.size == 1:
            return self.own.submit(plan)
        others = self._crew.call_others("runner", "submit", tuple(map(self._for_others, plan)))
        return all_of([self.own.submit(plan), *others], itemgetter(0))

    def _for_others(self, chunk: Chunk) -> Chunk:
        """Their draws matter only where they feed the next step on the device."""
        if not chunk.draw or (self.depth > 1 and not chunk.draw.sampling.needs_history):
            return chunk
        return replace(chunk, draw=_ANY_TOKEN)


class Outlets:
    def __init__(self, crew: Crew, outlet: Outlet) -> None:
        crew.add("outlet", outlet)
        self.size_bytes = outlet.size_bytes
        self._crew = crew

    def connect(self, target: str, endpoints: Sequence[Endpoint]) -> None:
        self._crew.call("outlet", "connect", target, endpoints)

    def disconnect(self, target: str) -> None:
        self._crew.call("outlet", "disconnect", target)

    def write(self, write: Write) -> Future[int | None]:
        """Gives what Sender.write_ended takes."""
        return all_of(self._crew.call("outlet", "write", write), Outcome.together)


class Inlets:
    def __init__(self, crew: Crew, inlet: Inlet) -> None:
        crew.add("inlet", inlet)
        self.fences = all(crew.gather(inlet.fences))
        self._crew = crew

    async def open(self, epoch: int) -> list[Endpoint]:
        return await asyncio.wrap_future(all_of(self._crew.call("inlet", "open", epoch), list))

    async def fence(self, epoch: int) -> None:
        """Returns once nothing that is written to this epoch's endpoints can reach the pools."""
        await asyncio.wrap_future(all_of(self._crew.call("inlet", "fence", epoch), list))
        await asyncio.sleep(FENCE_GRACE_S)

    async def release(self, epoch: int) -> None:
        """Unmaps a fenced epoch's windows, to which no write can still land."""
        await asyncio.wrap_future(all_of(self._crew.call("inlet", "release", epoch), list))

    async def is_blocked(self) -> bool:
        return await asyncio.wrap_future(all_of(self._crew.call("inlet", "is_blocked"), any))

    def sweep(self) -> None:
        self._crew.call("inlet", "sweep")

    def after_commit(self, slots: Sequence[Slot]) -> None:
        self._crew.call("inlet", "after_commit", slots)
