"""The routes of the Responses API."""

from typing import ClassVar

from fastapi import FastAPI, Request, Response

from kvrelay.errors import RequestError
from kvrelay.proto.v1.inference_pb2 import GenerateRequest, TokenizeResponse
from kvrelay.services.gateway.apis.responses import errors
from kvrelay.services.gateway.apis.responses.background import (
    BackgroundFormatter,
    BackgroundResponses,
)
from kvrelay.services.gateway.apis.responses.formatter import ResponsesFormatter
from kvrelay.services.gateway.apis.responses.history import needs_store, read_with_history
from kvrelay.services.gateway.apis.responses.requests import InputTokensRequest, ResponsesRequest
from kvrelay.services.gateway.apis.responses.store import items_json
from kvrelay.services.gateway.apis.responses.stored_routes import add_stored_routes
from kvrelay.services.gateway.apis.responses.storing import ForegroundFormatter
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.http_errors import HttpError
from kvrelay.services.gateway.protocol import HttpProtocol, Paths, RouterAccess


class ResponsesProtocol(HttpProtocol):
    paths: ClassVar[Paths] = {
        "/v1/responses": ResponsesRequest,
        "/v1/responses/input_tokens": InputTokensRequest,
    }
    error_model = errors.Error

    def add_routes(self, app: FastAPI, router: RouterAccess) -> None:
        background = BackgroundResponses(router)

        @app.post("/v1/responses")
        async def create_response(http: Request) -> Response:
            def translate(
                body: ResponsesRequest,
            ) -> tuple[GenerateRequest, ResponsesFormatter, bytes]:
                request_id = router.request_id(http, id_in_body=body.request_id)
                is_stored = body.store and router.records is not None
                if body.background and router.records is None:
                    raise needs_store("background", "background")
                if body.background and not body.store:
                    raise RequestError("background cannot go with store: false.", "background")
                request = body.to_proto()
                if not is_stored:
                    return request, ResponsesFormatter(request_id, body.reply_options()), b""
                return request, _storable_formatter(request_id, body), items_json(body.input)

            request, formatter, input_json = await read_with_history(
                http, router, ResponsesRequest, translate
            )
            if isinstance(formatter, BackgroundFormatter):
                return await background.start(http, request, formatter, input_json)
            if isinstance(formatter, ForegroundFormatter):
                await formatter.begin(router, input_json)
            try:
                return await router.generate(http, request, formatter)
            except BaseException:
                formatter.close()
                raise

        @app.post("/v1/responses/input_tokens")
        async def count_input_tokens(http: Request) -> Response:
            translate = InputTokensRequest.to_proto
            request = await read_with_history(http, router, InputTokensRequest, translate)
            return router.tokenize(http, request, _format_count)

        add_stored_routes(app, router)

    def error_body(self, error: HttpError) -> Json:
        return errors.error_body(error)


def _storable_formatter(request_id: str, body: ResponsesRequest) -> ResponsesFormatter:
    if body.background:
        return BackgroundFormatter(request_id, body.reply_options(), body.model)
    must_store = "store" in body.model_fields_set or bool(body.previous_response_id)
    return ForegroundFormatter(request_id, body.reply_options(), body.model, must_store=must_store)


def _format_count(reply: TokenizeResponse) -> Json:
    return {"object": "response.input_tokens", "input_tokens": len(reply.token_ids)}
