"""Does the work that protocols share. protocol.py documents the public methods."""

import asyncio
import re
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from fastapi import Request, Response
from pydantic_core import to_json

from kvrelay.config.api import GatewayOptions
from kvrelay.directory.records import RecordStore
from kvrelay.proto.v1.inference_pb2 import (
    DetokenizeRequest,
    DetokenizeResponse,
    GenerateRequest,
    GenerateResponse,
    ModelInfo,
    TokenizeRequest,
    TokenizeResponse,
)
from kvrelay.services.gateway import bodies, encoding
from kvrelay.services.gateway.auth import request_id_of
from kvrelay.services.gateway.budget import MemoryBudget
from kvrelay.services.gateway.detached import DetachedTasks, EventQueue
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.outgoing import Metadata, OutgoingRequest
from kvrelay.services.gateway.protocol import Body, ResponseFormatter, RouterAccess, Translated
from kvrelay.services.gateway.relay import NO_BUFFERING_HEADERS, relay
from kvrelay.services.gateway.uploads import Upload, buffer_full, upload_of
from kvrelay.services.gateway.upstream import Upstream
from kvrelay.services.gateway.writer import ReplyWriter, WrittenResponse

_TRACE_HEADERS = ("traceparent", "tracestate")
_VALID_METADATA = re.compile(r"[ -~]{1,512}")  # gRPC takes only printable ASCII.
_LARGE_TOKENIZER_REQUEST_BYTES = 64 << 10
# What a token takes in a parsed TokenizeResponse. That is more than its own size, because the
# message's arrays leave their smaller copies behind as they grow.
_BYTES_PER_TOKEN_ID = 8
_BYTES_PER_TOKEN_STRING = 40


@dataclass
class _TokenizerCall:
    """A call of Tokenize or Detokenize, whose request is freed once the router has answered."""

    method: str
    request: bytes
    upload: Upload


class GrpcRouterAccess(RouterAccess):
    def __init__(
        self, upstream: Upstream, options: GatewayOptions, records: RecordStore | None
    ) -> None:
        self.options = options
        self.records = records
        self.detached = DetachedTasks()
        self._upstream = upstream
        self.reply_budget = MemoryBudget(options.reply_buffer_mib << 20)
        self._large_tokenizer_call = asyncio.Lock()

    def request_id(self, http: Request, id_in_body: str = "") -> str:
        request_id = request_id_of(http.scope)
        if id_in_body and not request_id.is_from_client:
            return id_in_body
        return request_id.text

    async def read_body(
        self, http: Request, model: type[Body], translate: Callable[[Body], Translated]
    ) -> Translated:
        body = await upload_of(http.scope).take_body(http.receive)
        return await bodies.run_parser(lambda raw: translate(model.parse(raw)), body)

    async def generate(
        self, http: Request, request: GenerateRequest, formatter: ResponseFormatter
    ) -> Response:
        request.few_messages = not formatter.stream
        outgoing = _outgoing(http, request, formatter.reply_id)
        send = partial(relay, self._upstream, outgoing, formatter, outgoing.choice_count)
        return WrittenResponse(send, self.reply_budget)

    def generate_detached(
        self, http: Request, request: GenerateRequest, reply_id: str
    ) -> AsyncGenerator[GenerateResponse, None]:
        return self._upstream.generate(_outgoing(http, request, reply_id))

    def send_json(self, body: bytes) -> Response:
        async def send(writer: ReplyWriter) -> None:
            writer.reserve(len(body))
            await writer.write_json([body])

        return WrittenResponse(send, self.reply_budget)

    def stream_events(self, events: EventQueue) -> Response:
        content_type = (b"content-type", ResponseFormatter.stream_content_type.encode())

        async def send(writer: ReplyWriter) -> None:
            try:
                await writer.start([content_type, *NO_BUFFERING_HEADERS])
                async for chunk in events:
                    await writer.write(chunk)
                await writer.write(b"", more=False)
            finally:
                events.abandon()

        return WrittenResponse(send, self.reply_budget)

    def enlarge_body(self, http: Request, size_bytes: int) -> int:
        claim = upload_of(http.scope).claim
        if not claim.grow(size_bytes):
            raise buffer_full()
        return claim.size_bytes

    def tokenize(
        self,
        http: Request,
        request: TokenizeRequest,
        format_reply: Callable[[TokenizeResponse], Json],
    ) -> Response:
        call = _TokenizerCall("Tokenize", request.SerializeToString(), upload_of(http.scope))

        async def send(writer: ReplyWriter) -> None:
            async with self._turn_for(call):
                reply = TokenizeResponse.FromString(await self._ask_router(call))
                id_bytes = _BYTES_PER_TOKEN_ID * len(reply.token_ids)
                string_bytes = _BYTES_PER_TOKEN_STRING * len(reply.spellings)
                writer.reserve(id_bytes + string_bytes)
            await writer.write_json(encoding.in_parts(format_reply(reply)))

        return WrittenResponse(send, self.reply_budget)

    def detokenize(
        self,
        http: Request,
        request: DetokenizeRequest,
        format_reply: Callable[[DetokenizeResponse], Json],
    ) -> Response:
        call = _TokenizerCall("Detokenize", request.SerializeToString(), upload_of(http.scope))

        async def send(writer: ReplyWriter) -> None:
            async with self._turn_for(call):
                reply = DetokenizeResponse.FromString(await self._ask_router(call))
                body = to_json(format_reply(reply))
                del reply  # Only the JSON is counted, so only the JSON may stay.
                writer.reserve(len(body))
            await writer.write_json([body])

        return WrittenResponse(send, self.reply_budget)

    async def model_info(self) -> ModelInfo:
        return await self._upstream.model_info()

    def _turn_for(self, call: _TokenizerCall) -> AbstractAsyncContextManager[None]:
        """Makes large calls run one at a time, since an answer is counted only on its arrival."""
        is_large = len(call.request) > _LARGE_TOKENIZER_REQUEST_BYTES
        return self._large_tokenizer_call if is_large else nullcontext()

    async def _ask_router(self, call: _TokenizerCall) -> bytes:
        reply = await self._upstream.call_serialized(call.method, call.request)
        call.request = b""
        call.upload.release()
        return reply


def _outgoing(http: Request, request: GenerateRequest, reply_id: str) -> OutgoingRequest:
    request.request_id = _unique_id(http, reply_id)
    upload = upload_of(http.scope)
    return OutgoingRequest(request, _trace_context(http), release_memory=upload.release)


def _unique_id(http: Request, reply_id: str) -> str:
    """Returns an id for the router, which refuses duplicates. A client may reuse its own ids."""
    request_id = request_id_of(http.scope)
    is_random = not request_id.is_from_client and reply_id.endswith(request_id.text)
    return reply_id if is_random else f"{reply_id}-{secrets.token_hex(4)}"


def _trace_context(http: Request) -> Metadata:
    """Returns the client's W3C trace headers, as metadata for the router."""
    headers = [(name, http.headers.get(name, "")) for name in _TRACE_HEADERS]
    return [(name, value) for name, value in headers if _VALID_METADATA.fullmatch(value)]
