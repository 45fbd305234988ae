"""Both ends of a gRPC call that streams in both directions."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import grpc

FEED_KEY, FEED_WINDOW = "kvrelay-feed", 256  # a stream's entries that may wait in a gateway

Message = TypeVar("Message")


class Outbox(Generic[Message]):
    """The sending side of a stream, for callers that cannot wait."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[Message | None] = asyncio.Queue()

    def put(self, message: Message) -> None:
        self._queue.put_nowait(message)

    def close(self) -> None:
        self._queue.put_nowait(None)

    async def __aiter__(self) -> AsyncIterator[Message]:
        while (message := await self._queue.get()) is not None:
            yield message


async def converse(
    incoming: AsyncIterator[Message],
    handle: Callable[[Message], None],
    outgoing: AsyncIterable[Any],
    context: Any,
) -> None:
    """Serves both directions of a call until the caller hangs up."""

    async def send() -> None:
        # A write fails when the caller has gone, which also ends the reading below.
        with suppress(grpc.aio.BaseError):
            async for message in outgoing:
                await context.write(message)

    sending = asyncio.create_task(send())
    try:
        async for message in incoming:
            handle(message)
    finally:
        sending.cancel()
