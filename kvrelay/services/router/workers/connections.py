"""The workers that a router knows, and its session with each.

The directory only introduces workers. Whether one is alive is decided by its session, so losing
Redis loses no worker.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from weakref import WeakValueDictionary

import grpc

from kvrelay.config.faults import RoutingOptions
from kvrelay.directory import schema
from kvrelay.directory.index import BlockIndex
from kvrelay.directory.view import DirectoryView
from kvrelay.proto.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.grpc.readers import SlowReaders
from kvrelay.services.router.routing.placement import Placer
from kvrelay.services.router.routing.registry import WorkerRegistry
from kvrelay.services.router.workers.client import WorkerClient
from kvrelay.services.router.workers.transport import ChoiceDispatcher, GrpcTransport, read_report
from kvrelay.services.runtime.fingerprint import PROTOCOL_VERSION
from kvrelay.services.runtime.network import open_channel
from kvrelay.services.runtime.ticks import ticks

_RECONNECT_S = 0.5
_DESCRIBE_TIMEOUT_S = 5.0
_DIRECTORY_LAG_S = 10.0  # A queued prompt is listed only once it has been computed.

logger = logging.getLogger(__name__)


class WorkerConnections:
    def __init__(
        self,
        router_id: str,
        addresses: Sequence[str],
        directory: DirectoryView | None,
        tasks: asyncio.TaskGroup,
        options: RoutingOptions,
        hang_timeout_s: float,
    ) -> None:
        self.directory = directory
        self.workers: dict[
            str, WorkerClient
        ] = {}  # These are by address, and include the lost ones.
        self.on_serving: Callable[[bool], object] = lambda serving: None
        self.registry = WorkerRegistry[WorkerClient](
            options.recovery_timeout, has_listed_workers=bool(addresses)
        )
        self._placer = Placer(
            directory.blocks if directory else BlockIndex(),
            always_disaggregate=options.disaggregate == "always",
            round_robin=options.placement == "round-robin",
        )
        self.dispatcher = ChoiceDispatcher(self.registry, self._placer, GrpcTransport(), options)
        self.readers = SlowReaders(options.reader_timeout)
        self._router_id = router_id
        self._addresses = set(addresses)
        self._tasks = tasks
        self._hang_timeout_s = hang_timeout_s
        self._crash_timeout_s = min(options.crash_timeout, hang_timeout_s)
        self._first_tries: dict[str, asyncio.Event] = {}  # by each address that is being followed
        self._hang_up: dict[WorkerClient, asyncio.Timeout] = {}
        self._models = WeakValueDictionary[tuple[bytes, str], ServedModel]()
        self._fetching_model = asyncio.Lock()
        self._announced_model: ServedModel | None = None
        self._announced_mixed_arithmetic = False

    async def start(self) -> None:
        """Returns once every worker that is known now has been tried."""
        if self.directory:
            self.directory.on_join = self._follow_new_addresses
            self.directory.on_member = self._note_load
        self._tasks.create_task(self._watch())
        self._follow_new_addresses()
        for tried in list(self._first_tries.values()):
            await tried.wait()

    def counts(self) -> inference_pb2.RequestCounts:
        dispatcher = self.dispatcher
        return inference_pb2.RequestCounts(
            open=len(dispatcher.open),
            queued=len(dispatcher.queued),
            migrations=dispatcher.counts.migrations,
            prefill_retries=dispatcher.counts.prefill_retries,
            refused=dispatcher.counts.refused,
            timed_out=dispatcher.counts.timed_out,
        )

    def _wanted(self) -> set[str]:
        members = self.directory.members.values() if self.directory else ()
        return self._addresses | {member.address for member in members if member.role != "router"}

    def _follow_new_addresses(self) -> None:
        for address in self._wanted() - self._first_tries.keys():
            self._first_tries[address] = asyncio.Event()
            self._tasks.create_task(self._follow(address))

    def _note_load(self, member: schema.Member) -> None:
        if (worker := self.workers.get(member.address)) and worker.id == member.id:
            worker.other_load = sum(member.load.values()) - member.load.get(self._router_id, 0)

    async def _follow(self, address: str) -> None:
        tried = self._first_tries[address]
        while address in self._wanted():
            async with open_channel(address, patience_s=self._hang_timeout_s) as channel:
                try:
                    await self._converse(address, worker_pb2_grpc.WorkerStub(channel))
                    reason = "it closed the session"
                except grpc.aio.AioRpcError as error:
                    reason = error.details() or error.code().name
                except TimeoutError:
                    reason = f"its engine showed no progress for {self._hang_timeout_s:g} s"
                worker = self.workers.get(address)
                if worker and worker.connected:
                    self._lose(worker, reason)
                elif not tried.is_set():
                    logger.warning("No worker answers at %s yet: %s", address, reason)
            tried.set()
            await asyncio.sleep(_RECONNECT_S)
        tried.set()
        del self._first_tries[address]
        self.workers.pop(address, None)

    async def _converse(self, address: str, stub: "worker_pb2_grpc.WorkerAsyncStub") -> None:
        description = await stub.Describe(worker_pb2.Empty(), timeout=_DESCRIBE_TIMEOUT_S)
        worker = WorkerClient(address, description, stub, is_listed=address in self._addresses)
        if worker.role == "decode" and worker.fingerprint.get("protocol") == PROTOCOL_VERSION:
            worker.model = await self._model_of(worker)
        opening = worker_pb2.Open(
            router_id=self._router_id, heartbeat_s=self._crash_timeout_s / 2.5
        )
        worker.commands.put(worker_pb2.Command(open=opening))
        worker.heard_at_s = self.dispatcher.now_s
        try:
            async with asyncio.timeout(None) as self._hang_up[worker]:
                async for report in stub.Session(aiter(worker.commands)):
                    self._hear(worker, report)
        finally:
            self._hang_up.pop(worker, None)
            worker.commands.close()

    def _hear(self, worker: WorkerClient, report: worker_pb2.Report) -> None:
        begins_to_drain = report.draining and not worker.draining
        worker.draining |= report.draining
        speaks_again = False
        if report.heartbeat or report.outputs:
            speaks_again = worker.silent
            worker.silent = False
            worker.heard_at_s = self.dispatcher.now_s
        if not worker.connected:
            self._join(worker)
        elif begins_to_drain or speaks_again:
            self.dispatcher.on_workers_changed()
            self._announce()
        read_report(self.dispatcher, worker, report)

    def _join(self, worker: WorkerClient) -> None:
        logger.info("Connected to %s at %s", worker.id, worker.address)
        worker.connected = True
        self.workers[worker.address] = worker
        self._first_tries[worker.address].set()
        if self.directory and (member := self.directory.members.get(worker.id)):
            self._note_load(member)
        self.dispatcher.on_worker_joined(worker)
        self._announce()

    def _lose(self, worker: WorkerClient, reason: str) -> None:
        if worker.draining:
            logger.info("%s has left", worker.id)
        else:
            logger.warning("Lost %s at %s: %s", worker.id, worker.address, reason)
        worker.connected = False
        worker.loss = "it has drained" if worker.draining else reason
        if moved := self.dispatcher.on_worker_lost(worker, worker.loss):
            logger.info("Moving %d requests from %s", moved, worker.id)
        self._announce()

    async def _watch(self) -> None:
        interval_s = min(self._crash_timeout_s / 4, 0.25)
        async for now_s in ticks(interval_s):
            self.tick(now_s)

    def tick(self, now_s: float) -> None:
        was_serving = self.registry.is_serving
        self.dispatcher.tick(now_s)
        self.dispatcher.counts.timed_out += self.readers.end_stalled(now_s)
        fell_silent = self._check_heartbeats(now_s)
        if fell_silent:
            self.dispatcher.on_workers_changed()
        if fell_silent or not was_serving:
            self._announce()
        self._age_directory(now_s)

    def _check_heartbeats(self, now_s: float) -> bool:
        """Hangs up on workers that have hung. Returns whether another has just fallen silent."""
        fell_silent = False
        for worker in list(self._hang_up):
            silent_s = now_s - worker.heard_at_s
            if silent_s >= self._hang_timeout_s:
                self._hang_up.pop(worker).reschedule(0)
            elif silent_s >= self._crash_timeout_s and not worker.silent:
                logger.info("%s is silent, and is avoided until it speaks", worker.id)
                worker.silent = True
                fell_silent = True
        return fell_silent

    def _age_directory(self, now_s: float) -> None:
        if self.directory is None:
            return
        if self.directory.connected:
            self._placer.recent.expire(now_s - _DIRECTORY_LAG_S)
        else:
            for worker in self.workers.values():
                worker.other_load = 0  # The other routers' load is out of date.

    async def _model_of(self, worker: WorkerClient) -> ServedModel:
        """Workers with the same model and settings share one copy of its tokenizer."""
        key = (worker.identity, worker.settings.digest)
        async with self._fetching_model:
            if (model := self._models.get(key)) is None:
                files = await worker.stub.GetTextFiles(worker_pb2.Empty(), timeout=60)
                model = await asyncio.to_thread(ServedModel, worker.description, files)
                self._models[key] = model
            return model

    def _announce(self) -> None:
        """Tells the workers, the log and the health check what the registry has decided."""
        for worker in self.workers.values():
            if worker.connected and worker.refusal != worker.told_refusal:
                worker.told_refusal = worker.refusal
                worker.commands.put(worker_pb2.Command(refusal=worker.refusal))
                if worker.refusal and not worker.draining:
                    logger.warning("Not using %s: %s", worker.id, worker.refusal)

        leader = self.registry.find("")
        if leader and leader.model is not self._announced_model:
            self._announced_model = leader.model
            logger.info("Serving %r with the settings of %s", leader.settings.names[0], leader.id)

        pool = self.registry.served_pool
        if pool.has_mixed_arithmetic and not self._announced_mixed_arithmetic:
            logger.info(
                "The workers differ in arithmetic (%s), so a reply can depend on who computes it.",
                "; ".join(sorted({worker.arithmetic for worker in pool.workers})),
            )
        self._announced_mixed_arithmetic = pool.has_mixed_arithmetic
        self.on_serving(self.registry.is_serving)
