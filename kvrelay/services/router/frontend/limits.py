"""The most that one request may ask for, and the checks that enforce it. See docs/api.md."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from kvrelay.errors import RequestError

# Parsing a gRPC message takes up to eight times its size, before anything in it can be checked.
MESSAGE_BYTES = 20 << 20
NAME_CHARS = 1024  # a request id, a cache salt, a tool's name or a whitespace pattern

# Prompts and choices. A BATCH limit is for the sum over all choices of a request.
N = 128
CHOICES = 1024  # prompts times n
BATCH_TOKENS = 4 << 20
PROMPT_LOGPROBS = 1 << 18  # One prompt's logprobs and top logprobs travel in one message.
BATCH_PROMPT_LOGPROBS = 1 << 20
ECHO_BYTES = 32 << 20  # over all choices

# A gateway holds a reply that is not streamed in memory, until all of its choices have ended.
UNSTREAMED_TOKENS = 1 << 22
UNSTREAMED_LOGPROBS = 1 << 20  # top logprobs included

# Sampling.
TOKEN_LIST = 1024  # Each logit bias or stop token costs time in steps that all streams share.
ALLOWED_TOKENS = 16_384
BAD_WORDS = 128
STOPS = 64
STOP_CHARS = 1024

# Chats.
MESSAGES = 16_384
CHAT_BYTES = 8 << 20
CONTROL_SPELLINGS = 1 << 16  # Each control token that a chat spells gets a 24-character mark.
ARGUMENT_VALUES = 1 << 18  # Each JSON value in a past tool call becomes a Python object.
TOOLS = 1024

# Structured output.
SCHEMA_CHARS = 1 << 20  # one schema, the strings of `choice` together, or all tools together
BATCH_GRAMMAR_BYTES = 64 << 20  # Each choice carries its own copy of the grammar to the workers.
REGEX_CHARS = 16 << 10
GRAMMAR_CHARS = 64 << 10
GRAMMAR_LINES = 1000

# The Tokenize and Detokenize calls.
TOKENIZE_CHARS = 4 << 20
TOKENIZE_TOKENS = 2 << 20
TOKENIZE_SPELLINGS = 1 << 19
DETOKENIZE_BYTES = 8 << 20
DETOKENIZE_TOKENS = 1 << 20


def check_range(param: str, value: float, low: float, high: float, subject: str = "") -> None:
    """Refuses a value outside the range, or NaN. The message begins with `subject`, or `param`."""
    if not low <= value <= high:
        message = f"{subject or param} must be between {low} and {high}; got {value}."
        raise RequestError(message, param)


def check_size(param: str, size: int, limit: int, unit: str = "entries") -> None:
    if size > limit:
        message = f"The size of {param} is {size} {unit}, and the limit is {limit}."
        raise RequestError(message, param)


def check_token_ids(param: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{param} has the token id {token}, "
                f"and the vocabulary runs from 0 to {vocab_size - 1}.",
                param,
            )


def parse_json_object(param: str, text: str) -> dict[str, Any]:
    """Parses with pydantic, which bounds the nesting and refuses what UTF-8 cannot hold."""
    check_size(param, len(text), SCHEMA_CHARS, "characters")
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"{param} is not valid JSON: {error}.", param) from None
    if not isinstance(value, dict):
        raise RequestError(f"{param} must be a JSON object.", param)
    return value
