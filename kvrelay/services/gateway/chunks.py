"""Writes chunks of a streamed response straight to its connection.

ASGI's `send` is a coroutine that passes through every middleware, which costs more than formatting
a token does. The headers and the end of a response still go that way.
"""

import asyncio

from starlette.types import Scope
from uvicorn.protocols.http.flow_control import FlowControl

SCOPE_KEY = "kvrelay.chunks"


class ChunkWriter:
    """Is for a response that has begun with no Content-Length, which uvicorn then sends chunked."""

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport = transport
        self._flow = flow

    def would_wait(self) -> bool:
        """Returns whether the client has left, or has too much still to read."""
        return self._flow.write_paused or self._transport.is_closing()

    def write(self, body: bytes) -> None:
        if body:  # An empty chunk would end the response.
            self._transport.write(b"%x\r\n%b\r\n" % (len(body), body))


def chunk_writer_of(scope: Scope) -> ChunkWriter:
    writer: ChunkWriter = scope[SCOPE_KEY]
    return writer
