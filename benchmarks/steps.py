"""Times steps of a back end alone: python benchmarks/steps.py MODEL [engine flags]"""

import argparse
import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.cli.arguments import add_flags, read_options
from kvrelay.config.engine import EngineOptions
from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup
from kvrelay.kernels.backend import Backend, Program, Settings
from kvrelay.kernels.choice import choose_kernels, open_backend
from kvrelay.models.files import fetch_settings, fetch_weights
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import Model, describe_model

STREAMS, CONTEXT, STEP_TOKENS = 16, 2048, 256


@dataclass(frozen=True)
class Segment:
    start: int
    tokens: Sequence[int]
    tables: Sequence[Sequence[int]]
    wanted_rows: int


def load(source: str, options: EngineOptions, streams: int) -> tuple[Model, Backend]:
    model = describe_model(fetch_settings(source))
    if not options.dummy:
        fetch_weights(source, model.folder)
    per_stream = [
        CONTEXT // PAGE_TOKENS if isinstance(g, KvGroup) else 1 for g in model.layout.groups
    ]
    pages = tuple(streams * count for count in per_stream)
    threads = len(os.sched_getaffinity(0))
    settings = Settings(
        options.storage_dtype, options.kv_dtype, pages, CONTEXT, STEP_TOKENS, threads
    )
    weights = open_weights(model, options.method, dummy=options.dummy)
    program = Program(model.graph, model.layout, weights, settings)
    return model, open_backend(choose_kernels(options.kernels), program)


def segment(model: Model, stream: int, start: int, tokens: Sequence[int], wanted: int) -> Segment:
    count = CONTEXT // PAGE_TOKENS
    pages = range(1 + stream * count, 1 + (stream + 1) * count)
    tables = [
        pages[: -(-(start + len(tokens)) // PAGE_TOKENS)]
        if isinstance(group, KvGroup)
        else [1 + stream] * 2
        for group in model.layout.groups
    ]
    return Segment(start, tokens, tables, wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    add_flags(parser, EngineOptions)
    args = parser.parse_args()
    model, backend = load(args.model, read_options(parser, args, EngineOptions), STREAMS)

    def median_ms(steps: list[list[Segment]], repeats: int) -> float:
        times = []
        for _ in range(repeats):
            started = time.perf_counter()
            for step in steps:
                backend.forward(step)
            times.append(time.perf_counter() - started)
        return 1000 * statistics.median(times)

    starts = range(0, CONTEXT, STEP_TOKENS)
    prompt = [[segment(model, 0, at, range(STEP_TOKENS), at == starts[-1])] for at in starts]
    batch = [segment(model, stream, 320, [stream], 1) for stream in range(STREAMS)]
    print(
        f"1 stream at 192 tokens: {median_ms([[segment(model, 0, 192, [1], 1)]], 60):.2f} ms; "
        f"{STREAMS} streams at 320: {median_ms([batch], 20):.2f} ms; "
        f"a prompt of {CONTEXT}: {median_ms(prompt, 3):.0f} ms"
    )


if __name__ == "__main__":
    main()
