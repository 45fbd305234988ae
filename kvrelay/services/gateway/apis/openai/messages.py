"""A chat's messages and tools, in OpenAI's form."""

from contextlib import suppress
from typing import Any, ClassVar, Literal

from pydantic import Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.bodies import Items, JsonObject, UnsupportedFields, compact_json
from kvrelay.services.gateway.parts import BROKEN_CALL_ENDING

# Each type of content part that holds text, with the field that holds it.
_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_OTHER_NAMES_OF_TOOL_ROLE = ("function", "ipython")  # OpenAI's earlier name, and Llama's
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

    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]
    content: str = ""
    name: str | None = None
    tool_calls: Items[ToolCall] = Field(default=[])
    tool_call_id: str = ""
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_thinking_from_content(cls, raw: Any) -> Any:
        """Mistral's and Anthropic's clients send past reasoning as parts of the content."""
        if not isinstance(raw, dict) or raw.get("role") != "assistant":
            return raw
        parts = raw.get("content")
        if not isinstance(parts, list) or not any(map(_is_thinking, parts)):
            return raw
        message = raw | {"content": [part for part in parts if not _is_thinking(part)]}
        if not (raw.get("reasoning") or raw.get("reasoning_content")):
            message["reasoning"] = "\n".join(map(_thinking_of, filter(_is_thinking, parts)))
        return message

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    def add_to(self, chat: inference_pb2.Chat) -> None:
        message = chat.messages.add(
            role="tool" if self.role in _OTHER_NAMES_OF_TOOL_ROLE else self.role,
            content=self.content,
            name=self.name,
            tool_call_id=self.tool_call_id,
            reasoning=self.reasoning_content if self.reasoning is None else self.reasoning,
        )
        for call in self.tool_calls:
            arguments = past_arguments(call.function.arguments)
            message.tool_calls.add(id=call.id, name=call.function.name, arguments=arguments)


def past_arguments(arguments: str | dict[str, Any]) -> str:
    """Returns the arguments of a call that a client sends back, as the model wrote them."""
    if isinstance(arguments, str):
        return arguments.removesuffix(BROKEN_CALL_ENDING)
    return compact_json(arguments)


def _is_thinking(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _thinking_of(part: dict[str, Any]) -> str:
    thinking = part.get("thinking")
    if isinstance(thinking, list):  # Mistral's form
        return "".join(map(_text_of, thinking))
    if not isinstance(thinking, str):
        raise ValueError('a thinking part must be {"type": "thinking", "thinking": "..."}')
    return thinking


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


class AllowedTools(JsonObject):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedToolChoice]


class AllowedToolsChoice(JsonObject):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Conversation(JsonObject):
    """The fields of a request that go into the chat template."""

    messages: Items[Message]
    tools: Items[Tool] = Field(default=[])
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice = "auto"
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
            if not isinstance(choice, NamedToolChoice) or choice.function.name:
                return choice
        raise ValueError(
            'must be "none", "auto", "required", {"type": "function", "function": {"name": ...}} '
            'or {"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
        )

    @property
    def forces_tool_call(self) -> bool:
        choice = self._choice_among_allowed_tools
        return choice == "required" or isinstance(choice, NamedToolChoice)

    @property
    def _choice_among_allowed_tools(self) -> str | NamedToolChoice:
        choice = self.tool_choice
        return choice.allowed_tools.mode if isinstance(choice, AllowedToolsChoice) else choice

    def _allowed_tools(self) -> list[Tool]:
        """Only these reach the prompt, because nothing else keeps the model from the others."""
        if not isinstance(self.tool_choice, AllowedToolsChoice):
            return self.tools
        names = {tool.function.name for tool in self.tool_choice.allowed_tools.tools}
        if unknown := names - {tool.function.name for tool in self.tools}:
            message = f"allowed_tools names {min(unknown)[:100]!r}, which is not in tools."
            raise RequestError(message, "tool_choice")
        return [tool for tool in self.tools if tool.function.name in names]

    def fill_chat(self, chat: inference_pb2.Chat) -> None:
        """Writes into the request's own message, which saves a copy of a long chat."""
        chat.parallel_tool_calls = self.parallel_tool_calls
        chat.continue_final_message = self.continue_final_message
        if self.add_generation_prompt is not None:
            chat.add_generation_prompt = self.add_generation_prompt
        for message in self.messages:
            message.add_to(chat)
        for tool in self._allowed_tools():
            tool.add_to(chat)
        choice = self._choice_among_allowed_tools
        if isinstance(choice, str):
            chat.tool_choice = _TOOL_CHOICES[choice]
        else:
            chat.tool_name = choice.function.name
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
