"""Defines a tool-call format, and the JSON parsing that most formats share.

Every function here raises ValueError for text that is malformed.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

# This has the JSON schema of each offered tool's parameters, by the tool's name.
ToolSchemas = Mapping[str, Any]

_WHITESPACE = re.compile(r"[ \t\r\n]*")
_OPTIONAL_FENCE = re.compile(r"\s*(?:```(?:json)?\s*)?")
_KEYS_OF_A_CALL = {"name", "arguments", "parameters", "id", "type"}


@dataclass(frozen=True)
class ToolCall:
    """A valid call. Making an invalid one raises ValueError."""

    name: str
    arguments: str  # a JSON object
    id: str = ""  # empty unless the model writes an id, and expects it back
    # It was JSON that lacks arguments or has other keys, such as a description of the tool.
    may_be_data: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and self.name.isprintable()):
            raise ValueError("not a name")
        # An escape can spell half of a surrogate pair, which cannot be sent. Encoding refuses it.
        self.arguments.encode()
        begins_as_object = self.arguments.startswith("{")
        if not begins_as_object or json_value_end(self.arguments) < len(self.arguments):
            raise ValueError("not a JSON object")

    def counts_without_marker(self, schemas: ToolSchemas) -> bool:
        """Returns whether this is a call, and no answer, even though no marker announced it."""
        return self.name in schemas and not self.may_be_data


# This reads the call that begins at a position, and returns it with the position after it.
CallReader = Callable[[str, int, ToolSchemas], tuple[ToolCall, int]]


@dataclass(frozen=True, kw_only=True)
class SeparateCalls:
    """A syntax in which each call is read alone, so that a broken one spoils no other."""

    start: re.Pattern[str]  # matches where a call begins, with any opener that precedes it
    read: CallReader
    # This gets a call that `read` has refused, cut at the start of the next. None reads it again.
    repair: CallReader | None = None
    closer: str = ""  # is dropped if it follows a call
    # This matches those starts that open a JSON list of calls. Its later elements need no start.
    list_start: re.Pattern[str] | None = None


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a model writes a section of one or more tool calls."""

    opener: str  # empty if a section has no marker
    closer: str | None  # None if a section runs to the end of the reply
    # This parses the text between the opener and the closer, or raises ValueError. It is None for
    # Harmony, whose calls are whole messages, and have a parser of their own.
    parse: Callable[[str, ToolSchemas], list[ToolCall]] | SeparateCalls | None
    # The beginning of a call parses as a call too, so only the closer shows that it is complete.
    is_open_ended: bool = False
    # If there are any, these begin a section in place of the opener.
    section_starts: tuple[str, ...] = ()
    # A closer between these two is part of an argument, and does not end the section.
    quotes: tuple[str, str] = ('"', '"')
    # A reply that begins with this may be calls without an opener. It may also be an answer, so
    # such calls count only if they name tools that were offered.
    bare_prefix: str | None = None
    # The tokenizer may have these as special tokens, which the detokenizer must then not skip.
    inner_markers: tuple[str, ...] = ()
    # These tokens end the model's turn, even if its files do not list them as EOS tokens.
    turn_enders: tuple[str, ...] = ()

    @property
    def openers(self) -> tuple[str, ...]:
        """The strings that begin a section."""
        return self.section_starts or tuple(filter(None, [self.opener]))

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.closer, *self.inner_markers)))


def _refuse_constant(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# Values are passed on as the model spelled them, so numbers need no converting.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_refuse_constant)


def json_value_end(text: str, start: int = 0) -> int:
    """Returns the position after the JSON value that begins at `start`."""
    _, end = _DECODER.raw_decode(text, start)
    return end


def skip_whitespace(text: str, start: int) -> int:
    return skip(_WHITESPACE, text, start)


def expect(pattern: re.Pattern[str], text: str, position: int) -> re.Match[str]:
    match = pattern.match(text, position)
    if match is None:
        raise ValueError("not a call")
    return match


def skip(optional: re.Pattern[str], text: str, start: int) -> int:
    """Returns the position after a pattern that also matches the empty string."""
    match = optional.match(text, start)
    assert match
    return match.end()


def split_json_values(text: str, separators: str) -> Iterator[str]:
    """Yields the text of each JSON value in a run. One of the `separators` may follow each."""
    position = skip_whitespace(text, 0)
    while position < len(text):
        end = json_value_end(text, position)
        yield text[position:end]
        position = skip_whitespace(text, end)
        if text.startswith(tuple(separators), position):
            position = skip_whitespace(text, position + 1)


def parse_json_call(text: str) -> ToolCall:
    """Parses one JSON value, {"name": ..., "arguments": ...}. Llama writes "parameters"."""
    if not text.startswith("{"):
        raise ValueError("not a JSON object")
    # The members are kept as text, so that the arguments keep the model's own spelling.
    keys_and_values = list(split_json_values(text[1:-1], separators=":,"))
    keys = map(json.loads, keys_and_values[::2])
    members = dict(zip(keys, keys_and_values[1::2], strict=True))
    arguments = members.get("arguments", members.get("parameters", "{}"))
    if arguments.startswith('"'):  # Some models put them in a string, as OpenAI's API does.
        arguments = json.loads(arguments).strip()
    has_arguments = "arguments" in members or "parameters" in members
    may_be_data = not has_arguments or not members.keys() <= _KEYS_OF_A_CALL
    return ToolCall(json.loads(members.get("name", "null")), arguments, may_be_data=may_be_data)


def split_section(
    text: str, *, call_begin: str, header_end: re.Pattern[str], call_end: str
) -> Iterator[tuple[str, str]]:
    """Yields each call's header and arguments, from a run of calls that have their own markers.

    A call is `call_begin`, a header, `header_end`, JSON and `call_end`. The JSON may be in a
    Markdown fence.
    """
    position = skip_whitespace(text, 0)
    while position < len(text):
        if not text.startswith(call_begin, position):
            raise ValueError("text between the calls")
        header_start = position + len(call_begin)
        delimiter = header_end.search(text, header_start)
        if delimiter is None:
            raise ValueError("no arguments")
        header = text[header_start : delimiter.start()].strip()
        json_start = skip(_OPTIONAL_FENCE, text, delimiter.end())
        json_end = json_value_end(text, json_start)
        yield header, text[json_start:json_end]
        position = skip(_OPTIONAL_FENCE, text, json_end)
        if not text.startswith(call_end, position):
            raise ValueError("text after the arguments")
        position = skip_whitespace(text, position + len(call_end))
