"""A request's tools and its tool_choice. The model is offered every tool as a function."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from kvrelay.errors import RequestError
from kvrelay.services.gateway.apis.openai import messages as chat
from kvrelay.services.gateway.apis.responses import custom_input
from kvrelay.services.gateway.bodies import Items, JsonObject
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.http_errors import MAX_QUOTED_CHARS
from kvrelay.services.gateway.notices import warn_once

TypeName = Annotated[str, Field(max_length=64)]
NamespaceName = Annotated[str, Field(max_length=128)]  # It is repeated in each of its tools' names.

# The router takes fewer, but allowed_tools may pick those from more. Each one is copied several
# times before the router could refuse it.
_MAX_DECLARED_TOOLS = 4096
_CALLABLE_TYPES = ("function", "custom")
_DEFAULT_NAMESPACE = "functions"  # where OpenAI's models see the tools that have no other
_FREE_TEXT = "The tool's input, as plain text."
_GRAMMAR_NAMES = {"lark": "Lark grammar", "regex": "regular expression"}


def function_name(namespace: str | None, name: str) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


class FunctionTool(JsonObject):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FreeTextFormat(JsonObject):
    type: Literal["text"]


class GrammarFormat(JsonObject):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(JsonObject):
    """A tool whose input is free text. Its grammar is shown to the model, and is not enforced."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: Annotated[FreeTextFormat | GrammarFormat, Field(discriminator="type")] | None = None

    @property
    def parameters(self) -> Json:
        if not isinstance(self.format, GrammarFormat):
            return custom_input.parameters(_FREE_TEXT)
        grammar = f"{_GRAMMAR_NAMES[self.format.syntax]}:\n{self.format.definition}"
        return custom_input.parameters(f"{_FREE_TEXT} It must match this {grammar}")


class NamespaceTool(JsonObject):
    type: Literal["namespace"]
    name: NamespaceName
    description: str = ""
    tools: Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class HostedTool(JsonObject):
    """A tool that OpenAI defines, such as web_search. The model is not offered it."""

    type: TypeName


_TOOL_MODELS: dict[str, type[JsonObject]] = {
    "function": FunctionTool,
    "custom": CustomTool,
    "namespace": NamespaceTool,
}


def _parse_tool(raw: Any) -> Any:
    """Picks the tool's model. A union would put a member's name into each error's field."""
    if isinstance(raw, JsonObject):
        return raw
    if not isinstance(raw, dict):
        raise ValueError("a tool must be an object")
    if "function" in raw and "name" not in raw:
        raise ValueError('a tool has its name and parameters beside "type", not under "function"')
    model = _TOOL_MODELS.get(str(raw.get("type") or "function"), HostedTool)
    if model is HostedTool and "name" in raw and "parameters" in raw:
        raise ValueError('a tool with a name and parameters must have the type "function"')
    return model.model_validate(raw)


AnyTool = Annotated[
    FunctionTool | CustomTool | NamespaceTool | HostedTool, BeforeValidator(_parse_tool)
]


class ToolReference(JsonObject):
    type: TypeName
    name: str = ""
    namespace: NamespaceName | None = None


class AllowedToolsChoice(JsonObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ToolReference]


def _check_tool_choice(raw: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Gives one message for the whole union, where pydantic would give one for each member."""
    with suppress(ValueError):
        choice = validate(raw)
        if not (isinstance(choice, ToolReference) and choice.type == "allowed_tools"):
            return choice
    raise ValueError(
        'must be "none", "auto", "required", {"type": "function" or "custom", "name": ...} or '
        '{"type": "allowed_tools", "mode": "auto" or "required", "tools": [...]}'
    )


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | AllowedToolsChoice | ToolReference,
    Field(union_mode="left_to_right"),
    WrapValidator(_check_tool_choice),
]


class ToolIdentity(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolbox:
    """The functions that the model is offered for a request's tools."""

    def __init__(self, tools: Iterable[AnyTool]) -> None:
        self.identities: dict[str, ToolIdentity] = {}  # by the function's name
        self.functions: dict[str, chat.Function] = {}
        self._namespaces: dict[str, list[str]] = {}  # the names of each one's functions
        self._declared_count = 0
        for tool in tools:
            if isinstance(tool, HostedTool):
                warn_once(f"A request has the hosted tool {tool.type!r}, which is left out.")
            elif isinstance(tool, NamespaceTool):
                self._add_namespace(tool)
            else:
                self._add(tool, None, tool.description)

    def choose(self, choice: ToolChoice) -> tuple[list[chat.Tool], Any]:
        """Returns the `tools` and the `tool_choice` of the same request as a chat completion."""
        names = set(self.functions)
        chat_choice: Any = choice
        if isinstance(choice, AllowedToolsChoice):
            names = set(self._allowed_names(choice))
            chat_choice = choice.mode
        elif isinstance(choice, ToolReference):
            chat_choice = chat.NamedToolChoice(function=chat.Named(name=self._name_of(choice)))
        if chat_choice == "required" and not names:
            message = 'The tool_choice "required" needs a function or a custom tool to call.'
            raise RequestError(message, "tool_choice")
        offered = (function for name, function in self.functions.items() if name in names)
        return [chat.Tool(function=function) for function in offered], chat_choice

    def _add_namespace(self, namespace: NamespaceTool) -> None:
        """A chat has no place for a namespace's description, so its first tool carries that."""
        names = self._namespaces.setdefault(namespace.name, [])
        for position, tool in enumerate(namespace.tools):
            description = tool.description
            if position == 0 and namespace.description:
                about = f"About the {namespace.name} tools: {namespace.description}"
                description = f"{description}\n\n{about}" if description else about
            names.append(self._add(tool, namespace.name, description))

    def _add(
        self, tool: FunctionTool | CustomTool, namespace: str | None, description: str | None
    ) -> str:
        self._declared_count += 1
        if self._declared_count > _MAX_DECLARED_TOOLS:
            raise RequestError(
                f"A request may declare at most {_MAX_DECLARED_TOOLS} tools.", "tools"
            )
        name = function_name(namespace, tool.name)
        identity = ToolIdentity(tool.name, namespace, isinstance(tool, CustomTool))
        if self.identities.setdefault(name, identity) != identity:
            raise RequestError(f"Two tools have the name {name[:MAX_QUOTED_CHARS]!r}.", "tools")
        self.functions[name] = chat.Function(
            name=name,
            description=description,
            parameters=tool.parameters,
            strict=isinstance(tool, FunctionTool) and tool.strict,
        )
        return name

    def _allowed_names(self, choice: AllowedToolsChoice) -> Iterator[str]:
        namespaces = set()  # A body may name a large one any number of times.
        for reference in choice.tools:
            if reference.type in _CALLABLE_TYPES:
                yield self._name_of(reference)
            elif reference.type == "namespace" and reference.name not in namespaces:
                if reference.name not in self._namespaces:
                    raise _missing_tool(reference.name)
                namespaces.add(reference.name)
                yield from self._namespaces[reference.name]

    def _name_of(self, reference: ToolReference) -> str:
        if reference.type not in _CALLABLE_TYPES:
            raise RequestError(
                f"tool_choice cannot force a tool of type {reference.type!r}. "
                "This server offers the model only function and custom tools.",
                "tool_choice",
            )
        name = function_name(reference.namespace, reference.name)
        if name not in self.functions:
            raise _missing_tool(name)
        return name


def _missing_tool(name: str) -> RequestError:
    message = f"tool_choice names the tool {name[:MAX_QUOTED_CHARS]!r}, which is not in tools."
    return RequestError(message, "tool_choice")
