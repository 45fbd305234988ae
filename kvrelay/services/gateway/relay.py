"""Relays one generation to one HTTP client."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Any

import grpc
from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway import failures
from kvrelay.services.gateway.responses import Json, Shape

_SSE_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]
Pieces = AsyncIterator[inference_pb2.GenerateResponse]


class Relay(Response):
    """Sends no status before the first token, so that a refusal is never a 200, and cancels the
    call the moment that the client leaves, streamed or not.
    """

    def __init__(
        self,
        call: "grpc.aio.UnaryStreamCall[Any, inference_pb2.GenerateResponse]",
        shape: Shape,
        *,
        stream: bool,
        include_usage: bool,
    ) -> None:
        super().__init__()
        self._call, self._shape = call, shape
        self._stream, self._include_usage = stream, include_usage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        relaying = asyncio.create_task(self._relay(scope, receive, send))
        leaving = asyncio.create_task(hang_up())
        try:
            await asyncio.wait([relaying, leaving], return_when=asyncio.FIRST_COMPLETED)
            if relaying.done():
                relaying.result()
        finally:
            relaying.cancel()
            leaving.cancel()
            self._call.cancel()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces = aiter(self._call)
        try:
            first = await anext(pieces)
            if self._stream:
                return await self._send_events(first, pieces, send)
            response = JSONResponse(self._shape.whole(await _gather(first, pieces)))
        except grpc.aio.AioRpcError as error:
            response = failures.error_response(error)
        return await response(scope, receive, send)

    async def _send_events(
        self, piece: inference_pb2.GenerateResponse, pieces: Pieces, send: Send
    ) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
        no_usage = {"usage": None} if self._include_usage else {}
        try:
            while not piece.finish_reason:
                body = _event(self._shape.chunk(piece) | no_usage)
                await send({"type": "http.response.body", "body": body, "more_body": True})
                piece = await anext(pieces)
            ending = _event(self._shape.chunk(piece) | no_usage)
            if self._include_usage:
                ending += _event(self._shape.usage_chunk(piece))
        except grpc.aio.AioRpcError as error:
            ending = _event(failures.describe(error)[1])
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


async def _gather(
    whole: inference_pb2.GenerateResponse, pieces: Pieces
) -> inference_pb2.GenerateResponse:
    texts = [whole.text]
    async for piece in pieces:
        texts.append(piece.text)
        whole.MergeFrom(piece)  # appends the lists, and keeps the latest usage and finish reason
    whole.text = "".join(texts)
    return whole


def _event(payload: Json) -> bytes:
    # ASCII only: some clients split lines at U+2028 and the like.
    return b"data: " + json.dumps(payload, separators=(",", ":")).encode() + b"\n\n"
