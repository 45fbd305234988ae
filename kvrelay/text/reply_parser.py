"""Sorts a chat reply's text into reasoning, content and tool calls, as it streams."""

from dataclasses import dataclass, field

from kvrelay.text.reasoning import ReasoningParser
from kvrelay.text.tools.format import ToolCall
from kvrelay.text.tools.parser import ToolParser

# Each marker that is found costs a copy of the text after it, so a long text goes in slices.
_SLICE_CHARS = 512


@dataclass
class DeltaMessage:
    """What some more text adds to the assistant's message."""

    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """Runs the reasoning parser, and then the tool parser on what is not reasoning."""

    def __init__(
        self, reasoning_parser: ReasoningParser | None, tool_parser: ToolParser | None
    ) -> None:
        self._reasoning_parser = reasoning_parser
        self._tool_parser = tool_parser

    @property
    def in_reasoning(self) -> bool:
        """Whether the text so far ends inside the reasoning."""
        return self._reasoning_parser is not None and self._reasoning_parser.in_reasoning

    def push(self, text: str) -> DeltaMessage:
        reasoning = ""
        if self._reasoning_parser:
            reasoning, text = self._reasoning_parser.push(text)
        tool_parser = self._tool_parser
        if tool_parser is None:
            return DeltaMessage(reasoning, text)
        content = ""
        for start in range(0, len(text), _SLICE_CHARS):
            content += tool_parser.push(text[start : start + _SLICE_CHARS])
        return DeltaMessage(reasoning, content, tool_parser.take_calls())

    def finish(self, *, cut_off: bool) -> DeltaMessage:
        """Returns what was held back. `cut_off` says that the model did not end its own turn."""
        reasoning = text = ""
        if self._reasoning_parser:
            reasoning, text = self._reasoning_parser.finish()
        tool_parser = self._tool_parser
        if tool_parser is None:
            return DeltaMessage(reasoning, text)
        content = tool_parser.push(text) + tool_parser.finish(cut_off=cut_off)
        return DeltaMessage(reasoning, content, tool_parser.take_calls())
