"""The bodies of the Responses API, and their translation into a chat for the router.

Only types are checked here. The router checks ranges, for HTTP and gRPC alike.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import to_json

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.apis.openai.messages import Conversation
from kvrelay.services.gateway.apis.openai.requests import UNSUPPORTED_IN_OTHER_PROTOCOLS
from kvrelay.services.gateway.apis.openai.structured_outputs import (
    Constraint,
    StructuredOutputFields,
)
from kvrelay.services.gateway.apis.responses.input_items import (
    AdditionalToolsItem,
    InputItem,
    MessageItem,
    add_messages,
)
from kvrelay.services.gateway.apis.responses.tools import (
    AnyTool,
    HostedTool,
    Toolbox,
    ToolChoice,
    ToolIdentity,
    ToolReference,
)
from kvrelay.services.gateway.apis.sampling import SamplingFields
from kvrelay.services.gateway.bodies import Int64, Items, JsonObject, RequestBody, UnsupportedFields
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.notices import warn_once

# A response repeats these strings, and the formatter holds them until then.
_Label = Annotated[str, Field(max_length=512)]
_Includable = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",  # As in OpenAI's API, it also comes without being asked for.
    # The others add to images and to the calls of hosted tools, which no response has.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]
_Summary = Literal["auto", "concise", "detailed"]


class ReasoningOptions(JsonObject):
    unsupported_fields: ClassVar[UnsupportedFields] = {"mode": ("standard",), "experimental": ({},)}

    effort: _Label | None = None
    summary: _Summary | None = None
    generate_summary: _Summary | None = None  # the earlier name of `summary`
    context: Literal["auto", "current_turn", "all_turns"] | None = None


class TextFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    name: _Label | None = None
    description: str | None = None
    content: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None  # A schema is enforced whatever this says.

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self.content is None:
            raise ValueError('the type "json_schema" needs a "schema" beside it')
        if self.type != "json_schema" and self.content is not None:
            raise ValueError(f'it has a schema, so its type cannot be "{self.type}"')
        return self


class TextOptions(JsonObject):
    format: TextFormat = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] | None = None


@dataclass(frozen=True)
class ReplyOptions:
    """What a request's formatter needs, so that the body can be freed."""

    stream: bool
    logprobs: bool
    reasoning: bool
    reasoning_summary: bool
    tools: dict[str, ToolIdentity]  # by the name that the model knows
    # The JSON object of the request's fields that a response repeats. Parsed schemas would take
    # many times the memory.
    echoed_json: bytes


class PromptFields(RequestBody):
    """The fields that decide the prompt."""

    unsupported_fields: ClassVar[UnsupportedFields] = {
        **UNSUPPORTED_IN_OTHER_PROTOCOLS,
        "conversation": (),
        "prompt": (),
        "personality": (),
        "chat_template": (),  # A client's template would run on the server.
        "previous_input_messages": ([],),
    }
    renamed_fields: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "max_completion_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "logprobs": "include",
    }

    model: str = ""
    input: Items[InputItem] = Field(default=[])
    instructions: str | None = None
    previous_response_id: _Label | None = None
    tools: Items[AnyTool] = Field(default=[])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] = Field(default={})

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _input_as_items(cls, given: Any) -> Any:
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        if not isinstance(given, list):
            raise ValueError("must be a string or an array of items")
        return given

    @cached_property
    def _toolbox(self) -> Toolbox:
        additions = (item.tools for item in self.input if isinstance(item, AdditionalToolsItem))
        return Toolbox(tool for tools in (self.tools, *additions) for tool in tools)

    def fill_chat(self, chat: inference_pb2.Chat) -> None:
        """Goes through a chat completion's own code, so that the two prompts cannot differ."""
        if self.instructions:
            chat.messages.add(role="system", content=self.instructions)
        add_messages(self.input, chat)
        if not chat.messages:
            raise RequestError("input must not be empty.", "input")
        if self.reasoning.context == "current_turn":
            _drop_reasoning_of_earlier_turns(chat)
        tools, tool_choice = self._toolbox.choose(self.tool_choice)
        conversation = Conversation(
            messages=[],
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self._ends_unfinished and not chat.messages[-1].tool_calls,
            chat_template_kwargs=self._template_variables(),
        )
        conversation.fill_chat(chat)
        # Codex sends a level whatever the model is, so a level must not be refused.
        chat.effort_hint = self.reasoning.effort or ""

    def _template_variables(self) -> dict[str, Any]:
        if not self.reasoning.effort:
            return self.chat_template_kwargs
        return {"enable_thinking": self.reasoning.effort != "none"} | self.chat_template_kwargs

    @property
    def _ends_unfinished(self) -> bool:
        """As in vLLM, the model continues a last message that is marked as unfinished."""
        match self.input:
            case [*_, MessageItem(role="assistant", status="incomplete" | "in_progress")]:
                return True
        return False


class InputTokensRequest(PromptFields):
    def to_proto(self) -> inference_pb2.TokenizeRequest:
        request = inference_pb2.TokenizeRequest(model=self.model)
        self.fill_chat(request.chat)
        return request


class ResponsesRequest(SamplingFields, StructuredOutputFields, PromptFields):
    unsupported_fields: ClassVar[UnsupportedFields] = {
        **PromptFields.unsupported_fields,
        "context_management": ([],),
        "moderation": (),
        "enable_response_messages": (False,),
    }
    map_fields: ClassVar[tuple[str, ...]] = (*SamplingFields.map_fields, "metadata")
    # max_tool_calls limits only the calls of hosted tools.
    ignored_fields = frozenset(
        "service_tier stream_options prompt_cache_retention prompt_cache_options max_tool_calls "
        "client_metadata access_programs background_options storage_routing image".split()
    )

    stream: bool = False
    store: bool = True
    background: bool = False
    request_id: Annotated[str, Field(max_length=256)] = ""
    max_output_tokens: Int64 | None = None
    include: Items[_Includable] = Field(default=[])
    include_reasoning: bool = True
    top_logprobs: Int64 = 0
    metadata: Annotated[dict[_Label, _Label], Field(max_length=16)] = Field(default={})
    user: _Label | None = None
    safety_identifier: _Label | None = None
    prompt_cache_key: _Label | None = None

    def to_proto(self) -> inference_pb2.GenerateRequest:
        request = self.new_request(
            self.model,
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if self._wants_logprobs else None,
            structured_output=self.structured_output(forces_call=self._forces_call),
        )
        self.fill_chat(request.chat)
        request.return_parts = True
        request.drop_old_turns = self.truncation == "auto"
        if self.text.verbosity not in (None, "medium"):
            warn_once("A request has text.verbosity, which has no effect on this model.")
        return request

    def reply_options(self) -> ReplyOptions:
        echoed = self._echoed_fields()
        return ReplyOptions(
            stream=self.stream,
            logprobs=self._wants_logprobs,
            reasoning=self.include_reasoning,
            reasoning_summary=bool(self.reasoning.summary or self.reasoning.generate_summary),
            tools=self._toolbox.identities,
            echoed_json=to_json(echoed, ensure_ascii=True, inf_nan_mode="null"),
        )

    def constraints(self) -> list[Constraint]:
        constraints = super().constraints()
        text_format = self.text.format
        if text_format.type != "text":
            value = text_format.content if text_format.type == "json_schema" else True
            constraints.append(Constraint("text.format", text_format.type, value, is_for_text=True))
        return constraints

    @property
    def _forces_call(self) -> bool:
        choice = self.tool_choice
        if isinstance(choice, ToolReference):
            return True
        return (choice if isinstance(choice, str) else choice.mode) == "required"

    @property
    def _wants_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def _echoed_fields(self) -> Json:
        text = _dump(self.text)
        if self.text.format.type == "json_schema":
            text["format"].setdefault("name", "")  # The SDKs' types require a name.
        choice = self.tool_choice
        return {
            "background": self.background,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "previous_response_id": self.previous_response_id,
            "prompt_cache_key": self.prompt_cache_key,
            "reasoning": {"effort": None, "summary": None} | _dump(self.reasoning),
            "safety_identifier": self.safety_identifier,
            "service_tier": "default",
            "temperature": self.temperature,
            "text": text,
            "tool_choice": choice if isinstance(choice, str) else _dump(choice),
            # A client can see here that a hosted tool was left out.
            "tools": [_dump(tool) for tool in self.tools if not isinstance(tool, HostedTool)],
            "top_logprobs": self.top_logprobs,
            "top_p": self.top_p,
            "truncation": self.truncation,
            "user": self.user,
        }


def _dump(value: JsonObject) -> Json:
    return value.model_dump(by_alias=True, exclude_none=True)


def _drop_reasoning_of_earlier_turns(chat: inference_pb2.Chat) -> None:
    is_earlier_turn = False
    for message in reversed(chat.messages):
        is_earlier_turn = is_earlier_turn or message.role == "user"
        if is_earlier_turn:
            message.ClearField("reasoning")
