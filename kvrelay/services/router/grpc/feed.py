"""Sends the outputs of many streamed replies to a gateway through one feed.

proto/v1/feed.proto describes the feed, and gateway/feed.py is its other end.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from kvrelay.errors import BrokenFeedError
from kvrelay.proto.v1 import feed_pb2, feed_pb2_grpc
from kvrelay.proto.v1.inference_pb2 import GenerateResponse
from kvrelay.services.router.grpc.readers import Send
from kvrelay.services.runtime.streams import FEED_KEY, FEED_WINDOW, TAKES_DELTAS, serve_stream

# Credit counts entries and not bytes. So a larger output goes on its own call, where gRPC's flow
# control bounds the memory.
_MAX_ENTRY_BYTES = 4 << 10
MAX_DELTA_CHARS = _MAX_ENTRY_BYTES // 4  # A character takes at most four bytes.
_MAX_BATCH_ENTRIES = 1024  # Deltas count too.
_MAX_STREAM_ID_DIGITS = 18  # Any such number fits in 64 bits.

# A delta is a stream's id, the index of its choice, its token, its text and its reasoning.
_Delta = tuple[int, int, int, str, str]


class _Batch:
    """A message that has not been sent yet. Its deltas become arrays only when it is."""

    def __init__(self) -> None:
        self.message = feed_pb2.Batch()
        self.deltas: list[_Delta] = []
        self.streams_with_entries: set[int] = set()
        self.room = _MAX_BATCH_ENTRIES

    def finish(self) -> feed_pb2.Batch:
        if self.deltas:
            stream_ids, indices, token_ids, texts, reasonings = zip(*self.deltas, strict=True)
            arrays = self.message.deltas
            arrays.stream_ids.extend(stream_ids)
            arrays.indices.extend(indices)
            arrays.token_ids.extend(token_ids)
            arrays.texts.extend(texts)
            arrays.reasonings.extend(reasonings)
        return self.message


class _Feed:
    """One gateway's feed. The entries that come while a batch is being sent form the next one."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(16)
        self.streams: dict[int, FeedStream] = {}
        self._unsent: list[_Batch] = []
        self._has_unsent = asyncio.Event()
        self._new_batch().message.name = self.name

    def put(self, stream_id: int, output: GenerateResponse | None) -> None:
        """Queues an entry. With no output, it tells the gateway to read the stream's own call."""
        batch = self._batch_with_room()
        batch.message.entries.add(stream_id=stream_id, output=output)
        batch.streams_with_entries.add(stream_id)
        batch.room -= 1

    def put_delta(
        self, stream_id: int, index: int, token_id: int, text: str, reasoning: str
    ) -> None:
        batch = self._batch_with_room()
        if stream_id in batch.streams_with_entries:  # The gateway reads a batch's deltas first.
            batch = self._new_batch()
        batch.deltas.append((stream_id, index, token_id, text, reasoning))
        batch.room -= 1

    def _batch_with_room(self) -> _Batch:
        if self._unsent and self._unsent[-1].room:
            return self._unsent[-1]
        return self._new_batch()

    def _new_batch(self) -> _Batch:
        self._unsent.append(_Batch())
        self._has_unsent.set()
        return self._unsent[-1]

    def on_credit(self, credit: feed_pb2.Credit) -> None:
        if stream := self.streams.get(credit.stream_id):
            stream.add_credit(credit.entries)

    async def __aiter__(self) -> AsyncIterator[feed_pb2.Batch]:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            batches = self._unsent
            self._unsent = []
            for batch in batches:
                yield batch.finish()


class FeedStream:
    """The outputs of one Generate call that has joined a feed."""

    def __init__(self, feed: _Feed, stream_id: int, write_to_call: Send) -> None:
        self._feed = feed
        self._id = stream_id
        self._write_to_call = write_to_call
        self._has_begun = False
        self.credit = FEED_WINDOW
        self._got_credit = asyncio.Event()

    def add_credit(self, entries: int) -> None:
        self.credit += entries
        self._got_credit.set()

    def send_delta(self, index: int, token_id: int, text: str, reasoning: str) -> None:
        """Sends at once. The caller must have checked that there is credit."""
        self.credit -= 1
        self._feed.put_delta(self._id, index, token_id, text, reasoning)

    async def send(self, output: GenerateResponse) -> None:
        if not self._has_begun:
            # The gateway reads the call first, since that is where a refusal would come.
            self._has_begun = True
            await self._write_to_call(output)
            return
        while self.credit <= 0:
            self._got_credit.clear()
            await self._got_credit.wait()
        self.credit -= 1
        if output.ByteSize() <= _MAX_ENTRY_BYTES:
            self._feed.put(self._id, output)
        else:
            self._feed.put(self._id, None)
            await self._write_to_call(output)


class FeedService(feed_pb2_grpc.FeedServicer):
    """Holds the open feeds, one for each gateway process that has streamed replies."""

    def __init__(self) -> None:
        self._feeds: dict[str, _Feed] = {}

    @contextmanager
    def sender(self, context: Any) -> Iterator[tuple[Send, FeedStream | None]]:
        """Yields what sends a Generate call's outputs: the feed that it names, or else the call.

        Beside that it yields the stream on the feed, if the gateway takes deltas.
        """
        metadata = dict(context.invocation_metadata())
        feed_header = metadata.get(FEED_KEY)
        if feed_header is None:
            yield context.write, None
            return
        feed, stream_id = self._resolve(feed_header)
        stream = FeedStream(feed, stream_id, context.write)
        feed.streams[stream_id] = stream
        try:
            yield stream.send, stream if TAKES_DELTAS in metadata.items() else None
        finally:
            del feed.streams[stream_id]
            feed.put(stream_id, None)  # The status comes on the call.

    async def Follow(self, credits: AsyncIterator[feed_pb2.Credit], context: Any) -> None:  # type: ignore[override]
        feed = _Feed()
        self._feeds[feed.name] = feed
        try:
            await serve_stream(credits, feed.on_credit, feed, context)
        finally:
            del self._feeds[feed.name]

    def _resolve(self, feed_header: str) -> tuple[_Feed, int]:
        """Returns the open feed and the unused stream id in "NAME STREAM_ID", or else raises."""
        name, _, digits = feed_header.partition(" ")
        feed = self._feeds.get(name)
        is_stream_id = digits.isdecimal() and len(digits) <= _MAX_STREAM_ID_DIGITS
        if feed is None or not is_stream_id or int(digits) in feed.streams:
            raise BrokenFeedError("The gateway's feed from this router was broken.")
        return feed, int(digits)
