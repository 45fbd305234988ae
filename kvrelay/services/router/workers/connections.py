"""Finds workers, keeps a session open with each, and tells the dispatcher when they come and go.

The directory only introduces workers. Whether one is alive is decided by its session, so losing
Redis loses no worker.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from weakref import WeakValueDictionary

import grpc

from kvrelay.directory import schema
from kvrelay.directory.view import DirectoryView
from kvrelay.proto.v1 import worker_pb2, worker_pb2_grpc
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.routing.handovers import begin_drain
from kvrelay.services.router.workers.audits import Audits
from kvrelay.services.router.workers.client import WorkerClient
from kvrelay.services.router.workers.transport import ChoiceDispatcher, read_report
from kvrelay.services.runtime.network import open_channel
from kvrelay.services.runtime.ticks import PauseWatch, ticks

_RECONNECT_S = 0.5
_DESCRIBE_TIMEOUT_S = 5.0
_TEXT_FILES_TIMEOUT_S = 60.0
_HEARTBEATS_PER_CRASH_TIMEOUT = 2.5
_TICKS_PER_CRASH_TIMEOUT = 4
_MAX_TICK_INTERVAL_S = 0.25
# The directory lists a prompt only once it has been computed, and it may wait in a queue first.
_DIRECTORY_LAG_S = 10.0
_REGISTRATION_S = schema.HEARTBEAT_S + 1  # Every worker that is alive writes to Redis this soon.
_REGISTRATION_POLL_S = 0.02

logger = logging.getLogger(__name__)


class WorkerConnections:
    """Runs a task for each worker's address, which connects again whenever the session ends."""

    def __init__(
        self,
        router_id: str,
        dispatcher: ChoiceDispatcher,
        audits: Audits,
        *,
        listed_addresses: Sequence[str],
        directory: DirectoryView | None,
        tasks: asyncio.TaskGroup,
        crash_timeout_s: float,
        hang_timeout_s: float,
    ) -> None:
        self.dispatcher = dispatcher
        self.audits = audits
        self.directory = directory
        # These are by address. A lost worker stays here for as long as its address is wanted.
        self.workers: dict[str, WorkerClient] = {}
        self.on_serving: Callable[[bool], object] = lambda is_serving: None
        self._router_id = router_id
        self._registry = dispatcher.registry
        self._listed_addresses = set(listed_addresses)
        self._tasks = tasks
        self._hang_timeout_s = hang_timeout_s
        self._crash_timeout_s = min(crash_timeout_s, hang_timeout_s)
        # Each address that has a task has an event here, which is set after its first try.
        self._first_tries: dict[str, asyncio.Event] = {}
        # Making one of these timeouts expire ends that worker's session.
        self._session_timeouts: dict[WorkerClient, asyncio.Timeout] = {}
        self._models = WeakValueDictionary[tuple[bytes, str], ServedModel]()
        self._models_lock = asyncio.Lock()
        self._own_pauses = PauseWatch(shortest_pause_s=hang_timeout_s / 2)
        self._logged_model: ServedModel | None = None
        self._logged_mixed_arithmetic = False

    async def start(self) -> None:
        """Returns once every worker that is known now has been tried."""
        if self.directory:
            self.directory.on_join = self._connect_to_new_addresses
            self.directory.on_member = self._update_other_load
        self._connect_to_new_addresses()
        for first_try in list(self._first_tries.values()):
            await first_try.wait()
        if self.directory and not self._listed_addresses:
            await self._wait_for_workers_to_register()

    async def _wait_for_workers_to_register(self) -> None:
        """A Redis that has just restarted is empty, though the workers are well.

        A router that took requests now would refuse them, while the other routers could serve them.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_REGISTRATION_S):
                async for _ in ticks(_REGISTRATION_POLL_S):
                    if self._registry.is_serving:
                        return

    # Finding workers.

    def _wanted_addresses(self) -> set[str]:
        members = self.directory.members.values() if self.directory else ()
        registered = {member.address for member in members if member.role != "router"}
        return self._listed_addresses | registered

    def _connect_to_new_addresses(self) -> None:
        for address in self._wanted_addresses() - self._first_tries.keys():
            self._first_tries[address] = asyncio.Event()
            self._tasks.create_task(self._stay_connected(address))

    def _update_other_load(self, member: schema.Member) -> None:
        worker = self.workers.get(member.address)
        if worker and worker.id == member.id:
            own_load = member.load.get(self._router_id, 0)
            worker.other_load = sum(member.load.values()) - own_load

    # A session, from its start to its end.

    async def _stay_connected(self, address: str) -> None:
        first_try = self._first_tries[address]
        while address in self._wanted_addresses():
            async with open_channel(address, keepalive_timeout_s=self._hang_timeout_s) as channel:
                reason = await self._try_session(address, worker_pb2_grpc.WorkerStub(channel))
                worker = self.workers.get(address)
                if worker and worker.connected:
                    self._on_lost(worker, reason)
                elif not first_try.is_set():
                    logger.warning("No worker answers at %s yet: %s", address, reason)
            first_try.set()
            await asyncio.sleep(_RECONNECT_S)
        first_try.set()
        del self._first_tries[address]
        self.workers.pop(address, None)

    async def _try_session(self, address: str, stub: "worker_pb2_grpc.WorkerAsyncStub") -> str:
        """Returns why the session ended, or why it could not begin."""
        try:
            await self._run_session(await self._describe(address, stub))
        except grpc.aio.AioRpcError as error:
            return error.details() or error.code().name
        except TimeoutError:
            return f"its engine showed no progress for {self._hang_timeout_s:g} s"
        return "it closed the session"

    async def _describe(
        self, address: str, stub: "worker_pb2_grpc.WorkerAsyncStub"
    ) -> WorkerClient:
        description = await stub.Describe(worker_pb2.Empty(), timeout=_DESCRIBE_TIMEOUT_S)
        is_listed = address in self._listed_addresses
        worker = WorkerClient(address, description, stub, is_listed=is_listed)
        if worker.role == "decode" and worker.speaks_our_protocol:
            worker.model = await self._model_of(worker)
        return worker

    async def _model_of(self, worker: WorkerClient) -> ServedModel:
        """Returns one shared tokenizer for all workers with the same model and settings."""
        cache_key = (worker.identity, worker.settings.digest)
        async with self._models_lock:
            model = self._models.get(cache_key)
            if model is None:
                files = await worker.stub.GetTextFiles(
                    worker_pb2.Empty(), timeout=_TEXT_FILES_TIMEOUT_S
                )
                model = await asyncio.to_thread(ServedModel, worker.description, files)
                self._models[cache_key] = model
            return model

    async def _run_session(self, worker: WorkerClient) -> None:
        heartbeat_s = self._crash_timeout_s / _HEARTBEATS_PER_CRASH_TIMEOUT
        opening = worker_pb2.Open(router_id=self._router_id, heartbeat_s=heartbeat_s)
        worker.commands.put(worker_pb2.Command(open=opening))
        worker.last_heartbeat_s = self.dispatcher.now_s
        try:
            async with asyncio.timeout(None) as timeout:
                self._session_timeouts[worker] = timeout
                async for report in worker.stub.Session(aiter(worker.commands)):
                    self._on_report(worker, report)
                    if report.is_last:
                        break
        finally:
            self._session_timeouts.pop(worker, None)
            worker.commands.close()

    def _on_report(self, worker: WorkerClient, report: worker_pb2.Report) -> None:
        state_changed = False
        if report.draining and not worker.draining:
            begin_drain(worker, self.dispatcher.now_s, report.grace_s)
            state_changed = True
        if report.heartbeat:
            worker.read_heartbeat(report)
        shows_progress = report.heartbeat or report.token_ids or report.outputs
        if shows_progress:
            worker.last_heartbeat_s = self.dispatcher.now_s
            if worker.silent:
                worker.silent = False
                state_changed = True

        if not worker.connected:
            self._on_joined(worker)
        elif state_changed:
            self.dispatcher.on_workers_changed()
            self._announce()
        read_report(self.dispatcher, worker, report)
        self.audits.read_report(worker, report)

    def _on_joined(self, worker: WorkerClient) -> None:
        logger.info("Connected to %s at %s", worker.id, worker.address)
        worker.connected = True
        self.workers[worker.address] = worker
        self._first_tries[worker.address].set()
        if self.directory and worker.id in self.directory.members:
            self._update_other_load(self.directory.members[worker.id])
        self.dispatcher.on_worker_joined(worker)
        self._announce()

    def _on_lost(self, worker: WorkerClient, reason: str) -> None:
        if worker.draining:
            logger.info("%s has left", worker.id)
            worker.lost_reason = "it has drained"
        else:
            logger.warning("Lost %s at %s: %s", worker.id, worker.address, reason)
            worker.lost_reason = reason
        worker.connected = False
        # A router that was frozen finds all its sessions ended, one after another. A request would
        # be moved from each to the next, and be blamed for them all.
        may_blame = not self._own_pauses.has_just_woken()
        affected = self.dispatcher.on_worker_lost(worker, worker.lost_reason, may_blame=may_blame)
        if affected:
            logger.info("Moving %d requests from %s", affected, worker.id)
        self._announce()

    # The passing of time.

    @property
    def tick_interval_s(self) -> float:
        return min(self._crash_timeout_s / _TICKS_PER_CRASH_TIMEOUT, _MAX_TICK_INTERVAL_S)

    def tick(self, now_s: float) -> None:
        """Advances the dispatcher's clock, and looks for workers that have stopped."""
        self._own_pauses.note_running()
        was_serving = self._registry.is_serving
        self.dispatcher.tick(now_s)
        self.audits.tick(now_s)
        fell_silent = self._check_heartbeats(now_s)
        if fell_silent:
            self.dispatcher.on_workers_changed()
        if fell_silent or not was_serving:  # Time alone can end the wait for a replacement.
            self._announce()
        self._drop_stale_estimates(now_s)

    def _check_heartbeats(self, now_s: float) -> bool:
        """Ends the sessions of hung workers. Returns whether any worker has just fallen silent."""
        fell_silent = False
        for worker in list(self._session_timeouts):
            silent_s = now_s - worker.last_heartbeat_s
            if silent_s >= self._hang_timeout_s:
                self._session_timeouts.pop(worker).reschedule(0)
            elif silent_s >= self._crash_timeout_s and not worker.silent:
                logger.info("%s is silent, and is avoided until it speaks", worker.id)
                worker.silent = True
                fell_silent = True
        return fell_silent

    def _drop_stale_estimates(self, now_s: float) -> None:
        if self.directory is None:
            return
        if self.directory.connected:
            # The directory has caught up with these placements, and also knows about evictions.
            self.dispatcher.placer.expire(now_s - _DIRECTORY_LAG_S)
        else:
            for worker in self.workers.values():
                worker.other_load = 0  # Without Redis, the other routers' load is unknown.

    # Making the registry's decisions known.

    def _announce(self) -> None:
        """Tells the workers, the log and the health check what the registry has decided."""
        self._send_refusals()
        self._log_served_model()
        self.on_serving(self._registry.is_serving)

    def _send_refusals(self) -> None:
        for worker in self.workers.values():
            if worker.connected and worker.refusal != worker.sent_refusal:
                worker.sent_refusal = worker.refusal
                worker.commands.put(worker_pb2.Command(refusal=worker.refusal))
                if worker.refusal and not worker.draining:
                    logger.warning("Not using %s: %s", worker.id, worker.refusal)

    def _log_served_model(self) -> None:
        leader = self._registry.find("")
        if leader and leader.model is not self._logged_model:
            self._logged_model = leader.model
            logger.info("Serving %r with the settings of %s", leader.settings.names[0], leader.id)

        pool = self._registry.served_pool
        if pool.has_mixed_arithmetic and not self._logged_mixed_arithmetic:
            logger.info(
                "The workers differ in arithmetic (%s), so a reply can depend on who computes it.",
                "; ".join(sorted({worker.arithmetic for worker in pool.workers})),
            )
        self._logged_mixed_arithmetic = pool.has_mixed_arithmetic
