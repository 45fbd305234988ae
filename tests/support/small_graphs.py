"""Runs graphs of a few ops on a CPU back end, with random weights and inputs."""

import math
import random
import zlib

import numpy as np

from kvrelay.graph.cache_specs import PAGE_TOKENS, CacheLayout, StateGroup
from kvrelay.graph.floats import to_bfloat16, widen
from kvrelay.graph.weights import DENSE
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.choice import open_backend
from support.forward import Segment

_NAN_BYTE = 0xFF  # Repeated, it is a NaN in every float type.


def generator_for(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


class RandomWeights:
    """Dense weights that depend only on their names, and that bfloat16 holds exactly."""

    def __init__(self, given=None):
        self._given = given or {}

    def encoding(self, weight):
        return DENSE

    def row_chunks(self, weight):
        yield self.floats(weight)

    def order(self, weight):
        return None

    def floats(self, weight):
        if weight.name in self._given:
            return np.asarray(self._given[weight.name], np.float32)
        values = generator_for(weight.name).standard_normal(weight.shape, np.float32)
        if len(weight.shape) == 2:
            values /= np.float32(math.sqrt(weight.shape[1]))
        return widen(to_bfloat16(values))

    def kv_scales(self, where):
        return np.tile(np.float32([0.25, 0.5]), (len(where.heads), 1))


def random_inputs(graph, num_tokens, seed=0):
    """Returns one sequence's rows for each of the graph's named inputs."""
    return {
        name: generator_for(f"{name} {seed}").standard_normal((num_tokens, node.width), np.float32)
        for name, node in graph.inputs.items()
    }


def open_graph(
    kernels,
    graph,
    pages,
    positions,
    step_tokens=PAGE_TOKENS,
    dtype="float32",
    kv_dtype=None,
    threads=1,
    weights=None,
):
    """Returns a back end whose pages are full of NaN, which must never reach a result."""
    layout = CacheLayout.of(graph)
    settings = Settings(
        dtype=dtype,
        kv_dtype=kv_dtype or dtype,
        pages=(pages,) * len(layout.groups),
        max_positions=positions,
        max_tokens=step_tokens,
        threads=threads,
    )
    backend = open_backend(kernels, Program(graph, layout, weights or RandomWeights(), settings))
    for pool in backend.pools:
        pool.memory.fill(_NAN_BYTE)
    return backend


def run_sequences(
    kernels, graph, sequences, cuts=None, dtype="float32", kv_dtype=None, threads=1, weights=None
):
    """Returns the graph's rows for each sequence, which is given as its named inputs.

    The sequences share their steps, on scattered pages. Each runs in chunks that end at its
    `cuts`, or else in one chunk. A token's id is its position.
    """
    lengths = [len(next(iter(inputs.values()))) for inputs in sequences]
    cuts = cuts or [[length] for length in lengths]
    page_counts = [math.ceil(length / PAGE_TOKENS) for length in lengths]
    num_pages = sum(page_counts)
    backend = open_graph(
        kernels,
        graph,
        pages=num_pages,
        positions=max(lengths),
        step_tokens=sum(lengths),
        dtype=dtype,
        kv_dtype=kv_dtype,
        threads=threads,
        weights=weights,
    )

    groups = CacheLayout.of(graph).groups
    free_pages = random.Random(0).sample(range(1, num_pages + 1), num_pages)
    tables = []
    for count in page_counts:
        pages = [free_pages.pop() for _ in range(count)]
        state_pages = [pages[0], pages[0]]
        tables.append([state_pages if isinstance(group, StateGroup) else pages for group in groups])

    results = [[] for _ in sequences]
    for step in range(max(map(len, cuts))):
        chunks = {
            index: range(ends[step - 1] if step else 0, ends[step])
            for index, ends in enumerate(cuts)
            if step < len(ends)
        }
        batch = [Segment(chunk.start, chunk, tables[index]) for index, chunk in chunks.items()]
        inputs = {
            name: np.concatenate([sequences[index][name][chunk] for index, chunk in chunks.items()])
            for name in graph.inputs
        }
        rows = np.array(backend.forward(batch, inputs))
        for index, chunk in chunks.items():
            results[index].append(rows[: len(chunk)])
            rows = rows[len(chunk) :]
    return [np.concatenate(parts) for parts in results]


def assert_close(got, expected, tolerance):
    """Checks each row's largest error, as a share of that row's largest value."""
    errors = np.abs(got - expected).max(axis=1) / np.abs(expected).max(axis=1)
    assert errors.max() <= tolerance, f"row {errors.argmax()} is off by {errors.max()}"
