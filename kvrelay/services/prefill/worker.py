"""The prefill worker: connects the sending state machine to routers, decode workers and NIXL."""

import asyncio
import logging
import os
import time

import grpc

from kvrelay.engine.batch import ScheduledBatch, StepResults
from kvrelay.kvtransfer import messages
from kvrelay.kvtransfer.sender import Sender, State, Write
from kvrelay.proto.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.runtime.network import open_channel
from kvrelay.services.runtime.streams import Outbox
from kvrelay.services.worker import handoff_wire, wire
from kvrelay.services.worker.load import Engine
from kvrelay.services.worker.processes import process_table
from kvrelay.services.worker.ranks.parts import KvWriters
from kvrelay.services.worker.session import RouterSession
from kvrelay.services.worker.worker import Worker

_RELINK_PAUSE_S = 1.0
_RELINK_FOR_S = 600.0
_SLOWEST_BYTES_PER_S = 10e6  # a write that is any slower counts as stalled

logger = logging.getLogger(__name__)


class PrefillWorker(Worker):
    def __init__(self, engine: Engine, kv_writer: KvWriters, hang_timeout_s: float) -> None:
        super().__init__(engine, hang_timeout_s)
        self._sender = Sender(engine.scheduler, self)
        self._links: dict[str, Outbox[worker_pb2.ToReceiver]] = {}  # by decode worker
        self._unreachable: set[str] = set()  # those of them that the last try did not reach
        self._writes: dict[Write, float] = {}  # in flight, each with the time when it is overdue
        self._now_s = 0.0
        self._kv_writer = kv_writer

    def obey(self, session: RouterSession, command: worker_pb2.Command) -> None:
        if command.HasField("submit"):
            request, target = wire.decode_request(command.submit.request), command.submit.peer_id
            self.engine.masks.keep(request.sampling.constraint)
            self.open_request(session, request.id, command.submit.load)
            if target in self._unreachable:
                self.done(request.id, committed=False)
                return
            if target not in self._links:
                self._greet(target)
                self.tasks.create_task(self._keep_link(target, command.submit.peer_address))
            self._sender.submit(request, target)
        elif command.HasField("cancel"):
            self._sender.cancel(command.cancel)

    def complete(self, plan: ScheduledBatch, results: StepResults) -> None:
        self._sender.complete(plan, results)

    def advance_handoffs(self) -> None:
        self._sender.ask_ahead()

    def describe_handoffs(self, status: inference_pb2.WorkerInfo) -> None:
        unstarted = (State.QUEUED, State.ASKED)
        status.waiting += sum(h.state in unstarted for h in self._sender.handoffs.values())
        status.transfer.backend = "nixl"
        status.transfer.bytes_sent = self._sender.bytes_sent

    def send(self, target: str, message: messages.ToReceiver) -> None:
        if link := self._links.get(target):
            encoded = handoff_wire.encode_to_receiver(message)
            if encoded.HasField("commit") and (timing := self.stopwatch.take(message.request_id)):
                encoded.commit.timing.CopyFrom(timing)
            link.put(encoded)

    def write(self, write: Write) -> None:
        self.stopwatch.write_began(write.request_id)
        ended = asyncio.wrap_future(self._kv_writer.write(write))
        ended.add_done_callback(lambda _: self._write_ended(write, ended.result()))
        queued_bytes = sum(map(self._kv_writer.size_bytes, [*self._writes, write]))
        patience_s = self.hang_timeout_s + queued_bytes / _SLOWEST_BYTES_PER_S
        self._writes[write] = self._now_s + patience_s

    def tick(self, now_s: float) -> None:
        self._now_s = now_s
        for write in [write for write, due_s in self._writes.items() if due_s < now_s]:
            self._sender.write_stalled(write)
            self.changed()

    def done(self, request_id: str, committed: bool) -> None:
        if session := self.session_of(request_id, close=True):
            report = session.report()
            (report.released if committed else report.abandoned).append(request_id)

    def _write_ended(self, write: Write, size_bytes: int | None) -> None:
        del self._writes[write]
        self.stopwatch.write_ended(write.request_id, size_bytes or 0)
        self._sender.write_ended(write, size_bytes)
        self.changed()

    def _greet(self, target: str) -> None:
        self._links[target] = link = Outbox[worker_pb2.ToReceiver]()
        hello = worker_pb2.Hello(
            sender_id=self.id,
            receiver_id=target,
            fingerprint=self.engine.description.fingerprint,
            pid=os.getpid(),
            # This process's exit says nothing of its other ranks.
            process_table=process_table() if self.engine.description.ranks == 1 else "",
        )
        link.put(worker_pb2.ToReceiver(hello=hello))

    async def _keep_link(self, target: str, address: str) -> None:
        """Opens a broken link again, because decode may have quarantined pages to ask about."""
        give_up_at_s = time.monotonic() + _RELINK_FOR_S
        while True:
            paired, refused = await self._follow_link(target, address)
            self._links.pop(target).close()
            self._kv_writer.disconnect(target)
            self._sender.link_lost(target)
            self.changed()
            if paired:
                give_up_at_s = time.monotonic() + _RELINK_FOR_S
            if refused or time.monotonic() > give_up_at_s:
                self._unreachable.discard(target)
                return
            self._greet(target)
            if not paired:
                self._unreachable.add(target)
                await asyncio.sleep(_RELINK_PAUSE_S)

    async def _follow_link(self, target: str, address: str) -> tuple[bool, bool]:
        """Returns when the link ends: whether it was ever open, and whether decode refused it."""
        paired, refused, reason = False, False, "it ended the link"
        async with open_channel(address, patience_s=self.hang_timeout_s) as channel:
            stub = worker_pb2_grpc.HandoffStub(channel)
            try:
                async with asyncio.timeout(self.hang_timeout_s) as greeting:
                    async for message in stub.Link(aiter(self._links[target])):
                        if message.HasField("welcome"):
                            paired = True
                            greeting.reschedule(None)
                            self._unreachable.discard(target)
                            self._kv_writer.connect(
                                target, handoff_wire.decode_welcome(message.welcome)
                            )
                        else:
                            self._sender.receive(target, handoff_wire.decode_to_sender(message))
                            self.changed()
            except TimeoutError:
                reason = "it does not answer"
            except grpc.aio.AioRpcError as error:
                reason = error.details() or error.code().name
                refused = error.code() == grpc.StatusCode.FAILED_PRECONDITION
        if any(handoff.target == target for handoff in self._sender.handoffs.values()):
            logger.warning("No handoff to %s at %s: %s", target, address, reason)
        return paired, refused
