"""A request's tools and its choice among them, in Anthropic's form."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.bodies import Items, JsonObject, compact_json
from kvrelay.services.gateway.notices import warn_once

# The client runs tools of these types, but only Anthropic's models know their schemas.
_BUILT_IN_CLIENT_TOOLS = ("bash_", "browser_", "computer_", "memory_", "text_editor_")
_TOOL_CHOICES = {
    "auto": inference_pb2.TOOL_CHOICE_AUTO,
    "any": inference_pb2.TOOL_CHOICE_REQUIRED,
    "none": inference_pb2.TOOL_CHOICE_NONE,
}


def _check_finite(value: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError("NaN and infinite numbers are not JSON") from None
    return value


FiniteObject = Annotated[dict[str, Any], AfterValidator(_check_finite)]


class ToolDefinition(JsonObject):
    """A tool of the client's, or one that only Anthropic's servers can run, which is left out."""

    type: Annotated[str, Field(max_length=64)] = "custom"
    name: str = ""
    description: str | None = None
    input_schema: FiniteObject | None = None
    input_examples: Items[FiniteObject] = Field(default=[])
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: Items[str] = Field(default=["direct"])

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.type.startswith(_BUILT_IN_CLIENT_TOOLS):
            raise ValueError(
                f"only Anthropic's models know the type {self.type!r}. "
                "Give the tool an input_schema and no type"
            )
        if self.type == "custom" and not (self.name and self.input_schema is not None):
            raise ValueError("a tool needs a name and an input_schema")
        if self.type == "function" or (self.type != "custom" and self.input_schema is not None):
            raise ValueError('a tool needs a name, an input_schema, and no type but "custom"')
        return self

    def add_to(self, chat: inference_pb2.Chat, *, is_deferred: bool) -> None:
        if self.type != "custom":
            warn_once(f"A request has Anthropic's server tool {self.type!r}, which is left out.")
        elif "direct" not in self.allowed_callers:
            warn_once("A request has a tool that only server tools may call, which is left out.")
        else:
            chat.tools.add(
                name=self.name,
                description=self._description_with_examples(),
                parameters_json=compact_json(self.input_schema),
                strict=self.strict,
                is_unlisted=is_deferred,
            )

    def as_text(self) -> str:
        """Returns the definition as most chat templates write it."""
        description = self._description_with_examples() or ""
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return json.dumps(function, ensure_ascii=False)

    def _description_with_examples(self) -> str | None:
        if not self.input_examples:
            return self.description
        examples = "\n".join(["Examples of input:", *map(compact_json, self.input_examples)])
        return f"{self.description}\n\n{examples}" if self.description else examples


class ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != bool(self.name):
            raise ValueError('the type "tool" needs a name, and no other type takes one')
        return self

    @property
    def forces_call(self) -> bool:
        return self.type in ("any", "tool")

    def add_to(self, chat: inference_pb2.Chat, given_tools: list[ToolDefinition]) -> None:
        """The chat has its tools by now, which are those of `given_tools` that can be called."""
        if self.forces_call and self._allows_any(given_tools) and not self._allows_any(chat.tools):
            message = "tool_choice forces a call of a tool that only Anthropic's servers can run."
            raise RequestError(message, "tool_choice")
        chat.parallel_tool_calls = not self.disable_parallel_tool_use
        if self.name:
            chat.tool_name = self.name
        else:
            chat.tool_choice = _TOOL_CHOICES[self.type]

    def _allows_any(self, tools: Iterable[ToolDefinition | inference_pb2.Tool]) -> bool:
        return any(self.name in ("", tool.name) for tool in tools)


def deferred_tools(tools: list[ToolDefinition], choice: ToolChoice) -> dict[str, ToolDefinition]:
    """Returns the tools that the prompt describes only where a message refers to them.

    A client adds such tools during a chat. In the list at the prompt's start, each one would cost
    the prefix cache the whole chat.
    """
    own_tools = [tool for tool in tools if tool.type == "custom"]
    has_server_search = any(tool.type.startswith("tool_search_") for tool in tools)
    if has_server_search or all(tool.defer_loading for tool in own_tools):
        return {}  # The model would have no tool with which to find the others.
    return {
        tool.name: tool for tool in own_tools if tool.defer_loading and tool.name != choice.name
    }
