"""A chat's messages and tools, in OpenAI's form."""

from contextlib import suppress
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator

from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.bodies import Items, JsonObject, UnsupportedFields, compact_json

# Each type of content part that holds text, with the field that holds it.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MAX_QUOTED_TYPE_CHARS = 64
_TOOL_CHOICES = {
    "none": inference_pb2.TOOL_CHOICE_NONE,
    "auto": inference_pb2.TOOL_CHOICE_AUTO,
    "required": inference_pb2.TOOL_CHOICE_REQUIRED,
}


class CalledFunction(JsonObject):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(JsonObject):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class TextPart(JsonObject):
    type: Literal["text"] = "text"
    text: str


class Message(JsonObject):
    unsupported_fields: ClassVar[UnsupportedFields] = {"function_call": (), "audio": ()}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""
    name: str | None = None
    tool_calls: Items[ToolCall] = Field(default=[])
    tool_call_id: str = ""
    reasoning: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    def add_to(self, chat: inference_pb2.Chat) -> None:
        message = chat.messages.add(
            role="tool" if self.role == "function" else self.role,
            content=self.content,
            name=self.name,
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning_content if self.reasoning is None else self.reasoning,
        )
        for call in self.tool_calls:
            arguments = call.function.arguments
            if not isinstance(arguments, str):
                arguments = compact_json(arguments)
            message.tool_calls.add(id=call.id, name=call.function.name, arguments=arguments)


def _text_of(part: Any) -> str:
    """Returns the text of one part of a message's content."""
    if isinstance(part, str):
        return part
    part_type = str(part.get("type", "text")) if isinstance(part, dict) else type(part).__name__
    if part_type not in _TEXT_FIELDS:
        quoted = part_type[:_MAX_QUOTED_TYPE_CHARS]
        raise ValueError(f"only text parts are supported, and this has one of type {quoted!r}")
    text = part.get(_TEXT_FIELDS[part_type])
    if not isinstance(text, str):
        raise ValueError('only text parts are supported: {"type": "text", "text": "..."}')
    return text


class Function(JsonObject):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(JsonObject):
    type: Literal["function"] = "function"
    function: Function

    def add_to(self, chat: inference_pb2.Chat) -> None:
        parameters = self.function.parameters
        chat.tools.add(
            name=self.function.name,
            description=self.function.description,
            parameters_json="" if parameters is None else compact_json(parameters),
            strict=self.function.strict,
        )


class Named(JsonObject):
    name: str


class NamedToolChoice(JsonObject):
    type: Literal["function"] = "function"
    function: Named


class Conversation(JsonObject):
    """The fields of a request that go into the chat template."""

    messages: Items[Message]
    tools: Items[Tool] = Field(default=[])
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: str | None = None

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _check_tool_choice(cls, raw: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Gives one message for the whole union, where pydantic would give one for each member."""
        with suppress(ValueError):
            choice = validate(raw)
            if isinstance(choice, str) or choice.function.name:
                return choice
        raise ValueError(
            'must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
        )

    @property
    def forces_tool_call(self) -> bool:
        return self.tool_choice == "required" or isinstance(self.tool_choice, NamedToolChoice)

    def fill_chat(self, chat: inference_pb2.Chat) -> None:
        """Writes into the request's own message, which saves a copy of a long chat."""
        chat.parallel_tool_calls = self.parallel_tool_calls
        chat.continue_final_message = self.continue_final_message
        if self.add_generation_prompt is not None:
            chat.add_generation_prompt = self.add_generation_prompt
        for message in self.messages:
            message.add_to(chat)
        for tool in self.tools:
            tool.add_to(chat)
        if isinstance(self.tool_choice, str):
            chat.tool_choice = _TOOL_CHOICES[self.tool_choice]
        else:
            chat.tool_name = self.tool_choice.function.name
        if variables := self._template_variables():
            chat.template_kwargs_json = compact_json(variables)

    def _template_variables(self) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if self.documents is not None:
            variables["documents"] = self.documents
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
            variables["enable_thinking"] = self.reasoning_effort != "none"
        return variables | self.chat_template_kwargs
