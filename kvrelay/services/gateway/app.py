"""The HTTP routes."""

import re
import secrets
import time
from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from google.protobuf.message import Message

from kvrelay.config.api import GatewayOptions
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway import http_errors, metrics, openapi, page, uploads
from kvrelay.services.gateway.apis.openai import requests
from kvrelay.services.gateway.apis.openai.logprobs import Json
from kvrelay.services.gateway.apis.openai.responses import (
    ChatFormatter,
    CompletionFormatter,
    ResponseFormatter,
)
from kvrelay.services.gateway.bodies import RequestBody, read_body
from kvrelay.services.gateway.budget import MemoryBudget
from kvrelay.services.gateway.relay import relay
from kvrelay.services.gateway.tokenizing import Call, Tokenizing
from kvrelay.services.gateway.upstream import QUERY_TIMEOUT_S, Upstream
from kvrelay.services.gateway.writer import WrittenResponse

_TRACE_HEADERS = ("traceparent", "tracestate")
_METADATA_VALUE = re.compile(r"[ -~]{1,512}")
_BODIES: dict[str, type[RequestBody]] = {
    "/v1/chat/completions": requests.ChatRequest,
    "/v1/completions": requests.CompletionRequest,
    "/tokenize": requests.TokenizeRequest,
    "/detokenize": requests.DetokenizeRequest,
}


def create_app(upstream: Upstream, options: GatewayOptions) -> FastAPI:
    app = FastAPI(
        title="kvrelay",
        version=version("kvrelay"),
        root_path=options.root_path,
        docs_url=None,  # these pages would load scripts from other hosts
        redoc_url=None,
    )
    app.openapi = cache(lambda: openapi.document(app, _BODIES))  # type: ignore[method-assign]
    started = int(time.time())
    for kind in (*http_errors.EXPECTED, Exception):
        app.add_exception_handler(kind, _handle)

    replies = MemoryBudget(options.reply_buffer_mib << 20)
    tokenizing = Tokenizing(upstream)

    async def generate(
        http: Request,
        kind: type[requests.ChatRequest | requests.CompletionRequest],
        formatter_class: type[ResponseFormatter],
    ) -> Response:
        def translate(raw: bytearray) -> tuple[inference_pb2.GenerateRequest, ResponseFormatter]:
            body = kind.parse(raw)
            request = body.to_proto()
            own_id = not (http.scope["request_id_given"] or body.request_id)
            given_id = "" if http.scope["request_id_given"] else body.request_id
            as_ids = body.return_tokens_as_token_ids
            formatter = formatter_class(
                body.reply_options(),
                given_id or http.scope["request_id"],
                as_ids=options.return_tokens_as_token_ids if as_ids is None else as_ids,
            )
            # A client may give several requests one id, and the router needs each to have its own.
            request.request_id = (
                formatter.id if own_id else f"{formatter.id}-{secrets.token_hex(4)}"
            )
            return request, formatter

        request, formatter = await read_body(http, translate)
        given = ((name, http.headers.get(name, "")) for name in _TRACE_HEADERS)
        trace = tuple(header for header in given if _METADATA_VALUE.fullmatch(header[1]))
        upload = http.scope[uploads.SCOPE_KEY]
        pieces = (await upstream.streams()).generate(request, trace, on_sent=upload.release)
        return WrittenResponse(partial(relay, pieces, formatter), replies)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await generate(http, requests.ChatRequest, ChatFormatter)

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await generate(http, requests.CompletionRequest, CompletionFormatter)

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        def translate(raw: bytearray) -> tuple[bytes, bool]:
            body = requests.TokenizeRequest.parse(raw)
            return body.to_proto().SerializeToString(), body.return_token_strs

        request, with_spellings = await read_body(http, translate)
        call = Call("Tokenize", request, http.scope[uploads.SCOPE_KEY].release)
        return WrittenResponse(partial(tokenizing.tokenize, call, with_spellings), replies)

    @app.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        def translate(raw: bytearray) -> bytes:
            return requests.DetokenizeRequest.parse(raw).to_proto().SerializeToString()

        request = await read_body(http, translate)
        call = Call("Detokenize", request, http.scope[uploads.SCOPE_KEY].release)
        return WrittenResponse(partial(tokenizing.detokenize, call), replies)

    async def model_cards() -> list[Json]:
        info = await upstream.model_info()
        card = {"object": "model", "created": started, "owned_by": "kvrelay", "root": info.name}
        card |= {"parent": None, "max_model_len": info.max_model_len}
        return [{"id": name} | card for name in (info.name, *info.aliases)]

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": await model_cards()}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        for card in await model_cards():
            if card["id"] == name:
                return card
        raise http_errors.HttpError(
            404, f"The model {name[:200]!r} does not exist.", "model_not_found"
        )

    @app.get("/version")
    async def server_version() -> Json:
        return {"version": app.version}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "alive"}

    @app.get("/ready")
    @app.get("/ping", operation_id="ping")  # SageMaker's name, which vLLM has
    async def ready() -> Json:
        await upstream.check_serving()
        return {"status": "ready"}

    @app.get("/cluster")
    async def cluster() -> Any:
        request = inference_pb2.GetClusterInfoRequest()
        return _plain(
            await (await upstream.stub()).GetClusterInfo(request, timeout=QUERY_TIMEOUT_S)
        )

    @app.get("/metrics", response_class=PlainTextResponse)
    async def prometheus_metrics() -> Response:
        text = await metrics.collect(await upstream.channel())
        return Response(text, media_type=metrics.CONTENT_TYPE)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return page.response()

    return app


async def _handle(http: Request, error: Exception) -> Response:
    return http_errors.error_response(error)


def _plain(value: Any) -> Any:
    """Every field, with 64-bit numbers as numbers, which protobuf's own JSON makes strings."""
    if isinstance(value, Message):
        return {field.name: _plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value if isinstance(value, str | int | float) else list(map(_plain, value))
