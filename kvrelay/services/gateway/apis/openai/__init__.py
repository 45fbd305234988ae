"""OpenAI's chat completions, completions and model list, with vLLM's extensions.

This file has the routes. requests.py translates a body for the router, with the help of messages.py
and structured_outputs.py. formatters.py formats the reply, with the help of logprobs.py.
"""

import time
from typing import ClassVar

from fastapi import FastAPI, Request, Response

from kvrelay.proto.v1.inference_pb2 import GenerateRequest
from kvrelay.services.gateway.apis.openai import errors
from kvrelay.services.gateway.apis.openai.formatters import (
    ChatFormatter,
    CompletionFormatter,
    OpenAiFormatter,
)
from kvrelay.services.gateway.apis.openai.requests import (
    ChatRequest,
    CompletionRequest,
    SamplingRequest,
)
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.http_errors import MAX_QUOTED_CHARS, HttpError
from kvrelay.services.gateway.protocol import HttpProtocol, Paths, RouterAccess


class OpenAiProtocol(HttpProtocol):
    paths: ClassVar[Paths] = {
        "/v1/chat/completions": ChatRequest,
        "/v1/completions": CompletionRequest,
        "/v1/models": None,
    }
    error_model = errors.Error

    def add_routes(self, app: FastAPI, router: RouterAccess) -> None:
        started_at = int(time.time())

        @app.post("/v1/chat/completions")
        async def chat_completions(http: Request) -> Response:
            return await _generate(router, http, ChatRequest, ChatFormatter)

        @app.post("/v1/completions")
        async def completions(http: Request) -> Response:
            return await _generate(router, http, CompletionRequest, CompletionFormatter)

        @app.get("/v1/models")
        async def models() -> Json:
            return {"object": "list", "data": await _model_cards(router, started_at)}

        @app.get("/v1/models/{name:path}")
        async def model(name: str) -> Json:
            for card in await _model_cards(router, started_at):
                if card["id"] == name:
                    return card
            message = f"The model {name[:MAX_QUOTED_CHARS]!r} does not exist."
            raise HttpError(404, message, code="model_not_found")

    def error_body(self, error: HttpError) -> Json:
        return errors.error_body(error)


async def _generate(
    router: RouterAccess,
    http: Request,
    body_model: type[SamplingRequest],
    formatter_class: type[OpenAiFormatter],
) -> Response:
    def translate(body: SamplingRequest) -> tuple[GenerateRequest, OpenAiFormatter]:
        request = body.to_proto()
        tokens_as_ids = body.return_tokens_as_token_ids
        if tokens_as_ids is None:
            tokens_as_ids = router.options.return_tokens_as_token_ids
        formatter = formatter_class(
            router.request_id(http, id_in_body=body.request_id),
            body.reply_options(),
            tokens_as_ids=tokens_as_ids,
        )
        return request, formatter

    request, formatter = await router.read_body(http, body_model, translate)
    return await router.generate(http, request, formatter)


async def _model_cards(router: RouterAccess, created: int) -> list[Json]:
    """Returns a card for each name under which the model is served."""
    info = await router.model_info()
    return [
        {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "kvrelay",
            "root": info.name,
            "parent": None,
            "max_model_len": info.max_model_len,
        }
        for name in (info.name, *info.aliases)
    ]
