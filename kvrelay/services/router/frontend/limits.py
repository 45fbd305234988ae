"""The most that one request may ask for. docs/api.md lists these."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json

from kvrelay.errors import RequestError

MESSAGE_BYTES = 20 << 20  # Parsing takes up to eight times this, before anything can be checked.
N = 128
CHOICES = 1024  # prompts times n
BATCH_TOKENS = 4 << 20  # in the prompts of all choices
PROMPT_LOGPROBS = 1 << 18  # of one prompt, alternatives included: they travel in one message
BATCH_PROMPT_LOGPROBS = 1 << 20
UNSTREAMED_TOKENS = 1 << 22  # in the replies of all choices, which a gateway holds to their end
UNSTREAMED_LOGPROBS = 1 << 20  # of those tokens and their alternatives
ECHO_BYTES = 32 << 20  # over all choices
TOKEN_LIST = 1024  # each entry costs time in every step, which all streams share
ALLOWED_TOKENS = 16_384
BAD_WORDS = 128
NAME_CHARS = 1024
STOPS, STOP_CHARS = 64, 1024
MESSAGES = 16_384
CHAT_BYTES = 8 << 20
CONTROL_SPELLINGS = 1 << 16  # in a chat, where each is marked with 24 characters
ARGUMENT_VALUES = 1 << 18  # in a chat's past tool calls, where each becomes a Python object
TOOLS = 1024
SCHEMA_CHARS = 1 << 20  # of a schema, of all choices together, or of all tools together
BATCH_GRAMMAR_BYTES = 64 << 20  # each choice carries its own copy to the workers
REGEX_CHARS = 16 << 10
GRAMMAR_CHARS, GRAMMAR_LINES = 64 << 10, 1000
TOKENIZE_CHARS = 4 << 20
TOKENIZE_TOKENS = 2 << 20
TOKENIZE_SPELLINGS = 1 << 19
DETOKENIZE_BYTES = 8 << 20
DETOKENIZE_TOKENS = 1 << 20


def check_range(param: str, value: float, low: float, high: float, what: str = "") -> None:
    if not low <= value <= high:  # NaN fails too
        raise RequestError(f"{what or param} must be between {low} and {high}; got {value}.", param)


def check_size(param: str, size: int, most: int, unit: str = "entries") -> None:
    if size > most:
        raise RequestError(f"The size of {param} is {size} {unit}, and the limit is {most}.", param)


def check_token_ids(param: str, ids: Iterable[int], vocab_size: int) -> None:
    for token in ids:
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{param} has the token id {token}, "
                f"and the vocabulary runs from 0 to {vocab_size - 1}.",
                param,
            )


def json_object(param: str, text: str) -> dict[str, Any]:
    """This parser bounds the nesting, and refuses what UTF-8 cannot hold."""
    check_size(param, len(text), SCHEMA_CHARS, "characters")
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"{param} is not valid JSON: {error}.", param) from None
    if not isinstance(value, dict):
        raise RequestError(f"{param} must be a JSON object.", param)
    return value
