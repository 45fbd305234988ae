"""Writes a reply to one HTTP client, within the memory that all replies share."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from kvrelay.services.gateway import http_errors
from kvrelay.services.gateway.budget import Claim, ClaimState, MemoryBudget
from kvrelay.services.gateway.encoding import in_chunks

_PATIENCE_S = 5.0  # how long a reply may wait for its reader, in all, before it can be evicted

logger = logging.getLogger(__name__)


class Writer:
    def __init__(self, send: Send, budget: MemoryBudget, *, can_chunk: bool) -> None:
        self.claim = Claim(budget)
        self._can_chunk = can_chunk
        self.has_started = False
        self._send = send
        self._budget = budget

    def hold(self, size_bytes: int) -> None:
        """Counts memory that the reply takes. Raises if there is no room for it."""
        capacity_bytes = self._budget.capacity_bytes
        if self.claim.size_bytes + size_bytes > capacity_bytes:
            raise http_errors.HttpError(
                400,
                f"The reply takes more than the {capacity_bytes >> 20} MiB that the gateway can "
                "hold (--reply-buffer-mib). Stream it, or ask for less.",
            )
        if not self.claim.grow(size_bytes):
            raise _no_room()

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def write(self, body: bytes, *, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def write_parts(self, parts: Iterable[bytes]) -> None:
        """Makes the parts no faster than the client reads them, and lets other streams go on."""
        loop = asyncio.get_running_loop()
        patience_s = _PATIENCE_S
        self.claim.state = ClaimState.PROTECTED
        for chunk in in_chunks(parts):
            began_s = loop.time()
            losing_patience = loop.call_later(patience_s, self._mark_stalled)
            try:
                await self.write(chunk)
            finally:
                losing_patience.cancel()
            patience_s = max(0, patience_s - (loop.time() - began_s))
            await asyncio.sleep(0)
        self.claim.state = ClaimState.ACTIVE

    async def write_json(self, parts: Iterable[bytes], *, is_large: bool) -> None:
        """The whole response. A large one is chunked, since its length is not known yet."""
        headers = [(b"content-type", b"application/json")]
        if not is_large:
            body = b"".join(parts)
            await self.start([*headers, (b"content-length", b"%d" % len(body))])
            await self.write(body, more=False)
            return
        if not self._can_chunk:
            parts = await self._hold_whole(parts)
            headers.append((b"content-length", b"%d" % sum(map(len, parts))))
        await self.start(headers)
        await self.write_parts(parts)
        await self.write(b"", more=False)

    async def _hold_whole(self, parts: Iterable[bytes]) -> list[bytes]:
        chunks = []
        for chunk in in_chunks(parts):
            self.hold(len(chunk))
            chunks.append(chunk)
            await asyncio.sleep(0)
        return chunks

    def _mark_stalled(self) -> None:
        self.claim.state = ClaimState.STALLED


class WrittenResponse(Response):
    """Runs `produce`, and cancels it the moment that the client leaves or its memory is needed."""

    def __init__(
        self, produce: Callable[[Writer], Coroutine[Any, Any, None]], budget: MemoryBudget
    ) -> None:
        super().__init__()
        self._produce = produce
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        writer = Writer(send, self._budget, can_chunk=scope["http_version"] != "1.0")
        producing = asyncio.create_task(self._respond(writer))
        leaving = asyncio.create_task(hang_up())
        writer.claim.on_eviction = producing.cancel
        try:
            await asyncio.wait([producing, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            producing.cancel()
            leaving.cancel()
            writer.claim.release()
            writer.claim.on_eviction = None
        if not producing.done():  # the client has left
            return
        failure = producing.result()
        if failure and writer.has_started:
            logger.warning("A reply was cut off: it went unread, and others needed its memory.")
        elif failure:
            await failure(scope, receive, send)

    async def _respond(self, writer: Writer) -> Response | None:
        """Returns a failure and does not raise it, since a traceback would keep the reply alive."""
        try:
            await self._produce(writer)
        except http_errors.EXPECTED as error:
            return http_errors.error_response(error)
        except asyncio.CancelledError:  # if the client has left, nobody sees this
            return http_errors.error_response(_no_room())
        return None


def _no_room() -> http_errors.HttpError:
    return http_errors.overloaded("Too many large replies are being held (--reply-buffer-mib).")
