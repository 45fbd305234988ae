"""Perplexity on a text's first 2,048 tokens: python benchmarks/perplexity.py MODEL FILE [flags]"""

import argparse
import math
from pathlib import Path

from steps import CONTEXT, STEP_TOKENS, load, segment

from kvrelay.cli.arguments import add_flags, read_options
from kvrelay.config.engine import EngineOptions
from kvrelay.engine.sampling.sampler import score
from kvrelay.text.tokenizer_files import read_tokenizer
from kvrelay.text.vocabulary import Vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    add_flags(parser, EngineOptions)
    args = parser.parse_args()
    model, backend = load(args.model, read_options(parser, args, EngineOptions), streams=1)
    text = " ".join(args.file.read_text().split())
    ids = Vocabulary(read_tokenizer(model.folder)).encode(text, add_special_tokens=True)[:CONTEXT]
    logprobs = []
    for start in range(0, len(ids) - 1, STEP_TOKENS):
        following = ids[start + 1 : start + 1 + STEP_TOKENS]
        step = segment(model, 0, start, ids[start : start + len(following)], len(following))
        scored = (score(*pair, 0) for pair in zip(backend.forward([step]), following, strict=True))
        logprobs += [token.logprob if token else math.nan for token in scored]
    print(f"{math.exp(-sum(logprobs) / len(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
