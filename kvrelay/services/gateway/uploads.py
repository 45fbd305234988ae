"""Holds a request's bytes, from their arrival until the router has them."""

import asyncio
import heapq
import itertools
from typing import NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.services.gateway.budget import SMALL_BYTES, ClaimState, MemoryBudget, MemoryClaim
from kvrelay.services.gateway.http_errors import HttpError, overloaded

MAX_BODY_BYTES = 16 << 20
SCOPE_KEY = "kvrelay.upload"
# A larger body would hold up the queue. It is read at once, and is evicted if it does not fit.
_MAX_QUEUED_BODY_BYTES = 4 << 20
_MAX_QUEUE_WAIT_S = 10.0  # After this, a body is read even though its turn has not come.
_TURN_S = 1.0  # After this, the next body is read even though this one is not complete.


class _QueuedBody(NamedTuple):
    size_bytes: int
    arrival: int  # This orders bodies of one size.
    turn: asyncio.Future[None]


class UploadQueue:
    """The memory for requests that are arriving, and the queue for it.

    A burst of long prompts may be many times the size of that memory. So their bodies are read in
    turns, the shortest first, and wait in their sockets meanwhile. That is better than reading
    them all and refusing most.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.budget = MemoryBudget(capacity_bytes)
        self._unreserved_bytes = capacity_bytes // 2  # The rest is for bodies that do not queue.
        self._queue: list[_QueuedBody] = []  # a heap
        self._arrivals = itertools.count()

    def reserve(self, size_bytes: int) -> asyncio.Future[None]:
        """Returns a future that is done at the body's turn. Cancelling it leaves the queue."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._queue, _QueuedBody(size_bytes, next(self._arrivals), turn))
        self._start_turns()
        return turn

    def unreserve(self, size_bytes: int) -> None:
        self._unreserved_bytes += size_bytes
        self._start_turns()

    def _start_turns(self) -> None:
        while self._queue and self._queue[0].size_bytes <= self._unreserved_bytes:
            body = heapq.heappop(self._queue)
            if not body.turn.cancelled():
                self._unreserved_bytes -= body.size_bytes
                body.turn.set_result(None)


class Upload:
    """The headers and the body of one request, counted against the budget.

    The connection fills it directly. If the bytes went through ASGI's `receive`, each of a thousand
    connections could buffer a socket's worth before any of it was counted.
    """

    def __init__(self, upload_queue: UploadQueue) -> None:
        self.claim = MemoryClaim(upload_queue.budget)
        self.content_length = 0
        self.error: HttpError | None = None  # why the request was refused
        self.has_handler = False  # Until it has, the connection must release it.
        self._body: bytearray | None = bytearray()  # None once it is refused, taken or released
        self._upload_queue = upload_queue
        self._turn: asyncio.Future[None] | None = None

    @property
    def must_queue(self) -> bool:
        return SMALL_BYTES < self.content_length <= _MAX_QUEUED_BODY_BYTES

    @property
    def is_receiving(self) -> bool:
        return self._body is not None

    def count(self, size_bytes: int) -> None:
        """Counts more bytes against the budget, and refuses the request if they do not fit."""
        if self.is_receiving and not self.claim.grow(size_bytes):
            self.refuse(buffer_full())

    def append(self, chunk: bytes) -> None:
        if self._body is not None and len(self._body) + len(chunk) > MAX_BODY_BYTES:
            self.refuse(_too_large())
        self.count(len(chunk))
        if self._body is not None:
            self._body += chunk

    def refuse(self, error: HttpError) -> None:
        """Drops what has arrived, and makes `take_body` raise. It is too late after `take_body`."""
        if self.is_receiving:
            self.error = error
            self.release()

    async def take_body(self, receive: Receive) -> bytearray:
        """Waits for the whole body, and returns it. It stays counted until `release`."""
        if self.content_length > MAX_BODY_BYTES:
            self.refuse(_too_large())
        if self.must_queue and not self.error:
            await self._receive_in_turn(receive)
        else:
            await self._receive(receive)
        if self.error:
            # The traceback of the stored error would refer back to this object, in a cycle.
            raise self.error.copy()
        body = self._body
        assert body is not None
        self._body = None
        self.claim.state = ClaimState.PROTECTED
        return body

    def release(self) -> None:
        self._body = None
        self.claim.release()
        self.claim.on_eviction = None
        self._end_turn()

    async def _receive_in_turn(self, receive: Receive) -> None:
        self._turn = self._upload_queue.reserve(self.content_length)
        if not self._turn.done():
            await asyncio.wait([self._turn], timeout=_MAX_QUEUE_WAIT_S)
        turn_timer = asyncio.get_running_loop().call_later(_TURN_S, self._end_turn)
        await self._receive(receive)
        turn_timer.cancel()

    async def _receive(self, receive: Receive) -> None:
        """Lets the connection read until the body ends. ASGI's messages carry none of its bytes."""
        while not self.error:
            message = await receive()
            if message["type"] != "http.request":
                self.refuse(cut_off())
            elif not message["more_body"]:
                return

    def _end_turn(self) -> None:
        turn = self._turn
        self._turn = None
        if turn is None:
            return
        if turn.done():
            self._upload_queue.unreserve(self.content_length)
        else:
            turn.cancel()


def upload_of(scope: Scope) -> Upload:
    upload: Upload = scope[SCOPE_KEY]
    return upload


def releasing_uploads(app: ASGIApp) -> ASGIApp:
    """Wraps the whole application, so that a request's memory is freed however it ends."""

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        upload = upload_of(scope)
        upload.has_handler = True
        try:
            await app(scope, receive, send)
        finally:
            upload.release()

    return handle


def cut_off() -> HttpError:
    return HttpError(400, "The body was cut off.")


def buffer_full() -> HttpError:
    return overloaded("Too many large requests are arriving at once (--body-buffer-mib).")


def _too_large() -> HttpError:
    return HttpError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
