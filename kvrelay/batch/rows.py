"""The rows of a batch's output, in the shape that OpenAI and vLLM give them.

An answer's `id` is a hash of its request and of the model. So the output file alone says which
requests it has answered, and an answer to a request that has changed since is never taken for one.
"""

import hashlib
import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from kvrelay.batch.lines import BadLine, Request

_ID_PREFIX = "kvrelay-"
_HASH_BYTES = 16
_ROW_START = b'{"id":"' + _ID_PREFIX.encode()


@dataclass(frozen=True)
class Reply:
    """What the server said to a request in the end."""

    status: int
    body: dict[str, Any] | None
    request_id: str | None = None
    cause: str = ""  # This explains a failure that has no body.


@dataclass(frozen=True)
class Row:
    line: int  # of the input
    data: bytes  # JSON, with its line feed
    status: int
    error: str | None  # the message


@dataclass(frozen=True)
class SavedRow:
    """What a run needs to know about a row that an earlier run wrote."""

    id: str
    custom_id: object
    is_answer: bool


def answer_id(request: Request, model: str) -> str:
    return _hashed_id(json.dumps([model, request.custom_id, request.url]).encode() + request.body)


def row_of_reply(request: Request, reply: Reply, model: str) -> Row:
    if reply.status != HTTPStatus.OK:
        code, cause = _read_error(reply)
        return _error_row(BadLine(request.line, request.custom_id, code, cause), reply)
    row_id = answer_id(request, model)
    data = _encode(row_id, request.custom_id, reply, reply.request_id or row_id, error=None)
    return Row(request.line, data, reply.status, error=None)


def row_of_bad_line(bad: BadLine) -> Row:
    return _error_row(bad, Reply(HTTPStatus.BAD_REQUEST, body=None))


def read_saved_row(data: bytes) -> SavedRow | None:
    """Returns None for anything but a whole row of this command's."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return None
    match fields:
        case {"id": str(row_id), "custom_id": custom_id, "error": error, "response": dict()}:
            if row_id.startswith(_ID_PREFIX):
                return SavedRow(row_id, custom_id, is_answer=error is None)
    return None


def begins_like_a_row(data: bytes) -> bool:
    return data.startswith(_ROW_START) or _ROW_START.startswith(data)


def _error_row(bad: BadLine, reply: Reply) -> Row:
    """The same failure gets the same bytes, so repeating a finished run changes no file."""
    message = f"Line {bad.line}: {bad.cause}"
    row_id = _hashed_id(json.dumps(message).encode())
    error = {"code": bad.code, "message": message, "line": bad.line}
    data = _encode(row_id, bad.custom_id, reply, request_id=row_id, error=error)
    return Row(bad.line, data, reply.status, message)


def _read_error(reply: Reply) -> tuple[str, str]:
    """Returns the code and the cause. OpenAI's and Anthropic's errors both have this shape."""
    match reply.body:
        case {"error": {"message": str(cause)} as error}:
            code = error.get("code") or error.get("type") or reply.status
            return str(code), cause
    code = "server_error" if reply.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "refused"
    return code, reply.cause or f"The server answered {reply.status}."


def _encode(
    row_id: str, custom_id: str | None, reply: Reply, request_id: str, error: dict[str, Any] | None
) -> bytes:
    """The row is ASCII, so no reader can take a character of a reply for the end of the line."""
    response = {"status_code": reply.status, "request_id": request_id, "body": reply.body}
    fields = {"id": row_id, "custom_id": custom_id, "response": response, "error": error}
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _hashed_id(data: bytes) -> str:
    return _ID_PREFIX + hashlib.blake2b(data, digest_size=_HASH_BYTES).hexdigest()
