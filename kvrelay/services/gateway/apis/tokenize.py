"""vLLM's /tokenize and /detokenize, which borrow OpenAI's messages and errors."""

from functools import partial
from typing import ClassVar

from fastapi import FastAPI, Request, Response
from pydantic import Field

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.apis.openai import errors
from kvrelay.services.gateway.apis.openai.messages import Conversation, Message
from kvrelay.services.gateway.bodies import Items, RequestBody, TokenId, UnsupportedFields
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.http_errors import HttpError
from kvrelay.services.gateway.protocol import HttpProtocol, Paths, RouterAccess


class TokenizeRequest(Conversation, RequestBody):
    unsupported_fields: ClassVar[UnsupportedFields] = {"chat_template": ()}

    model: str = ""
    prompt: str | None = None
    messages: Items[Message] = Field(default=[])
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def to_proto(self) -> inference_pb2.TokenizeRequest:
        has_prompt = self.prompt is not None
        has_messages = bool(self.messages)
        if has_prompt == has_messages:
            raise RequestError("Give either prompt or messages.", "prompt")
        request = inference_pb2.TokenizeRequest(
            model=self.model,
            text=self.prompt or "",
            add_special_tokens=self.add_special_tokens,
            return_spellings=self.return_token_strs,
        )
        if has_messages:
            self.fill_chat(request.chat)
        return request


class DetokenizeRequest(RequestBody):
    model: str = ""
    tokens: Items[TokenId]

    def to_proto(self) -> inference_pb2.DetokenizeRequest:
        return inference_pb2.DetokenizeRequest(model=self.model, token_ids=self.tokens)


class TokenizeProtocol(HttpProtocol):
    paths: ClassVar[Paths] = {"/tokenize": TokenizeRequest, "/detokenize": DetokenizeRequest}
    error_model = errors.Error

    def add_routes(self, app: FastAPI, router: RouterAccess) -> None:
        @app.post("/tokenize")
        async def tokenize(http: Request) -> Response:
            request = await router.read_body(http, TokenizeRequest, TokenizeRequest.to_proto)
            format_reply = partial(_format_tokens, with_token_strs=request.return_spellings)
            return router.tokenize(http, request, format_reply)

        @app.post("/detokenize")
        async def detokenize(http: Request) -> Response:
            request = await router.read_body(http, DetokenizeRequest, DetokenizeRequest.to_proto)
            return router.detokenize(http, request, _format_text)

    def error_body(self, error: HttpError) -> Json:
        return errors.error_body(error)


def _format_tokens(reply: inference_pb2.TokenizeResponse, *, with_token_strs: bool) -> Json:
    return {
        "count": len(reply.token_ids),
        "max_model_len": reply.max_model_len,
        "tokens": iter(reply.token_ids),
        "token_strs": iter(reply.spellings) if with_token_strs else None,
    }


def _format_text(reply: inference_pb2.DetokenizeResponse) -> Json:
    return {"prompt": reply.text}
