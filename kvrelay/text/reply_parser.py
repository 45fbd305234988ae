"""Sorts a chat reply's text into reasoning, content and tool calls, as it streams."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from kvrelay.text.harmony import HarmonyParser
from kvrelay.text.reasoning import ReasoningParser
from kvrelay.text.stops import StopMatcher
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


def _joined(deltas: list[DeltaMessage]) -> DeltaMessage:
    return DeltaMessage(
        reasoning="".join(delta.reasoning for delta in deltas),
        content="".join(delta.content for delta in deltas),
        tool_calls=[call for delta in deltas for call in delta.tool_calls],
    )


class _CallsInReasoning:
    """Holds reasoning back from where a tool call begins in it.

    If the reasoning is closed later, the call was a draft. If the model ends its turn first, it has
    forgotten to close the reasoning, and means the call. All else stays reasoning.
    """

    def __init__(self, openers: Sequence[str]) -> None:
        self._openers = openers
        self._matcher = StopMatcher(openers)
        self._held: list[str] = []

    def push(self, reasoning: str) -> str:
        """Returns the reasoning that precedes any call."""
        if self._held:
            self._held.append(reasoning)
            return ""
        before_call = self._matcher.push(reasoning)
        if self._matcher.matched_stop:
            self._held = [self._matcher.matched_stop, self._matcher.text_after_stop]
        return before_call

    def flush(self) -> str:
        """Returns what was held back, and is then ready for another block of reasoning."""
        held = "".join(self._held) + self._matcher.flush()
        if self._held:
            self._held = []
            self._matcher = StopMatcher(self._openers)
        return held


class ReplyParser:
    """Runs the reasoning parser, and then the tool parser on what is not reasoning.

    Harmony's parser takes the reasoning parser's place, and finds Harmony's own calls too.
    """

    def __init__(
        self,
        reasoning_parser: ReasoningParser | HarmonyParser | None,
        tool_parser: ToolParser | None,
    ) -> None:
        self._reasoning_parser = reasoning_parser
        self._tool_parser = tool_parser
        self._calls_in_reasoning: _CallsInReasoning | None = None
        if isinstance(reasoning_parser, ReasoningParser) and tool_parser and tool_parser.openers:
            self._calls_in_reasoning = _CallsInReasoning(tool_parser.openers)

    @property
    def in_reasoning(self) -> bool:
        """Whether the text so far ends inside the reasoning."""
        return self._reasoning_parser is not None and self._reasoning_parser.in_reasoning

    def push(self, text: str) -> DeltaMessage:
        if len(text) <= _SLICE_CHARS:
            return self._push_slice(text)
        starts = range(0, len(text), _SLICE_CHARS)
        return _joined([self._push_slice(text[start : start + _SLICE_CHARS]) for start in starts])

    def finish(self, *, cut_off: bool, stop: str = "") -> DeltaMessage:
        """Returns what was held back.

        `cut_off` says that the model did not end its own turn. If one of the client's stops ended
        it, `stop` is that stop's text. A call that is plainly complete then still counts.
        """
        reasoning = text = ""
        if isinstance(self._reasoning_parser, HarmonyParser):
            reasoning, text = self._reasoning_parser.finish(cut_off=cut_off, stop=stop)
        elif self._reasoning_parser:
            reasoning, text = self._reasoning_parser.finish()
        if parser := self._tool_parser:
            text = parser.push(text) + parser.finish(cut_off=cut_off, stop=stop)
            if held := self._calls_in_reasoning:
                reasoning = held.push(reasoning)
                reasoning += held.flush() if cut_off else parser.extract_calls(held.flush())
        return self._delta(reasoning, text)

    def _push_slice(self, text: str) -> DeltaMessage:
        delta = self._push_until_reopened(text)
        parser = self._reasoning_parser
        while isinstance(parser, ReasoningParser) and (rest := parser.reopen()) is not None:
            delta = _joined([delta, self._push_until_reopened(rest)])
        return delta

    def _push_until_reopened(self, text: str) -> DeltaMessage:
        reasoning = ""
        if self._reasoning_parser:
            reasoning, text = self._reasoning_parser.push(text)
        if held := self._calls_in_reasoning:
            reasoning = held.push(reasoning)
            if not self.in_reasoning:
                reasoning += held.flush()
        if self._tool_parser:
            text = self._tool_parser.push(text)
        return self._delta(reasoning, text)

    def _delta(self, reasoning: str, content: str) -> DeltaMessage:
        parser = self._reasoning_parser
        calls = parser.take_calls() if isinstance(parser, HarmonyParser) else []
        if self._tool_parser:
            calls += self._tool_parser.take_calls()
        if isinstance(parser, ReasoningParser) and parser.stays_in_content:
            return DeltaMessage("", reasoning + content, calls)
        return DeltaMessage(reasoning, content, calls)
