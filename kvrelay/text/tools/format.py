"""Defines a tool-call format, and the call that a format's reader fills in."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kvrelay.text.parts import Arguments, CallEnd, CallStart, Part
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner, discard
from kvrelay.text.tools.schemas import fits_arguments

# This has the JSON schema of each offered tool's parameters, by the tool's name.
ToolSchemas = Mapping[str, Any]

_MAX_REMAINDER_CHARS = 200


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a model writes tool calls. A section is an opener, one or more calls, and the closer."""

    # This reads one call, from its `call_opener` up to its `call_closer`, or raises MalformedError.
    read_call: Callable[[Scanner, "Call"], Reading[None]]
    openers: tuple[str, ...] = ()
    closer: str = ""
    # These surround each call of a section, if calls have markers of their own.
    call_opener: str = ""
    call_closer: str = ""
    # If a section may be a list in square brackets, this matches the beginning of a call in it.
    list_element: re.Pattern[str] | None = None
    # A section without an opener begins with one of these. So may prose, or an answer in JSON.
    bare_starts: tuple[str, ...] = ()
    # A call that has lost its opener begins with this. It counts only if the closer follows it.
    stray_start: str = ""
    is_forced: bool = False  # The text is known to be a section, from its first character on.
    # The tokenizer may have these as special tokens, which the detokenizer must then not skip.
    inner_markers: tuple[str, ...] = ()
    # These tokens end the model's turn, even if its files do not list them as EOS tokens.
    turn_enders: tuple[str, ...] = ()

    @property
    def opener(self) -> str:
        """The opener that the model's chat template writes."""
        return self.openers[0]

    @property
    def has_lists(self) -> bool:
        return self.list_element is not None

    @property
    def call_start(self) -> str:
        """What a call in a section begins with, or "" if that is not fixed."""
        return self.call_opener or ("{" if self.has_lists else "")

    @cached_property
    def boundaries(self) -> tuple[str, ...]:
        """The markers that stand between calls."""
        return tuple(filter(None, (*self.openers, self.closer, self.call_opener, self.call_closer)))

    @property
    def markers(self) -> tuple[str, ...]:
        return self.boundaries + self.inner_markers


class Call:
    """A call that is being read. It sends nothing until it has started, which cannot be undone.

    A reader gives it the name, and writes the members of the arguments' JSON object. The call adds
    the braces, and the closing one only when the reader has found nothing wrong.
    """

    def __init__(
        self,
        format: ToolFormat,
        schemas: ToolSchemas,
        *,
        is_marked: bool,
        send: Callable[[Part], object] = discard,
    ) -> None:
        self.format = format
        self.schemas = schemas
        self.is_marked = is_marked  # An opener has announced the call, so it is no prose.
        self.name = ""
        self.has_started = False
        # If it never starts, it was a broken call rather than prose, and its neighbours may count.
        self.resembles_call = False
        # If the call breaks now, the next may have begun from here on: a string that lacks its
        # closing quote runs on into it, and a list that lacks its bracket takes its comma.
        self.unsure_since: int | None = None
        self._send = send
        self._members: list[str] = []

    @property
    def schema(self) -> Any:
        return self.schemas.get(self.name)

    @property
    def written(self) -> str:
        return "".join(self._members)

    def draft(self) -> "Call":
        """Returns a call that sends nothing, for reading a value that may not be wanted."""
        return Call(self.format, self.schemas, is_marked=False)

    def begin(self, name: str, call_id: str = "") -> None:
        """Names the call, and starts it. Without a marker, only an offered tool's name does so."""
        if not name or not name.isprintable():
            raise MalformedError
        self.name = name
        self.resembles_call = True
        if self.is_marked or name in self.schemas:
            self.has_started = True
            self._send(CallStart(name, call_id))
            self._send(Arguments("{" + self.written))

    def write(self, json_text: str) -> None:
        self._members.append(json_text)
        if self.has_started and json_text:
            self._send(Arguments(json_text))

    def write_escaped(self, text: str) -> None:
        """Writes more of a string's text."""
        self.write(json_string(text)[1:-1])

    def end(self) -> None:
        if not self.has_started:
            raise MalformedError
        self._send(Arguments("}"))
        self._send(CallEnd())

    def end_broken(self, malformed_text: str, source: str) -> None:
        # A client may append the malformed text to the arguments, and must not get a call to run.
        if is_json("{" + self.written + malformed_text):
            malformed_text = ""
        self._send(CallEnd(is_broken=True, malformed_text=malformed_text, source=source))

    def is_at_boundary(self, scanner: Scanner) -> Reading[bool]:
        """Reads any blanks, and returns whether a boundary or the model's own end follows."""
        yield from scanner.blanks()
        if (yield from scanner.looking_at(*self.format.boundaries)):
            return True
        return not (yield from scanner.peek()) and not scanner.is_cut_off

    def ends_without_arguments(self, scanner: Scanner) -> Reading[bool]:
        """Reads any blanks after the name, and returns whether the model means no arguments.

        Without a closer it may have given the call up, so the tool must then require none.
        """
        if not (yield from self.is_at_boundary(scanner)):
            return False
        closers = (self.format.call_closer, self.format.closer)
        if not (yield from scanner.peek()):
            return scanner.ends_at_closer or fits_arguments(self.schema, ())
        if any(closers):  # Any other boundary shows that the model has begun anew.
            return bool((yield from scanner.looking_at(*closers)))
        return fits_arguments(self.schema, ())

    def expect_end(self, scanner: Scanner) -> Reading[None]:
        """Checks that only a boundary follows the closed arguments, if anything does.

        Any other text may be the rest of the arguments, which a stray quote has closed too early.
        """
        start = scanner.position
        is_at_boundary = yield from self.is_at_boundary(scanner)
        if not is_at_boundary and not (yield from scanner.ends_within(*self.format.boundaries)):
            raise MalformedError(since=start)
        scanner.rewind(start)

    def expect_no_remainder(self, scanner: Scanner) -> Reading[None]:
        """Is for calls that prose may follow. That must not close a brace on the same line."""
        start = scanner.position
        stops = ("{", "}", "\n", *self.format.boundaries)
        if (yield from scanner.copy_until(stops, discard, max_chars=_MAX_REMAINDER_CHARS)) == "}":
            raise MalformedError(since=start)
        scanner.rewind(start)


def json_string(text: str) -> str:
    return json.encoder.encode_basestring(text)


def is_json(text: str) -> bool:
    """Returns whether Python's parser takes the text, which also takes NaN and raw line ends."""
    try:
        json.loads(text, strict=False, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True
