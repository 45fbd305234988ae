"""A chat's messages and tools, as OpenAI spells them."""

from typing import Any, Literal

from pydantic import field_validator

from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.bodies import Items, JsonObject, compact

_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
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
    unsupported_fields = {"function_call": (), "audio": ()}
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""
    name: str | None = None
    tool_calls: Items[ToolCall] = []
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
            given = call.function.arguments
            arguments = given if isinstance(given, str) else compact(given)
            message.tool_calls.add(id=call.id, name=call.function.name, arguments=arguments)


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = str(part.get("type", "text")) if isinstance(part, dict) else type(part).__name__
    if kind not in _TEXT_PARTS:
        raise ValueError(f"only text parts are supported, and this has one of type {kind[:64]!r}")
    if not isinstance(text := part.get(_TEXT_PARTS[kind]), str):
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


class Named(JsonObject):
    name: str


class NamedToolChoice(JsonObject):
    type: Literal["function"] = "function"
    function: Named


class Conversation(JsonObject):
    messages: Items[Message]
    tools: Items[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    documents: Items[dict[str, Any]] | None = None
    reasoning_effort: str | None = None

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _explain_choice(cls, choice: Any, validate: Any) -> Any:
        try:
            choice = validate(choice)
            if isinstance(choice, str) or choice.function.name:
                return choice
        except ValueError:
            pass
        raise ValueError(
            'must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
        )

    def fill(self, chat: inference_pb2.Chat) -> None:
        chat.parallel_tool_calls = self.parallel_tool_calls
        chat.continue_final_message = self.continue_final_message
        if self.add_generation_prompt is not None:
            chat.add_generation_prompt = self.add_generation_prompt
        for message in self.messages:
            message.add_to(chat)
        for function in (tool.function for tool in self.tools):
            chat.tools.add(
                name=function.name,
                description=function.description,
                parameters_json="" if function.parameters is None else compact(function.parameters),
                strict=function.strict,
            )
        if isinstance(self.tool_choice, str):
            chat.tool_choice = _TOOL_CHOICES[self.tool_choice]
        else:
            chat.tool_name = self.tool_choice.function.name
        variables: dict[str, Any] = {} if self.documents is None else {"documents": self.documents}
        if effort := self.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if variables := variables | self.chat_template_kwargs:
            chat.template_kwargs_json = compact(variables)
