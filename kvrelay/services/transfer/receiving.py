"""Connects the handoff's receiver to routers, to the sending workers and to NIXL."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import grpc

from kvrelay.engine.request import Output, Request
from kvrelay.kvtransfer import messages
from kvrelay.kvtransfer.nixl.gpu_access import has_peer_access
from kvrelay.kvtransfer.paths import Choice, KvPath, NoPathError, announce, choose_path
from kvrelay.kvtransfer.receiver import Receiver, State
from kvrelay.kvtransfer.staging import messages as staging
from kvrelay.kvtransfer.staging.lender import SlotLender
from kvrelay.proto.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.runtime.fingerprint import difference
from kvrelay.services.runtime.streams import Outbox, serve_stream
from kvrelay.services.transfer.lost_writers import EXIT_GRACE_S, LostWriters, RemoteWriter
from kvrelay.services.worker import handoff_wire
from kvrelay.services.worker.component import Component
from kvrelay.services.worker.kv_transport import Inbound
from kvrelay.services.worker.sessions import RouterSession
from kvrelay.services.worker.worker import Worker


@dataclass(eq=False)
class _Link:
    """One call of a sending worker, which is one epoch of that writer."""

    writer: RemoteWriter
    choice: Choice
    has_same_arithmetic: bool
    epoch: int = 0
    outbox: Outbox[worker_pb2.ToSender] = field(default_factory=Outbox)
    ending: asyncio.Event = field(default_factory=asyncio.Event)

    def send_staging(self, message: staging.ToSender) -> None:
        self.outbox.put(handoff_wire.encode_staging_to_sender(message))


class ReceivingComponent(Component, worker_pb2_grpc.HandoffServicer):
    """Takes the requests that name a sender, and serves the links that senders open."""

    def __init__(self, worker: Worker, inbound: Inbound, max_quarantine: float = 0.0) -> None:
        """Without endpoints, it refuses every link with the reason, as --colocated asks.

        The worker restarts if more than the share `max_quarantine` of a pool, or of the staging
        buffer, stays in quarantine.
        """
        self._worker = worker
        self._endpoints = inbound.endpoints
        self._gpu_access = inbound.gpu_access
        self._max_quarantine = max_quarantine
        self.receiver = Receiver(
            worker.engine.scheduler, io=self, drain_timeout_s=worker.hang_timeout_s / 2
        )
        self._lost_writers = {
            path: LostWriters(endpoints, worker.tasks, worker.drain)
            for path, endpoints in self._endpoints.items()
        }
        buffers = inbound.buffers
        self._lender = SlotLender(buffers.slots, buffers.scatter, worker.tasks) if buffers else None
        self._links: dict[str, _Link] = {}  # They are keyed by the writer's id.
        self._last_within_quarantine_limit_s = 0.0

    @property
    def can_fence(self) -> bool:
        return all(endpoints.can_fence for endpoints in self._endpoints.values())

    def is_linked(self, writer: str) -> bool:
        return writer in self._links

    # The worker calls these.

    def add_services(self, server: grpc.aio.Server) -> None:
        worker_pb2_grpc.add_HandoffServicer_to_server(self, server)

    def submit(self, request: Request, command: worker_pb2.Submit, session: RouterSession) -> bool:
        names_a_sender = command.peer_id and not command.peer_address
        if not names_a_sender:
            return False
        if self.receiver.expect(request, command.peer_id, command.max_local_tokens):
            session.report().expecting.append(request.id)
        else:
            session.report().released.append(request.id)  # The sender is not needed.
        return True

    def cancel(self, request_id: str) -> bool:
        if request_id not in self.receiver.handoffs:
            return False
        self._worker.requests.close(request_id)
        self.receiver.cancel(request_id)
        return True

    def advance_handoffs(self) -> None:
        self.receiver.grant_pending()
        if self._lender:
            self._lender.reclaim(self.receiver.handoffs)

    def tick(self, now_s: float) -> None:
        self.receiver.tick(now_s)
        if self.receiver.handoffs:  # An idle worker has nothing to publish.
            self._worker.changed()
        for endpoints in self._endpoints.values():
            endpoints.sweep()
        self._check_quarantine(now_s)

    def describe(self, status: inference_pb2.WorkerInfo) -> None:
        for handoff in self.receiver.handoffs.values():
            if handoff.sequence and handoff.state in (State.EXPECTED, State.QUEUED, State.WRITING):
                status.waiting += 1
        status.transfer.backend = "nixl" if self._endpoints else "none"
        status.transfer.bytes_received = self.receiver.bytes_received
        status.transfer.fences = sum(lost.fence_count for lost in self._lost_writers.values())

    def handoff_owners(self) -> dict[str, str]:
        return {
            request_id: handoff.writer if handoff.granted else self._worker.id
            for request_id, handoff in self.receiver.handoffs.items()
        }

    def _check_quarantine(self, now_s: float) -> None:
        share, memory = self._largest_quarantine()
        # A writer that has exited frees its pages within this time, so no restart is needed.
        patience_s = EXIT_GRACE_S + self._worker.hang_timeout_s
        if share <= self._max_quarantine:
            self._last_within_quarantine_limit_s = now_s
        elif now_s - self._last_within_quarantine_limit_s > patience_s:
            self._worker.drain(
                f"{share:.0%} of the {memory} is in quarantine for workers that stopped "
                f"answering, and --max-quarantine is {self._max_quarantine:g}. "
                "Only a restart frees it."
            )

    def _largest_quarantine(self) -> tuple[float, str]:
        """Returns the largest share of any memory that is in quarantine, and that memory's name."""
        pools = self._worker.engine.scheduler.cache.pools
        # The pieces that are lent to stalled fetchers are few, and are no reason to restart.
        pages = self.receiver.quarantined_pages()
        shares = [(pages[group] / pool.total, "KV pool") for group, pool in enumerate(pools)]
        if self._lender:
            quarantined = {
                request_id
                for request_id, handoff in self.receiver.handoffs.items()
                if handoff.state is State.QUARANTINED
            }
            shares.append((self._lender.share_lent_to(quarantined), "staging buffer"))
        return max(shares)

    # The receiver calls these, as its ReceiverIo.

    def send(self, writer: str, message: messages.ToSender) -> None:
        if link := self._links.get(writer):
            link.outbox.put(handoff_wire.encode_to_sender(message))

    def deliver(self, output: Output) -> None:
        self._worker.requests.deliver(output)

    def abandon(self, request_id: str) -> None:
        self._worker.requests.abandon(request_id)

    def quarantined(self, writer: str, epoch: int) -> None:
        link = self._links.get(writer)
        if link is None or link.epoch != epoch:
            return
        # Slots in quarantine count against their link's share, so a staged link starts afresh.
        path = link.choice.path
        if self._endpoints[path].can_fence or path is KvPath.STAGED:
            link.ending.set()

    # Each sender has one link at a time.

    async def Link(self, incoming: AsyncIterator[worker_pb2.ToReceiver], context: Any) -> None:  # type: ignore[override]
        first = await anext(incoming, worker_pb2.ToReceiver())
        if refusal := self._refusal(first.hello):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        try:
            choice = await self._choose_path(first.hello)
        except NoPathError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        announce(first.hello.sender_id, self._worker.id, choice)
        has_same_arithmetic = first.hello.arithmetic == self._worker.engine.description.arithmetic
        link = _Link(RemoteWriter.from_hello(first.hello), choice, has_same_arithmetic)
        # The link gets a task of its own, because gRPC may cancel this one before the fence is up.
        self._worker.tasks.create_task(self._serve_link(link, incoming, context))
        try:
            await link.ending.wait()
        finally:
            link.ending.set()

    async def _choose_path(self, hello: worker_pb2.Hello) -> Choice:
        sender_access = handoff_wire.decode_gpu_access(hello)
        choose = partial(choose_path, sender_access, self._gpu_access, has_peer_access)
        # The GPU's driver may be slow to answer.
        return await asyncio.to_thread(choose) if self._gpu_access else choose()

    def _refusal(self, hello: worker_pb2.Hello) -> str:
        """Returns why a sender cannot be linked to, or an empty string if it can."""
        own_id = self._worker.id
        if not self._endpoints:
            return f"{own_id} was started with --colocated"
        if hello.receiver_id != own_id:
            return f"{hello.receiver_id} is gone, and {own_id} has its address"
        differing = difference(hello.fingerprint, self._worker.engine.description.fingerprint)
        return f"they differ in {differing}" if differing else ""

    async def _serve_link(
        self, link: _Link, incoming: AsyncIterator[worker_pb2.ToReceiver], context: Any
    ) -> None:
        """Opens a window for the link, and cuts its writer off once the link has ended."""
        writer = link.writer
        path = link.choice.path
        if previous := self._links.get(writer.id):
            self._end_link(previous)  # It broke, but that had not been seen at this end.
        self._links[writer.id] = link
        link.epoch = self.receiver.link_opened(
            writer.id, has_same_arithmetic=link.has_same_arithmetic
        )
        endpoints = await self._endpoints[path].open(link.epoch)
        welcome = handoff_wire.encode_welcome(link.choice, endpoints)
        await self._finish_copies()  # The writer may call the last link's handoffs drained.

        exchanging = self._worker.tasks.create_task(
            self._exchange_messages(link, welcome, incoming, context)
        )
        await link.ending.wait()
        exchanging.cancel()
        self._end_link(link)

        held_pages = partial(self.receiver.pages_held_for, link.epoch)
        if await self._lost_writers[path].cut_off(writer, link.epoch, held_pages):
            await self._finish_copies()
            self.receiver.cut_off(link.epoch)
            self._worker.changed()

    async def _finish_copies(self) -> None:
        if self._lender:
            await self._lender.finish_copies()

    async def _exchange_messages(
        self,
        link: _Link,
        welcome: worker_pb2.ToSender,
        incoming: AsyncIterator[worker_pb2.ToReceiver],
        context: Any,
    ) -> None:
        async def outgoing() -> AsyncIterator[worker_pb2.ToSender]:
            yield welcome
            async for message in link.outbox:
                yield message

        with suppress(grpc.aio.BaseError):  # The call may have ended already.
            await serve_stream(incoming, partial(self._handle_message, link), outgoing(), context)
        link.ending.set()

    def _handle_message(self, link: _Link, message: worker_pb2.ToReceiver) -> None:
        if not self._is_current(link):
            return
        decoded = handoff_wire.decode_to_receiver(message)
        if isinstance(decoded, staging.ToReceiver):
            assert self._lender is not None
            self._lender.receive(link.epoch, decoded, link.send_staging)
            return
        if message.HasField("commit"):
            self._worker.stopwatch.adopt(message.request_id, message.commit.timing)
        self.receiver.receive(link.writer.id, decoded)
        self._worker.changed()

    def _end_link(self, link: _Link) -> None:
        link.ending.set()
        if self._is_current(link):
            del self._links[link.writer.id]
            if self._lender:
                self._lender.link_ended(link.epoch)
            self.receiver.link_lost(link.writer.id)
            self._worker.changed()

    def _is_current(self, link: _Link) -> bool:
        return self._links.get(link.writer.id) is link
