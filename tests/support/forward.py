"""Drives a back end directly, without a scheduler."""

import random

import numpy as np

from kvrelay.engine.batch import SamplingMetadata, ScheduledSequence
from kvrelay.engine.request import Sampling
from kvrelay.graph.cache_specs import StateGroup
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.choice import NATIVE, available_kernels, open_backend
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model

PAGES, STATES = 128, 8
NATIVE_HERE = [name for name in available_kernels() if name in NATIVE]
_WANTED = SamplingMetadata(Sampling(1), 0, 0, ())


def program_for(model, dtype, kv_dtype=None, threads=2, weights=None, **loading):
    pages = tuple(STATES if isinstance(g, StateGroup) else PAGES for g in model.layout.groups)
    settings = Settings(dtype, kv_dtype or dtype, pages, 1024, 1024, threads)
    return Program(model.graph, model.layout, weights or open_weights(model, **loading), settings)


def open_model(folder, kernels, dtype, **options):
    options.setdefault("threads", 2 if kernels in NATIVE else 1)
    program = program_for(describe_model(folder), dtype, **options)
    backend = open_backend(kernels, program)
    backend.groups = program.layout.groups
    for pool in backend.pools:
        pool.memory.fill(0xFF)  # NaN: whatever a page held before must never reach a result
    return backend


def logits_at(backend, sequences, cuts, seed=0):
    """Runs the sequences together on scattered pages, each in chunks that end at its cuts.

    Returns {(sequence, cut): the logits after that many tokens}.
    """
    free = random.Random(seed).sample(range(1, PAGES + 1), PAGES)
    pages = [tuple(free.pop() for _ in range(0, len(tokens), 16)) for tokens in sequences]
    results = {}
    for step in range(max(map(len, cuts))):
        batch = {}
        for i, (tokens, ends) in enumerate(zip(sequences, cuts, strict=True)):
            if step < len(ends):
                # Every other step moves the state to another page.
                states = tuple(1 + 2 * i + at // 2 % 2 for at in (step, step + 1))
                tables = tuple(
                    states if isinstance(group, StateGroup) else pages[i]
                    for group in backend.groups
                )
                start = ends[step - 1] if step else 0
                chunk = ScheduledSequence(
                    "", start, tuple(tokens[start : ends[step]]), tables, _WANTED
                )
                batch[i, ends[step]] = chunk
        rows = np.array(backend.forward(list(batch.values())))
        results |= dict(zip(batch, rows, strict=True))
    return results
