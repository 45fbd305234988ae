"""Makes Generate calls, and receives the outputs of all streamed ones through one feed.

proto/v1/feed.proto describes the feed, and router/grpc/feed.py is its other end.
"""

import asyncio
import contextvars
import itertools
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import grpc

from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import feed_pb2, feed_pb2_grpc, inference_pb2
from kvrelay.proto.v1.inference_pb2 import GenerateResponse
from kvrelay.resume import Resumer
from kvrelay.services.gateway.budget import SMALL_BYTES
from kvrelay.services.gateway.outgoing import Attempt, Metadata, WriteDelta
from kvrelay.services.runtime.streams import (
    FEED_KEY,
    FEED_WINDOW,
    RECEIPT,
    STATUSES_OF_A_LOST_ROUTER,
    TAKES_DELTAS,
    Outbox,
)

# Credit is given in halves of the window, so the router never waits for a reader that keeps up.
_CREDIT_ENTRIES = FEED_WINDOW // 2
# With these, the router has gone or refuses the gateway's key, so Generate would fail as well.
_CHANNEL_FAILURES = (*STATUSES_OF_A_LOST_ROUTER, grpc.StatusCode.UNAUTHENTICATED)


def method_path(name: str) -> str:
    """Returns a method's gRPC path, for calls with serialized messages, which stubs cannot make."""
    service = inference_pb2.DESCRIPTOR.services_by_name["Inference"]
    return f"/{service.full_name}/{name}"


class _Stream:
    """What has come through the feed for one Generate call."""

    def __init__(
        self,
        stream_id: int,
        credits: Outbox[feed_pb2.Credit],
        resumer: Resumer,
        write_delta: WriteDelta | None,
    ) -> None:
        # None means that the feed has broken.
        self.entries = asyncio.Queue[feed_pb2.Entry | None]()
        self._id = stream_id
        self._credits = credits
        self._resumer = resumer
        self._write_delta = write_delta
        self._is_reader_waiting = False
        self._entries_read = 0

    async def next_entry(self) -> feed_pb2.Entry | None:
        self._is_reader_waiting = True
        try:
            entry = await self.entries.get()
        finally:
            self._is_reader_waiting = False
        self._count_entry()
        return entry

    def on_delta(self, index: int, token_id: int, text: str, reasoning: str) -> None:
        """Writes a delta at once if all before it has been written, which saves a task switch."""
        if self._write_delta and self._is_reader_waiting and self.entries.empty():
            try:
                was_written = self._write_delta(index, text, reasoning)
            except Exception:  # The reader will meet the failure again, and end only this stream.
                was_written = False
            if was_written:
                self._resumer.add_delta(index, token_id, len(text) + len(reasoning))
                self._count_entry()
                return
        output = GenerateResponse(index=index, token_ids=[token_id], text=text, reasoning=reasoning)
        self.entries.put_nowait(feed_pb2.Entry(output=output))

    def _count_entry(self) -> None:
        self._entries_read += 1
        if self._entries_read % _CREDIT_ENTRIES == 0:
            self._credits.put(feed_pb2.Credit(stream_id=self._id, entries=_CREDIT_ENTRIES))


class _Feed:
    """One Follow call, whose deltas and entries it hands to their streams."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.name = ""  # The router gives it one, which it has for as long as it is open.
        self._opened_or_failed = asyncio.Event()
        self._failure: grpc.aio.AioRpcError | None = None
        self._streams: dict[int, _Stream] = {}
        self._credits = Outbox[feed_pb2.Credit]()
        # The feed serves every client, so it must not inherit the key of the one that opened it.
        self._following = asyncio.create_task(self._follow(channel), context=contextvars.Context())

    @property
    def has_ended(self) -> bool:
        return self._following.done()

    async def join(
        self, stream_id: int, resumer: Resumer, write_delta: WriteDelta | None
    ) -> _Stream:
        """Waits for the feed to open, and returns a new stream on it."""
        await self._opened_or_failed.wait()
        if self._failure and self._failure.code() in _CHANNEL_FAILURES:
            # A shared error would keep the frames, and the requests, of all who raised it.
            raise _rpc_error(self._failure.code(), self._failure.details())
        if not self._failure and not self.name:
            raise _broken_feed()
        if self._failure:
            cause = self._failure.code().name
            raise UnavailableError(f"The router has no feed open for streamed replies ({cause}).")
        self._streams[stream_id] = _Stream(stream_id, self._credits, resumer, write_delta)
        return self._streams[stream_id]

    def leave(self, stream_id: int) -> None:
        self._streams.pop(stream_id, None)

    def close(self) -> None:
        self._following.cancel()

    async def _follow(self, channel: grpc.aio.Channel) -> None:
        call = feed_pb2_grpc.FeedStub(channel).Follow(aiter(self._credits))
        try:
            async for batch in call:
                if batch.name:
                    self.name = batch.name
                    self._opened_or_failed.set()
                self._hand_out(batch)
        except grpc.aio.AioRpcError as error:
            self._failure = error
        except grpc.aio.BaseError:
            pass  # This has no status to pass on, and the streams end below.
        finally:
            call.cancel()
            self._credits.close()  # A call that has ended does not stop its own sending task.
            self.name = ""
            self._opened_or_failed.set()
            for stream in self._streams.values():
                stream.entries.put_nowait(None)

    def _hand_out(self, batch: feed_pb2.Batch) -> None:
        deltas = batch.deltas
        rows = zip(
            deltas.stream_ids,
            deltas.indices,
            deltas.token_ids,
            deltas.texts,
            deltas.reasonings,
            strict=True,
        )
        for stream_id, index, token_id, text, reasoning in rows:
            if stream := self._streams.get(stream_id):
                stream.on_delta(index, token_id, text, reasoning)
        for entry in batch.entries:
            if stream := self._streams.get(entry.stream_id):
                stream.entries.put_nowait(entry)


class GenerateCalls:
    """The Generate calls on one channel.

    Their feed is closed whenever no call is open, because a draining router waits for every call.
    """

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel
        self._unary_generate: Any = channel.unary_stream(method_path("Generate"))
        self._writable_generate: Any = channel.stream_stream(method_path("Generate"))
        self._stream_ids = itertools.count()
        self._open_count = 0
        self._feed: _Feed | None = None

    async def generate(
        self, attempt: Attempt, resumer: Resumer, write_delta: WriteDelta | None = None
    ) -> AsyncGenerator[GenerateResponse, None]:
        """Makes one call for `Upstream.generate`. `resumer` gets all that the reader does."""
        request = attempt.request
        stream_id = next(self._stream_ids)
        feed = self._current_feed() if request.uses_feed else None
        metadata: Metadata = (*request.metadata, RECEIPT)
        call: Any = None
        responses: Any = None
        self._open_count += 1
        try:
            if feed:
                stream = await feed.join(stream_id, resumer, write_delta)
                metadata = (*metadata, (FEED_KEY, f"{feed.name} {stream_id}"))
                if write_delta:
                    metadata = (*metadata, TAKES_DELTAS)
            if len(attempt.message) <= SMALL_BYTES:
                call = self._unary_generate(attempt.message, metadata=metadata)
                request.release_memory()
            else:
                # This is the same on the wire, but the call does not keep the request, which may
                # wait in the router's queue for minutes.
                call = self._writable_generate(metadata=metadata)
                await _write_only_message(call, attempt.message)
            if RECEIPT in tuple(await call.initial_metadata()):
                attempt.mark_taken_up()

            responses = aiter(call)
            async for serialized in responses:
                # gRPC may drop the receipt, and a reply that has begun must never be repeated.
                if not attempt.is_taken_up:
                    attempt.mark_taken_up()
                yield _added(resumer, GenerateResponse.FromString(serialized))
                # The next outputs come through the feed, until an entry points back to the call.
                while feed:
                    entry = await stream.next_entry()
                    if entry is None:
                        raise _broken_feed()  # Outputs may have been lost, so the call must end.
                    if not entry.HasField("output"):
                        break
                    yield _added(resumer, entry.output)
        finally:
            if call:
                call.cancel()
            if feed:
                feed.leave(stream_id)
            self._open_count -= 1
            self._close_feed_if_idle()
            if responses:
                # An unfinished iterator forms a cycle with its call. Only a full garbage collection
                # would free them, and bursts pile up hundreds of megabytes before one comes.
                await responses.aclose()

    def _current_feed(self) -> _Feed:
        if self._feed is None or self._feed.has_ended:
            self._feed = _Feed(self._channel)
        return self._feed

    def _close_feed_if_idle(self) -> None:
        if self._feed and self._open_count == 0:
            self._feed.close()
            self._feed = None


async def _write_only_message(call: Any, message: bytes) -> None:
    with suppress(asyncio.InvalidStateError):  # The call has ended, and reading it will say why.
        try:
            await call.write(message)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INTERNAL:  # gRPC gives any failed write this code.
                details = "The router did not take the request."
                raise _rpc_error(grpc.StatusCode.UNAVAILABLE, details) from None
            raise
        with suppress(grpc.aio.BaseError):
            await call.done_writing()


def _added(resumer: Resumer, output: GenerateResponse) -> GenerateResponse:
    """Passes an output through, so that the generator has no name that keeps it in memory."""
    resumer.add_output(output)
    return output


def _broken_feed() -> grpc.aio.AioRpcError:
    return _rpc_error(grpc.StatusCode.UNAVAILABLE, "The router's feed has ended.")


def _rpc_error(code: grpc.StatusCode, details: str | None) -> grpc.aio.AioRpcError:
    no_metadata = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(
        code, initial_metadata=no_metadata, trailing_metadata=no_metadata, details=details
    )
