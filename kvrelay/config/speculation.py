"""--speculative-config, in vLLM's spelling."""

import json
import re
from typing import Annotated

from pydantic import AfterValidator

from kvrelay.engine.spec_decode.ngram import NgramConfig

_EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 5}'
_DEFAULTS = {"num_speculative_tokens": 5, "prompt_lookup_max": 4, "prompt_lookup_min": 2}
_MAX_TOKENS = 32
_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
# vLLM's other methods. Like ngram, they change how fast a reply comes, and not what it is.
_OTHER_METHODS = re.compile(
    r"(\w+_)?mtp|eagle3?|draft_model|medusa|mlp_speculator|suffix|dflash|dspark|dfly"
)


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


def method_without_proposer(text: str | None) -> str | None:
    """Returns the method that a config asks for, if it is one of vLLM's that kvrelay lacks."""
    try:
        given = dict(json.loads(text or ""))
    except (ValueError, TypeError, RecursionError):
        return None  # Validation says what is wrong with it.
    if given.get("rejection_sample_method") in ("synthetic", "fly"):
        return None  # These accept drafts that the model would not have sampled.
    # Without a method, vLLM finds one from the model that is named.
    names_a_draft_model = given.get("model") and given["model"] not in _NGRAM_NAMES
    method = str(given.get("method") or ("draft_model" if names_a_draft_model else ""))
    return method if _OTHER_METHODS.fullmatch(method) else None


def _read_ngram_numbers(text: str) -> dict[str, int]:
    try:
        given = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise ValueError(f"this must be a JSON object such as {_EXAMPLE}") from None
    method = given.pop("method", None) or given.pop("model", None)
    if method not in _NGRAM_NAMES:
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
