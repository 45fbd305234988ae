"""The parts into which a chat reply is sorted, in the order in which the model wrote them.

A tool call is a CallStart, any number of Arguments and a CallEnd, with no other part between them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class CallStart:
    name: str
    id: str = ""  # empty unless the model writes an id, and expects it back


@dataclass(slots=True)
class Arguments:
    """More of a call's JSON object. The closing brace comes only once the call is whole."""

    text: str


@dataclass(slots=True)
class CallEnd:
    is_broken: bool = False
    malformed_text: str = ""  # what the model wrote in a broken call, from where it broke
    source: str = ""  # all of a broken call, as the model wrote it


Part: TypeAlias = Reasoning | Text | CallStart | Arguments | CallEnd


@dataclass(slots=True)
class Recipient:
    """Says that the Text after it holds the arguments for a tool. With no tool, it is the answer.

    This is for replies that are divided into messages, and never reaches the client.
    """

    tool: str = ""


# A reply is first split into these. Tool calls are then read from its Text.
Segment: TypeAlias = Reasoning | Text | Recipient


class WholeCalls:
    """Holds each call back until it has ended, and turns a broken one back into text."""

    def __init__(self) -> None:
        self._held: list[Part] = []

    def filter(self, parts: Iterable[Part]) -> Iterator[Part]:
        for part in parts:
            if isinstance(part, CallStart | Arguments):
                self._held.append(part)
            elif not isinstance(part, CallEnd):
                yield part
            else:
                yield from [Text(part.source)] if part.is_broken else [*self._held, part]
                self._held = []
