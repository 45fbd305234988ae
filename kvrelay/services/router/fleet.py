"""The workers that a router knows, and its session with each.

The directory only introduces workers. Whether one is alive is decided by its session, so losing
Redis loses no worker.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import grpc

from kvrelay.directory.view import DirectoryView
from kvrelay.proto.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.fingerprint import difference
from kvrelay.services.network import Outbox, open_channel
from kvrelay.services.router.model import ServedModel

_RECONNECT_S = 0.5
_DESCRIBE_TIMEOUT_S = 5.0
_STATUS_TIMEOUT_S = 2.0

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Peer:
    """One incarnation of a worker."""

    address: str
    description: worker_pb2.Description
    stub: "worker_pb2_grpc.WorkerAsyncStub"
    commands: Outbox[worker_pb2.Command] = field(default_factory=Outbox)
    model: ServedModel | None = None  # of a decode worker
    connected: bool = False
    problem: str = ""  # why it gets no requests
    load: int = 0  # from this router, in the directory's units
    last_chosen: int = 0

    @property
    def id(self) -> str:
        return self.description.id

    @property
    def role(self) -> str:
        return self.description.role

    async def status(self) -> inference_pb2.WorkerInfo:
        status = inference_pb2.WorkerInfo(problem=self.problem)
        if self.connected:
            try:
                status.MergeFrom(
                    await self.stub.GetStatus(worker_pb2.Empty(), timeout=_STATUS_TIMEOUT_S)
                )
            except grpc.aio.AioRpcError as error:
                status.problem = f"no answer: {error.details()}"
        status.id, status.role, status.pid = self.id, self.role, self.description.pid
        status.state = "lost" if status.problem else "ready"
        return status


class Fleet:
    def __init__(
        self,
        router_id: str,
        addresses: Sequence[str],
        directory: DirectoryView | None,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.router_id = router_id
        self.directory = directory
        self.peers: dict[str, Peer] = {}  # by address, the longest connected first
        self.model: ServedModel | None = None  # None while no decode worker is connected
        self.on_report: Callable[[worker_pb2.Report], None] = lambda report: None
        self.on_loss: Callable[[Peer], None] = lambda peer: None
        self.on_change: Callable[[], object] = lambda: None
        self._addresses = set(addresses)
        self._tasks = tasks
        self._first_tries: dict[str, asyncio.Event] = {}  # by each address that is being followed
        self._models = WeakValueDictionary[str, ServedModel]()
        self._fetching_model = asyncio.Lock()

    async def start(self) -> None:
        """Returns once every worker that is known now has been tried."""
        if self.directory:
            self.directory.on_join = self._follow_new_addresses
        self._follow_new_addresses()
        for tried in list(self._first_tries.values()):
            await tried.wait()

    def ready(self, role: str) -> list[Peer]:
        return [p for p in self.peers.values() if p.role == role and p.connected and not p.problem]

    def _wanted(self) -> set[str]:
        members = self.directory.members.values() if self.directory else ()
        return self._addresses | {member.address for member in members if member.role != "router"}

    def _follow_new_addresses(self) -> None:
        for address in self._wanted() - self._first_tries.keys():
            self._first_tries[address] = asyncio.Event()
            self._tasks.create_task(self._follow(address))

    async def _follow(self, address: str) -> None:
        tried = self._first_tries[address]
        while address in self._wanted():
            async with open_channel(address) as channel:
                try:
                    await self._converse(address, worker_pb2_grpc.WorkerStub(channel))
                    reason = "it closed the session"
                except grpc.aio.AioRpcError as error:
                    reason = error.details() or error.code().name
                peer = self.peers.get(address)
                if peer and peer.connected:
                    logger.warning("Lost %s at %s: %s", peer.id, address, reason)
                    peer.connected, peer.problem = False, reason
                    self._review()
                    self.on_loss(peer)
                elif not tried.is_set():
                    logger.warning("No worker answers at %s yet: %s", address, reason)
            tried.set()
            await asyncio.sleep(_RECONNECT_S)
        tried.set()
        del self._first_tries[address]
        self.peers.pop(address, None)

    async def _converse(self, address: str, stub: "worker_pb2_grpc.WorkerAsyncStub") -> None:
        description = await stub.Describe(worker_pb2.Empty(), timeout=_DESCRIBE_TIMEOUT_S)
        peer = Peer(address, description, stub)
        if peer.role == "decode":
            peer.model = await self._model_of(peer)
        peer.commands.put(worker_pb2.Command(router_id=self.router_id))
        try:
            async for report in stub.Session(aiter(peer.commands)):
                if not peer.connected:
                    logger.info("Connected to %s at %s", peer.id, address)
                    peer.connected = True
                    self.peers.pop(address, None)
                    self.peers[address] = peer
                    self._review()
                    self._first_tries[address].set()
                self.on_report(report)
        finally:
            peer.commands.close()

    async def _model_of(self, peer: Peer) -> ServedModel:
        description = peer.description
        name = f"{description.model.name} {sorted(description.fingerprint.items())}"
        async with self._fetching_model:
            if (model := self._models.get(name)) is None:
                files = await peer.stub.GetTextFiles(worker_pb2.Empty(), timeout=60)
                model = await asyncio.to_thread(ServedModel, description, files)
                self._models[name] = model
            return model

    def _review(self) -> None:
        """The longest connected decode worker decides the model. Workers of another get nothing."""
        connected = [peer for peer in self.peers.values() if peer.connected]
        first = next((peer for peer in connected if peer.role == "decode"), None)
        self.model = first.model if first else None
        for peer in connected:
            problem = ""
            if first and (
                differing := difference(peer.description.fingerprint, first.description.fingerprint)
            ):
                problem = f"it differs from {first.id} in {differing}"
                if problem != peer.problem:
                    logger.warning("Not using %s: %s", peer.id, problem)
            peer.problem = problem
        self.on_change()
