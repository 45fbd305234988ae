"""The items of a request's `input`, and the chat messages that they become."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.apis import carried_reasoning
from kvrelay.services.gateway.apis.openai.messages import past_arguments
from kvrelay.services.gateway.apis.responses import custom_input
from kvrelay.services.gateway.apis.responses.tools import AnyTool, NamespaceName, function_name
from kvrelay.services.gateway.bodies import Items, JsonObject
from kvrelay.services.gateway.notices import left_out_of_result

# Each type of content part that holds text, with the field that holds it.
_TEXT_FIELDS = {
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "text": "text",
    "refusal": "refusal",
}
_MEDIA_TYPES = ("input_image", "input_file")
_MAX_QUOTED_TYPE_CHARS = 64


class InputTextPart(JsonObject):
    """This only describes a part in the OpenAPI document. `_text_of` reads the parts."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


def _join_parts(content: Any) -> Any:
    """Joins the parts as a chat completion does."""
    return "\n".join(map(_text_of, content)) if isinstance(content, list) else content


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    part_type = part.get("type", "text") if isinstance(part, dict) else None
    if not isinstance(part_type, str):
        raise ValueError('a part must be like {"type": "input_text", "text": "..."}')
    if part_type not in _TEXT_FIELDS:
        raise ValueError(
            "only text is supported, without images, files or audio, and this has a part of type "
            f"{part_type[:_MAX_QUOTED_TYPE_CHARS]!r}"
        )
    text = part.get(_TEXT_FIELDS[part_type])
    if not isinstance(text, str):
        raise ValueError(f"a part of type {part_type} needs a string in {_TEXT_FIELDS[part_type]}")
    return text


def _with_notes_for_media(output: Any) -> Any:
    """A client sends a tool's image again in every turn, so a refusal would end its session."""

    def readable(part: Any) -> Any:
        is_media = isinstance(part, dict) and part.get("type") in _MEDIA_TYPES
        return left_out_of_result(part["type"].removeprefix("input_")) if is_media else part

    return list(map(readable, output)) if isinstance(output, list) else output


def _check_encrypted_content(content: str) -> str:
    carried_reasoning.decode(content)
    return content


Text = Annotated[
    str, BeforeValidator(_join_parts, json_schema_input_type=str | list[InputTextPart])
]
ToolOutput = Annotated[
    Text, BeforeValidator(_with_notes_for_media, json_schema_input_type=str | list[InputTextPart])
]


class MessageItem(JsonObject):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text
    status: str | None = None


class ReasoningItem(JsonObject):
    type: Literal["reasoning"]
    content: Text = ""
    encrypted_content: Annotated[str, AfterValidator(_check_encrypted_content)] = ""
    summary: Text = ""

    @property
    def text(self) -> str:
        """Clients differ in which of the three fields they keep."""
        return self.content or carried_reasoning.decode(self.encrypted_content) or self.summary


class FunctionCallItem(JsonObject):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: NamespaceName | None = None
    arguments: str | dict[str, Any] = ""

    @property
    def arguments_json(self) -> str:
        return past_arguments(self.arguments)


class CustomToolCallItem(JsonObject):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: NamespaceName | None = None
    input: str
    status: str | None = None

    @property
    def arguments_json(self) -> str:
        # The input of a broken call is the model's arguments, as far as they came.
        return self.input if self.status == "incomplete" else custom_input.as_arguments(self.input)


class CallOutputItem(JsonObject):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: ToolOutput


class AdditionalToolsItem(JsonObject):
    type: Literal["additional_tools"]
    tools: Items[AnyTool]


class ItemReference(JsonObject):
    type: Literal["item_reference"] = "item_reference"
    id: str


_ITEM_MODELS: dict[str, type[JsonObject]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call": CustomToolCallItem,
    "custom_tool_call_output": CallOutputItem,
    "additional_tools": AdditionalToolsItem,
    "item_reference": ItemReference,
}


def _parse_item(raw: Any) -> Any:
    """Picks the item's model. A union would put a member's name into each error's field."""
    if isinstance(raw, JsonObject):
        return raw
    if not isinstance(raw, dict):
        raise ValueError("an item must be an object")
    if raw.get("tool_calls"):
        raise ValueError("a message has no tool_calls here; each call is a function_call item")
    item_type = raw.get("type")
    if item_type is None:
        is_reference = "id" in raw and "role" not in raw and "content" not in raw
        item_type = "item_reference" if is_reference else "message"
    if not isinstance(item_type, str):
        raise ValueError("an item's type must be a string")
    if item_type not in _ITEM_MODELS:
        raise ValueError(f"items of type {item_type[:_MAX_QUOTED_TYPE_CHARS]!r} are not supported")
    return _ITEM_MODELS[item_type].model_validate(raw)


InputItem = Annotated[
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomToolCallItem
    | CallOutputItem
    | AdditionalToolsItem
    | ItemReference,
    BeforeValidator(_parse_item),
]


@dataclass
class _AssistantTurn:
    """The items of one reply, which are one message in a chat."""

    reasonings: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[FunctionCallItem | CustomToolCallItem] = field(default_factory=list)

    def move_to(self, chat: inference_pb2.Chat) -> None:
        """Adds the message, if the turn has any items, and leaves the turn empty."""
        if not (self.reasonings or self.texts or self.calls):
            return
        message = chat.messages.add(
            role="assistant",
            content="".join(self.texts),
            reasoning="".join(self.reasonings) or None,
        )
        for call in self.calls:
            name = function_name(call.namespace, call.name)
            message.tool_calls.add(id=call.call_id, name=name, arguments=call.arguments_json)
        self.reasonings.clear()
        self.texts.clear()
        self.calls.clear()


def add_messages(items: Iterable[InputItem], chat: inference_pb2.Chat) -> None:
    turn = _AssistantTurn()
    previous: InputItem | None = None
    for item in items:
        match item:
            case ReasoningItem():
                if reasoning := item.text:
                    turn.reasonings.append(reasoning)
            case MessageItem(role="assistant"):
                # One reply never has two messages in a row, so the client means two turns.
                if isinstance(previous, MessageItem) and not turn.calls:
                    turn.move_to(chat)
                turn.texts.append(item.content)
            case FunctionCallItem() | CustomToolCallItem():
                turn.calls.append(item)
            case MessageItem():
                turn.move_to(chat)
                chat.messages.add(role=item.role, content=item.content)
            case CallOutputItem():
                turn.move_to(chat)
                chat.messages.add(role="tool", content=item.output, tool_call_id=item.call_id)
            case ItemReference():
                raise RequestError(
                    "input has an item_reference, which needs a server that has "
                    "--response-store-ttl. Send the item itself, as clients do with store: false.",
                    "input",
                )
        previous = item
    turn.move_to(chat)
