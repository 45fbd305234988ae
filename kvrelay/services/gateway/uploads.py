"""A request's bytes, from their arrival until the router has them."""

import asyncio
import heapq
import itertools

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.services.gateway.budget import SMALL_BYTES, Claim, ClaimState, MemoryBudget
from kvrelay.services.gateway.http_errors import HttpError, overloaded

MAX_BODY_BYTES = 16 << 20
SCOPE_KEY = "kvrelay.upload"
_MAX_TURN_BYTES = 4 << 20  # a larger body would hold up the line, and takes its chance at once
_TURN_S = 1.0  # after which the next body is read, even if this one has not all come
_MAX_WAIT_S = 10.0


class Intake:
    """The memory for requests that are arriving.

    A burst of long prompts may be many times its size. They take turns, the shortest first, and
    wait in their sockets meanwhile, which is better than reading them all and refusing most.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.budget = MemoryBudget(capacity_bytes)
        self._unreserved_bytes = capacity_bytes // 2
        self._line: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()

    def reserve(self, size_bytes: int) -> asyncio.Future[None]:
        """Done when it is this body's turn. Cancelling it leaves the line."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._line, (size_bytes, next(self._arrivals), turn))
        self._give_turns()
        return turn

    def give_back(self, size_bytes: int) -> None:
        self._unreserved_bytes += size_bytes
        self._give_turns()

    def _give_turns(self) -> None:
        while self._line and self._line[0][0] <= self._unreserved_bytes:
            size_bytes, _, turn = heapq.heappop(self._line)
            if not turn.cancelled():
                self._unreserved_bytes -= size_bytes
                turn.set_result(None)


class Upload:
    """The connection fills it directly. If the bytes went through the application, each of a
    thousand connections could buffer a socket's worth before any of it was counted.
    """

    def __init__(self, intake: Intake) -> None:
        self.claim = Claim(intake.budget)
        self.declared_bytes = 0  # by Content-Length
        self.refusal: HttpError | None = None
        self.has_handler = False
        self._body: bytearray | None = bytearray()  # None once no more of it is wanted
        self._intake = intake
        self._turn: asyncio.Future[None] | None = None

    @property
    def needs_turn(self) -> bool:
        return SMALL_BYTES < self.declared_bytes <= _MAX_TURN_BYTES

    @property
    def is_wanted(self) -> bool:
        return self._body is not None

    def count(self, size_bytes: int) -> None:
        if self.is_wanted and not self.claim.grow(size_bytes):
            self.refuse(no_room())

    def add(self, chunk: bytes) -> None:
        if self._body is not None and len(self._body) + len(chunk) > MAX_BODY_BYTES:
            self.refuse(too_large())
        self.count(len(chunk))
        if self._body is not None:
            self._body += chunk

    def refuse(self, refusal: HttpError) -> None:
        if self.is_wanted:
            self.refusal = refusal
            self.release()

    async def take(self, receive: Receive) -> bytearray:
        """Waits for the whole body. It stays counted until `release`."""
        if self.declared_bytes > MAX_BODY_BYTES:
            self.refuse(too_large())
        if self.needs_turn and not self.refusal:
            self._turn = self._intake.reserve(self.declared_bytes)
            if not self._turn.done():
                await asyncio.wait([self._turn], timeout=_MAX_WAIT_S)
            too_slow = asyncio.get_running_loop().call_later(_TURN_S, self._end_turn)
            await self._receive_all(receive)
            too_slow.cancel()
        else:
            await self._receive_all(receive)
        if self.refusal:
            # A new one, since an exception that this object held would tie it into a cycle.
            raise self.refusal.copy()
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

    async def _receive_all(self, receive: Receive) -> None:
        while not self.refusal:
            message = await receive()
            if message["type"] != "http.request":
                self.refuse(cut_off())
            elif not message["more_body"]:
                return

    def _end_turn(self) -> None:
        turn = self._turn
        self._turn = None
        if turn and turn.done():
            self._intake.give_back(self.declared_bytes)
        elif turn:
            turn.cancel()


def releasing_uploads(app: ASGIApp) -> ASGIApp:
    """The outermost layer, so that however a request ends, its memory is given back."""

    async def handle(scope: Scope, receive: Receive, send: Send) -> None:
        upload: Upload = scope[SCOPE_KEY]
        upload.has_handler = True
        try:
            await app(scope, receive, send)
        finally:
            upload.release()

    return handle


def too_large() -> HttpError:
    return HttpError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")


def cut_off() -> HttpError:
    return HttpError(400, "The body was cut off.")


def no_room() -> HttpError:
    return overloaded("Too many large requests are arriving at once (--body-buffer-mib).")
