"""Copies Python's literals into a call as JSON. Models mix the two, so JSON is taken as well."""

import json
import re
import unicodedata
from collections.abc import Mapping
from typing import ClassVar

from kvrelay.text.tools.format import Call, json_string
from kvrelay.text.tools.scanner import MalformedError, Reading, Scanner
from kvrelay.text.tools.values import CONSTANTS, NUMBER, Container, ForeignSyntax, read_json_escape

KEYWORD = re.compile(r"[\w-]*")  # Unlike Python's, an argument's name may hold a hyphen.

_QUOTES = ('"', "'", '"""', "'''")
_STRING_STARTS = (*_QUOTES, *(prefix + quote for prefix in "rRuU" for quote in _QUOTES))
LITERAL_STARTS = (*_STRING_STARTS, *CONSTANTS, *"{[(+-.0123456789")

_NUMBER_CHARACTERS = re.compile(r"[\w.+-]*")
_ESCAPED = dict(zip("abfnrtv\\'\"/", "\a\b\f\n\r\t\v\\'\"/", strict=True)) | {"\n": ""}
_HEX_DIGITS = {"x": 2, "U": 8}
_HEX = re.compile(r"[0-9a-fA-F]+")
_OCTAL = re.compile(r"[0-7]{1,3}")
_CHARACTER_NAME = re.compile(r"[A-Za-z0-9 -]*")


class _PythonSyntax(ForeignSyntax):
    brackets: ClassVar[Mapping[str, str]] = {"{": "}", "[": "]", "(": ")"}

    def read_key(
        self, scanner: Scanner, call: Call, *, is_argument: bool
    ) -> Reading[tuple[str, str]]:
        start = scanner.position
        if is_argument:
            key = yield from scanner.take(KEYWORD)
        elif (yield from scanner.looking_at(*_STRING_STARTS)):
            key = yield from self.read_string(scanner, call)
        else:
            key = yield from _read_number(scanner)
        yield from scanner.blanks()
        separator = yield from scanner.accept("=" if is_argument else ":")
        if not separator or (is_argument and not key):
            raise MalformedError(since=start)
        return key, json_string(key) + ": "

    def copy_scalar(self, scanner: Scanner, call: Call, argument: str | None) -> Reading[None]:
        if (yield from scanner.looking_at(*_STRING_STARTS)):
            yield from self.copy_string(scanner, call)
        elif constant := (yield from scanner.accept(*CONSTANTS)):
            call.write(CONSTANTS[constant])
        else:
            call.write((yield from _read_number(scanner)))

    def copy_string(self, scanner: Scanner, call: Call) -> Reading[None]:
        """Copies a run of string literals as one string, as Python joins them."""
        start = yield from scanner.expect(*_STRING_STARTS)
        call.unsure_since = scanner.position
        call.write('"')
        while start:
            yield from _copy_rest_of_string(scanner, call, start)
            start = yield from scanner.accept_after_blanks(*_STRING_STARTS)
        call.write('"')

    def _begin_value(
        self, scanner: Scanner, call: Call, argument: str | None
    ) -> Reading[Container | None]:
        """Parentheses around a string make no tuple. They let it go over several lines."""
        if (yield from scanner.peek()) == "(":
            trial = self._copy_grouped(scanner, call.draft())
            if (yield from scanner.look_ahead(trial)):
                yield from self._copy_grouped(scanner, call)
                return None
        return (yield from super()._begin_value(scanner, call, argument))

    def _copy_grouped(self, scanner: Scanner, call: Call) -> Reading[bool]:
        yield from scanner.expect("(")
        yield from scanner.blanks()
        yield from self.copy_string(scanner, call)
        return bool((yield from scanner.accept_after_blanks(")")))


def _copy_rest_of_string(scanner: Scanner, call: Call, start: str) -> Reading[None]:
    """`start` is the literal's prefix and opening quote, which have been read."""
    quote = start.lstrip("rRuU")
    is_raw = start[0] in "rR"
    while (yield from scanner.copy_until((quote, "\\"), call.write_escaped)) == "\\":
        if is_raw:  # The backslash stays, but still keeps a quote from closing the string.
            pair = yield from scanner.peek(2)
            scanner.skip(pair)
            call.write_escaped(pair)
        else:
            call.write((yield from _read_escape(scanner)))
    yield from scanner.expect(quote)


def _read_number(scanner: Scanner) -> Reading[str]:
    start = scanner.position
    text = yield from scanner.take(_NUMBER_CHARACTERS)
    if NUMBER.fullmatch(text):
        return text
    try:  # These are the likes of 1_000, 0xff and .5.
        is_float = "x" not in text.lower() and any(mark in text for mark in ".eE")
        return json.dumps(float(text) if is_float else int(text, 0), allow_nan=False)
    except ValueError:
        raise MalformedError(since=start) from None


def _read_escape(scanner: Scanner) -> Reading[str]:
    """Reads a backslash and what it escapes, and returns that as a part of a JSON string."""
    if (yield from scanner.peek(2)) == "\\u":
        return (yield from read_json_escape(scanner))
    start = scanner.position
    scanner.skip("\\")
    letter = yield from scanner.peek()
    try:
        if letter in _ESCAPED:
            scanner.skip(letter)
            character = _ESCAPED[letter]
        elif letter in _HEX_DIGITS:
            scanner.skip(letter)
            digits = yield from scanner.peek(_HEX_DIGITS[letter])
            if len(digits) < _HEX_DIGITS[letter] or not _HEX.fullmatch(digits):
                raise MalformedError(since=start)
            scanner.skip(digits)
            character = chr(int(digits, 16))
        elif octal := _OCTAL.match((yield from scanner.peek(3))):
            scanner.skip(octal[0])
            character = chr(int(octal[0], 8))
        elif (yield from scanner.accept("N{")):
            character = unicodedata.lookup((yield from scanner.take(_CHARACTER_NAME)))
            yield from scanner.expect("}")
        else:  # Python keeps the backslash of an escape that it does not know.
            character = "\\"
        character.encode()  # This refuses half of a surrogate pair.
    except (KeyError, ValueError, OverflowError):
        raise MalformedError(since=start) from None
    return json_string(character)[1:-1]


PYTHON = _PythonSyntax()
