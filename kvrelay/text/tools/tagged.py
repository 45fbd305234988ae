"""Copies arguments that stand between tags into a call, as JSON.

Such a value has no quotes and no escapes. So only the tool's schema can tell "12" from 12, and only
the tags after it can tell whether a tag inside it is a part of its text.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from kvrelay.text.tools.format import Call, json_string
from kvrelay.text.tools.python_values import PYTHON
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner, discard
from kvrelay.text.tools.schemas import argument_types, may_have_argument
from kvrelay.text.tools.values import JSON, type_of


@dataclass(frozen=True)
class Key:
    name: str
    types: set[str] | None = None  # if the tag gives them, in the schema's place


class TaggedArguments(ABC):
    """Reads one format's arguments. A subclass reads the tags that come before a value."""

    # An end tag that closes nothing is a part of the value. Otherwise it breaks the call.
    may_hold_end_tag = True

    def __init__(self, key_start: str, value_end: str, *, own_lines: bool = False) -> None:
        self._key_start = key_start
        self._value_end = value_end
        self._own_lines = own_lines  # A line end follows the key's tag, and another the value.

    @abstractmethod
    def read_key(self, scanner: Scanner) -> Reading[Key]:
        """Reads all that comes before a value, or raises MalformedError."""

    def copy_arguments(self, scanner: Scanner, call: Call) -> Reading[None]:
        """Reads up to the boundary that ends the call."""
        seen: set[str] = set()
        while not (yield from call.is_at_boundary(scanner)):
            start = scanner.position
            key = yield from self._accept_key(scanner)
            if key is None:
                raise MalformedError(since=start)
            call.write(f"{', ' if seen else ''}{json_string(key.name)}: ")
            seen.add(key.name)
            if self._own_lines:
                yield from scanner.accept("\n")
            types = key.types or argument_types(call.schema, key.name)
            if not (yield from self._copy_unless_string(scanner, call, types)):
                yield from self._copy_string(scanner, call, seen)
        if not seen and not (yield from call.ends_without_arguments(scanner)):
            raise MalformedError

    def is_at_argument_or_end(self, scanner: Scanner, call: Call) -> Reading[bool]:
        start = scanner.position
        found = (yield from call.is_at_boundary(scanner)) or (yield from self._accept_key(scanner))
        scanner.rewind(start)
        return bool(found)

    def _accept_key(self, scanner: Scanner) -> Reading[Key | None]:
        start = scanner.position
        try:
            return (yield from self.read_key(scanner))
        except MalformedError:
            scanner.rewind(start)
            return None

    def _copy_unless_string(self, scanner: Scanner, call: Call, types: set[str]) -> Reading[bool]:
        """Copies a value that is JSON and is not meant as a string. Leaves any other unread."""
        if types == {"string"}:
            return False
        start = scanner.position
        yield from scanner.blanks()
        first = yield from scanner.peek()
        may_be_string = "string" in types
        if first in ("{", "[") and type_of(first) in types and not may_be_string:
            yield from PYTHON.copy_value(scanner, call)
            if not (yield from self._accept_value_end(scanner, call)):
                raise MalformedError
            return True

        # The type shows only at the value's end, or where it stops being JSON.
        is_long = first in ("{", "[", '"')
        is_ruled_out = may_be_string and (first == '"' or type_of(first) not in types)
        if not is_long or (scanner.may_reread and not is_ruled_out):
            draft = call.draft()
            try:
                yield from JSON.copy_value(scanner, draft)
                is_allowed = not may_be_string or type_of(draft.written) in types
                if is_allowed and (yield from self._accept_value_end(scanner, call)):
                    call.write(draft.written)
                    return True
            except MalformedError:
                pass
            if scanner.is_cut_off:
                yield from scanner.copy_until((), discard)
                raise MalformedError(since=start)
        scanner.rewind(start)
        return False

    def _accept_value_end(self, scanner: Scanner, call: Call) -> Reading[bool]:
        """Reads the tag after a JSON value. Another tag may stand in for it."""
        if not (yield from scanner.accept_after_blanks(self._value_end)):
            yield from scanner.blanks()
            if not (yield from scanner.looking_at(self._key_start, *call.format.boundaries)):
                return False
        return (yield from self.is_at_argument_or_end(scanner, call))

    def _copy_string(self, scanner: Scanner, call: Call, seen: set[str]) -> Reading[None]:
        """Streams a string up to the first tag in it, and sends the rest once its end is known."""
        call.write('"')
        value_start = scanner.position
        tags = (self._value_end, self._key_start, *call.format.boundaries)
        yield from scanner.copy_until((*tags, *("\n" + tag for tag in tags)), call.write_escaped)
        start = scanner.position
        rest = None
        if scanner.may_reread:
            rest = yield from self._read_to_matching_tag(scanner, call)
        if rest is None:
            if scanner.is_cut_off:  # What looks like a later call may be a part of this value.
                raise MalformedError(since=start)
            scanner.rewind(start)
            rest = yield from self._read_to_next_argument(scanner, call, seen)
            if start == value_start and not rest.strip():  # There is neither a value nor its end.
                raise MalformedError
        call.write_escaped(rest.removesuffix("\n") if self._own_lines else rest)
        call.write('"')

    def _read_to_matching_tag(self, scanner: Scanner, call: Call) -> Reading[str | None]:
        """Returns the rest of a value whose own tags are balanced, like a quoted call's."""
        start = scanner.position
        depth = 0
        while tag := (yield from scanner.copy_until((self._value_end, self._key_start), discard)):
            if tag == self._key_start and (yield from self._accept_key(scanner)):
                depth += 1
                continue
            scanner.skip(tag)
            if tag == self._value_end and depth:
                depth -= 1
            elif tag == self._value_end:
                if (yield from self.is_at_argument_or_end(scanner, call)):
                    return scanner.text_since(start).removesuffix(tag)
                if not self.may_hold_end_tag:
                    break
        return None

    def _read_to_next_argument(self, scanner: Scanner, call: Call, seen: set[str]) -> Reading[str]:
        """Returns the rest of a value that lacks its end tag, or has a lone key's tag in it."""
        start = scanner.position
        closers = (call.format.call_closer, call.format.closer)
        tags = (self._value_end, self._key_start, *call.format.boundaries)
        while tag := (yield from scanner.copy_until(tags, discard)):
            tag_start = scanner.position
            if tag == self._key_start:
                key = yield from self._accept_key(scanner)
                is_end = key and key.name not in seen and may_have_argument(call.schema, key.name)
                if not key:
                    scanner.skip(tag)
            elif tag in closers:
                scanner.skip(tag)
                is_end = yield from call.is_at_boundary(scanner)
            else:
                scanner.skip(tag)
                if tag == self._value_end and (
                    yield from self.is_at_argument_or_end(scanner, call)
                ):
                    return scanner.text_since(start).removesuffix(tag)
                break  # The next call has begun, or there is no telling where the value ends.
            if is_end:
                scanner.rewind(tag_start)
                text = scanner.text_since(start)
                return text if self._own_lines else text.removesuffix("\n")
        scanner.rewind(start)
        raise MalformedError
