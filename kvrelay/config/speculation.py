"""--speculative-config, in vLLM's spelling."""

import json
from typing import Annotated

from pydantic import AfterValidator

from kvrelay.engine.spec_decode.ngram import NgramConfig

_EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 5}'
_DEFAULTS = {"num_speculative_tokens": 5, "prompt_lookup_max": 4, "prompt_lookup_min": 2}
_MAX_TOKENS = 32


def read_ngram_config(text: str) -> NgramConfig:
    given = _read_ngram_numbers(text)
    numbers = _DEFAULTS | given
    longest_match = numbers["prompt_lookup_max"]
    shortest_match = numbers["prompt_lookup_min"]
    # A bound that was left at its default gives way to one that was given.
    if shortest_match > longest_match:
        if "prompt_lookup_min" not in given:
            shortest_match = longest_match
        elif "prompt_lookup_max" not in given:
            longest_match = shortest_match
        else:
            raise ValueError("prompt_lookup_min is more than prompt_lookup_max")
    return NgramConfig(numbers["num_speculative_tokens"], longest_match, shortest_match)


def _read_ngram_numbers(text: str) -> dict[str, int]:
    try:
        given = dict(json.loads(text))
    except (ValueError, TypeError):
        raise ValueError(f"this must be a JSON object such as {_EXAMPLE}") from None
    method = given.pop("method", None) or given.pop("model", None)
    if method not in ("ngram", "[ngram]"):
        raise ValueError(f"the only method is ngram, as in {_EXAMPLE}")
    for name, value in given.items():
        if name not in _DEFAULTS:
            raise ValueError(f"{name} is not one of {', '.join(_DEFAULTS)}")
        if type(value) is not int or not 1 <= value <= _MAX_TOKENS:
            raise ValueError(f"{name} must be a whole number in 1..{_MAX_TOKENS}")
    return given


def _check_speculative_config(text: str) -> str:
    read_ngram_config(text)
    return text


SpeculativeConfig = Annotated[str, AfterValidator(_check_speculative_config)]
