"""What a tool-call format is, and the JSON reading that most of them share."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

Schemas = Mapping[str, Any]  # each offered tool's parameters, by its name
_SPACE = re.compile(r"[ \t\r\n]*")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object
    id: str = ""  # if the model writes one, and expects it back

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name and self.name.isprintable()):
            raise ValueError("not a name")
        self.arguments.encode()  # an escape can spell half of a surrogate pair
        if not self.arguments.startswith("{") or json_value_end(self.arguments) < len(
            self.arguments
        ):
            raise ValueError("not a JSON object")


@dataclass(frozen=True)
class ToolFormat:
    opener: str
    closer: str | None  # None: the calls run to the end of the reply
    parse: Callable[[str, Schemas], list[ToolCall]]  # what is between the two, or raises ValueError
    quotes: tuple[str, str] = ('"', '"')  # between these, the closer is only data
    # Calls may also begin the reply with this. So may an answer, so they must name offered tools.
    bare_prefix: str | None = None
    inner_markers: tuple[
        str, ...
    ] = ()  # more markers, which the tokenizer may have as special tokens

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.closer, *self.inner_markers)))


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


# Values are passed on as the model spelled them, so numbers need no converting.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_refuse)


def json_value_end(text: str, start: int = 0) -> int:
    return _DECODER.raw_decode(text, start)[1]


def skip_space(text: str, start: int) -> int:
    return _SPACE.match(text, start).end()  # type: ignore[union-attr]


def split_json_values(text: str, separators: str) -> Iterator[str]:
    """The text of each value in a run of them, with at most one separator after each."""
    at = skip_space(text, 0)
    while at < len(text):
        end = json_value_end(text, at)
        yield text[at:end]
        at = skip_space(text, end)
        if text.startswith(tuple(separators), at):
            at = skip_space(text, at + 1)


def parse_json_call(text: str) -> ToolCall:
    """From one JSON value, {"name": ..., "arguments": ...}. Llama says "parameters"."""
    if not text.startswith("{"):
        raise ValueError("not a JSON object")
    parts = list(split_json_values(text[1:-1], ":,"))
    members = dict(zip(map(json.loads, parts[::2]), parts[1::2], strict=True))
    arguments = members.get("arguments", members.get("parameters", "{}"))
    if arguments.startswith('"'):  # as OpenAI's API has them
        arguments = json.loads(arguments).strip()
    return ToolCall(json.loads(members.get("name", "null")), arguments)


def split_section(text: str, opener: str, closer: str, middle: str) -> Iterator[tuple[str, str]]:
    """From a run of OPENER head MIDDLE json CLOSER, each head and its JSON. The JSON may be in a
    Markdown fence.
    """
    fence = re.compile(r"\s*(?:```(?:json)?\s*)?")
    at = skip_space(text, 0)
    while at < len(text):
        if not text.startswith(opener, at):
            raise ValueError("text between the calls")
        head = re.compile(middle).search(text, at + len(opener))
        if head is None:
            raise ValueError("no arguments")
        start = fence.match(text, head.end()).end()  # type: ignore[union-attr]
        end = json_value_end(text, start)
        yield text[at + len(opener) : head.start()].strip(), text[start:end]
        at = fence.match(text, end).end()  # type: ignore[union-attr]
        if not text.startswith(closer, at):
            raise ValueError("text after the arguments")
        at = skip_space(text, at + len(closer))
