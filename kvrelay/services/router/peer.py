"""A worker as a router knows it."""

import asyncio

import grpc

from kvrelay.proto.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.router.model import ServedModel
from kvrelay.services.router.placement import Candidate
from kvrelay.services.streams import Outbox

_STATUS_TIMEOUT_S = 2.0


class Peer(Candidate):
    """One session with one incarnation of a worker."""

    def __init__(
        self,
        address: str,
        description: worker_pb2.Description,
        stub: "worker_pb2_grpc.WorkerAsyncStub",
    ) -> None:
        super().__init__(description.id, description.model.max_model_len, description.cache_pages)
        self.role, self.address = description.role, address
        self.description, self.stub = description, stub
        self.commands = Outbox[worker_pb2.Command]()
        self.model: ServedModel | None = None  # of a decode worker
        self.connected = self.draining = False
        self.heard_at_s = 0.0  # the last sign that its engine lives
        self.silent = False  # for longer than the crash timeout
        self.problem = ""  # why it gets no requests

    async def status(self) -> inference_pb2.WorkerInfo:
        status = inference_pb2.WorkerInfo()
        problem = ""
        if self.connected:
            try:
                status = await self.stub.GetStatus(worker_pb2.Empty(), timeout=_STATUS_TIMEOUT_S)
            except grpc.aio.AioRpcError as error:
                problem = f"no answer: {error.details()}"
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                problem = "no answer"  # its channel was closed meanwhile
        status.id, status.role, status.pid = self.id, self.role, self.description.pid
        status.problem = self.problem or problem
        status.state = "lost" if status.problem else "draining" if self.draining else "ready"
        if self.silent and not status.problem:
            status.problem = "its engine is silent"
        return status
