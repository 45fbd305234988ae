"""One HTTP connection, with the limits and deadlines that uvicorn lacks."""

import asyncio
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvrelay.services.gateway import uploads
from kvrelay.services.gateway.budget import ClaimState
from kvrelay.services.gateway.http_errors import HttpError, error_response, overloaded
from kvrelay.services.gateway.uploads import Intake, Upload
from kvrelay.services.runtime import open_files

KEEP_ALIVE_S = 75  # longer than clients keep an idle connection, so they close first
STALLED_AFTER_S = 1.0  # a client that is this far behind gives way to others
_REQUEST_DEADLINE_S = 20.0  # for the headers, and for how far a body may fall behind
_LEAST_BODY_BYTES_PER_S = 8 << 10
_UNREAD_DEADLINE_S = 600.0  # the router has long since cancelled the request
_MAX_HEADER_BYTES = 64 << 10
_MAX_HEADERS = 256
_MAX_PIPELINED = 16
_SPARE_FILES = 32  # for routers, Redis and the like
_SPARE_CONNECTIONS = 32  # for probes, and for telling clients to come back
_HEADER_READ_BYTES = 4 << 10  # so that little of a body is read before it has had its turn
_BODY_READ_BYTES = 256 << 10
_CLOSE = {"connection": "close"}


class _Reading(Enum):
    NOTHING = auto()
    HEADERS = auto()
    BODY = auto()


class Connections:
    """What the connections of one process share."""

    def __init__(self, intake: Intake) -> None:
        self.intake = intake
        self.open: set[Connection] = set()
        self.waiting: set[Connection] = set()  # for their clients, to send or to read
        self.was_full = False  # since the listener last logged it
        self._other_files = open_files.in_use() + _SPARE_FILES

    @property
    def capacity(self) -> int:
        return max(1, open_files.limit() - self._other_files)

    @property
    def serves_too_many(self) -> bool:
        capacity = self.capacity
        spare = min(_SPARE_CONNECTIONS, capacity // 4)
        return len(self.open) - len(self.waiting) > capacity - spare


class Connection(HttpToolsProtocol):
    def __init__(self, client: socket.socket, shared: Connections, **for_uvicorn: Any) -> None:
        super().__init__(**for_uvicorn)
        # A body's bytes move this forward, so it says how far the client has fallen behind.
        self.waiting_since_s = time.monotonic()
        self._deadline_s = _REQUEST_DEADLINE_S
        self._socket = client
        self._shared = shared
        self._reading = _Reading.NOTHING
        self._upload: Upload | None = None  # of the latest request
        self._pipelined: list[Upload] = []
        self._received = 0  # whole requests
        self._answered = 0
        self._header_bytes = 0  # since the last byte of a body, so trailers count too
        self._is_unread = False
        self._is_ending = False
        shared.open.add(self)
        shared.waiting.add(self)

    @property
    def read_size_bytes(self) -> int:
        return _BODY_READ_BYTES if self._reading is _Reading.BODY else _HEADER_READ_BYTES

    @property
    def _is_held_back(self) -> bool:
        """Whether its body waits for a turn."""
        return self.flow is not None and self.flow.read_paused

    def check_deadline(self, now_s: float) -> None:
        """To be called periodically while the connection is waiting."""
        waited_s = now_s - self.waiting_since_s
        if waited_s > self._deadline_s:
            message = f"The request did not arrive within {_REQUEST_DEADLINE_S:g} s, or too slowly."
            self._end(HttpError(408, message, headers=_CLOSE))
        is_stalled = waited_s > STALLED_AFTER_S and not self._is_held_back
        if is_stalled and self._upload and self._upload.is_wanted:
            self._upload.claim.state = ClaimState.STALLED

    def give_way(self) -> None:
        """Ends a waiting connection, unless it is the gateway that is late in reading it."""
        unread = select.poll()
        with suppress(ValueError):  # it has just been closed
            unread.register(self._socket, select.POLLIN)
        if self._is_unread or self._is_ending or self._is_held_back or not unread.poll(0):
            self._end(overloaded("The gateway needed this connection for another client.", _CLOSE))

    def forget(self) -> None:
        self._shared.open.discard(self)
        self._shared.waiting.discard(self)
        for upload in (self._upload, *self._pipelined):
            if upload and not upload.has_handler:
                upload.refuse(uploads.cut_off())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.forget()

    def data_received(self, data: bytes) -> None:
        if self._is_ending:
            return
        self._header_bytes += len(data)  # until the parser finds that they are more than that
        super().data_received(data)
        if self._is_ending or self._reading is _Reading.NOTHING:
            return
        if self._header_bytes > _MAX_HEADER_BYTES or len(self.headers) > _MAX_HEADERS:
            self._end(_headers_too_large())
        elif self._reading is _Reading.HEADERS and self._upload:
            self._upload.count(min(len(data), self._header_bytes))
            if self._upload.refusal:
                self._end(self._upload.refusal)

    def on_message_begin(self) -> None:
        if self._received - self._answered > _MAX_PIPELINED:
            self._is_ending = True
            self.transport.abort()
        if self._is_ending:
            return
        super().on_message_begin()
        if self._upload and not self._upload.has_handler:
            self._pipelined = [u for u in self._pipelined if not u.has_handler] + [self._upload]
        self._upload = Upload(self._shared.intake)
        self._upload.claim.on_eviction = self._evicter(self._upload)
        self.scope[uploads.SCOPE_KEY] = self._upload  # type: ignore[literal-required]
        self._reading = _Reading.HEADERS
        self._review(restart=self._answered > 0)

    def on_headers_complete(self) -> None:
        if self._is_ending:
            return
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if size > _MAX_HEADER_BYTES or len(self.headers) > _MAX_HEADERS:
            self._end(_headers_too_large())
            return
        super().on_headers_complete()
        self._reading = _Reading.BODY
        self._header_bytes = 0
        upload = self._upload
        assert upload is not None
        upload.count(max(0, size - upload.claim.size_bytes))  # headers stay while the body comes
        upload.declared_bytes = int(dict(self.headers).get(b"content-length", 0))
        if upload.needs_turn:
            self.flow.pause_reading()  # until the handler receives, or has answered

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        upload = self._upload
        if self._is_ending or not (upload and upload.is_wanted):
            return
        now_s = time.monotonic()
        earned_s = len(body) / _LEAST_BODY_BYTES_PER_S
        self.waiting_since_s = min(now_s, self.waiting_since_s + earned_s)
        if now_s - self.waiting_since_s < STALLED_AFTER_S:
            upload.claim.state = ClaimState.ACTIVE
        upload.add(body)
        if upload.refusal:
            self._wake_handler()

    def on_message_complete(self) -> None:
        if self._is_ending:
            return
        super().on_message_complete()
        self._reading = _Reading.NOTHING
        self._header_bytes = 0
        self._received += 1
        self._review(restart=True)
        if self._upload and self._shared.serves_too_many:  # only a route with a body sees this
            self._shared.was_full = True
            self._upload.refuse(overloaded("The gateway is at its limit of open files.", _CLOSE))

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._answered += 1
        self._review(restart=True)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._is_unread = True
        self._review(restart=True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._is_unread = False
        self._review(restart=True)

    def _review(self, *, restart: bool) -> None:
        """Works out whose turn it is, and how long the client may take over its own."""
        if restart:
            self.waiting_since_s = time.monotonic()
        is_serving = self._received > self._answered and not self._is_unread
        if is_serving or self not in self._shared.open:
            self._shared.waiting.discard(self)
            return
        self._shared.waiting.add(self)
        if self._is_unread:
            self._deadline_s = _UNREAD_DEADLINE_S
        elif self._reading is _Reading.NOTHING:
            self._deadline_s = KEEP_ALIVE_S
        else:
            self._deadline_s = _REQUEST_DEADLINE_S

    def _evicter(self, upload: Upload) -> Callable[[], None]:
        def evict() -> None:
            upload.refuse(uploads.no_room())
            if upload is self._upload and self._reading is _Reading.HEADERS:
                self._end(uploads.no_room())
            elif upload is self._upload:
                self._wake_handler()

        return evict

    def _wake_handler(self) -> None:
        super().on_body(b"")

    def _end(self, refusal: HttpError) -> None:
        """Tells the client why, if it awaits an answer and has had no part of one."""
        was_ending = self._is_ending
        self._is_ending = True
        self.waiting_since_s = time.monotonic()
        self._deadline_s = STALLED_AFTER_S  # and then it is ended without ceremony
        upload = self._upload
        transport: asyncio.Transport | None = self.transport
        is_idle = self._answered > 0 and self._reading is _Reading.NOTHING
        if transport is None:  # in its TLS handshake
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        elif was_ending or transport.is_closing() or transport.get_write_buffer_size():
            transport.abort()
        elif is_idle or self._received != self._answered:
            transport.close()
        elif self._reading is _Reading.BODY and upload:
            upload.refuse(refusal)
            self._wake_handler()
        else:
            transport.write(_as_bytes(refusal))
            transport.close()


class SizedReads(asyncio.BufferedProtocol):
    """Lets a connection say how much to read. A plain protocol gets whatever has arrived."""

    _buffer = memoryview(bytearray(_BODY_READ_BYTES))  # shared: it is filled and copied in one go

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[: self._connection.read_size_bytes]

    def buffer_updated(self, nbytes: int) -> None:
        self._connection.data_received(bytes(self._buffer[:nbytes]))

    def connection_made(self, transport: Any) -> None:
        self._connection.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()


def _headers_too_large() -> HttpError:
    limits = f"{_MAX_HEADER_BYTES >> 10} KiB or {_MAX_HEADERS} lines"
    return HttpError(431, f"The headers have more than {limits}.", headers=_CLOSE)


def _as_bytes(refusal: HttpError) -> bytes:
    """For a request that never reached the application."""
    response = error_response(refusal)
    status = HTTPStatus(response.status_code)
    headers = {**response.headers, **_CLOSE}
    lines = [f"HTTP/1.1 {status.value} {status.phrase}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + bytes(response.body)
