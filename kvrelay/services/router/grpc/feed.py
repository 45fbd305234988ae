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
from kvrelay.services.runtime.streams import FEED_KEY, FEED_WINDOW, serve_stream

# Credit counts entries and not bytes. So a larger output goes on its own call, where gRPC's flow
# control bounds the memory.
_MAX_ENTRY_BYTES = 4 << 10
_MAX_BATCH_ENTRIES = 1024
_MAX_STREAM_ID_DIGITS = 18  # Any such number fits in 64 bits.


class _Feed:
    """One gateway's feed. The entries that come while a batch is being sent form the next one."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(16)
        self.streams: dict[int, _Stream] = {}
        self._unsent = [feed_pb2.Batch(name=self.name)]
        self._has_unsent = asyncio.Event()
        self._has_unsent.set()

    def put(self, stream_id: int, output: GenerateResponse | None) -> None:
        """Queues an entry. With no output, it tells the gateway to read the stream's own call."""
        if not self._unsent or len(self._unsent[-1].entries) == _MAX_BATCH_ENTRIES:
            self._unsent.append(feed_pb2.Batch())
        self._unsent[-1].entries.add(stream_id=stream_id, output=output)
        self._has_unsent.set()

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
                yield batch


class _Stream:
    """The outputs of one Generate call that has joined a feed."""

    def __init__(self, feed: _Feed, stream_id: int, write_to_call: Send) -> None:
        self._feed = feed
        self._id = stream_id
        self._write_to_call = write_to_call
        self._has_begun = False
        self._credit = FEED_WINDOW
        self._got_credit = asyncio.Event()

    def add_credit(self, entries: int) -> None:
        self._credit += entries
        self._got_credit.set()

    async def send(self, output: GenerateResponse) -> None:
        if not self._has_begun:
            # The gateway reads the call first, since that is where a refusal would come.
            self._has_begun = True
            await self._write_to_call(output)
            return
        while self._credit <= 0:
            self._got_credit.clear()
            await self._got_credit.wait()
        self._credit -= 1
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
    def sender(self, context: Any) -> Iterator[Send]:
        """Yields what sends a Generate call's outputs: the feed that it names, or else the call."""
        feed_header = dict(context.invocation_metadata()).get(FEED_KEY)
        if feed_header is None:
            yield context.write
            return
        feed, stream_id = self._resolve(feed_header)
        stream = _Stream(feed, stream_id, context.write)
        feed.streams[stream_id] = stream
        try:
            yield stream.send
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
