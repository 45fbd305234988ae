"""The bodies of completions and chats, and their translation into the router's request.

Only types are checked here. The router checks ranges, for HTTP and gRPC alike.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, TypeAdapter, ValidationError, field_validator

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.apis.openai.messages import Conversation
from kvrelay.services.gateway.apis.openai.structured_outputs import StructuredOutputFields
from kvrelay.services.gateway.apis.sampling import SamplingFields
from kvrelay.services.gateway.bodies import (
    Int64,
    Items,
    JsonObject,
    RequestBody,
    TokenId,
    UnsupportedFields,
)

_PROMPTS: TypeAdapter[list[str | list[int]]] = TypeAdapter(Items[str | Items[TokenId]])

# These are vLLM's fields that no protocol implements.
_UNSUPPORTED_FIELDS: UnsupportedFields = {
    "best_of": (1,),
    "use_beam_search": (False,),
    "priority": (0,),
    "truncation_side": ("left",),
    "kv_transfer_params": (),  # It would let a client name workers' addresses.
    "prompt_embeds": (),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "thinking_token_budget": (),
}
# The other protocols take a chat completion's sampling fields, so their users will try these too.
# Each bears on the reply, and must not be ignored as an unknown field is.
UNSUPPORTED_IN_OTHER_PROTOCOLS: UnsupportedFields = {
    **_UNSUPPORTED_FIELDS,
    "n": (1,),
    "echo": (False,),
    "documents": ([],),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "add_special_tokens": (False,),
    "truncate_prompt_tokens": (),
    "prompt_logprobs": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_timeline": (False,),
}


class StreamOptions(JsonObject):
    include_usage: bool = False
    continuous_usage_stats: bool = False


@dataclass(frozen=True)
class ReplyOptions:
    """The few fields of a request that its formatter needs, so that the body can be freed."""

    stream: bool
    stream_options: StreamOptions
    n: int
    echo: bool
    logprobs: bool
    prompt_logprobs: bool
    return_timeline: bool
    return_token_ids: bool
    echoed_message: str = ""  # the final assistant message of a chat with `echo`
    include_reasoning: bool = True


class SamplingRequest(SamplingFields, StructuredOutputFields, RequestBody):
    """The fields that completions and chats share."""

    unsupported_fields: ClassVar[UnsupportedFields] = _UNSUPPORTED_FIELDS
    ignored_fields = frozenset(
        "user metadata store service_tier safety_identifier prompt_cache_key prediction "
        "prompt_cache_retention length_penalty spaces_between_special_tokens stream_interval "
        "guided_decoding_backend session_id".split()
    )

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: Annotated[str, Field(max_length=256)] = ""
    echo: bool = False
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Int64 | None = None
    return_token_ids: bool = False
    return_timeline: bool = False
    return_tokens_as_token_ids: bool | None = None
    n: Int64 = 1
    max_tokens: Int64 | None = None
    prompt_logprobs: Int64 | None = None

    @property
    def forces_tool_call(self) -> bool:
        """A chat's `Conversation` overrides this."""
        return False

    @abstractmethod
    def reply_options(self) -> ReplyOptions: ...

    def _shared_reply_options(self, *, logprobs: bool) -> ReplyOptions:
        return ReplyOptions(
            stream=self.stream,
            stream_options=self.stream_options,
            n=self.n,
            echo=self.echo,
            logprobs=logprobs,
            prompt_logprobs=self.prompt_logprobs is not None,
            return_timeline=self.return_timeline,
            return_token_ids=self.return_token_ids,
        )

    def to_proto(self) -> inference_pb2.GenerateRequest:
        if self.stream_options.model_fields_set and not self.stream:
            raise RequestError("stream_options needs stream to be true.", "stream_options")
        request = self.new_request(
            self.model,
            n=self.n,
            max_tokens=self.max_tokens,
            prompt_logprobs=self.prompt_logprobs,
            structured_output=self.structured_output(forces_call=self.forces_tool_call),
        )
        request.return_prompt_token_ids = self.return_token_ids
        request.return_timeline = self.return_timeline
        if self.add_special_tokens is not None:
            request.add_special_tokens = self.add_special_tokens
        if self.truncate_prompt_tokens is not None:
            request.truncate_prompt_tokens = self.truncate_prompt_tokens
        return request


class CompletionRequest(SamplingRequest):
    unsupported_fields: ClassVar[UnsupportedFields] = {
        **SamplingRequest.unsupported_fields,
        "suffix": ("",),
    }

    prompt: list[str | list[int]]
    max_tokens: Int64 | None = 16
    logprobs: Int64 | None = None

    @field_validator(
        "prompt", mode="plain", json_schema_input_type=str | list[str] | list[int] | list[list[int]]
    )
    @classmethod
    def _prompt_as_batch(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        try:
            return _PROMPTS.validate_python(prompt if is_batch else [prompt], strict=True)
        except ValidationError:
            raise ValueError("must be a string, a list of token ids, or a list of those") from None

    def reply_options(self) -> ReplyOptions:
        return self._shared_reply_options(logprobs=self.logprobs is not None)

    def to_proto(self) -> inference_pb2.GenerateRequest:
        request = super().to_proto()
        request.echo = self.echo
        for prompt in self.prompt:
            if isinstance(prompt, str):
                request.prompts.prompts.add(text=prompt)
            else:
                request.prompts.prompts.add(token_ids=inference_pb2.TokenIds(ids=prompt))
        if self.logprobs is not None:
            request.sampling.logprobs = self.logprobs
            if self.echo:
                request.sampling.prompt_logprobs = max(self.logprobs, self.prompt_logprobs or 0)
        return request


class ChatRequest(Conversation, SamplingRequest):
    unsupported_fields: ClassVar[UnsupportedFields] = {
        **SamplingRequest.unsupported_fields,
        "chat_template": (),  # A client's template would run on the server.
        "functions": ([],),
        "function_call": ("none",),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
    }

    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Int64 = 0
    include_reasoning: bool = True

    def reply_options(self) -> ReplyOptions:
        ends_with_assistant = bool(self.messages) and self.messages[-1].role == "assistant"
        return replace(
            self._shared_reply_options(logprobs=self.logprobs),
            echoed_message=self.messages[-1].content if self.echo and ends_with_assistant else "",
            include_reasoning=self.include_reasoning,
        )

    def to_proto(self) -> inference_pb2.GenerateRequest:
        request = super().to_proto()
        self.fill_chat(request.chat)
        request.return_parts = True
        if self.max_completion_tokens is not None:
            request.sampling.max_tokens = self.max_completion_tokens
        if self.logprobs:
            request.sampling.logprobs = self.top_logprobs
        elif self.top_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return request
