"""Streams a call's arguments so that they end as a JSON object, even if the call breaks.

A tool_use block has no way to say that it is broken, and its `input` must be an object. Clients
parse the deltas leniently: they would run `{"path": "/tmp/bu` as a call, and raise at a syntax
error, which loses the whole reply. So a broken call is completed as valid JSON that no tool takes:

    {"path": "/tmp/bu", "path": {"INVALID_JSON": true}, "INVALID_JSON": "{\\"path\\": \\"/tmp/bu"}

What has been sent cannot be taken back, but the last of two equal keys wins. The marker is not
null, which an optional parameter would accept, and which Go's decoder would skip.
"""

import math
import re

from pydantic_core import to_json

INVALID_JSON_KEY = "INVALID_JSON"

_QUOTED_KEY = f'"{INVALID_JSON_KEY}"'
_INVALID_VALUE = f"{{{_QUOTED_KEY}: true}}"
# Clients' parsers refuse what goes beyond these, and so would this server's in the next turn.
_MAX_DEPTH = 100
_MAX_NUMBER_CHARS = 300
_LONGEST_ESCAPE_CHARS = len(r"\ud83d\ude00")

# This matches only whole characters. Half of a surrogate pair is none, and parsers raise at one.
_STRING_CHARACTERS = re.compile(
    r"""(?: [^"\\\x00-\x1f]+
          | \\[^u]
          | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
          | \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}
        )*+""",
    re.VERBOSE,
)
_LITERAL = re.compile(r'[^\s,:"{}\[\]]+')  # a number, true, false or null
_CLOSERS = {"{": "}", "[": "]"}


class ToolInput:
    """Takes the beginning of a valid JSON object in pieces, and returns what may be sent of it.

    What has been sent always ends in a string value, or after a whole value or an opening bracket.
    From there, quotes and brackets are enough to close it.
    """

    def __init__(self) -> None:
        self._raw: list[str] = []
        self._unscanned = ""  # a literal or an escape that the next piece may continue
        self._is_unusable = False  # The JSON is valid, but clients could not parse it.
        self._open_closers: list[str] = []
        self._expects_key = False
        self._in_string = False
        self._is_complete = False
        self._held: list[str] = []  # commas, keys and colons whose value has not begun
        self._sendable: list[str] = []
        self._key: list[str] = []  # the spelling of a top-level key whose value has not begun
        self._sent_keys: list[str] = []

    def push(self, piece: str) -> str:
        self._raw.append(piece)
        text = self._unscanned + piece
        self._unscanned = ""
        position = 0
        while position < len(text) and not (self._is_unusable or self._is_complete):
            scan = self._scan_string if self._in_string else self._scan_token
            position = scan(text, position)
        sendable = "".join(self._sendable)
        self._sendable.clear()
        return sendable

    def finish(self, *, is_broken: bool, malformed_text: str = "") -> str:
        """Returns the rest of the object."""
        raw_text = "".join(self._raw) + malformed_text
        if not is_broken and self._is_complete:
            return "".join(self._held)
        if not is_broken and not raw_text:
            return "{}"
        members = [f"{key}: {_INVALID_VALUE}" for key in self._sent_keys]
        members.append(f"{_QUOTED_KEY}: {to_json(raw_text).decode()}")
        return self._up_to_next_member() + ", ".join(members) + "}"

    def _up_to_next_member(self) -> str:
        """Returns what leads from the end of the sent text to a new key of the outermost object."""
        if not self._sent_keys:
            return "" if self._open_closers else "{"
        in_string_value = self._in_string and not self._expects_key
        quote = '"' if in_string_value else ""
        return quote + "".join(reversed(self._open_closers[1:])) + ", "

    def _scan_string(self, text: str, start: int) -> int:
        characters = _STRING_CHARACTERS.match(text, start)
        assert characters
        end = characters.end()
        if text.startswith('"', end):
            self._add_to_string(text[start : end + 1])
            self._in_string = False
            return end + 1
        self._add_to_string(text[start:end])
        self._unscanned = text[end:]
        self._is_unusable = len(self._unscanned) >= _LONGEST_ESCAPE_CHARS
        return len(text)

    def _add_to_string(self, text: str) -> None:
        if not self._expects_key:
            self._send(text)
            return
        self._held.append(text)
        if len(self._open_closers) == 1:
            self._key.append(text)

    def _scan_token(self, text: str, start: int) -> int:
        if literal := _LITERAL.match(text, start):
            self._add_literal(literal.group(), may_go_on=literal.end() == len(text))
            return literal.end()
        character = text[start]
        match character:
            case '"':
                self._in_string = True
                self._add_to_string(character)
            case "{" | "[":
                self._open(character)
            case "}" | "]":
                self._close(character)
            case ",":
                self._expects_key = self._open_closers[-1] == "}"
                self._held.append(character)
            case ":":
                self._expects_key = False
                self._held.append(character)
            case _:
                self._held.append(character)
        return start + 1

    def _add_literal(self, literal: str, *, may_go_on: bool) -> None:
        if len(literal) > _MAX_NUMBER_CHARS:
            self._is_unusable = True
        elif may_go_on:
            self._unscanned = literal
        elif literal in ("true", "false", "null") or math.isfinite(float(literal)):
            self._send(literal)
        else:
            self._is_unusable = True

    def _open(self, bracket: str) -> None:
        if len(self._open_closers) == _MAX_DEPTH:
            self._is_unusable = True
            return
        self._send(bracket)
        self._open_closers.append(_CLOSERS[bracket])
        self._expects_key = bracket == "{"

    def _close(self, bracket: str) -> None:
        self._expects_key = False
        if len(self._open_closers) == 1:  # Only the call's end tells whether it may be run.
            self._held.append(bracket)
            self._is_complete = True
        else:
            self._send(bracket)
            self._open_closers.pop()

    def _send(self, text: str) -> None:
        """Releases a part of a value, and with it all that was held back for that value."""
        if self._key:
            self._sent_keys.append("".join(self._key))
            self._key.clear()
        self._sendable += self._held
        self._sendable.append(text)
        self._held.clear()
