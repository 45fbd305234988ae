"""A worker process: it serves routers' sessions, steps its engine, and drains when told to.

The engine's state changes only on the event loop's thread. Steps run on another thread, so a
reservation, an abort or the end of a write is handled at once and never waits for a step.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from kvrelay.directory import schema
from kvrelay.directory.publisher import Publisher
from kvrelay.engine.request import StepOutputs
from kvrelay.engine.sampling.masks import GrammarState
from kvrelay.errors import StartError
from kvrelay.proto.v1 import generation_pb2, inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.runtime.lifecycle import ALIVE, LOADED, Reporter
from kvrelay.services.runtime.streams import serve_stream
from kvrelay.services.runtime.tasks import ServiceTasks
from kvrelay.services.runtime.ticks import ticks
from kvrelay.services.telemetry.stopwatch import Stopwatch
from kvrelay.services.worker import wire
from kvrelay.services.worker.checksums import PageChecksums
from kvrelay.services.worker.component import Component
from kvrelay.services.worker.evidence import EvidenceKeeper, with_logprobs
from kvrelay.services.worker.grammars import GrammarGate
from kvrelay.services.worker.load import Engine
from kvrelay.services.worker.purges import Purges
from kvrelay.services.worker.sessions import OpenRequests, RouterSession
from kvrelay.services.worker.step_loop import StepLoop

_TICK_S = 0.5
_DRAIN_POLL_S = 0.02
_LAST_REPORTS_S = 0.2  # A drained worker waits this long for its last reports to go out.

logger = logging.getLogger(__name__)


class Worker(worker_pb2_grpc.WorkerServicer):
    """Every worker is one of these. Its role is only the components that are added to it."""

    def __init__(self, engine: Engine, checksums: PageChecksums, hang_timeout_s: float) -> None:
        self.engine = engine
        self.hang_timeout_s = hang_timeout_s
        self.id = engine.description.id
        self.components: list[Component] = []
        self.tasks = ServiceTasks()  # A failure in any of these ends the process.
        self.stopwatch = Stopwatch(self.id)
        self._evidence = EvidenceKeeper(engine.scheduler, checksums, self.tasks, self.changed)
        self._purges = Purges(engine.scheduler)
        self.requests = OpenRequests(
            self.stopwatch, on_output=self._evidence.note_output, on_close=self._publish_load
        )
        self._steps = StepLoop(engine, self.stopwatch, on_outputs=self._after_step)
        self._sessions: set[RouterSession] = set()
        self._publisher: Publisher | None = None
        self._health = health.aio.HealthServicer()
        self._health_changed = asyncio.Event()
        self._draining = asyncio.Event()
        self._grace_s = 0.0
        self._failure = ""  # This says why the worker drains, unless it was asked to.

    async def serve(
        self, server: grpc.aio.Server, address: str, redis: Any, reporter: Reporter, grace_s: float
    ) -> None:
        """Serves until the worker has drained, and then ends the process."""
        self._grace_s = grace_s
        worker_pb2_grpc.add_WorkerServicer_to_server(self, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for component in self.components:
            component.add_services(server)

        async with self.tasks:
            self.tasks.create_task(self._steps.run())
            self.tasks.create_task(self._tick_forever(reporter))
            self.tasks.create_task(self._report_health_forever())
            await server.start()
            publishing = await self._join_directory(redis, address) if redis else None
            terminated = self.tasks.create_task(reporter.terminated())
            terminated.add_done_callback(lambda _: self.drain())
            reporter.ready(address)

            await self._draining.wait()
            await self._finish_requests(grace_s)
            if publishing:
                publishing.cancel()  # This withdraws the worker from the directory.
                await asyncio.wait([publishing], timeout=1)
            if self._failure:
                reporter.fail(StartError(self._failure))
            reporter.finish()

    def drain(self, failure: str = "") -> None:
        """Takes no more requests, and exits. Routers move those that are still open by then."""
        if self._draining.is_set():
            return
        self._failure = failure
        self._draining.set()
        self._health_changed.set()
        for session in self._sessions:
            session.report().draining = True
            session.report().grace_s = self._grace_s

    @property
    def is_leaving(self) -> bool:
        """Says whether it drains, and has no request left that would keep it from exiting."""
        return self._draining.is_set() and not self.requests

    def changed(self) -> None:
        """Must be called after anything but a step has changed the engine's state."""
        self.wake()
        self._publish_load()

    def wake(self) -> None:
        """Lets all that waits go on. Unlike `changed`, it costs no write to Redis."""
        self._advance_handoffs()
        self._purges.send_answers()
        self._steps.wake()

    def _after_step(self, outputs: StepOutputs) -> None:
        self.requests.deliver_step(outputs)
        self._advance_handoffs()

    def _advance_handoffs(self) -> None:
        for component in self.components:
            component.advance_handoffs()
        for request_id in self.engine.scheduler.paused.take_settled():
            self.requests.report_paused(request_id)

    async def _finish_requests(self, grace_s: float) -> None:
        logger.info("Draining %d requests, for at most %g s", len(self.requests), grace_s)
        deadline_s = asyncio.get_running_loop().time() + grace_s
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline_s):
                async for _ in ticks(_DRAIN_POLL_S):
                    is_busy = any(each.has_unfinished_work() for each in self.components)
                    if not self.requests and not is_busy:
                        break
        await asyncio.sleep(_LAST_REPORTS_S)
        await self._wait_for_routers_to_read(deadline_s)

    async def _wait_for_routers_to_read(self, deadline_s: float) -> None:
        """A busy router may be seconds behind, and an exit would lose the tokens that it lacks."""
        sessions = set(self._sessions)
        for session in sessions:
            session.report().is_last = True
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline_s), asyncio.timeout(self.hang_timeout_s):
                async for _ in ticks(_DRAIN_POLL_S):
                    if sessions.isdisjoint(self._sessions):
                        break

    # Routers call the worker.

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
            waiting=len(scheduler.waiting) + len(scheduler.loading) + len(scheduler.paused),
            prompt_tokens_computed=scheduler.prompt_tokens_computed,
            preemptions=scheduler.preemptions,
            drafted_tokens=scheduler.drafted_tokens,
            accepted_tokens=scheduler.accepted_tokens,
            kernels=self.engine.kernels,
            blocks=inference_pb2.BlockCounts(**asdict(scheduler.cache.counts())),
            kv_cache_usage=self._evidence.usage_without_replays(),
        )
        self._evidence.hide_replays(status)
        for component in self.components:
            component.describe(status)
        return status

    async def Session(self, commands: AsyncIterator[worker_pb2.Command], context: Any) -> None:  # type: ignore[override]
        first = await anext(commands, None)
        if first is None:
            return
        session = RouterSession(first.open.router_id)
        if self._draining.is_set():
            session.report().draining = True
        self._sessions.add(session)
        gate = GrammarGate(self.engine.masks, partial(self._handle_command, session))
        heartbeats = self.tasks.create_task(self._send_heartbeats(session, first.open.heartbeat_s))
        try:
            await serve_stream(commands, gate.handle, session, context)
        finally:
            heartbeats.cancel()
            gate.close()
            self._end_session(session)

    def _end_session(self, session: RouterSession) -> None:
        self._sessions.remove(session)
        self._evidence.end_session(session)
        self._purges.end_session(session)
        self._health_changed.set()
        if session.load:
            logger.info("Released %d requests of %s", len(session.load), session.router_id)
        for request_id in list(session.load):
            self._cancel(request_id)
            self.changed()

    def _handle_command(
        self, session: RouterSession, command: worker_pb2.Command, grammar: GrammarState | None
    ) -> None:
        match command.WhichOneof("kind"):
            case "submit":
                self._submit(session, command.submit, grammar)
                self.changed()
            case "cancel":
                self._cancel(command.cancel)
                self.changed()
            case "purge":
                self._purges.begin(session, command.purge)
                self.changed()
            case "end_purge":
                self._purges.end(session, command.end_purge)
                self.changed()
            case "pause":
                self.engine.scheduler.pause(command.pause)
                self.changed()
            case "refusal":
                self._note_refusal(session, command.refusal)

    def _submit(
        self, session: RouterSession, command: worker_pb2.Submit, grammar: GrammarState | None
    ) -> None:
        request = wire.decode_submit(command)
        self.engine.masks.keep(request.sampling.constraint, grammar)
        if request.is_replay:
            self._evidence.start_replay(with_logprobs(request), session)
            return
        if command.is_audited:
            request = with_logprobs(request)
            if not command.peer_address:
                self._evidence.watch(request, session)
        self.requests.open(request.id, session, command.load)
        for component in self.components:
            if component.submit(request, command, session):
                return
        self.engine.scheduler.add(request)

    def _cancel(self, request_id: str) -> None:
        if request_id not in self.requests:
            self._evidence.cancel_replay(request_id)
            return
        for component in self.components:
            if component.cancel(request_id):
                return
        self.requests.close(request_id)
        self.engine.scheduler.cancel(request_id)

    def _note_refusal(self, session: RouterSession, refusal: str) -> None:
        session.refusal = refusal
        self._health_changed.set()
        if refusal and not self._draining.is_set():
            logger.warning("%s refuses this worker: %s", session.router_id, refusal)

    # The worker shows that it is alive and well.

    async def _tick_forever(self, reporter: Reporter) -> None:
        """Gives the components their ticks, and ends the process if a step hangs."""
        last_progress = None
        last_progress_at_s = 0.0
        async for now_s in ticks(min(_TICK_S, self.hang_timeout_s / 4)):
            for component in self.components:
                component.tick(now_s)
            self._evidence.sweep(self.requests)
            if fault := self._purges.tick(now_s):
                reporter.fail(fault)
            progress = self._steps.progress()
            if progress is None or progress != last_progress:
                last_progress = progress
                last_progress_at_s = now_s
            elif now_s - last_progress_at_s > self.hang_timeout_s:
                timeout = f"{self.hang_timeout_s:g} s (--hang-timeout)"
                reporter.fail(StartError(f"A step has made no progress for {timeout}."))

    async def _send_heartbeats(self, session: RouterSession, interval_s: float) -> None:
        """Sends none while a step is stuck, so that the router moves this worker's requests."""
        last_progress = self._steps.progress()
        while True:
            progress = self._steps.progress()
            if progress is None or progress != last_progress:
                last_progress = progress
                self._write_heartbeat(session.report())
            await asyncio.sleep(interval_s)

    def _write_heartbeat(self, report: worker_pb2.Report) -> None:
        report.heartbeat = True
        report.rates.computed = self._steps.prompt_rate.per_second()
        for component in self.components:
            component.add_rates(report.rates)
        scheduler = self.engine.scheduler
        pool_tokens = scheduler.cache.pools[0].total * scheduler.cache.page_tokens
        capacity = max(pool_tokens, self.engine.description.model.max_model_len)
        report.room.tokens = int(capacity * (1 - self._evidence.usage_without_replays()))
        report.room.requests = max(0, scheduler.max_sequences - len(self.requests))

    async def _report_health_forever(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        while True:
            self._health_changed.clear()
            is_loaded = not self._draining.is_set()
            is_ready = is_loaded and not self._is_refused()
            for service, is_serving in ((ALIVE, True), (LOADED, is_loaded), ("", is_ready)):
                status = statuses.SERVING if is_serving else statuses.NOT_SERVING
                await self._health.set(service, status)
            await self._health_changed.wait()

    def _is_refused(self) -> bool:
        """A worker that no router has judged yet is ready, because routers may wait for that."""
        refusals = [session.refusal for session in self._sessions if session.refusal is not None]
        return bool(refusals) and all(refusals)

    # The worker keeps its entry in the directory.

    async def _join_directory(self, redis: Any, address: str) -> asyncio.Task[None]:
        def member() -> schema.Member:
            load = {session.router_id: sum(session.load.values()) for session in self._sessions}
            return schema.Member(self.id, self.engine.description.role, address, load)

        pool = self.engine.scheduler.cache.pools[0]
        self._publisher = Publisher(redis, member, pool.block_hashes, self._handoff_owners)
        pool.on_block_change = self._publisher.block_changed
        for component in self.components:
            component.join_directory(self._publisher)
        await self._publisher.publish()
        return self.tasks.create_task(self._publisher.run())

    def _handoff_owners(self) -> dict[str, str]:
        owners: dict[str, str] = {}
        for component in self.components:
            owners |= component.handoff_owners()
        return owners

    def _publish_load(self) -> None:
        if self._publisher:
            self._publisher.touch()
