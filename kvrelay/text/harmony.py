"""Parses a reply in Harmony, the format of gpt-oss.

A reply is a run of messages, each with a header that names its channel and perhaps a recipient:

    <|channel|>analysis<|message|>The reasoning.<|end|>
    <|start|>assistant<|channel|>final<|message|>The answer.<|return|>
    <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>

The prompt ends with the first message's "<|start|>assistant". <|return|> and <|call|> end the
reply, and <|end|> ends only a message.
"""

import re
from dataclasses import dataclass, replace

from kvrelay.text.parts import Reasoning, Recipient, Segment, Text
from kvrelay.text.stops import StopMatcher
from kvrelay.text.tools import addressed
from kvrelay.text.tools.format import ToolSchemas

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

_CALL_HEADER = CHANNEL + "commentary to="  # The model may begin a call without ending its analysis.
_HEADER_STARTS = (ASSISTANT_START, _CALL_HEADER)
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

# Each call is read in the format for the tool that its header names.
TOOL_FORMAT = replace(addressed.format_for(""), turn_enders=(_CALL, _RETURN))


def _after(optional: re.Pattern[str], text: str) -> str:
    """Returns the text after a pattern that also matches the empty string."""
    match = optional.match(text)
    assert match
    return text[match.end() :]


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


class HarmonyParser:
    """Splits one reply into its messages' texts, with a line end between two of the same kind.

    `schemas` are those of the tools that the model may call, or None if it may call none. A message
    to any other recipient counts as its channel's text.
    """

    stays_in_content = False

    def __init__(self, expected: ExpectedMessages, schemas: ToolSchemas | None) -> None:
        self._returns_analysis = expected.returns_analysis
        self._schemas = schemas
        self._is_analysis = expected.open_channel == ANALYSIS
        self._tool = ""  # that the message calls
        # This is what has come of the next header, or None inside a message's text.
        self._header: str | None = None if expected.open_channel else ""
        self._last_end = ""  # the marker that preceded the header
        self._end_matcher = self._new_end_matcher()
        self._segments: list[Segment] = []
        self._kinds_with_text: set[type[Reasoning | Text]] = set()
        self._message_has_text = False

    @property
    def in_reasoning(self) -> bool:
        return self._is_analysis and self._header is None and not self._tool

    def push(self, text: str) -> list[Segment]:
        self._read(text)
        return self._take_segments()

    def finish(self, *, cut_off: bool) -> list[Segment]:
        """Returns what was held back. `cut_off` says that the model did not end its own turn."""
        while self._header is not None and not self._is_unused_header(self._header, cut_off):
            self._read(self._go_on_without_header(self._header))
        if self._header is None:
            self._add_text(self._end_matcher.flush())
        else:  # The last message has ended, even if the reply is cut off.
            self._segments.append(Recipient())
        return self._take_segments()

    def _take_segments(self) -> list[Segment]:
        segments = self._segments
        self._segments = []
        return segments

    def _is_unused_header(self, text: str, cut_off: bool) -> bool:
        """Returns whether the text with which the reply ends is the beginning of a header."""
        if cut_off:
            return _has_only_fields(text)
        return self._last_end not in _HEADER_STARTS and not _after(_HEADER_MARKUP, text)

    def _read(self, text: str) -> None:
        while text:
            if self._header is None:
                text = self._push_message(text)
            else:
                text = self._push_header(self._header + text)

    def _push_header(self, text: str) -> str:
        """Takes all text since the last message, and returns what is not part of a header."""
        header, marker, _ = text[:_MAX_HEADER_CHARS].partition(MESSAGE)
        if not _may_begin_header(header + marker):
            return self._go_on_with_message(text)
        before_arguments, brace, _ = header.partition("{")
        is_call = brace and self._called_tool(_recipient(before_arguments))
        if is_call and _has_only_fields(before_arguments):  # The model has left out <|message|>.
            self._begin_message(before_arguments)
            return text[len(before_arguments) :]
        if marker and _has_only_fields(header):
            self._begin_message(header)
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
        if self._last_end in _HEADER_STARTS or not _channel(markup):
            return self._go_on_with_message(text)
        self._begin_message(markup)
        return text[len(markup) :]

    def _go_on_with_message(self, text: str) -> str:
        """Treats the marker of the last message's end as text, because no header has followed."""
        self._header = None
        self._add_text(self._last_end)
        return text.removeprefix(self._last_end) if self._last_end in _HEADER_STARTS else text

    def _begin_message(self, header: str) -> None:
        self._header = None
        self._is_analysis = _channel(header) == ANALYSIS
        self._tool = self._called_tool(_recipient(header))
        self._message_has_text = False
        self._end_matcher = self._new_end_matcher()
        self._segments.append(Recipient(self._tool))

    def _new_end_matcher(self) -> StopMatcher:
        may_call = self._schemas is not None and self._is_analysis and not self._tool
        return StopMatcher((*MESSAGE_ENDS, _CALL_HEADER) if may_call else MESSAGE_ENDS)

    def _called_tool(self, recipient: str) -> str:
        """The model was trained with tools of its own, such as "python", that no client offers."""
        if self._schemas is None or not recipient.isprintable():
            return ""
        is_function = recipient.startswith(_FUNCTIONS) or recipient in self._schemas
        return recipient.removeprefix(_FUNCTIONS) if is_function else ""

    def _push_message(self, text: str) -> str:
        """Returns the text that follows a marker of the message's end, if one has come."""
        matcher = self._end_matcher
        self._add_text(matcher.push(text))
        if not matcher.matched_stop:
            return ""
        self._end_matcher = self._new_end_matcher()
        self._last_end = matcher.matched_stop
        self._header = self._last_end if self._last_end in _HEADER_STARTS else ""
        return matcher.text_after_stop

    def _add_text(self, text: str) -> None:
        if not text:
            return
        if self._tool:
            self._segments.append(Text(text))
        elif self._returns_analysis or not self._is_analysis:
            kind = Reasoning if self._is_analysis else Text
            follows_message = kind in self._kinds_with_text and not self._message_has_text
            self._segments.append(kind("\n" + text if follows_message else text))
            self._kinds_with_text.add(kind)
            self._message_has_text = True
