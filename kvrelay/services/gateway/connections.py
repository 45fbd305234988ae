"""Reads HTTP connections, with the limits and deadlines that uvicorn lacks.

At any time a connection is either being served, or is waiting for its client to send or to read.
A waiting connection has a deadline, and may be closed early to make room for another.
"""

import asyncio
import select
import socket
import time
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from http.client import responses as STATUS_PHRASES
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvrelay.services.gateway import apis, chunks, uploads
from kvrelay.services.gateway.budget import ClaimState
from kvrelay.services.gateway.http_errors import HttpError, overloaded
from kvrelay.services.gateway.uploads import Upload, UploadQueue
from kvrelay.services.runtime import open_files

KEEP_ALIVE_S = 75  # Clients keep an idle connection for less than this, so they close it first.
STALLED_AFTER_S = 1.0  # A client that is this far behind may be evicted for others.
_REQUEST_DEADLINE_S = 20.0  # for the headers, and for how far a body may fall behind
_MIN_BODY_BYTES_PER_S = 8 << 10
_UNREAD_DEADLINE_S = 600.0  # By then the router has long since cancelled the request.

_MAX_HEADER_BYTES = 64 << 10
_MAX_HEADER_LINES = 256
_MAX_PIPELINED = 16

_SPARE_FILES = 32  # for connections to routers, Redis and the like
_SPARE_CONNECTIONS = 32  # for probes, and for telling clients to come back

_HEADER_READ_BYTES = 4 << 10  # Reads are small, so that little of a body is read before its turn.
_BODY_READ_BYTES = 256 << 10
_CLOSE = {"connection": "close"}


class _Reading(Enum):
    """The part of a request that is arriving."""

    NOTHING = auto()
    HEADERS = auto()
    BODY = auto()


class Connections:
    """The connections of one process, and what they share."""

    def __init__(self, upload_queue: UploadQueue) -> None:
        self.upload_queue = upload_queue
        self.open: set[Connection] = set()
        self.waiting: set[Connection] = set()  # for their clients to send or to read
        self.ran_out_of_files = False  # since the listener's last tick
        self._other_files = open_files.in_use() + _SPARE_FILES

    @property
    def capacity(self) -> int:
        """How many connections the limit on open files leaves room for."""
        return max(1, open_files.limit() - self._other_files)

    @property
    def is_serving_too_many(self) -> bool:
        """Whether so many are being served that too few files are left for probes."""
        capacity = self.capacity
        spare = min(_SPARE_CONNECTIONS, capacity // 4)
        being_served = len(self.open) - len(self.waiting)
        return being_served > capacity - spare


class Connection(HttpToolsProtocol):
    """One client's connection. The `on_` methods are callbacks of uvicorn and its HTTP parser."""

    def __init__(self, client: socket.socket, connections: Connections, **uvicorn: Any) -> None:
        super().__init__(**uvicorn)
        # Each byte of a body moves this forward, so it says how far the client has fallen behind.
        self.waiting_since_s = time.monotonic()
        self._deadline_s = _REQUEST_DEADLINE_S
        self._socket = client
        self._connections = connections
        self._reading = _Reading.NOTHING
        self._upload: Upload | None = None  # of the latest request
        self._pipelined: list[Upload] = []  # of earlier requests whose handlers have not started
        self._requests_received = 0  # in full
        self._requests_answered = 0
        self._header_bytes = 0  # since the last byte of a body, so trailers count too
        self._is_write_blocked = False
        self._is_closing = False
        connections.open.add(self)
        connections.waiting.add(self)

    @property
    def read_size_bytes(self) -> int:
        return _BODY_READ_BYTES if self._reading is _Reading.BODY else _HEADER_READ_BYTES

    @property
    def _is_read_paused(self) -> bool:
        """Whether the gateway has stopped reading, as it does while a body waits for its turn."""
        return self.flow is not None and self.flow.read_paused

    def check_deadline(self, now_s: float) -> None:
        """Closes a waiting connection that is overdue, and marks a slow upload as stalled."""
        waited_s = now_s - self.waiting_since_s
        if waited_s > self._deadline_s:
            message = f"The request did not arrive within {_REQUEST_DEADLINE_S:g} s, or too slowly."
            self._close(HttpError(408, message, headers=_CLOSE))
        is_stalled = waited_s > STALLED_AFTER_S and not self._is_read_paused
        if is_stalled and self._upload and self._upload.is_receiving:
            self._upload.claim.state = ClaimState.STALLED

    def evict(self) -> None:
        """Closes a waiting connection, unless it is the gateway that is late in reading it."""
        expects_input = not (self._is_write_blocked or self._is_closing or self._is_read_paused)
        if expects_input and self._has_unread_input():
            return
        self._close(overloaded("The gateway needed this connection for another client.", _CLOSE))

    def unregister(self) -> None:
        """Gives up the connection's place, and the memory of requests that no handler will free."""
        self._connections.open.discard(self)
        self._connections.waiting.discard(self)
        for upload in (self._upload, *self._pipelined):
            if upload and not upload.has_handler:
                upload.refuse(uploads.cut_off())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.unregister()

    def data_received(self, data: bytes) -> None:
        if self._is_closing:
            return
        # Bytes count as headers until the parser finds otherwise, and a callback resets the count.
        self._header_bytes += len(data)
        super().data_received(data)
        if self._is_closing or self._reading is _Reading.NOTHING:
            return
        if self._exceeds_header_limits(self._header_bytes):
            self._close(_headers_too_large())
        elif self._reading is _Reading.HEADERS and self._upload:
            self._upload.count(min(len(data), self._header_bytes))
            if self._upload.error:
                self._close(self._upload.error)

    def on_message_begin(self) -> None:
        if self._requests_received - self._requests_answered > _MAX_PIPELINED:
            self._is_closing = True
            self.transport.abort()
        if self._is_closing:
            return
        super().on_message_begin()
        if self._upload and not self._upload.has_handler:
            self._pipelined = [upload for upload in self._pipelined if not upload.has_handler]
            self._pipelined.append(self._upload)
        self._upload = Upload(self._connections.upload_queue)
        self._upload.claim.on_eviction = partial(self._evict_upload, self._upload)
        self.scope[uploads.SCOPE_KEY] = self._upload  # type: ignore[literal-required]
        chunk_writer = chunks.ChunkWriter(self.transport, self.flow)
        self.scope[chunks.SCOPE_KEY] = chunk_writer  # type: ignore[literal-required]
        self._reading = _Reading.HEADERS
        # The first request's deadline runs from when the connection was accepted.
        self._update_waiting(restart_clock=self._requests_answered > 0)

    def on_headers_complete(self) -> None:
        if self._is_closing:
            return
        size_bytes = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if self._exceeds_header_limits(size_bytes):
            self._close(_headers_too_large())
            return
        super().on_headers_complete()
        self._reading = _Reading.BODY
        self._header_bytes = 0
        upload = self._upload
        assert upload is not None
        # The headers stay in memory while the body arrives, so the rest of them is counted too.
        upload.count(max(0, size_bytes - upload.claim.size_bytes))
        upload.content_length = int(dict(self.headers).get(b"content-length", 0))
        if upload.must_queue:
            self.flow.pause_reading()  # uvicorn resumes when the handler receives, or has answered.

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        upload = self._upload
        if self._is_closing or upload is None or not upload.is_receiving:
            return
        now_s = time.monotonic()
        earned_s = len(body) / _MIN_BODY_BYTES_PER_S
        self.waiting_since_s = min(now_s, self.waiting_since_s + earned_s)
        if now_s - self.waiting_since_s < STALLED_AFTER_S:
            upload.claim.state = ClaimState.ACTIVE
        upload.append(body)
        if upload.error:
            self._wake_handler()

    def on_message_complete(self) -> None:
        if self._is_closing:
            return
        super().on_message_complete()
        self._reading = _Reading.NOTHING
        self._header_bytes = 0
        self._requests_received += 1
        self._update_waiting(restart_clock=True)
        if self._upload and self._connections.is_serving_too_many:
            self._connections.ran_out_of_files = True
            # Only a handler that reads its body sees this, so probes are still answered.
            self._upload.refuse(overloaded("The gateway is at its limit of open files.", _CLOSE))

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._requests_answered += 1
        self._update_waiting(restart_clock=True)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._is_write_blocked = True
        self._update_waiting(restart_clock=True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._is_write_blocked = False
        self._update_waiting(restart_clock=True)

    def _update_waiting(self, *, restart_clock: bool) -> None:
        """Works out whether the connection waits for its client, and how long it may wait."""
        if restart_clock:
            self.waiting_since_s = time.monotonic()
        owes_response = self._requests_received > self._requests_answered
        is_being_served = owes_response and not self._is_write_blocked
        if is_being_served or self not in self._connections.open:
            self._connections.waiting.discard(self)
            return
        self._connections.waiting.add(self)
        if self._is_write_blocked:
            self._deadline_s = _UNREAD_DEADLINE_S
        elif self._reading is _Reading.NOTHING:
            self._deadline_s = KEEP_ALIVE_S
        else:
            self._deadline_s = _REQUEST_DEADLINE_S

    def _exceeds_header_limits(self, size_bytes: int) -> bool:
        return size_bytes > _MAX_HEADER_BYTES or len(self.headers) > _MAX_HEADER_LINES

    def _has_unread_input(self) -> bool:
        poll = select.poll()
        with suppress(ValueError):  # The socket has just been closed.
            poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def _evict_upload(self, upload: Upload) -> None:
        upload.refuse(uploads.buffer_full())
        if upload is not self._upload:
            return  # It is pipelined, and its handler will find the error.
        if self._reading is _Reading.HEADERS:
            self._close(uploads.buffer_full())
        else:
            self._wake_handler()

    def _wake_handler(self) -> None:
        """Makes the handler's `receive` return, so that it sees that its upload was refused."""
        super().on_body(b"")

    def _close(self, error: HttpError) -> None:
        """Closes the connection, and sends the error if the client is due a response of its own."""
        was_closing = self._is_closing
        self._is_closing = True
        # If the connection is still open after this, `check_deadline` comes back and aborts it.
        self.waiting_since_s = time.monotonic()
        self._deadline_s = STALLED_AFTER_S

        transport: asyncio.Transport | None = self.transport
        is_idle = self._requests_answered > 0 and self._reading is _Reading.NOTHING
        is_mid_response = self._requests_received != self._requests_answered
        if transport is None:  # The TLS handshake has not finished.
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
        elif was_closing or transport.is_closing() or transport.get_write_buffer_size():
            transport.abort()
        elif is_idle or is_mid_response:
            transport.close()
        elif self._reading is _Reading.BODY and self._upload:  # The handler sends the error.
            self._upload.refuse(error)
            self._wake_handler()
        else:
            transport.write(self._raw_response(error))
            transport.close()

    def _raw_response(self, error: HttpError) -> bytes:
        """Returns the response to a request that never reached the application."""
        url = self.url if self._reading is _Reading.HEADERS else b""
        path = url.partition(b"?")[0].decode("latin-1")
        response = apis.error_response(path, error)
        status = response.status_code
        lines = [f"HTTP/1.1 {status} {STATUS_PHRASES.get(status, '')}"]
        lines += [f"{name}: {value}" for name, value in {**response.headers, **_CLOSE}.items()]
        head = "\r\n".join(lines) + "\r\n\r\n"
        return head.encode() + bytes(response.body)


class SizedReads(asyncio.BufferedProtocol):
    """Lets a connection say how much to read. A plain protocol gets whatever has arrived."""

    # All connections share this, because it is filled and copied with no other work in between.
    _buffer = memoryview(bytearray(_BODY_READ_BYTES))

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
    limits = f"{_MAX_HEADER_BYTES >> 10} KiB or {_MAX_HEADER_LINES} lines"
    return HttpError(431, f"The headers have more than {limits}.", headers=_CLOSE)
