"""OpenAI request bodies, and their translation for the router, which checks the ranges."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, Field, StrictInt, ValidationError, field_validator, model_validator

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2

Item = TypeVar("Item")
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenId = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)]
# pydantic would otherwise describe every bad item of a huge body, with all streams waiting.
Items = Annotated[list[Item], Field(fail_fast=True)]
_MAX_KEYS = 1024
_SAMPLING_FIELDS = set(inference_pb2.SamplingParams.DESCRIPTOR.fields_by_name) - {"logprobs"}


class _Object(BaseModel, extra="forbid"):
    # Fields that are not implemented, with the values that ask for nothing and so can be accepted.
    only: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_defaults(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        for name, value in (("the object", raw), ("logit_bias", raw.get("logit_bias"))):
            if isinstance(value, dict) and len(value) > _MAX_KEYS:
                raise ValueError(f"{name} has more than {_MAX_KEYS} entries")
        return {k: v for k, v in raw.items() if v is not None and v not in cls.only.get(k, ())}


class StreamOptions(_Object):
    only = {"continuous_usage_stats": (False,), "include_obfuscation": (False,)}
    include_usage: bool = False


class _Generation(_Object):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str = ""  # OpenAI gives it no effect on the reply either
    cache_salt: str = ""
    return_token_ids: bool = False
    max_tokens: Int64 | None = None
    min_tokens: Int64 | None = None
    temperature: float | None = None
    top_k: Int64 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[Int64, float] | None = None
    seed: Int64 | None = None
    ignore_eos: bool | None = None
    stop: Items[str] | None = None
    stop_token_ids: Items[Int64] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            raise RequestError(cls._explain(error)) from None

    @classmethod
    def _explain(cls, error: ValidationError) -> str:
        problem = error.errors(include_input=False)[0]
        field = ".".join(map(str, problem["loc"]))[:200]
        if problem["type"] == "json_invalid":
            return f"The body is not valid JSON: {problem['ctx']['error']}."
        if problem["type"] == "extra_forbidden":
            allowed = f", except as {json.dumps(cls.only[field][0])}" if field in cls.only else ""
            return f"The field {field} is not supported{allowed}."
        return f"{field or 'The body'}: {problem['msg'].removeprefix('Value error, ')}."

    def to_proto(self, request_id: str) -> inference_pb2.GenerateRequest:
        return inference_pb2.GenerateRequest(
            request_id=request_id,
            model=self.model,
            sampling=inference_pb2.SamplingParams(**self.model_dump(include=_SAMPLING_FIELDS)),
            cache_salt=self.cache_salt,
            return_prompt_token_ids=self.return_token_ids,
        )


class CompletionRequest(_Generation):
    only = {"n": (1,), "best_of": (1,), "echo": (False,), "suffix": ("",)}
    prompt: str | Items[TokenId]
    max_tokens: Int64 | None = 16
    logprobs: Int64 | None = None

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _one_prompt(cls, prompt: Any, validate: Any) -> Any:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise ValueError("a batch of prompts is not supported; send one request each")
            (prompt,) = prompt
        try:
            return validate(prompt)
        except ValidationError:
            raise ValueError("must be a string or a list of token ids") from None

    def to_proto(self, request_id: str) -> inference_pb2.GenerateRequest:
        request = super().to_proto(request_id)
        if isinstance(self.prompt, str):
            request.text = self.prompt
        else:
            request.token_ids.CopyFrom(inference_pb2.TokenIds(ids=self.prompt))
        if self.logprobs is not None:
            request.sampling.logprobs = self.logprobs
        return request


class Message(_Object):
    only = {"tool_calls": ([],), "annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
                raise ValueError('only text parts are supported: {"type": "text", "text": "..."}')
        return "\n".join(part["text"] for part in content)


class ChatRequest(_Generation):
    only = {
        "n": (1,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "store": (False,),
    }
    messages: Items[Message]
    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0

    def to_proto(self, request_id: str) -> inference_pb2.GenerateRequest:
        request = super().to_proto(request_id)
        request.chat.SetInParent()
        for message in self.messages:
            # `developer` is OpenAI's newer name for the role that templates know as `system`.
            role = "system" if message.role == "developer" else message.role
            request.chat.messages.add(role=role, content=message.content, name=message.name)
        if self.max_completion_tokens is not None:
            request.sampling.max_tokens = self.max_completion_tokens
        if self.logprobs:
            request.sampling.logprobs = self.top_logprobs
        elif self.top_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        return request
