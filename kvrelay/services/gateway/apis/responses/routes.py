"""The routes of the Responses API."""

from typing import ClassVar

from fastapi import FastAPI, Request, Response

from kvrelay.errors import RequestError
from kvrelay.proto.v1.inference_pb2 import GenerateRequest, TokenizeRequest, TokenizeResponse
from kvrelay.services.gateway.apis.responses import errors
from kvrelay.services.gateway.apis.responses.formatter import ResponsesFormatter
from kvrelay.services.gateway.apis.responses.requests import InputTokensRequest, ResponsesRequest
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
        @app.post("/v1/responses")
        async def create_response(http: Request) -> Response:
            def translate(body: ResponsesRequest) -> tuple[GenerateRequest, ResponsesFormatter]:
                if body.previous_response_id:
                    raise _needs_store("previous_response_id")
                if body.background:
                    raise _needs_store("background")
                request_id = router.request_id(http, id_in_body=body.request_id)
                return body.to_proto(), ResponsesFormatter(request_id, body.reply_options())

            request, formatter = await router.read_body(http, ResponsesRequest, translate)
            return await router.generate(http, request, formatter)

        @app.post("/v1/responses/input_tokens")
        async def count_input_tokens(http: Request) -> Response:
            def translate(body: InputTokensRequest) -> TokenizeRequest:
                if body.previous_response_id:
                    raise _needs_store("previous_response_id")
                return body.to_proto()

            request = await router.read_body(http, InputTokensRequest, translate)
            return router.tokenize(http, request, _format_count)

    def error_body(self, error: HttpError) -> Json:
        return errors.error_body(error)


def _needs_store(field: str) -> RequestError:
    return RequestError(f"{field} needs a server that has --response-store-ttl.", field)


def _format_count(reply: TokenizeResponse) -> Json:
    return {"object": "response.input_tokens", "input_tokens": len(reply.token_ids)}
