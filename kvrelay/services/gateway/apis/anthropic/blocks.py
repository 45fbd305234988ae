"""The content blocks that a request's messages may hold."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from kvrelay.services.gateway.apis import carried_reasoning
from kvrelay.services.gateway.apis.anthropic.tool_input import INVALID_JSON_KEY
from kvrelay.services.gateway.apis.anthropic.tools import FiniteObject, ToolDefinition
from kvrelay.services.gateway.bodies import Items, JsonObject
from kvrelay.services.gateway.notices import left_out_of_result, warn_once

_OPAQUE_TYPE = re.compile("^(redacted_thinking|(server|mcp)_tool_use|[a-z_]+_tool_result)$")


class TextBlock(JsonObject):
    type: Literal["text"] = "text"
    text: str


class BinarySource(JsonObject):
    type: Literal["base64", "url", "file"]


class UnreadableBlock(JsonObject):
    """An image, or a document that is not text."""

    type: Literal["image", "document"]
    source: BinarySource

    @property
    def text(self) -> str:
        """What the model reads in its place, if a tool has returned it."""
        return left_out_of_result(self.type)


class PlainTextSource(JsonObject):
    type: Literal["text"]
    data: str


class ContentSource(JsonObject):
    type: Literal["content"]
    content: str | Items[TextBlock]


class TextDocumentBlock(JsonObject):
    type: Literal["document"]
    source: Annotated[PlainTextSource | ContentSource, Discriminator("type")]
    title: str = ""
    context: str = ""
    citations: dict[str, Any] = Field(default={})

    @property
    def text(self) -> str:
        _warn_of_citations(self.citations)
        source = self.source
        content = source.data if isinstance(source, PlainTextSource) else source.content
        texts = [content] if isinstance(content, str) else [block.text for block in content]
        return "\n".join(filter(None, [self.title, self.context, *texts]))


class SearchResultBlock(JsonObject):
    type: Literal["search_result"]
    title: str
    source: str
    content: Items[TextBlock]
    citations: dict[str, Any] = Field(default={})

    @property
    def text(self) -> str:
        _warn_of_citations(self.citations)
        return "\n".join([self.title, self.source, *(block.text for block in self.content)])


def _warn_of_citations(citations: dict[str, Any]) -> None:
    if citations.get("enabled"):
        warn_once("A request enables citations, which replies do not have.")


class ToolReferenceBlock(JsonObject):
    """A tool that a search has found."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


class ThinkingBlock(JsonObject):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def reasoning(self) -> str:
        try:
            return self.thinking or carried_reasoning.decode(self.signature)
        except ValueError:  # A signature proves nothing here, so a damaged one is no error.
            return ""


class OpaqueBlock(JsonObject):
    """Redacted thinking, or the call or result of a server tool. It is left out of the prompt."""

    type: Annotated[str, Field(max_length=64, pattern=_OPAQUE_TYPE.pattern)]


class ToolUseBlock(JsonObject):
    type: Literal["tool_use"]
    id: str
    name: str
    input: FiniteObject = Field(default={})

    @property
    def arguments(self) -> str:
        """For a broken call, this is what the model wrote, as in the other protocols."""
        raw_text = self.input.get(INVALID_JSON_KEY)
        if isinstance(raw_text, str):
            return raw_text
        # Some templates copy this text, so it has the spaces that models write.
        return json.dumps(self.input, ensure_ascii=False)


class NamedTool(JsonObject):
    type: Literal["tool_reference"]
    name: str


class InlineTool(JsonObject):
    type: Literal["tool_definition"]
    definition: ToolDefinition

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChangeBlock(JsonObject):
    """Offers a tool, or withdraws one, in the middle of a chat."""

    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[NamedTool | InlineTool, Discriminator("type")]

    @property
    def tool_name(self) -> str:
        return self.tool.name

    @property
    def text(self) -> str:
        state = "now" if self.type == "tool_addition" else "no longer"
        return f"The tool {self.tool_name} is {state} available."


def _kind_of(block: Any) -> str | None:
    """Returns the tag of the class that parses a block."""
    match block:
        case {"type": "document", "source": {"type": "text" | "content"}}:
            return "document"
        case {"type": "image" | "document"}:
            return "image"
        case {"type": "tool_addition" | "tool_removal"}:
            return "tool_change"
        case {"type": str(block_type)}:
            return "opaque" if _OPAQUE_TYPE.match(block_type) else block_type
        case _:
            return None


def _by_type(types: str) -> Discriminator:
    message = f"Input should be a block whose type is {types}"
    return Discriminator(_kind_of, custom_error_type="block_type", custom_error_message=message)


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _string_or(blocks: Any) -> BeforeValidator:
    """Lets a string stand for one text block."""
    return BeforeValidator(_as_blocks, json_schema_input_type=str | blocks)


_Readable = (
    Annotated[TextBlock, Tag("text")]
    | Annotated[UnreadableBlock, Tag("image")]
    | Annotated[TextDocumentBlock, Tag("document")]
    | Annotated[SearchResultBlock, Tag("search_result")]
    | Annotated[ToolReferenceBlock, Tag("tool_reference")]
)
_ResultBlock = Annotated[_Readable, _by_type("text, document, search_result or tool_reference")]


class ToolResultBlock(JsonObject):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_ResultBlock], _string_or(list[_ResultBlock])] = Field(default=[])
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    @property
    def has_failed(self) -> bool:
        return self.is_error or self.status == "failed"


Block = Annotated[
    _Readable
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[OpaqueBlock, Tag("opaque")]
    | Annotated[ToolChangeBlock, Tag("tool_change")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")],
    _by_type("text, thinking, tool_use, tool_result, document or search_result"),
]
Content = Annotated[Items[Block], _string_or(list[Block])]
TextContent = Annotated[Items[TextBlock], _string_or(list[TextBlock])]
