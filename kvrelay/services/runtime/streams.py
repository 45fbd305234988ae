"""Helpers for gRPC calls that stream, and the metadata that gateways and routers add to them."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import grpc

# The feed is one call on which a router sends a gateway the replies of many requests.
FEED_KEY = "kvrelay-feed"  # the metadata key with which a Generate call joins a feed
FEED_WINDOW = 256  # how many entries of one reply may wait in a gateway
# A Generate call with this metadata may get deltas, which feed.proto describes.
TAKES_DELTAS = ("kvrelay-deltas", "2")
# A Generate call with this metadata gets it back as soon as the router has taken up its request.
RECEIPT = ("kvrelay-receipt", "1")
# A router's own errors carry this trailer. Those that gRPC gives for a lost router do not.
ROUTER_ERROR_TRAILER = "kvrelay-error"
# A router gives this trailer instead when it ends a call because its drain has timed out.
ROUTER_STOPPING_TRAILER = "kvrelay-stopping"
# A gRPC server that stops gives CANCELLED to the calls that it has received and not yet taken up.
STATUSES_OF_A_LOST_ROUTER = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)

Message = TypeVar("Message")


def is_lost_router(error: Any) -> bool:
    """Returns whether a call has failed because its router is gone, and not by its answer."""
    is_routers_answer = _has_trailer(error, ROUTER_ERROR_TRAILER)
    return error.code() in STATUSES_OF_A_LOST_ROUTER and not is_routers_answer


def is_stopping_router(error: Any) -> bool:
    """Returns whether a lost router has said that it was told to stop."""
    return _has_trailer(error, ROUTER_STOPPING_TRAILER)


def is_overloaded_router(error: Any) -> bool:
    """Returns whether the router has refused a call that it may take after a pause."""
    return _has_trailer(error, "retry-after")


def _has_trailer(error: Any, wanted: str) -> bool:
    return any(name == wanted for name, _ in error.trailing_metadata() or ())


class Outbox(Generic[Message]):
    """An unbounded queue of messages to send, for callers that cannot await a write.

    Iterating over it yields the messages until it is closed.
    """

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Message | None] = asyncio.Queue()

    def put(self, message: Message) -> None:
        self._queue.put_nowait(message)

    def close(self) -> None:
        self._queue.put_nowait(None)

    async def __aiter__(self) -> AsyncIterator[Message]:
        while (message := await self._queue.get()) is not None:
            yield message


async def serve_stream(
    incoming: AsyncIterator[Message],
    handle: Callable[[Message], None],
    outgoing: AsyncIterable[Any],
    context: Any,
) -> None:
    """Handles incoming messages, and writes outgoing ones, until the caller ends the call."""

    async def send() -> None:
        # A write fails when the caller has gone, which also ends the reading below.
        with suppress(grpc.aio.BaseError):
            async for message in outgoing:
                await context.write(message)

    # Otherwise the first write sends the headers. If the call ended during that write, gRPC would
    # try to send them again with the status, and log a traceback.
    try:
        await context.send_initial_metadata(())
    except grpc.aio.BaseError:
        raise asyncio.CancelledError from None  # The caller has gone.
    sending = asyncio.create_task(send())
    try:
        async for message in incoming:
            handle(message)
    finally:
        sending.cancel()
