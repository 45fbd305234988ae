"""Keeps the link to one receiver open, for as long as that worker may still be there."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass

import grpc

from kvrelay.proto.v1 import worker_pb2, worker_pb2_grpc
from kvrelay.services.runtime.network import open_channel
from kvrelay.services.runtime.streams import Outbox

_RELINK_PAUSE_S = 1.0
_RELINK_FOR_S = 600.0
# A worker that nothing needs has probably left. Tries then pause for this share of its absence.
_IDLE_PAUSE_SHARE = 1 / 4


@dataclass
class _End:
    """How a link ended."""

    was_open: bool = False
    was_refused: bool = False
    timed_out: bool = False
    reason: str = "it ended the link"


class OutgoingLink:
    """A broken link is opened again, since the receiver may have quarantined pages to ask about."""

    def __init__(
        self,
        address: str,
        hello: worker_pb2.Hello,
        timeout_s: float,
        *,
        on_message: Callable[[worker_pb2.ToSender], None],
        on_lost: Callable[[str], None],
    ) -> None:
        """`on_lost` is told the reason each time that the link ends, or fails to open."""
        self.address = address
        self._hello = hello
        self._timeout_s = timeout_s
        self._on_message = on_message
        self._on_lost = on_lost
        self._is_unreachable = False
        self._needed = asyncio.Event()
        self.outbox = self._new_outbox()  # It is replaced whenever the link ends.

    def need(self) -> bool:
        """Asks for the link to be open. Returns False if the last try has just failed."""
        self._needed.set()
        return not self._is_unreachable

    async def keep_open(self) -> None:
        """Returns when the receiver has refused the link, or has been away for too long."""
        away_since_s = time.monotonic()
        while True:
            self._needed.clear()
            end = await self._follow()
            self.outbox.close()
            self._on_lost(end.reason)  # What this sends is dropped.
            self.outbox = self._new_outbox()

            if end.was_open:
                away_since_s = time.monotonic()
            away_s = time.monotonic() - away_since_s
            if end.was_refused or away_s > _RELINK_FOR_S:
                return
            if not end.was_open:
                self._is_unreachable = True
                await asyncio.sleep(_RELINK_PAUSE_S)
                if not end.timed_out and not self._needed.is_set():
                    await self._wait_until_needed(_IDLE_PAUSE_SHARE * away_s)

    async def _wait_until_needed(self, longest_s: float) -> None:
        """The last try failed at once, so a handoff loses no time by waiting for a new one."""
        self._is_unreachable = False
        with suppress(TimeoutError):
            await asyncio.wait_for(self._needed.wait(), longest_s)

    def _new_outbox(self) -> Outbox[worker_pb2.ToReceiver]:
        """Starts the messages of a link with its greeting. Others can then queue behind it."""
        outbox = Outbox[worker_pb2.ToReceiver]()
        outbox.put(worker_pb2.ToReceiver(hello=self._hello))
        return outbox

    async def _follow(self) -> _End:
        """Opens the link, and passes on the receiver's messages until it ends."""
        end = _End()
        welcomed = asyncio.Event()
        outgoing = _greeting_first(self.outbox, welcomed)
        async with open_channel(self.address, keepalive_timeout_s=self._timeout_s) as channel:
            stub = worker_pb2_grpc.HandoffStub(channel)
            try:
                async with asyncio.timeout(self._timeout_s) as welcome_timeout:
                    async for message in stub.Link(outgoing):
                        if message.HasField("welcome"):
                            end.was_open = True
                            self._is_unreachable = False
                            welcomed.set()
                            welcome_timeout.reschedule(None)
                        self._on_message(message)
            except TimeoutError:
                end.timed_out = True
                end.reason = "it does not answer"
            except grpc.aio.AioRpcError as error:
                end.reason = error.details() or error.code().name
                end.was_refused = error.code() == grpc.StatusCode.FAILED_PRECONDITION
            finally:
                welcomed.set()  # This lets `outgoing` end.
        return end


async def _greeting_first(
    outbox: Outbox[worker_pb2.ToReceiver], welcomed: asyncio.Event
) -> AsyncIterator[worker_pb2.ToReceiver]:
    """If a further message met a refusal, gRPC would report its own error in place of the cause."""
    async for message in outbox:
        yield message
        await welcomed.wait()
