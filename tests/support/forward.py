"""Drives a back end directly, without a scheduler."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvrelay.graph.cache_specs import PAGE_TOKENS, StateGroup
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.choice import NATIVE, available_kernels, open_backend
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model

KV_PAGES = 128
STATE_PAGES = 8
NATIVE_HERE = [name for name in available_kernels() if name in NATIVE]
_NAN_BYTE = 0xFF  # Repeated, it is a NaN in every float type.


@dataclass(frozen=True)
class Segment:
    """One sequence's share of a step, as kvrelay.kernels.backend.Segment describes it."""

    start: int
    tokens: Sequence[int]
    tables: Sequence[Sequence[int]]
    wanted_rows: int = 1
    is_reply: bool = False


def program_for(model, dtype, kv_dtype=None, threads=2, weights=None, **loading):
    """Returns a program with small pools. `loading` has arguments for `open_weights`."""
    groups = model.layout.groups
    settings = Settings(
        dtype=dtype,
        kv_dtype=kv_dtype or dtype,
        pages=tuple(STATE_PAGES if isinstance(group, StateGroup) else KV_PAGES for group in groups),
        max_positions=1024,
        max_tokens=1024,
        threads=threads,
    )
    return Program(model.graph, model.layout, weights or open_weights(model, **loading), settings)


def open_model(folder, kernels, dtype, **options):
    """Returns a back end for `logits_at`. `options` has arguments for `program_for`."""
    options.setdefault("threads", 2 if kernels in NATIVE else 1)
    program = program_for(describe_model(folder), dtype, **options)
    backend = open_backend(kernels, program)
    backend.groups = program.layout.groups
    for pool in backend.pools:
        # Whatever a page held before must never reach a result.
        pool.memory.fill(_NAN_BYTE)
    return backend


def logits_at(backend, sequences, cuts, seed=0):
    """Runs the sequences together on scattered pages, each in chunks that end at its cuts.

    Returns {(index of the sequence, cut): the logits after that many tokens}.
    """
    free_pages = random.Random(seed).sample(range(1, KV_PAGES + 1), KV_PAGES)
    kv_tables = [
        tuple(free_pages.pop() for _ in range(math.ceil(len(tokens) / PAGE_TOKENS)))
        for tokens in sequences
    ]
    logits = {}
    for step in range(max(map(len, cuts))):
        batch = {}
        for index, (tokens, ends) in enumerate(zip(sequences, cuts, strict=True)):
            if step >= len(ends):
                continue
            start = ends[step - 1] if step else 0
            end = ends[step]
            state_table = (_state_page(index, step), _state_page(index, step + 1))
            tables = tuple(
                state_table if isinstance(group, StateGroup) else kv_tables[index]
                for group in backend.groups
            )
            batch[index, end] = Segment(start, tuple(tokens[start:end]), tables)
        rows = np.array(backend.forward(list(batch.values())))
        logits |= dict(zip(batch, rows, strict=True))
    return logits


def _state_page(sequence, step):
    """Returns the page that holds a state before this step. It moves at every other step."""
    first_page = 1 + 2 * sequence
    return first_page + step // 2 % 2
