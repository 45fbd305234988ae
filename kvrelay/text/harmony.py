"""Parses a reply in Harmony, the format of gpt-oss.

A reply is a run of messages, each with a header that names its channel and perhaps a recipient:

    <|channel|>analysis<|message|>The reasoning.<|end|>
    <|start|>assistant<|channel|>final<|message|>The answer.<|return|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>

The prompt ends with the first message's "<|start|>assistant". <|return|> and <|call|> end the
reply, and <|end|> ends only a message.
"""

import re
from contextlib import suppress
from dataclasses import dataclass

from kvrelay.text.stops import StopMatcher
from kvrelay.text.tools.format import ToolCall, ToolFormat, ToolSchemas

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
_CALL = "<|call|>"
_RETURN = "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, _CALL, _RETURN)
TEMPLATE_SIGNS = (START, CHANNEL, MESSAGE)

ANALYSIS = "analysis"
ANALYSIS_HEADER = CHANNEL + ANALYSIS + MESSAGE
ASSISTANT_START = START + "assistant"
MESSAGE_ENDS = (END, _CALL, _RETURN, ASSISTANT_START)  # The model may leave out <|end|>.

_FUNCTIONS = "functions."
_HEADER_STARTS = (START, CHANNEL, CONSTRAIN, MESSAGE, " to=")
_MAX_HEADER_CHARS = 1024
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*([a-z]*)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_MARKUP = re.compile(
    r"(?:\s|<\|start\|>(?:assistant)?|<\|channel\|>(?:analysis|commentary|final)?)*"
)


def _parse_call(message: str, schemas: ToolSchemas) -> list[ToolCall]:
    """Parses a message that has a recipient, from its header to the end of its text."""
    header, _, arguments = message.partition(MESSAGE)
    recipient = _recipient(header)
    # The model was trained with tools of its own, such as "python", which no client has offered.
    if not (recipient.startswith(_FUNCTIONS) or recipient in schemas):
        raise ValueError("not a function")
    return [ToolCall(recipient.removeprefix(_FUNCTIONS), arguments.strip() or "{}")]


TOOL_FORMAT = ToolFormat(opener="", closer=None, parse=_parse_call, turn_enders=(_CALL, _RETURN))


def _channel(header: str) -> str:
    match = _CHANNEL_NAME.search(header)
    return match[1] if match else ""


def _recipient(header: str) -> str:
    match = _RECIPIENT.search(header)
    return match[1] if match else ""


def open_channel(prompt: str) -> str:
    """Returns the channel of the message inside whose text the prompt ends, or "" if none."""
    header, separator, text = prompt.rpartition(START)[2].partition(MESSAGE)
    if not separator or text.endswith(MESSAGE_ENDS):
        return ""
    return _channel(header) or "final"


@dataclass(frozen=True, kw_only=True)
class ExpectedMessages:
    """How a reply in Harmony begins, and what becomes of its analysis."""

    open_channel: str = ""  # empty unless the reply continues a message of the prompt
    returns_analysis: bool = True  # Without a reasoning parser, the analysis is dropped.


class _Output:
    """Collects the texts of messages, with a line end between two of them."""

    def __init__(self) -> None:
        self._unsent: list[str] = []
        self._has_text = False
        self._separator = ""

    def begin_message(self) -> None:
        self._separator = "\n" if self._has_text else ""

    def add(self, text: str) -> None:
        if text:
            self._unsent += (self._separator, text)
            self._separator = ""
            self._has_text = True

    def take(self) -> str:
        text = "".join(self._unsent)
        self._unsent.clear()
        return text


class HarmonyParser:
    """Sorts one reply's messages into reasoning, content and tool calls.

    `schemas` are those of the tools that the model may call, or None if it may call none. A message
    to any other recipient, and a call that is malformed or cut off, count as their channel's text.
    """

    def __init__(self, expected: ExpectedMessages, schemas: ToolSchemas | None) -> None:
        self._returns_analysis = expected.returns_analysis
        self._schemas = schemas
        self._is_analysis = expected.open_channel == ANALYSIS
        # This is what has come of the next header, or None inside a message's text.
        self._header: str | None = None if expected.open_channel else ""
        self._last_end = ""  # the marker that preceded the header
        self._end_matcher = StopMatcher(MESSAGE_ENDS)
        self._addressed: list[str] = []  # the header and the text of a message with a recipient
        self._calls: list[ToolCall] = []
        self._reasoning = _Output()
        self._content = _Output()

    @property
    def in_reasoning(self) -> bool:
        return self._is_analysis and self._header is None and not self._addressed

    def push(self, text: str) -> tuple[str, str]:
        """Returns the new reasoning and the new content, and keeps any calls for `take_calls`."""
        while text:
            if self._header is None:
                text = self._push_message(text)
            else:
                text = self._push_header(self._header + text)
        return self._reasoning.take(), self._content.take()

    def take_calls(self) -> list[ToolCall]:
        calls = self._calls
        self._calls = []
        return calls

    def finish(self, *, cut_off: bool) -> tuple[str, str]:
        """Returns the reasoning and the content that were held back."""
        if self._header is None:
            self._add_text(self._end_matcher.flush())
            self._end_message(cut_off=cut_off)
        else:
            self._end_message(cut_off=False)
            if not self._header.startswith(_HEADER_STARTS):
                self._add_text(self._header)
            elif not cut_off:
                self._add_text(self._begin_without_marker(self._header))
        return self._reasoning.take(), self._content.take()

    def _push_header(self, text: str) -> str:
        """Takes all text since the last message, and returns what is not part of a header."""
        self._header = None
        if not any(text.startswith(start) or start.startswith(text) for start in _HEADER_STARTS):
            # No header follows, so the last message has only mentioned the marker, and goes on.
            self._add_text(self._last_end)
            return text
        header_end = text.find(MESSAGE, 0, _MAX_HEADER_CHARS)
        if header_end >= 0:
            text_start = header_end + len(MESSAGE)
            self._begin_message(text[:text_start])
            if _recipient(text[:header_end]):
                self._addressed = [text[:text_start]]
            return text[text_start:]
        if len(text) >= _MAX_HEADER_CHARS:
            self._add_text(self._begin_without_marker(text[:_MAX_HEADER_CHARS]))
            return text[_MAX_HEADER_CHARS:]
        self._header = text
        return ""

    def _begin_message(self, header: str) -> None:
        self._end_message(cut_off=False)
        self._is_analysis = _channel(header) == ANALYSIS
        self._output.begin_message()

    def _begin_without_marker(self, text: str) -> str:
        """Begins a message whose header has no <|message|>, and returns its text so far."""
        self._begin_message(text)
        markup = _HEADER_MARKUP.match(text)
        assert markup
        return text[markup.end() :]

    def _push_message(self, text: str) -> str:
        """Returns the text that follows a marker of the message's end, if one has come."""
        matcher = self._end_matcher
        self._add_text(matcher.push(text))
        if not matcher.matched_stop:
            return ""
        self._end_matcher = StopMatcher(MESSAGE_ENDS)
        self._last_end = matcher.matched_stop
        self._header = ASSISTANT_START if matcher.matched_stop == ASSISTANT_START else ""
        return matcher.text_after_stop

    def _end_message(self, *, cut_off: bool) -> None:
        if not self._addressed:
            return
        message = "".join(self._addressed)
        self._addressed = []
        if self._schemas is not None and not cut_off:
            with suppress(ValueError, RecursionError):
                self._calls += _parse_call(message, self._schemas)
                return
        self._add_text(message.partition(MESSAGE)[2])

    def _add_text(self, text: str) -> None:
        if self._addressed:
            self._addressed.append(text)
        elif self._returns_analysis or not self._is_analysis:
            self._output.add(text)

    @property
    def _output(self) -> _Output:
        return self._reasoning if self._is_analysis else self._content
