"""The router's end of its session with one worker."""

import asyncio

import grpc

from kvrelay.proto.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.routing.costs import Rates
from kvrelay.services.router.routing.worker_state import ModelSettings, WorkerState
from kvrelay.services.runtime.streams import Outbox

_STATUS_TIMEOUT_S = 2.0


class WorkerClient(WorkerState):
    """Routing's state of a worker, together with the means to send it commands."""

    def __init__(
        self,
        address: str,
        description: worker_pb2.Description,
        stub: "worker_pb2_grpc.WorkerAsyncStub",
        *,
        is_listed: bool,
    ) -> None:
        names = (description.model.name, *description.model.aliases)
        super().__init__(
            id=description.id,
            max_tokens=description.model.max_model_len,
            cache_pages=description.cache_pages,
            tier_pages=description.tier_pages,
            transfers_kv=description.transfers_kv,
            arithmetic=description.arithmetic,
            is_exact=description.exact,
            role=description.role,
            fingerprint=dict(description.fingerprint),
            settings=ModelSettings(names, description.settings_digest),
            is_listed=is_listed,
        )
        self.address = address
        self.description = description
        self.stub = stub
        self.commands = Outbox[worker_pb2.Command]()
        self.model: ServedModel | None = None  # Only a decode worker brings one.
        self.connected = False
        self.last_heartbeat_s = 0.0
        self.lost_reason = ""  # Once the session has ended, this says why.
        self.sent_refusal: str | None = None  # the last value of `refusal` that the worker was sent

    def read_heartbeat(self, report: worker_pb2.Report) -> None:
        rates = report.rates
        self.rates = Rates(rates.computed, rates.from_host, rates.from_disk, rates.from_peers)
        self.room_tokens = report.room.tokens
        self.room_requests = report.room.requests

    async def status(self) -> inference_pb2.WorkerInfo:
        """Returns the worker's own figures if it answers, and what this router knows about it."""
        status = inference_pb2.WorkerInfo()
        status_error = ""
        if self.connected:
            try:
                status = await self.stub.GetStatus(worker_pb2.Empty(), timeout=_STATUS_TIMEOUT_S)
            except grpc.aio.AioRpcError as error:
                status_error = f"no answer: {error.details()}"
            except asyncio.CancelledError:
                # gRPC raises this when the channel is closed, even if nobody cancelled the task.
                task = asyncio.current_task()
                if task and task.cancelling():
                    raise
                status_error = "no answer"
        status.id = self.id
        status.role = self.role
        status.pid = self.description.pid
        status.model = self.description.model.name
        status.arithmetic = self.arithmetic
        status.exact = self.description.exact
        if self.lost_reason or status_error:
            status.state = "lost"
            status.problem = self.lost_reason or status_error
        elif self.draining:
            status.state = "draining"
        elif self.refusal:
            status.state = "refused"
            status.problem = self.refusal
        else:
            status.state = "ready"
        if self.silent and not status.problem:
            status.problem = "its engine is silent"
        return status
