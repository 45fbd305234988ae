"""Sends many streams' pieces to a gateway together. proto/v1/feed.proto has the protocol."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from kvrelay.errors import UnavailableError
from kvrelay.proto.v1 import feed_pb2, feed_pb2_grpc
from kvrelay.services.router.grpc.readers import Response, Send
from kvrelay.services.runtime.streams import FEED_KEY, FEED_WINDOW, converse

_SMALL_BYTES = 4 << 10
_BATCH_ENTRIES = 1024


class _Feed:
    def __init__(self) -> None:
        self.name = secrets.token_hex(16)
        self.streams: dict[int, _Stream] = {}
        self._batches = [feed_pb2.Batch(name=self.name)]
        self._due = asyncio.Event()
        self._due.set()

    def put(self, stream: int, piece: Response | None) -> None:
        if not self._batches or len(self._batches[-1].entries) == _BATCH_ENTRIES:
            self._batches.append(feed_pb2.Batch())
        self._batches[-1].entries.add(stream=stream, piece=piece)
        self._due.set()

    def taken(self, message: feed_pb2.Taken) -> None:
        if stream := self.streams.get(message.stream):
            stream.credit += message.entries
            stream.has_credit.set()

    async def __aiter__(self) -> AsyncIterator[feed_pb2.Batch]:
        while await self._due.wait():
            self._due.clear()
            batches, self._batches = self._batches, []
            for batch in batches:
                yield batch


class _Stream:
    def __init__(self, feed: _Feed, number: int, write: Send) -> None:
        self.credit, self.has_credit = FEED_WINDOW, asyncio.Event()
        self._feed, self._number, self._write = feed, number, write
        self._sent = itertools.count()

    async def send(self, piece: Response) -> None:
        if not next(self._sent):
            return await self._write(piece)
        while self.credit <= 0:
            self.has_credit.clear()
            await self.has_credit.wait()
        self.credit -= 1
        small = piece.ByteSize() <= _SMALL_BYTES
        self._feed.put(self._number, piece if small else None)
        return None if small else await self._write(piece)


class FeedService(feed_pb2_grpc.FeedServicer):
    def __init__(self) -> None:
        self._feeds: dict[str, _Feed] = {}

    @contextmanager
    def sender(self, context: Any) -> Iterator[Send]:
        """For a Generate call: through the feed that it names, or else on the call itself."""
        named = next((v for key, v in context.invocation_metadata() if key == FEED_KEY), None)
        if named is None:
            yield context.write
            return
        name, _, digits = named.partition(" ")
        feed = self._feeds.get(name)
        number = int(digits) if digits.isdecimal() and len(digits) < 19 else None
        if feed is None or number is None or number in feed.streams:
            raise UnavailableError("The gateway's link to this router was broken.")
        feed.streams[number] = stream = _Stream(feed, number, context.write)
        try:
            yield stream.send
        finally:
            del feed.streams[number]
            feed.put(number, None)

    async def Follow(self, incoming: AsyncIterator[feed_pb2.Taken], context: Any) -> None:  # type: ignore[override]
        feed = _Feed()
        self._feeds[feed.name] = feed
        try:
            await converse(incoming, feed.taken, feed, context)
        finally:
            del self._feeds[feed.name]
