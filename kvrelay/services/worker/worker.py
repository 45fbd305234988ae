"""A worker process: the step loop, the sessions with routers, and the directory entry.

Engine state changes on the event loop's thread only. Steps run on another, so a reservation, an
abort or the end of a write is handled at once and never waits for a step.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import grpc
from grpc_health.v1 import health_pb2_grpc

from kvrelay.directory import schema
from kvrelay.directory.publisher import Publisher
from kvrelay.engine.batch import ScheduledBatch, StepResults
from kvrelay.errors import StartError
from kvrelay.proto.v1 import generation_pb2, inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.runtime.streams import converse
from kvrelay.services.runtime.ticks import ticks
from kvrelay.services.telemetry.health import HealthCheck
from kvrelay.services.telemetry.stopwatch import Stopwatch
from kvrelay.services.worker.grammars import GrammarGate
from kvrelay.services.worker.load import Engine
from kvrelay.services.worker.session import RouterSession

_TICK_S = 0.5
_FAREWELL_S = 0.2  # for the last reports to go out

logger = logging.getLogger(__name__)


class Worker(worker_pb2_grpc.WorkerServicer, ABC):
    def __init__(self, engine: Engine, hang_timeout_s: float) -> None:
        self.engine = engine
        self.hang_timeout_s = hang_timeout_s
        self.id = engine.description.id
        self.tasks = asyncio.TaskGroup()  # a failure in any of them ends the process
        self.stopwatch = Stopwatch(self.id)
        self._sessions: set[RouterSession] = set()
        self._session_of: dict[str, RouterSession] = {}  # by open request
        self._work_arrived = asyncio.Event()
        self._publisher: Publisher | None = None
        self._steps_done = 0
        self._stepping = False
        self._draining = asyncio.Event()
        self._failure = ""  # why it drains, unless it was asked to

    @abstractmethod
    def obey(self, session: RouterSession, command: worker_pb2.Command) -> None: ...

    @abstractmethod
    def complete(self, plan: ScheduledBatch, results: StepResults) -> None: ...

    @abstractmethod
    def advance_handoffs(self) -> None:
        """Starts the handoffs that there is now room for."""

    @abstractmethod
    def describe_handoffs(self, status: inference_pb2.WorkerInfo) -> None: ...

    @abstractmethod
    def tick(self, now_s: float) -> None: ...

    def handoff_owners(self) -> dict[str, str]:
        return {}

    def start(self, server: grpc.aio.Server) -> None:
        worker_pb2_grpc.add_WorkerServicer_to_server(self, server)
        health = HealthCheck(is_draining=self._draining.is_set, is_refused=self._is_refused)
        health_pb2_grpc.add_HealthServicer_to_server(health, server)
        self.tasks.create_task(self._step_forever())

    async def serve(
        self, server: grpc.aio.Server, address: str, redis: Any, reporter: Reporter, grace_s: float
    ) -> None:
        async with self.tasks:
            self.start(server)
            self.tasks.create_task(self._tick_forever(reporter))
            await server.start()
            publishing = redis and await self._join_directory(redis, address)
            self.tasks.create_task(reporter.terminated()).add_done_callback(lambda _: self.drain())
            reporter.ready(address)
            await self._draining.wait()
            await self._finish_requests(grace_s)
            if publishing:
                publishing.cancel()  # which withdraws it
                await asyncio.wait([publishing], timeout=1)
            if self._failure:
                reporter.fail(StartError(self._failure))
            reporter.finish()

    def drain(self, failure: str = "") -> None:
        """Takes no more requests, and exits. Routers move those that are still open by then."""
        if not self._draining.is_set():
            self._failure = failure
            self._draining.set()
            for session in self._sessions:
                session.report().draining = True

    def changed(self) -> None:
        """To be called after anything but a step has changed the engine's state."""
        self.advance_handoffs()
        self._work_arrived.set()
        if self._publisher:
            self._publisher.touch()

    def open_request(self, session: RouterSession, request_id: str, load: int) -> None:
        self._session_of[request_id] = session
        session.load[request_id] = load
        self.stopwatch.open(request_id)

    def session_of(self, request_id: str, *, close: bool) -> RouterSession | None:
        session = self._session_of.get(request_id)
        if session and close:
            del self._session_of[request_id], session.load[request_id]
            self.stopwatch.close(request_id)
            if self._publisher:
                self._publisher.touch()
        return session

    def _note_verdict(self, session: RouterSession, refusal: str) -> None:
        session.refusal = refusal
        if refusal and not self._draining.is_set():
            logger.warning("%s refuses this worker: %s", session.router_id, refusal)

    def _is_refused(self) -> bool:
        """A worker that no router has judged is ready, because routers may wait for that."""
        verdicts = [session.refusal for session in self._sessions if session.refusal is not None]
        return bool(verdicts) and all(verdicts)

    async def _step_forever(self) -> None:
        scheduler, runner = self.engine.scheduler, self.engine.runner
        in_flight: deque[tuple[ScheduledBatch, Future[StepResults]]] = deque()
        while True:
            while len(in_flight) < runner.depth and (plan := scheduler.schedule()):
                self.stopwatch.step_began(plan)
                in_flight.append((plan, runner.submit(plan)))
            self._stepping = bool(in_flight)
            if not in_flight:
                self._work_arrived.clear()
                await self._work_arrived.wait()
                continue
            plan, results = in_flight.popleft()
            tokens = await asyncio.wrap_future(results)
            self.stopwatch.step_ended(plan)
            self.complete(plan, tokens)
            self._steps_done += 1
            self.advance_handoffs()
            await asyncio.sleep(0)  # the reports go out before the next step takes the core

    def _progress(self) -> tuple[int, int] | None:
        """Changes for as long as a step is being worked on. None while there is no step."""
        return (self._steps_done, self.engine.runner.progress()) if self._stepping else None

    async def _tick_forever(self, reporter: Reporter) -> None:
        seen, seen_at_s = None, 0.0
        async for now_s in ticks(min(_TICK_S, self.hang_timeout_s / 4)):
            self.tick(now_s)
            if (progress := self._progress()) is None or progress != seen:
                seen, seen_at_s = progress, now_s
            elif now_s - seen_at_s > self.hang_timeout_s:
                cause = (
                    f"A step has made no progress for {self.hang_timeout_s:g} s (--hang-timeout)."
                )
                reporter.fail(StartError(cause))

    async def _heartbeat(self, session: RouterSession, interval_s: float) -> None:
        seen = self._progress()
        while True:
            if (progress := self._progress()) is None or progress != seen:
                seen, session.report().heartbeat = progress, True
            await asyncio.sleep(interval_s)

    async def _finish_requests(self, grace_s: float) -> None:
        logger.info("Draining %d requests, for at most %g s", len(self._session_of), grace_s)
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                async for _ in ticks(_FAREWELL_S / 10):
                    if not self._session_of:
                        break
        await asyncio.sleep(_FAREWELL_S)

    async def _join_directory(self, redis: Any, address: str) -> asyncio.Task[None]:
        def member() -> schema.Member:
            load = {session.router_id: sum(session.load.values()) for session in self._sessions}
            return schema.Member(self.id, self.engine.description.role, address, load)

        pool = self.engine.scheduler.cache.pools[0]
        self._publisher = Publisher(redis, member, pool.keys, self.handoff_owners)
        pool.on_key = self._publisher.block_changed
        await self._publisher.publish()
        return self.tasks.create_task(self._publisher.run())

    async def Describe(self, request: worker_pb2.Empty, context: Any) -> worker_pb2.Description:
        return self.engine.description

    async def GetTextFiles(
        self, request: worker_pb2.Empty, context: Any
    ) -> generation_pb2.TextFiles:
        return self.engine.text_files

    async def GetStatus(self, request: worker_pb2.Empty, context: Any) -> inference_pb2.WorkerInfo:
        scheduler = self.engine.scheduler
        status = inference_pb2.WorkerInfo(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            prompt_tokens_computed=scheduler.prompt_tokens_computed,
            preemptions=scheduler.preemptions,
            drafted_tokens=scheduler.drafted_tokens,
            accepted_tokens=scheduler.accepted_tokens,
            kernels=self.engine.kernels,
            blocks=inference_pb2.BlockCounts(**asdict(scheduler.cache.counts())),
        )
        self.describe_handoffs(status)
        return status

    async def Session(self, commands: AsyncIterator[worker_pb2.Command], context: Any) -> None:  # type: ignore[override]
        first = await anext(commands, None)
        if first is None:
            return
        session = RouterSession(first.open.router_id)
        if self._draining.is_set():
            session.report().draining = True

        def handle(command: worker_pb2.Command) -> None:
            if command.HasField("refusal"):
                self._note_verdict(session, command.refusal)
            else:
                self.obey(session, command)
                self.changed()

        gate = GrammarGate(self.engine.masks, handle)
        self._sessions.add(session)
        heartbeat = self.tasks.create_task(self._heartbeat(session, first.open.heartbeat_s))
        try:
            await converse(commands, gate.handle, session, context)
        finally:
            heartbeat.cancel()
            gate.close()
            self._sessions.remove(session)
            if session.load:
                logger.info("Released %d requests of %s", len(session.load), session.router_id)
            for request_id in list(session.load):
                handle(worker_pb2.Command(cancel=request_id))
