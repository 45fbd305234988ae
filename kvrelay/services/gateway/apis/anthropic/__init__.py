"""Anthropic's Messages API.

This file has the routes. requests.py translates a body for the router, with the help of
messages.py, blocks.py and tools.py. formatter.py formats the reply, with the help of tool_input.py.
"""

from collections.abc import Mapping
from typing import ClassVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from kvrelay.proto.v1.inference_pb2 import GenerateRequest, TokenizeResponse
from kvrelay.services.gateway.apis.anthropic import errors, models
from kvrelay.services.gateway.apis.anthropic.formatter import MessageFormatter
from kvrelay.services.gateway.apis.anthropic.requests import CountTokensRequest, MessagesRequest
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.http_errors import HttpError
from kvrelay.services.gateway.protocol import HttpProtocol, Paths, RouterAccess


class AnthropicProtocol(HttpProtocol):
    paths: ClassVar[Paths] = {
        "/v1/messages": MessagesRequest,
        "/v1/messages/count_tokens": CountTokensRequest,
    }
    error_model = errors.AnthropicError
    key_header = "x-api-key"
    request_id_header = "request-id"

    def claims(self, path: str, headers: Mapping[bytes, bytes]) -> bool:
        has_own_header = models.VERSION_HEADER in headers or b"x-api-key" in headers
        return has_own_header and f"{models.PATH}/" in f"{path}/"

    def add_routes(self, app: FastAPI, router: RouterAccess) -> None:
        @app.post("/v1/messages")
        async def create_message(http: Request) -> Response:
            def translate(body: MessagesRequest) -> tuple[GenerateRequest, MessageFormatter]:
                formatter = MessageFormatter(
                    router.request_id(http),
                    stream=body.stream,
                    max_tokens=body.max_tokens,
                    omit_thinking=body.omits_thinking,
                )
                return body.to_proto(), formatter

            request, formatter = await router.read_body(http, MessagesRequest, translate)
            return await router.generate(http, request, formatter)

        @app.post("/v1/messages/count_tokens")
        async def count_tokens(http: Request) -> Response:
            request = await router.read_body(http, CountTokensRequest, CountTokensRequest.to_proto)
            return router.tokenize(http, request, _format_count)

        models.add_routes(app, router, self.error_response)

    def error_body(self, error: HttpError) -> Json:
        return errors.error_body(error)

    def error_response(self, error: HttpError, request_id: str | None) -> Response:
        body = self.error_body(error) | {"request_id": request_id}
        return JSONResponse(body, error.status, error.headers)


def _format_count(reply: TokenizeResponse) -> Json:
    return {"input_tokens": len(reply.token_ids)}
