"""The rows of a batch's output, in the shape that OpenAI and vLLM give them.

An answer's `id` is a hash of the model, and then one of its request. So the output file alone says
which requests it has answered, and shows when a request or the model has changed since.
"""

import hashlib
import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from kvrelay.batch.lines import BadLine, Request, quoted

_ID_PREFIX = "kvrelay-"
_MODEL_HASH_BYTES = 6
_HASH_BYTES = 12
_ROW_START = b'{"id":"' + _ID_PREFIX.encode()


@dataclass(frozen=True)
class Reply:
    """What the server said to a request in the end."""

    status: int
    body: dict[str, Any] | None
    request_id: str | None = None
    cause: str = ""  # This explains a failure that has no body.

    @property
    def error_message(self) -> str:
        """OpenAI's and Anthropic's errors both have this shape."""
        match self.body:
            case {"error": {"message": str(message)}}:
                return message
        return self.cause or f"The server answered {self.status}."

    @property
    def error_code(self) -> str:
        match self.body:
            case {"error": dict(error)}:
                return str(error.get("code") or error.get("type") or self.status)
        return "server_error" if self.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "refused"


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

    def answers(self, request: Request, model: str) -> bool:
        return self.id == _answer_id(request, model)

    def why_stale(self, request: Request | None, model: str) -> str:
        """`request` is the input's line with this row's custom_id."""
        custom_id = f"the custom_id {quoted(self.custom_id)}"
        if not self.id.startswith(_model_prefix(model)):
            return f"Another model, or other flags that shape replies, answered {custom_id}."
        if request is None:
            return f"The input no longer has a valid line with {custom_id}."
        return f"Line {request.line}, with {custom_id}, has changed since it was answered."


def row_of_reply(request: Request, reply: Reply, model: str) -> Row:
    if reply.status != HTTPStatus.OK:
        bad = BadLine(request.line, request.custom_id, reply.error_code, reply.error_message)
        return _error_row(bad, reply)
    row_id = _answer_id(request, model)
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
    row_id = _ID_PREFIX + _hash(json.dumps(message).encode())
    error = {"code": bad.code, "message": message, "line": bad.line}
    data = _encode(row_id, bad.custom_id, reply, request_id=row_id, error=error)
    return Row(bad.line, data, reply.status, message)


def _encode(
    row_id: str, custom_id: str | None, reply: Reply, request_id: str, error: dict[str, Any] | None
) -> bytes:
    """The row is ASCII, so no reader can take a character of a reply for the end of the line."""
    response = {"status_code": reply.status, "request_id": request_id, "body": reply.body}
    fields = {"id": row_id, "custom_id": custom_id, "response": response, "error": error}
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _answer_id(request: Request, model: str) -> str:
    head = json.dumps([request.custom_id, request.url]).encode()
    return _model_prefix(model) + _hash(head + request.body)


def _model_prefix(model: str) -> str:
    return _ID_PREFIX + _hash(json.dumps(model).encode(), _MODEL_HASH_BYTES)


def _hash(data: bytes, size_bytes: int = _HASH_BYTES) -> str:
    return hashlib.blake2b(data, digest_size=size_bytes).hexdigest()
