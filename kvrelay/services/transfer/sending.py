"""Connects the handoff's sender to routers, to the receiving workers and to NIXL."""

import logging
import os
from collections.abc import Awaitable
from functools import partial
from typing import Any

import grpc

from kvrelay.engine.request import Request
from kvrelay.kvtransfer import messages
from kvrelay.kvtransfer.outgoing import State, Write
from kvrelay.kvtransfer.paths import KvPath, announce
from kvrelay.kvtransfer.sender import Sender
from kvrelay.kvtransfer.staging import messages as staging
from kvrelay.kvtransfer.staging.borrower import SlotBorrower
from kvrelay.kvtransfer.staging.fragments import SlotShape
from kvrelay.proto.v1 import inference_pb2, worker_pb2, worker_pb2_grpc
from kvrelay.services.transfer.outgoing_link import OutgoingLink
from kvrelay.services.worker import handoff_wire
from kvrelay.services.worker.component import Component
from kvrelay.services.worker.kv_transport import Outbound
from kvrelay.services.worker.sessions import RouterSession
from kvrelay.services.worker.worker import Worker

_SLOWEST_BYTES_PER_S = 10e6  # A write that is any slower counts as stalled.

logger = logging.getLogger(__name__)


class SendingComponent(Component, worker_pb2_grpc.LendingServicer):
    """Takes the requests that name a receiver, answers fetches, and keeps a link for each peer."""

    def __init__(self, worker: Worker, outbound: Outbound) -> None:
        self._worker = worker
        self._outbound = outbound
        self._kv_writers = outbound.writers
        self._sender = Sender(worker.engine.scheduler, io=self)
        # A target is a receiving worker's id.
        self._links: dict[str, OutgoingLink] = {}
        self._borrowers: dict[str, SlotBorrower] = {}  # Only the staged links have one.
        self._write_deadlines_s: dict[Write, float] = {}
        self._now_s = 0.0

    # The worker calls these.

    def add_services(self, server: grpc.aio.Server) -> None:
        worker_pb2_grpc.add_LendingServicer_to_server(self, server)

    def submit(self, request: Request, command: worker_pb2.Submit, session: RouterSession) -> bool:
        if not command.peer_address:
            return False
        if self._ensure_link(command.peer_id, command.peer_address):
            self._sender.submit(request, command.peer_id)
        else:
            self._worker.requests.abandon(request.id)
        return True

    def cancel(self, request_id: str) -> bool:
        if request_id not in self._sender.handoffs:
            return False
        self._sender.cancel(request_id)
        return True

    def advance_handoffs(self) -> None:
        self._sender.ask_ahead()

    def tick(self, now_s: float) -> None:
        self._now_s = now_s
        for write, deadline_s in list(self._write_deadlines_s.items()):
            if deadline_s < now_s:
                self._give_up(write)

    def describe(self, status: inference_pb2.WorkerInfo) -> None:
        for handoff in self._sender.prompts():
            if handoff.state in (State.QUEUED, State.ASKED):
                status.waiting += 1
        status.transfer.backend = "nixl"
        status.transfer.bytes_sent = self._sender.bytes_sent
        status.tiers["peer"].bytes_written = self._sender.bytes_lent

    def has_unfinished_work(self) -> bool:
        """An exit after an offer could leave the pages that are granted for it in quarantine."""
        open_states = (State.ASKED, State.PUSHING, State.FLUSHING)
        return any(fetch.state in open_states for fetch in self._sender.fetches())

    # Other workers call this.

    async def Fetch(self, request: worker_pb2.FetchRequest, context: Any) -> worker_pb2.Empty:
        own_id = self._worker.id
        if request.holder_id != own_id:
            refusal = f"it is gone, and {own_id} has its address"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        if self._worker.is_leaving:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it has drained, and is about to exit")
        if not self._ensure_link(request.fetcher_id, request.fetcher_address):
            await context.abort(
                grpc.StatusCode.UNAVAILABLE, f"it cannot reach {request.fetcher_address}"
            )
        if request.fetch_id not in self._sender.handoffs:
            self._sender.offer(request.fetch_id, request.fetcher_id, list(request.block_hashes))
        return worker_pb2.Empty()

    # The sender calls these, as its SenderIo.

    def send(self, target: str, message: messages.ToReceiver) -> None:
        link = self._links.get(target)
        if link is None:
            return
        encoded = handoff_wire.encode_to_receiver(message)
        if isinstance(message, messages.Commit):
            timing = self._worker.stopwatch.take(message.request_id)
            if timing:
                encoded.commit.timing.CopyFrom(timing)
        link.outbox.put(encoded)

    def write(self, write: Write) -> None:
        self._worker.stopwatch.write_began(write.request_id)
        writer = self._borrowers.get(write.target) or self._kv_writers
        self._worker.tasks.create_task(self._report_end(write, writer.write(write)))
        # This write may have to wait for all that are in flight already.
        queued_bytes = sum(map(self._kv_writers.size_bytes, [*self._write_deadlines_s, write]))
        patience_s = self._worker.hang_timeout_s + queued_bytes / _SLOWEST_BYTES_PER_S
        self._write_deadlines_s[write] = self._now_s + patience_s

    def done(self, request_id: str, committed: bool) -> None:
        if committed:
            self._worker.requests.release(request_id)
        else:
            self._worker.requests.abandon(request_id)
            for borrower in self._borrowers.values():
                borrower.give_up(request_id)

    async def _report_end(self, write: Write, writing: Awaitable[int | None]) -> None:
        size_bytes = await writing
        self._write_deadlines_s.pop(write, None)
        self._worker.stopwatch.write_ended(write.request_id, size_bytes or 0)
        self._sender.write_ended(write, size_bytes)
        self._worker.changed()

    def _give_up(self, stalled: Write) -> None:
        """For a prompt's write this recurs at every tick, as further prompts may be starved."""
        self._sender.write_stalled(stalled)
        self._worker.changed()
        if stalled.is_piece:
            del self._write_deadlines_s[stalled]
            if self._kv_writers.can_fence:
                self._worker.tasks.create_task(self._fence(stalled))

    async def _fence(self, piece: Write) -> None:
        await self._kv_writers.fence(piece.request_id)
        logger.warning(
            "Fenced %s in a fetch, and took back %d pages.", piece.target, len(piece.sources)
        )
        self._sender.piece_fenced(piece)
        self._worker.changed()

    # Each receiver has one link at a time.

    def _ensure_link(self, target: str, address: str) -> bool:
        """Returns False if the last try to open it has just failed."""
        if target not in self._links:
            self._links[target] = OutgoingLink(
                address,
                self._hello(target),
                self._worker.hang_timeout_s,
                on_message=partial(self._handle_message, target),
                on_lost=partial(self._link_lost, target),
            )
            self._worker.tasks.create_task(self._keep_link(target))
        return self._links[target].need()

    def _hello(self, target: str) -> worker_pb2.Hello:
        description = self._worker.engine.description
        return worker_pb2.Hello(
            sender_id=self._worker.id,
            receiver_id=target,
            fingerprint=description.fingerprint,
            arithmetic=description.arithmetic,
            pid=os.getpid(),
            # With several ranks, this process's exit would not show that all writes have ended.
            exit_scope=handoff_wire.exit_scope() if description.ranks == 1 else "",
            gpu_access=handoff_wire.encode_gpu_access(self._outbound.gpu_access),
        )

    async def _keep_link(self, target: str) -> None:
        await self._links[target].keep_open()
        del self._links[target]

    def _link_lost(self, target: str, reason: str) -> None:
        if any(handoff.target == target for handoff in self._sender.handoffs.values()):
            address = self._links[target].address
            logger.warning("No handoff to %s at %s: %s", target, address, reason)
        if borrower := self._borrowers.pop(target, None):
            borrower.close()
        self._kv_writers.disconnect(target)
        self._sender.link_lost(target)
        self._worker.changed()

    def _handle_message(self, target: str, message: worker_pb2.ToSender) -> None:
        if message.HasField("welcome"):
            self._connect(target, message.welcome)
            return
        decoded = handoff_wire.decode_to_sender(message)
        if isinstance(decoded, staging.ToSender):
            self._borrowers[target].receive(decoded)
        else:
            self._sender.receive(target, decoded)
            self._worker.changed()

    def _connect(self, target: str, welcome: worker_pb2.Welcome) -> None:
        """Directs writes to the receiver, on the path that it has chosen."""
        choice, endpoints = handoff_wire.decode_welcome(welcome)
        announce(self._worker.id, target, choice)
        self._kv_writers.connect(target, endpoints)
        if choice.path is KvPath.STAGED:
            assert self._outbound.buffers is not None
            outbox = self._links[target].outbox
            slot_bytes = min(endpoint.regions[0].page_bytes for endpoint in endpoints)
            self._borrowers[target] = SlotBorrower(
                target,
                SlotShape(len(endpoints), slot_bytes),
                self._worker.engine.heads,
                self._outbound.buffers,
                write_slot=self._kv_writers.write,
                send=lambda message: outbox.put(handoff_wire.encode_staging_to_receiver(message)),
            )
