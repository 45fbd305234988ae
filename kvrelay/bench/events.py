"""Posts a request and reads its server-sent events.

The load generator often shares its cores with the server, which loses whatever is spent here on a
token. So this is a bare asyncio protocol, with no task to wake for each chunk.
"""

import asyncio
from collections.abc import Callable
from functools import cache

import httptools
import httpx

_CONNECT_TIMEOUT_S = 5.0
_SILENCE_TIMEOUT_S = 600.0
_DATA_FIELD = b"data:"
_tls_context = cache(httpx.create_ssl_context)


class _EventStream(asyncio.Protocol):
    """Parses one response. asyncio calls the first two methods, and httptools the `on_` ones."""

    def __init__(self, on_event: Callable[[bytes], None]) -> None:
        # The result is the error that ended the response, or None if it came whole.
        self.ended: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self.parser = httptools.HttpResponseParser(self)
        self.buffer = b""  # an unfinished line of the stream, or the whole body of an error
        self.read_count = 0
        self._on_event = on_event
        self._body_ends_at_close = True
        self._has_headers = False
        self._is_complete = False

    def data_received(self, data: bytes) -> None:
        self.read_count += 1
        try:
            self.parser.feed_data(data)
            if self.parser.get_status_code() == httpx.codes.OK:
                *lines, self.buffer = self.buffer.split(b"\n")
                for line in lines:
                    if line.startswith(_DATA_FIELD):
                        self._on_event(line.removeprefix(_DATA_FIELD).strip())
        except httptools.HttpParserError as error:
            self._end(ConnectionError(f"that is not HTTP ({error})"))
        except Exception as error:
            self._end(error)
        if self._is_complete:
            self._end(None)

    def connection_lost(self, error: Exception | None) -> None:
        is_expected = self._has_headers and self._body_ends_at_close
        if error is None and not is_expected:
            error = ConnectionError("it closed the connection")
        self._end(error)

    def on_header(self, name: bytes, _: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._body_ends_at_close = False

    def on_headers_complete(self) -> None:
        self._has_headers = True

    def on_body(self, body: bytes) -> None:
        self.buffer += body

    def on_message_complete(self) -> None:
        self._is_complete = True

    def _end(self, error: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)


async def post(request: httpx.Request, on_event: Callable[[bytes], None]) -> httpx.Response:
    """Calls `on_event` with each event's data. The response has a body only if it is an error."""
    url = request.url
    uses_tls = url.scheme == "https"
    message = _serialize(request)
    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
        transport, stream = await asyncio.get_running_loop().create_connection(
            lambda: _EventStream(on_event),
            host=url.host,
            port=url.port or (443 if uses_tls else 80),
            ssl=_tls_context() if uses_tls else None,
        )
    try:
        transport.write(message)
        await _wait_for_end(stream)
    finally:
        transport.close()
    if error := stream.ended.result():
        raise error
    return httpx.Response(stream.parser.get_status_code(), content=stream.buffer, request=request)


def _serialize(request: httpx.Request) -> bytes:
    headers = request.headers.copy()
    headers["accept-encoding"] = "identity"
    request_line = b"POST " + request.url.raw_path + b" HTTP/1.1"
    header_lines = [name + b": " + value for name, value in headers.raw]
    return b"\r\n".join([request_line, *header_lines, b"", request.content])


async def _wait_for_end(stream: _EventStream) -> None:
    """Detects silence by counting reads, which costs less than resetting a timer for each."""
    while not stream.ended.done():
        earlier_read_count = stream.read_count
        await asyncio.wait([stream.ended], timeout=_SILENCE_TIMEOUT_S)
        if stream.read_count == earlier_read_count and not stream.ended.done():
            raise TimeoutError(f"it sent nothing for {_SILENCE_TIMEOUT_S:g} s")
