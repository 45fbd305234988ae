"""Times the steps of a back end alone, with no scheduler or server around it."""

import argparse
import math
import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks import command
from kvrelay.cli.arguments import add_flags, read_options
from kvrelay.config.engine import EngineOptions
from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup
from kvrelay.kernels.backend import Backend, Program, Settings
from kvrelay.kernels.choice import choose_kernels, open_backend
from kvrelay.models.files import fetch_settings, fetch_weights
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import Model, describe_model

STREAMS = 16
CONTEXT_TOKENS = 2048
STEP_TOKENS = 256
_KV_PAGES_PER_STREAM = CONTEXT_TOKENS // PAGE_TOKENS
_FIRST_PAGE = 1  # Page 0 is the null page.


@dataclass(frozen=True)
class Segment:
    """One sequence's share of a step, as kvrelay.kernels.backend.Segment describes it."""

    start: int
    tokens: Sequence[int]
    tables: Sequence[Sequence[int]]
    wanted_rows: int
    is_reply: bool = False


def load_backend(source: str, options: EngineOptions, streams: int) -> tuple[Model, Backend]:
    """Opens a model with pools that hold a whole context for each stream."""
    model = describe_model(fetch_settings(source))
    if not options.dummy:
        fetch_weights(source, model.folder)
    pages_per_stream = [
        _KV_PAGES_PER_STREAM if isinstance(group, KvGroup) else 1 for group in model.layout.groups
    ]
    settings = Settings(
        dtype=options.storage_dtype,
        kv_dtype=options.kv_dtype,
        pages=tuple(streams * count for count in pages_per_stream),
        max_positions=CONTEXT_TOKENS,
        max_tokens=STEP_TOKENS,
        threads=len(os.sched_getaffinity(0)),
    )
    weights = open_weights(model, options.method, dummy=options.dummy)
    program = Program(model.graph, model.layout, weights, settings)
    return model, open_backend(choose_kernels(options.kernels), program)


def make_segment(
    model: Model, *, start: int, tokens: Sequence[int], wanted_rows: int = 1, stream: int = 0
) -> Segment:
    """Returns a segment of one stream. Each stream has a fixed range of pages."""
    first_kv_page = _FIRST_PAGE + stream * _KV_PAGES_PER_STREAM
    kv_pages = math.ceil((start + len(tokens)) / PAGE_TOKENS)
    kv_table = range(first_kv_page, first_kv_page + kv_pages)
    state_page = _FIRST_PAGE + stream
    state_table = [state_page, state_page]  # The state is read and written in place.
    tables = [
        kv_table if isinstance(group, KvGroup) else state_table for group in model.layout.groups
    ]
    return Segment(start, tokens, tables, wanted_rows)


def _prefill_steps(model: Model) -> list[list[Segment]]:
    """Returns the steps of a prompt that fills the context. Only its last token is sampled."""
    steps = []
    for start in range(0, CONTEXT_TOKENS, STEP_TOKENS):
        is_last = start + STEP_TOKENS == CONTEXT_TOKENS
        wanted_rows = 1 if is_last else 0
        chunk = make_segment(model, start=start, tokens=range(STEP_TOKENS), wanted_rows=wanted_rows)
        steps.append([chunk])
    return steps


def _median_ms(backend: Backend, steps: list[list[Segment]], repeats: int) -> float:
    times_s = []
    for _ in range(repeats):
        began_s = time.perf_counter()
        for step in steps:
            backend.forward(step)
        times_s.append(time.perf_counter() - began_s)
    return 1000 * statistics.median(times_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    add_flags(parser, EngineOptions)
    args = parser.parse_args()
    options = read_options(parser, args, EngineOptions)
    model, backend = load_backend(args.model, options, STREAMS)

    single = [make_segment(model, start=192, tokens=[1])]
    batch = [
        make_segment(model, start=320, tokens=[stream], stream=stream) for stream in range(STREAMS)
    ]
    single_ms = _median_ms(backend, [single], repeats=60)
    batch_ms = _median_ms(backend, [batch], repeats=20)
    prefill_ms = _median_ms(backend, _prefill_steps(model), repeats=3)
    print(
        f"1 stream at 192 tokens: {single_ms:.2f} ms; "
        f"{STREAMS} streams at 320: {batch_ms:.2f} ms; "
        f"a prompt of {CONTEXT_TOKENS}: {prefill_ms:.0f} ms"
    )


if __name__ == "__main__":
    command.run(main)
