"""Measures a model's perplexity on the first 2,048 tokens of a text."""

import argparse
import math
from pathlib import Path

from benchmarks import command
from benchmarks.steps import CONTEXT_TOKENS, STEP_TOKENS, load_backend, make_segment
from kvrelay.cli.arguments import add_flags, read_options
from kvrelay.config.engine import EngineOptions
from kvrelay.engine.sampling.sampler import with_logprobs
from kvrelay.kernels.backend import Backend
from kvrelay.models.registry import Model
from kvrelay.text.tokenizer_files import read_tokenizer
from kvrelay.text.vocabulary import Vocabulary


def prompt_logprobs(model: Model, backend: Backend, ids: list[int]) -> list[float]:
    """Returns the logprob of every token but the first, given the tokens before it."""
    logprobs = []
    for start in range(0, len(ids) - 1, STEP_TOKENS):
        next_ids = ids[start + 1 : start + 1 + STEP_TOKENS]
        input_ids = ids[start : start + len(next_ids)]
        segment = make_segment(model, start=start, tokens=input_ids, wanted_rows=len(input_ids))
        for logits, next_id in zip(backend.forward([segment]), next_ids, strict=True):
            token = with_logprobs(logits, next_id, 0)
            logprobs.append(token.logprob if token else math.nan)
    return logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    add_flags(parser, EngineOptions)
    args = parser.parse_args()
    options = read_options(parser, args, EngineOptions)
    model, backend = load_backend(args.model, options, streams=1)

    text = " ".join(args.file.read_text().split())
    vocabulary = Vocabulary(read_tokenizer(model.folder))
    ids = vocabulary.encode(text, add_special_tokens=True)[:CONTEXT_TOKENS]
    logprobs = prompt_logprobs(model, backend, ids)
    perplexity = math.exp(-sum(logprobs) / len(logprobs))
    print(f"{perplexity:.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    command.run(main)
