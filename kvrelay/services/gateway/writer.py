"""Writes a reply to one HTTP client, within the memory that all replies share."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.services.gateway import apis, http_errors
from kvrelay.services.gateway.auth import request_id_of
from kvrelay.services.gateway.budget import SMALL_BYTES, ClaimState, MemoryBudget, MemoryClaim
from kvrelay.services.gateway.chunks import chunk_writer_of
from kvrelay.services.gateway.encoding import in_chunks
from kvrelay.services.gateway.http_errors import HttpError

_READER_GRACE_S = 5.0  # how long a reply may wait for its reader, in all, before it can be evicted
_JSON_CONTENT_TYPE = (b"content-type", b"application/json")

logger = logging.getLogger(__name__)


class ReplyWriter:
    """Sends one successful response, and counts the memory that it holds meanwhile."""

    def __init__(self, scope: Scope, send: Send, budget: MemoryBudget) -> None:
        self.chunks = chunk_writer_of(scope)
        self.claim = MemoryClaim(budget)
        self.has_started = False
        self._send = send
        self._budget = budget
        self._can_chunk = scope["http_version"] != "1.0"

    @property
    def is_large(self) -> bool:
        return self.claim.size_bytes > SMALL_BYTES

    def reserve(self, size_bytes: int) -> None:
        """Counts more memory for the reply. Raises if there is no room for it."""
        capacity_bytes = self._budget.capacity_bytes
        if self.claim.size_bytes + size_bytes > capacity_bytes:
            raise HttpError(
                400,
                f"The reply takes more than the {capacity_bytes >> 20} MiB that the gateway can "
                "hold (--reply-buffer-mib). Stream it, or ask for less.",
            )
        if not self.claim.grow(size_bytes):
            raise _buffer_full()

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, body: bytes, *, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def write_parts(self, parts: Iterable[bytes]) -> None:
        """Takes the parts no faster than the client reads them, and lets other streams go on."""
        loop = asyncio.get_running_loop()
        grace_left_s = _READER_GRACE_S
        self.claim.state = ClaimState.PROTECTED
        for chunk in in_chunks(parts):
            began_s = loop.time()
            stall_timer = loop.call_later(grace_left_s, self._mark_stalled)
            try:
                await self.write(chunk)
            finally:
                stall_timer.cancel()
            waited_s = loop.time() - began_s
            grace_left_s = max(0, grace_left_s - waited_s)
            await asyncio.sleep(0)
        self.claim.state = ClaimState.ACTIVE

    async def write_json(self, parts: Iterable[bytes]) -> None:
        """Sends a whole response. A large one is chunked, since its length is not known yet."""
        if not self.is_large:
            body = b"".join(parts)
            await self.start([_JSON_CONTENT_TYPE, _content_length(len(body))])
            await self.write(body, more=False)
            return
        headers = [_JSON_CONTENT_TYPE]
        if not self._can_chunk:
            parts = await self._buffer_all(parts)
            headers.append(_content_length(sum(map(len, parts))))
        await self.start(headers)
        await self.write_parts(parts)
        await self.write(b"", more=False)

    async def _buffer_all(self, parts: Iterable[bytes]) -> list[bytes]:
        chunks = []
        for chunk in in_chunks(parts):
            self.reserve(len(chunk))
            chunks.append(chunk)
            await asyncio.sleep(0)
        return chunks

    def _mark_stalled(self) -> None:
        self.claim.state = ClaimState.STALLED


class WrittenResponse(Response):
    """A response that a coroutine writes.

    The coroutine is cancelled as soon as the client leaves, or its memory is needed for another
    reply. If it fails before it has written anything, the client gets the error instead.
    """

    def __init__(
        self, write: Callable[[ReplyWriter], Coroutine[Any, Any, None]], budget: MemoryBudget
    ) -> None:
        super().__init__()
        self._write = write
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = ReplyWriter(scope, send, self._budget)
        writing = asyncio.create_task(self._write_or_fail(writer, scope))
        disconnecting = asyncio.create_task(_wait_for_disconnect(receive))
        writer.claim.on_eviction = writing.cancel
        try:
            await asyncio.wait([writing, disconnecting], return_when=asyncio.FIRST_COMPLETED)
        finally:
            writing.cancel()
            disconnecting.cancel()
            writer.claim.release()
            writer.claim.on_eviction = None
        client_has_left = not writing.done()
        if client_has_left:
            return
        error_response = writing.result()
        if error_response is None:
            return
        if writer.has_started:
            logger.warning("A reply was cut off: it went unread, and others needed its memory.")
        else:
            await error_response(scope, receive, send)

    async def _write_or_fail(self, writer: ReplyWriter, scope: Scope) -> Response | None:
        """Returns a failure as a response, because a traceback would keep the reply in memory."""
        try:
            await self._write(writer)
        except http_errors.EXPECTED as error:
            return _error_response(scope, error)
        except asyncio.CancelledError:
            # The reply was evicted, or else its client has left and will not see this.
            return _error_response(scope, _buffer_full())
        return None


def _error_response(scope: Scope, error: Exception) -> Response:
    return apis.error_response(scope["path"], error, request_id_of(scope).text)


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _content_length(size_bytes: int) -> tuple[bytes, bytes]:
    return b"content-length", b"%d" % size_bytes


def _buffer_full() -> HttpError:
    return http_errors.overloaded("Too many large replies are being held (--reply-buffer-mib).")
