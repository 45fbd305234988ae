"""Anthropic's error shape."""

import re
from http import HTTPStatus
from typing import Literal

from pydantic import BaseModel

from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.http_errors import HttpError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",  # This is the only type that clients retry in the middle of a stream.
}
# These are the figures in the router's message about a prompt that is too long.
_PROMPT_AND_CONTEXT_LENGTH = re.compile(r"((?:over )?\d+) tokens\..* context length is (\d+)")


class AnthropicProblem(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicProblem
    request_id: str | None = None


def error_body(error: HttpError) -> Json:
    is_server_error = error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    default_type = "api_error" if is_server_error else "invalid_request_error"
    error_type = _ERROR_TYPES.get(error.status, default_type)
    return {"type": "error", "error": {"type": error_type, "message": _message(error)}}


def _message(error: HttpError) -> str:
    """Gives a prompt that is too long Anthropic's wording, at which clients compact their chat."""
    if error.code != "context_length_exceeded":
        return error.message
    figures = _PROMPT_AND_CONTEXT_LENGTH.search(error.message)
    if figures is None:  # It was refused before its tokens were counted.
        return error.message.replace("The prompt is too long", "prompt is too long")
    prompt_length, context_length = figures.groups()
    longest_prompt = int(context_length) - 1  # The reply needs room for a token.
    return f"prompt is too long: {prompt_length} tokens > {longest_prompt} maximum"
