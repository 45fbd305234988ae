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
from kvrelay.text.tools.format import ToolCall, ToolFormat, ToolSchemas, skip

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
_HEADER_FIELDS = (CHANNEL, CONSTRAIN, MESSAGE, "to=")
_MAX_HEADER_CHARS = 1024
_MAX_HEADER_WORDS = 6
_ROLE = re.compile(r"(?:\s|<\|start\|>[\w.]*)*")
_CHANNEL_NAME = re.compile(r"<\|channel\|>\s*([a-z]*)")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_HEADER_MARKUP = re.compile(
    r"(?:\s|<\|start\|>(?:assistant)?|<\|channel\|>(?:analysis|commentary|final)?)*"
)

TOOL_FORMAT = ToolFormat(opener="", closer=None, parse=None, turn_enders=(_CALL, _RETURN))


def _parse_call(header: str, arguments: str, schemas: ToolSchemas) -> ToolCall:
    recipient = _recipient(header)
    # The model was trained with tools of its own, such as "python", which no client has offered.
    if not (recipient.startswith(_FUNCTIONS) or recipient in schemas):
        raise ValueError("not a function")
    return ToolCall(recipient.removeprefix(_FUNCTIONS), arguments)


def _after(optional: re.Pattern[str], text: str) -> str:
    """Returns the text after a pattern that also matches the empty string."""
    return text[skip(optional, text, 0) :]


def _may_begin_header(text: str) -> bool:
    fields = _after(_ROLE, text)
    is_unfinished = any(marker.startswith(fields) for marker in (START, *_HEADER_FIELDS))
    return is_unfinished or fields.startswith(_HEADER_FIELDS)


def _has_only_fields(header: str) -> bool:
    """Tells a header from prose that begins like one."""
    fields = _after(_ROLE, header)
    return START not in fields and END not in fields and len(fields.split()) <= _MAX_HEADER_WORDS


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

    `stop_matcher` has the client's stop strings. It sees only the messages' texts.
    """

    def __init__(
        self,
        expected: ExpectedMessages,
        schemas: ToolSchemas | None,
        stop_matcher: StopMatcher | None = None,
    ) -> None:
        self._returns_analysis = expected.returns_analysis
        self._schemas = schemas
        self._stop_matcher = stop_matcher or StopMatcher([])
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
        self._read(text)
        return self._reasoning.take(), self._content.take()

    def take_calls(self) -> list[ToolCall]:
        calls = self._calls
        self._calls = []
        return calls

    def finish(self, *, cut_off: bool, stop: str = "") -> tuple[str, str]:
        """Returns the reasoning and the content that were held back.

        `cut_off` and `stop` are those of `ReplyParser.finish`.
        """
        while self._header is not None and not self._is_unused_header(self._header, cut_off):
            self._read(self._go_on_without_header(self._header))
        if self._header is not None:
            self._end_message()
        else:
            self._add_text(self._end_matcher.flush())
            stop = stop or self._stop_matcher.matched_stop
            self._end_message(cut_off=cut_off or bool(stop), stop=stop)
        return self._reasoning.take(), self._content.take()

    def _is_unused_header(self, text: str, cut_off: bool) -> bool:
        """Returns whether the text with which the reply ends is the beginning of a header."""
        if cut_off:
            return _has_only_fields(text)
        return self._last_end != ASSISTANT_START and not _after(_HEADER_MARKUP, text)

    def _read(self, text: str) -> None:
        while text and not self._stop_matcher.matched_stop:
            if self._header is None:
                text = self._push_message(text)
            else:
                text = self._push_header(self._header + text)

    def _push_header(self, text: str) -> str:
        """Takes all text since the last message, and returns what is not part of a header."""
        header, marker, _ = text[:_MAX_HEADER_CHARS].partition(MESSAGE)
        if not _may_begin_header(header + marker):
            return self._go_on_with_message(text)
        if marker and _has_only_fields(header):
            self._begin_message(header)
            if _recipient(header):
                self._addressed = [header]
            return text[len(header + marker) :]
        if marker or len(text) >= _MAX_HEADER_CHARS:
            return self._go_on_without_header(text)
        self._header = text
        return ""

    def _go_on_without_header(self, text: str) -> str:
        """Takes text that only begins like a header, and returns what is still to be read.

        If the last message was ended and a channel is named, the model has left out <|message|>.
        """
        beginning = text[:_MAX_HEADER_CHARS]
        markup = beginning.removesuffix(_after(_HEADER_MARKUP, beginning))
        if self._last_end == ASSISTANT_START or not _channel(markup):
            return self._go_on_with_message(text)
        self._begin_message(markup)
        return text[len(markup) :]

    def _go_on_with_message(self, text: str) -> str:
        """Treats the marker of the last message's end as text, because no header has followed."""
        self._header = None
        self._add_text(self._last_end)
        return text.removeprefix(ASSISTANT_START) if self._last_end == ASSISTANT_START else text

    def _begin_message(self, header: str) -> None:
        self._end_message()
        self._header = None
        self._is_analysis = _channel(header) == ANALYSIS
        self._output.begin_message()

    def _push_message(self, text: str) -> str:
        """Returns the text that follows a marker of the message's end, if one has come."""
        matcher = self._end_matcher
        self._add_text(matcher.push(text))
        if not matcher.matched_stop or self._stop_matcher.matched_stop:
            return ""
        self._end_matcher = StopMatcher(MESSAGE_ENDS)
        self._last_end = matcher.matched_stop
        self._header = ASSISTANT_START if matcher.matched_stop == ASSISTANT_START else ""
        return matcher.text_after_stop

    def _end_message(self, *, cut_off: bool = False, stop: str = "") -> None:
        self._keep_text(self._stop_matcher.flush())
        if not self._addressed:
            return
        header, *pieces = self._addressed
        text = "".join(pieces)
        self._addressed = []
        if self._schemas is not None and (stop or not cut_off):
            # Only the model's own end shows that a call without text has no arguments.
            arguments = text.strip() or ("" if cut_off else "{}")
            with suppress(ValueError, RecursionError):
                self._calls.append(_parse_call(header, arguments, self._schemas))
                return
        self._keep_text(text)

    def _add_text(self, text: str) -> None:
        if not self._stop_matcher.matched_stop:
            self._keep_text(self._stop_matcher.push(text))

    def _keep_text(self, text: str) -> None:
        if self._addressed:
            self._addressed.append(text)
        elif self._returns_analysis or not self._is_analysis:
            self._output.add(text)

    @property
    def _output(self) -> _Output:
        return self._reasoning if self._is_analysis else self._content
