"""Sorts a chat reply's text into reasoning, text and tool calls, as it streams."""

from collections.abc import Callable, Iterable
from typing import Protocol

from kvrelay.text.parts import (
    CallEnd,
    CallStart,
    Part,
    Reasoning,
    Recipient,
    Segment,
    Text,
    WholeCalls,
)
from kvrelay.text.stops import StopMatcher
from kvrelay.text.tools import addressed
from kvrelay.text.tools.parser import ToolParser

# Each marker that is found costs a copy of the text after it, so a long text goes in slices.
_SLICE_CHARS = 512


class Splitter(Protocol):
    """Tells a reply's reasoning from its answer."""

    @property
    def in_reasoning(self) -> bool: ...

    @property
    def stays_in_content(self) -> bool:
        """Whether the client gets the reasoning as text."""

    def push(self, text: str) -> list[Segment]: ...

    def finish(self, *, cut_off: bool) -> list[Segment]: ...


class _CallsInReasoning:
    """Holds one block of reasoning back from where a tool call starts in it.

    If the reasoning is closed later, the call was a draft. If the model ends its turn first, it has
    forgotten to close the reasoning, and means the call. All else stays reasoning.
    """

    def __init__(self, parser: ToolParser) -> None:
        self._parser = parser
        self._texts: list[str] = []
        self._sent_chars = 0
        self._held: list[Part] = []

    def push(self, reasoning: str) -> str:
        """Returns the reasoning that precedes any call."""
        self._texts.append(reasoning)
        before_call = ""
        for part in self._parser.push(reasoning):
            if isinstance(part, Text) and not self._held:
                before_call += part.text
            else:
                self._held.append(part)
        self._sent_chars += len(before_call)
        return before_call

    def as_draft(self) -> str:
        """Returns all that was held back."""
        return "".join(self._texts)[self._sent_chars :]

    def as_calls(self) -> list[Part]:
        """Returns the whole calls that were held back, and the reasoning around them."""
        parts = list(WholeCalls().filter(self._held + self._parser.finish(cut_off=False)))
        if not any(isinstance(part, CallStart) for part in parts):
            return [Reasoning(self.as_draft())]
        return [Reasoning(part.text) if isinstance(part, Text) else part for part in parts]


class ReplyParser:
    """Splits off the reasoning, looks for stop strings in the answer, and then for tool calls.

    The parts depend only on the text so far, and not on how it was cut. Without
    `calls_in_reasoning`, the reasoning is not searched for calls.
    """

    def __init__(
        self,
        splitter: Splitter | None,
        new_tool_parser: Callable[[], ToolParser] | None,
        stop_matcher: StopMatcher,
        *,
        calls_in_reasoning: bool = True,
    ) -> None:
        self._splitter = splitter
        self._stop_matcher = stop_matcher
        self._new_tool_parser = new_tool_parser
        self._searches_reasoning = calls_in_reasoning
        self._tool_parser: ToolParser | None = None  # is made when the answer begins
        self._addressed_call: ToolParser | None = None  # reads a message that has a Recipient
        self._calls_in_reasoning: _CallsInReasoning | None = None
        self._parts: list[Part] = []
        # Reasoning that interrupts a call waits here for the call's end. It is None outside calls.
        self._after_call: list[Part] | None = None

    @property
    def in_reasoning(self) -> bool:
        """Whether the text so far ends inside the reasoning."""
        return self._splitter is not None and self._splitter.in_reasoning

    def push(self, text: str) -> list[Part]:
        if self._stop_matcher.matched_stop:
            return []
        if self._splitter is None:
            self._add_answer(self._stop_matcher.push(text))
        elif len(text) <= _SLICE_CHARS:
            self._add_segments(self._splitter.push(text))
        else:
            for start in range(0, len(text), _SLICE_CHARS):
                self._add_segments(self._splitter.push(text[start : start + _SLICE_CHARS]))
        return self._take_parts()

    def finish(self, *, cut_off: bool, stop: str = "") -> list[Part]:
        """Returns what was held back.

        `cut_off` says that the model did not end its own turn. If one of the client's stop tokens
        ended it, `stop` is that token's text.
        """
        if self._splitter:
            self._add_segments(self._splitter.finish(cut_off=cut_off))
        self._add_answer(self._stop_matcher.flush())
        stop = self._stop_matcher.matched_stop or stop
        cut_off = cut_off or bool(stop)
        for parser in (self._addressed_call, self._tool_parser):
            if parser:
                self._send(parser.finish(cut_off=cut_off, stop=stop))
        if self._calls_in_reasoning and not cut_off:
            for part in self._calls_in_reasoning.as_calls():
                if isinstance(part, Reasoning):
                    self._send_reasoning(part.text)
                else:
                    self._send([part])
        else:
            self._close_reasoning()
        return self._take_parts()

    def _add_segments(self, segments: list[Segment]) -> None:
        for segment in segments:
            if self._stop_matcher.matched_stop:
                return
            if isinstance(segment, Reasoning):
                self._add_reasoning(segment.text)
                continue
            self._close_reasoning()
            if isinstance(segment, Recipient):
                self._change_recipient(segment.tool)
            else:
                self._add_answer(self._stop_matcher.push(segment.text))

    def _add_reasoning(self, text: str) -> None:
        if self._searches_reasoning and self._new_tool_parser:
            if self._calls_in_reasoning is None:
                self._calls_in_reasoning = _CallsInReasoning(self._new_tool_parser())
            text = self._calls_in_reasoning.push(text)
        self._send_reasoning(text)

    def _close_reasoning(self) -> None:
        if self._calls_in_reasoning:
            self._send_reasoning(self._calls_in_reasoning.as_draft())
            self._calls_in_reasoning = None

    def _change_recipient(self, tool: str) -> None:
        self._add_answer(self._stop_matcher.flush())
        if self._addressed_call:
            self._send(self._addressed_call.finish(cut_off=False))
            self._addressed_call = None
        if tool:
            self._addressed_call = ToolParser(addressed.format_for(tool), {})
            self._send(self._addressed_call.push(""))

    def _add_answer(self, text: str) -> None:
        if not text:
            return
        if self._addressed_call:
            self._send(self._addressed_call.push(text))
        elif self._new_tool_parser:
            if self._tool_parser is None:
                self._tool_parser = self._new_tool_parser()
            self._send(self._tool_parser.push(text))
        else:
            self._parts.append(Text(text))

    def _send_reasoning(self, text: str) -> None:
        if text:
            assert self._splitter
            parts = self._parts if self._after_call is None else self._after_call
            parts.append(Text(text) if self._splitter.stays_in_content else Reasoning(text))

    def _send(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._parts.append(part)
            if isinstance(part, CallStart):
                self._after_call = []
            elif isinstance(part, CallEnd):
                self._parts += self._after_call or []
                self._after_call = None

    def _take_parts(self) -> list[Part]:
        parts = self._parts
        self._parts = []
        return parts
