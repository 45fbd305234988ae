"""--speculative-config, in vLLM's spelling."""

import argparse
import json

from kvrelay.engine.spec_decode.ngram import NgramConfig

_EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 5}'
_MOST = 32


def read_ngram_config(text: str) -> NgramConfig:
    try:
        given = dict(json.loads(text))
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"this must be a JSON object such as {_EXAMPLE}") from None
    if (given.pop("method", None) or given.pop("model", None)) not in ("ngram", "[ngram]"):
        raise argparse.ArgumentTypeError(f"the only method is ngram, as in {_EXAMPLE}")
    numbers = {"num_speculative_tokens": 5, "prompt_lookup_max": 4, "prompt_lookup_min": 2}
    for name, value in given.items():
        if name not in numbers:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(numbers)}")
        if type(value) is not int or not 1 <= value <= _MOST:
            raise argparse.ArgumentTypeError(f"{name} must be a whole number in 1..{_MOST}")
    tokens, longest, shortest = (numbers | given).values()
    if shortest > longest and len(given.keys() - {"num_speculative_tokens"}) == 2:
        raise argparse.ArgumentTypeError("prompt_lookup_min is more than prompt_lookup_max")
    if "prompt_lookup_min" in given:
        return NgramConfig(tokens, max(longest, shortest), shortest)
    return NgramConfig(tokens, longest, min(longest, shortest))


def speculative_config(text: str) -> str:
    read_ngram_config(text)
    return text
