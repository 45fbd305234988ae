"""Receives many streams' pieces from a router together. proto/v1/feed.proto has the protocol."""

import asyncio
import contextvars
import itertools
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from typing import Any

import grpc

from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import feed_pb2, feed_pb2_grpc, inference_pb2
from kvrelay.services.gateway.apis.openai.responses import RouterOutput
from kvrelay.services.gateway.budget import SMALL_BYTES
from kvrelay.services.runtime.streams import FEED_KEY, FEED_WINDOW, Outbox

Metadata = Sequence[tuple[str, str]]
Entries = asyncio.Queue[feed_pb2.Entry | None]  # None: the feed has broken


def method_path(name: str) -> str:
    """For a call that takes and gives serialized messages, which the stubs do not offer."""
    return f"/{inference_pb2.DESCRIPTOR.services_by_name['Inference'].full_name}/{name}"


class _Feed:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.name = ""  # while it is open
        self._settled = asyncio.Event()  # it has a name, or will get none
        self._failure: grpc.aio.AioRpcError | None = None
        self.queues: dict[int, Entries] = {}
        self.taken = Outbox[feed_pb2.Taken]()
        # The feed serves every client, so it must not inherit the key of the one that opened it.
        self.following = asyncio.create_task(self._follow(channel), context=contextvars.Context())

    async def opened(self) -> bool:
        """Raises if the router is out of reach, which a further call would wait to find again."""
        await self._settled.wait()
        if self._failure and self._failure.code() == grpc.StatusCode.UNAVAILABLE:
            raise self._failure
        return bool(self.name)

    async def _follow(self, channel: grpc.aio.Channel) -> None:
        call = feed_pb2_grpc.FeedStub(channel).Follow(aiter(self.taken))
        try:
            async for batch in call:
                if batch.name:
                    self.name = batch.name
                    self._settled.set()
                for entry in batch.entries:
                    if (queue := self.queues.get(entry.stream)) is not None:
                        queue.put_nowait(entry)
        except grpc.aio.AioRpcError as error:
            self._failure = error
        except grpc.aio.BaseError:
            pass  # each stream's own call says why
        finally:
            call.cancel()
            self.taken.close()  # a call that has ended does not stop its own sending
            self.name = ""
            self._settled.set()
            for queue in self.queues.values():
                queue.put_nowait(None)


class GenerateCalls:
    """The generations on one channel. They have a feed while there are any, and no longer, because
    a router that drains waits for every open call.
    """

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel
        self._call_with_request: Any = channel.unary_stream(method_path("Generate"))
        self._call_for_writing: Any = channel.stream_stream(method_path("Generate"))
        self._numbers = itertools.count()
        self._open = 0
        self._feed: _Feed | None = None

    def generate(
        self,
        request: inference_pb2.GenerateRequest,
        metadata: Metadata,
        on_sent: Callable[[], None] = lambda: None,
    ) -> AsyncGenerator[RouterOutput, None]:
        """Closing it cancels the request. `on_sent` is called once little of that is left here."""
        return self._generate(request.SerializeToString(), request.few_messages, metadata, on_sent)

    async def _generate(
        self, request: bytes, few_messages: bool, metadata: Metadata, on_sent: Callable[[], None]
    ) -> AsyncGenerator[RouterOutput, None]:
        number = next(self._numbers)
        call: Any = None
        responses: Any = None
        feed = None if few_messages else self._current_feed()
        self._open += 1
        try:
            if feed and await feed.opened():
                metadata = (*metadata, (FEED_KEY, f"{feed.name} {number}"))
                feed.queues[number] = Entries()
            if len(request) <= SMALL_BYTES:
                call = self._call_with_request(request, metadata=tuple(metadata))
            else:
                # This is the same on the wire, but the call does not keep the request, which may
                # wait in the router's queue for minutes.
                call = self._call_for_writing(metadata=tuple(metadata))
                await _write_only_message(call, request)
            del request
            on_sent()
            count = 0
            responses = aiter(call)
            async for serialized in responses:
                yield RouterOutput.FromString(serialized)
                while feed and number in feed.queues:
                    if (entry := await feed.queues[number].get()) is None:
                        return  # some pieces may be lost, and its reader sees an early end
                    if not (count := (count + 1) % (FEED_WINDOW // 2)):
                        feed.taken.put(feed_pb2.Taken(stream=number, entries=FEED_WINDOW // 2))
                    if not entry.HasField("piece"):
                        break
                    yield entry.piece
        finally:
            if call:
                call.cancel()
            self._open -= 1
            if feed:
                feed.queues.pop(number, None)
            if self._feed and not self._open:
                self._feed.following.cancel()
                self._feed = None
            if responses:
                # Left unfinished, it forms a cycle with its call. Only a full garbage collection
                # would free that, and bursts pile up hundreds of megabytes before one comes.
                await responses.aclose()

    def _current_feed(self) -> _Feed:
        if self._feed is None or self._feed.following.done():
            self._feed = _Feed(self._channel)
        return self._feed


async def _write_only_message(call: Any, message: bytes) -> None:
    with suppress(asyncio.InvalidStateError):  # the call has ended, and reading it says why
        try:
            await call.write(message)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INTERNAL:  # what gRPC calls any failed write
                raise UnavailableError("The router did not take the request.") from None
            raise
        with suppress(grpc.aio.BaseError):
            await call.done_writing()
