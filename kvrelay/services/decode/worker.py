"""The decode worker: connects the receiving state machine to routers and prefill workers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import grpc
import psutil

from kvrelay.engine.batch import ScheduledBatch, StepResults
from kvrelay.engine.cache.kv_cache import PageRef
from kvrelay.engine.request import Output
from kvrelay.kvtransfer import messages
from kvrelay.kvtransfer.receiver import Receiver, State
from kvrelay.proto.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.decode.windows import EXIT_GRACE_S, EXIT_POLL_S, Windows
from kvrelay.services.runtime.fingerprint import difference
from kvrelay.services.runtime.streams import Outbox, converse
from kvrelay.services.worker import handoff_wire, wire
from kvrelay.services.worker.load import Engine
from kvrelay.services.worker.processes import find_process, has_exited
from kvrelay.services.worker.ranks.parts import KvEndpoints
from kvrelay.services.worker.session import RouterSession
from kvrelay.services.worker.worker import Worker

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Link:
    ending: asyncio.Event
    epoch: int = 0
    outbox: Outbox[worker_pb2.ToSender] = field(default_factory=Outbox)


class DecodeWorker(Worker, worker_pb2_grpc.HandoffServicer):
    def __init__(
        self,
        engine: Engine,
        kv_endpoint: KvEndpoints | None,
        hang_timeout_s: float,
        max_quarantine: float,
    ) -> None:
        """Without an inlet, it takes no KV and computes every prompt itself."""
        super().__init__(engine, hang_timeout_s)
        self._kv_endpoint = kv_endpoint
        self._windows = Windows(kv_endpoint, self.drain) if kv_endpoint else None
        self._max_quarantine = max_quarantine
        self._receiver = Receiver(engine.scheduler, self, drain_timeout_s=hang_timeout_s / 2)
        self._links: dict[str, _Link] = {}  # by prefill worker
        self._fences = 0
        self._under_cap_at_s = 0.0

    def start(self, server: grpc.aio.Server) -> None:
        super().start(server)
        worker_pb2_grpc.add_HandoffServicer_to_server(self, server)

    def obey(self, session: RouterSession, command: worker_pb2.Command) -> None:
        if command.HasField("submit"):
            submit, request = command.submit, wire.decode_request(command.submit.request)
            self.engine.masks.keep(request.sampling.constraint)
            self.open_request(session, request.id, submit.load)
            if not submit.peer_id:
                self.engine.scheduler.add(request)
            elif self._receiver.expect(request, submit.peer_id, submit.keep_tokens):
                session.report().expecting.append(request.id)
            else:
                session.report().released.append(request.id)
        elif self.session_of(command.cancel, close=True):
            self._receiver.cancel(command.cancel)

    def complete(self, plan: ScheduledBatch, results: StepResults) -> None:
        for output in self.engine.scheduler.complete(plan, results):
            self.deliver(output)

    def advance_handoffs(self) -> None:
        self._receiver.grant_pending()

    def describe_handoffs(self, status: inference_pb2.WorkerInfo) -> None:
        awaited = (State.EXPECTED, State.QUEUED, State.WRITING)
        status.waiting += sum(h.state in awaited for h in self._receiver.handoffs.values())
        status.transfer.backend = "nixl" if self._kv_endpoint else "none"
        status.transfer.bytes_received = self._receiver.bytes_received
        status.transfer.fences = self._fences

    def handoff_owners(self) -> dict[str, str]:
        handoffs = self._receiver.handoffs
        return {name: h.writer if h.slots else self.id for name, h in handoffs.items()}

    def send(self, writer: str, message: messages.ToSender) -> None:
        if link := self._links.get(writer):
            link.outbox.put(handoff_wire.encode_to_sender(message))

    def deliver(self, output: Output) -> None:
        timing = self.stopwatch.take(output.request_id)
        if session := self.session_of(output.request_id, close=output.finish is not None):
            session.report().outputs.append(wire.encode_output(output))
            if timing:
                session.report().timings.append(timing)

    def landed(self, slots: Sequence[PageRef]) -> None:
        assert self._kv_endpoint is not None
        self._kv_endpoint.after_commit(slots)

    def give_back(self, request_id: str) -> None:
        if session := self.session_of(request_id, close=True):
            session.report().abandoned.append(request_id)

    def distrust(self, writer: str, epoch: int) -> None:
        link = self._links.get(writer)
        if link and link.epoch == epoch and self._kv_endpoint and self._kv_endpoint.fences:
            link.ending.set()

    def tick(self, now_s: float) -> None:
        self._receiver.tick(now_s)
        if self._receiver.handoffs:  # an idle worker has nothing to publish
            self.changed()
        if self._kv_endpoint:
            self._kv_endpoint.sweep()
        share = max(len(p.quarantined) / p.total for p in self.engine.scheduler.cache.pools)
        if share <= self._max_quarantine:
            self._under_cap_at_s = now_s
        elif now_s - self._under_cap_at_s > EXIT_GRACE_S + self.hang_timeout_s:
            self.drain(
                f"{share:.0%} of the KV pool is in quarantine for prefill workers that stopped "
                f"answering, and --max-quarantine is {self._max_quarantine:g}. "
                "Only a restart frees it."
            )

    async def Link(self, incoming: AsyncIterator[worker_pb2.ToReceiver], context: Any) -> None:  # type: ignore[override]
        hello = (await anext(incoming, worker_pb2.ToReceiver())).hello
        if refusal := self._refusal(hello):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        # A task of the worker's own, because gRPC may cancel this one before the window is fenced.
        ending = asyncio.Event()
        self.tasks.create_task(self._keep_link(hello, incoming, context, ending))
        try:
            await ending.wait()
        finally:
            ending.set()

    async def _keep_link(
        self,
        hello: worker_pb2.Hello,
        incoming: AsyncIterator[worker_pb2.ToReceiver],
        context: Any,
        ending: asyncio.Event,
    ) -> None:
        assert self._kv_endpoint is not None
        writer, process = hello.sender_id, find_process(hello.pid, hello.process_table)
        if last := self._links.get(writer):  # it broke, and that has not been seen here
            self._end_link(writer, last)
        self._links[writer] = link = _Link(ending)
        link.epoch = self._receiver.link_opened(writer)
        endpoints = await self._kv_endpoint.open(link.epoch)

        def handle(message: worker_pb2.ToReceiver) -> None:
            if self._links.get(writer) is link:
                if message.HasField("commit"):
                    self.stopwatch.adopt(message.request_id, message.commit.timing)
                self._receiver.receive(writer, handoff_wire.decode_to_receiver(message))
                self.changed()

        async def outgoing() -> AsyncIterator[worker_pb2.ToSender]:
            yield handoff_wire.encode_welcome(endpoints)
            async for message in link.outbox:
                yield message

        async def talk() -> None:
            with suppress(grpc.aio.BaseError):  # the call may have ended already
                await converse(incoming, handle, outgoing(), context)
            ending.set()

        talking = self.tasks.create_task(talk())
        await ending.wait()
        talking.cancel()
        self._end_link(writer, link)
        await self._cut_off(writer, link.epoch, process)

    def _end_link(self, writer: str, link: _Link) -> None:
        link.ending.set()
        if self._links.get(writer) is link:
            del self._links[writer]
            self._receiver.link_lost(writer)
            self.changed()

    def _refusal(self, hello: worker_pb2.Hello) -> str:
        if self._kv_endpoint is None:
            return f"{self.id} was started with --colocated"
        if hello.receiver_id != self.id:
            return f"{hello.receiver_id} is gone, and {self.id} has its address"
        differing = difference(hello.fingerprint, self.engine.description.fingerprint)
        return differing and f"they differ in {differing}"

    def _quarantined_pages(self, epoch: int) -> int:
        return sum(len(h.slots) for h in self._receiver.handoffs.values() if h.epoch == epoch)

    async def _cut_off(self, writer: str, epoch: int, process: psutil.Process | None) -> None:
        """Frees an ended link's pages as soon as its writer cannot touch them, if that is ever."""
        assert self._kv_endpoint is not None and self._windows is not None
        pages = self._quarantined_pages(epoch)
        if self._kv_endpoint.fences:
            await self._kv_endpoint.fence(epoch)
            if pages:
                self._fences += 1
                logger.warning("Fenced %s in a handoff, and took back %d pages.", writer, pages)
            if self._quarantined_pages(epoch):
                self.tasks.create_task(self._windows.release_after_exit(epoch, writer, process))
            else:  # the writer has answered for every page that it was granted
                await self._kv_endpoint.release(epoch)
        else:
            if pages:
                logger.warning("Lost %s in a handoff. %d pages are quarantined.", writer, pages)
                await self._windows.check_queue(writer)
            while not (process and has_exited(process)):
                if not (process and self._quarantined_pages(epoch)):
                    return
                await asyncio.sleep(EXIT_POLL_S)
            await asyncio.sleep(EXIT_GRACE_S)
        self._receiver.cut_off(epoch)
        self.changed()
