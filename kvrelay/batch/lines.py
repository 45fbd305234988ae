"""Reads a batch's input. Each line that is not blank becomes a request, or a bad line."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from io import TextIOWrapper
from typing import Any, BinaryIO

# A line's `url` must be exactly one of these, so no line can choose where the key is sent.
ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")

_MAX_LINE_CHARS = 1 << 26
_MAX_QUOTED_CHARS = 80


@dataclass(frozen=True)
class Request:
    line: int
    custom_id: str
    url: str
    body: bytes  # JSON


@dataclass(frozen=True)
class BadLine:
    """A line that cannot be sent."""

    line: int
    custom_id: str | None
    code: str
    cause: str


class _LineError(Exception):
    def __init__(self, code: str, cause: str) -> None:
        super().__init__(cause)
        self.code = code


def read_lines(file: BinaryIO) -> Iterator[Request | BadLine]:
    """Splits at LF, CRLF and CR. Other line breaks, such as U+2028, may occur within strings."""
    # A byte that is not UTF-8 becomes a lone surrogate, and so spoils only its own line.
    lines = TextIOWrapper(file, encoding="utf-8", errors="surrogateescape")
    number = 0
    while text := lines.readline(_MAX_LINE_CHARS):
        number += 1
        if _is_cut_off(text):
            while _is_cut_off(text):
                text = lines.readline(_MAX_LINE_CHARS)
            cause = f"It is longer than {_MAX_LINE_CHARS:,} characters."
            yield BadLine(number, None, "line_too_long", cause)
            continue
        # Files that were joined have a byte-order mark on later lines too.
        text = text.removeprefix("\ufeff").rstrip()
        if text:
            yield _read_line(number, text)


def duplicate(request: Request, first_line: int) -> BadLine:
    cause = f"Line {first_line} already has the custom_id {quoted(request.custom_id)}."
    return BadLine(request.line, request.custom_id, "duplicate_custom_id", cause)


def quoted(value: object) -> str:
    """Returns a value of the user's as it can be shown in a message."""
    text = json.dumps(value)
    return text if len(text) <= _MAX_QUOTED_CHARS else text[:_MAX_QUOTED_CHARS] + "..."


def _is_cut_off(text: str) -> bool:
    return len(text) == _MAX_LINE_CHARS and not text.endswith("\n")


def _read_line(number: int, text: str) -> Request | BadLine:
    custom_id = None
    try:
        _check_encoding(text)
        fields = _parse(text)
        custom_id = _read_custom_id(fields)
        _check_method(fields)
        return Request(number, custom_id, _read_url(fields), _read_body(fields))
    except _LineError as error:
        return BadLine(number, custom_id, error.code, str(error))
    except RecursionError:
        return BadLine(number, custom_id, "invalid_json_line", "Its JSON is nested too deeply.")


def _check_encoding(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        cause = f"It is not UTF-8, at column {error.start + 1}. Save the file as UTF-8."
        raise _LineError("invalid_encoding", cause) from None


def _parse(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"It is not JSON ({error.msg}: column {error.colno})."
        raise _LineError("invalid_json_line", cause) from None
    except ValueError:
        raise _LineError("invalid_json_line", "A number in it has too many digits.") from None
    if not isinstance(fields, dict):
        cause = "It is not a JSON object. Put each request on a line of its own."
        raise _LineError("invalid_json_line", cause)
    return fields


def _read_custom_id(fields: dict[str, Any]) -> str:
    custom_id = fields.get("custom_id")
    if not (isinstance(custom_id, str) and custom_id):
        raise _wrong_field(fields, "custom_id", "a string that is not empty")
    return custom_id


def _check_method(fields: dict[str, Any]) -> None:
    if fields.get("method") not in ("POST", "post"):
        raise _wrong_field(fields, "method", "POST")


def _read_url(fields: dict[str, Any]) -> str:
    if fields.get("url") not in ROUTES:
        raise _wrong_field(fields, "url", f"one of {', '.join(ROUTES)}")
    return str(fields["url"])


def _read_body(fields: dict[str, Any]) -> bytes:
    body = fields.get("body")
    if not isinstance(body, dict):
        raise _wrong_field(fields, "body", "a JSON object")
    for name in ("stream", "background"):
        if body.get(name):
            cause = f"Its body sets {name}, but a row holds a whole reply. Leave {name} out."
            raise _LineError("invalid_body", cause)
    return json.dumps(body, separators=(",", ":")).encode()


def _wrong_field(fields: dict[str, Any], name: str, wanted: str) -> _LineError:
    found = f"is {quoted(fields[name])}" if name in fields else "is missing"
    return _LineError(f"invalid_{name}", f"Its {name} {found}. It must be {wanted}.")
