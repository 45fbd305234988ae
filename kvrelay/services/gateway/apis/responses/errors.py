"""OpenAI's error shape, with this API's names for the fields that the router complains of."""

import re

from kvrelay.services.gateway.apis.openai import errors as chat_errors
from kvrelay.services.gateway.apis.openai.errors import Error
from kvrelay.services.gateway.encoding import Json
from kvrelay.services.gateway.http_errors import HttpError

__all__ = ["Error", "error_body"]

_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "logprobs": "top_logprobs",
    "reasoning_effort": "reasoning.effort",
}
# "messages" is left as it is in a sentence, where it means the chat that the input became.
_RENAMED_IN_TEXT = re.compile(r"\b(max_tokens|reasoning_effort|^logprobs)\b")


def error_body(error: HttpError) -> Json:
    if error.param in _FIELD_NAMES:
        error = HttpError(
            error.status,
            _RENAMED_IN_TEXT.sub(lambda name: _FIELD_NAMES[name[0]], error.message),
            param=_FIELD_NAMES[error.param],
            code=error.code,
        )
    return chat_errors.error_body(error)
