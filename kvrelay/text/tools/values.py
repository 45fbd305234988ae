"""Copies arguments that are written as JSON, or much like it, into a call as they stream.

What has been written is always the beginning of valid JSON. Mistakes are repaired only where that
loses and guesses nothing: a raw control character in a string, a comma before a closing bracket,
and Python's spelling of true, false and null.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from kvrelay.text.tools.format import Call
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner

CONSTANTS = {"true": "true", "false": "false", "null": "null"}
CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
# Python refuses to convert an integer of more than 4,300 digits.
NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,4000})(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")

_NUMBER_CHARACTERS = re.compile(r"[0-9eE.+-]*")
_ESCAPE = re.compile(
    r'\\["\\/bfnrt]'
    r"|\\u(?i:(?!d[89a-f])[0-9a-f]{4})"
    r"|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})"
)
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB]..")
_TYPES = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
# Clients' parsers are recursive. Rust's serde_json stops at 128 levels, and pydantic's at 200.
_MAX_DEPTH = 128


def type_of(json_text: str) -> str:
    """Returns the type of the JSON value that begins so, as a schema names it."""
    return _TYPES.get(json_text[:1], "number")


def read_json_escape(scanner: Scanner) -> Reading[str]:
    """Reads a backslash and what it escapes. Many parsers refuse half of a surrogate pair."""
    escape = yield from scanner.peek(2)
    if escape == "\\u":
        escape = yield from scanner.peek(6)
    if _HIGH_SURROGATE.fullmatch(escape):
        escape = yield from scanner.peek(12)
    if not _ESCAPE.fullmatch(escape):
        raise MalformedError
    scanner.skip(escape)
    return escape


@dataclass
class Container:
    """An object or an array that is still open."""

    closer: str
    is_object: bool
    items: int = 0
    commas: int = 0


class JsonSyntax:
    """Reads JSON, and keeps the model's spelling. A subclass reads other keys and scalars."""

    # This has the closing bracket for each opening one.
    brackets: ClassVar[Mapping[str, str]] = {"{": "}", "[": "]"}

    def copy_arguments(self, scanner: Scanner, call: Call, closer: str = "}") -> Reading[set[str]]:
        """Copies the arguments after their opening bracket, and returns their keys.

        It reads the closing bracket, but does not write it.
        """
        return self._copy_items(scanner, call, Container(closer, is_object=True), is_call=True)

    def copy_value(self, scanner: Scanner, call: Call) -> Reading[None]:
        container = yield from self._begin_value(scanner, call, argument=None)
        if container:
            yield from self._copy_items(scanner, call, container, is_call=False)
            call.write("}" if container.is_object else "]")

    def read_string(self, scanner: Scanner, call: Call) -> Reading[str]:
        """Returns a string's text, and writes nothing."""
        return (yield from self._read_spelled_string(scanner, call))[0]

    def read_key(
        self, scanner: Scanner, call: Call, *, is_argument: bool
    ) -> Reading[tuple[str, str]]:
        """Reads a key and its colon. Returns the key, and the JSON for both."""
        key, spelled = yield from self._read_spelled_string(scanner, call)
        blanks = yield from scanner.blanks()
        yield from scanner.expect(":")
        return key, spelled + blanks + ":"

    def copy_scalar(self, scanner: Scanner, call: Call, argument: str | None) -> Reading[None]:
        """`argument` is the value's key, unless the value is inside another."""
        if (yield from scanner.peek()) == '"':
            yield from self.copy_string(scanner, call)
        elif constant := (yield from scanner.accept(*CONSTANTS)):
            call.write(CONSTANTS[constant])
        else:
            start = scanner.position
            number = yield from scanner.take(_NUMBER_CHARACTERS)
            if not NUMBER.fullmatch(number):
                raise MalformedError(since=start)
            call.write(number)

    def copy_string(self, scanner: Scanner, call: Call) -> Reading[None]:
        yield from scanner.expect('"')
        call.unsure_since = scanner.position
        call.write('"')
        while (yield from scanner.copy_until(('"', "\\"), call.write_escaped)) == "\\":
            call.write((yield from read_json_escape(scanner)))
        yield from scanner.expect('"')
        call.write('"')

    def spell(self, gap: str) -> str:
        """Returns the JSON for the blanks, and perhaps the comma, between two tokens."""
        return gap

    def _read_spelled_string(self, scanner: Scanner, call: Call) -> Reading[tuple[str, str]]:
        start = scanner.position
        draft = call.draft()
        try:
            yield from self.copy_string(scanner, draft)
        except MalformedError:
            raise MalformedError(since=start) from None
        finally:
            if draft.unsure_since is not None:
                call.unsure_since = draft.unsure_since
        return json.loads(draft.written), draft.written

    def _begin_value(
        self, scanner: Scanner, call: Call, argument: str | None
    ) -> Reading[Container | None]:
        """Copies a whole scalar, or only the bracket that opens a container."""
        bracket = yield from scanner.peek()
        if bracket not in self.brackets:
            yield from self.copy_scalar(scanner, call, argument)
            return None
        if (yield from scanner.looking_at(*call.format.openers)):  # Mistral's is in brackets.
            raise MalformedError
        scanner.skip(bracket)
        call.write("{" if bracket == "{" else "[")
        return Container(self.brackets[bracket], is_object=bracket == "{")

    def _copy_items(
        self, scanner: Scanner, call: Call, outermost: Container, *, is_call: bool
    ) -> Reading[set[str]]:
        """Has a stack of its own, since each token would have to resume every recursive call."""
        arguments: set[str] = set()
        stack = [outermost]
        while stack:
            container = stack[-1]
            gap_start = scanner.position
            gap = yield from self._read_gap(scanner, call, container)
            if gap is None:
                stack.pop()
                if stack:
                    call.write("}" if container.is_object else "]")
                continue

            argument = None
            if container.is_object:
                is_argument = is_call and container is outermost
                try:
                    key, spelled = yield from self.read_key(scanner, call, is_argument=is_argument)
                except MalformedError:  # The gap has not been written either.
                    raise MalformedError(since=gap_start) from None
                call.unsure_since = None
                gap += spelled + self.spell((yield from scanner.blanks()))
                if is_argument:
                    argument = key
                    arguments.add(key)
            call.write(gap)
            container.items += 1
            if inner := (yield from self._begin_value(scanner, call, argument)):
                stack.append(inner)
            if len(stack) > _MAX_DEPTH:
                raise MalformedError
        return arguments

    def _read_gap(self, scanner: Scanner, call: Call, container: Container) -> Reading[str | None]:
        """Returns the JSON before the container's next item, or reads its closing bracket."""
        start = scanner.position
        if call.unsure_since is None:
            call.unsure_since = start
        gap = yield from scanner.blanks()
        has_comma = container.items > 0 and (yield from scanner.peek()) == ","
        blanks = gap
        if has_comma:
            scanner.skip(",")
            container.commas += 1
            blanks = yield from scanner.blanks()
            gap += "," + blanks
        if (yield from scanner.peek()) == container.closer:
            # In Python, (1) is a number, and its array has been opened by now.
            is_no_tuple = container.closer == ")" and container.items > 0 and not container.commas
            if is_no_tuple and not container.is_object:
                raise MalformedError
            scanner.skip(container.closer)
            call.unsure_since = None
            call.write(self.spell(blanks))
            return None
        if container.items and not has_comma:
            raise MalformedError(since=start)
        return self.spell(gap)


class ForeignSyntax(JsonSyntax):
    """A syntax that is not JSON, whose blanks are replaced by the usual ones."""

    def spell(self, gap: str) -> str:
        return ", " if "," in gap else ""


JSON = JsonSyntax()
