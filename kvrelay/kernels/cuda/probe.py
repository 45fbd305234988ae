"""Runs one node on the device and on the reference, with random weights and inputs."""

import copy
import functools
import random
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import numpy.typing as npt
import torch

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS, CacheLayout, KvGroup
from kvrelay.graph.floats import Array, Floats
from kvrelay.graph.graph import Graph
from kvrelay.graph.weights import DENSE, Codec, Encoding, Quantized
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.backend import DummySegment, TritonBackend
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.reference.backend import ReferenceBackend

# Of a row's error, as a share of its length.
TOLERANCES = {"float32": 1e-4, "float16": 8e-3, "bfloat16": 4e-2, "fp8": 4e-2}
_TOKENS = 199
# How many tokens each of three sequences gets in each step.
_STEPS = ((137, 1, 15), (1, 2, 19), (1, 1, 1))
_PAGES, _POSITIONS = 32, 144
_UNWRITTEN = 0xFF  # NaN in every type
_SPREADS = {Codec.INT8: 100.0, Codec.INT4: 6.0, Codec.FP8: 0.6, Codec.NF4: 0.5}


def random_input(name: str, width: int) -> ops.Node:
    return ops.Embed(ops.Weight(f"input {name}", (_TOKENS, width)))


@dataclass(frozen=True)
class Noise:
    """A WeightSource. The last word of a weight's name says what its values should be like."""

    encodings: Mapping[str, Encoding] = field(default_factory=dict)
    reordered: frozenset[str] = frozenset()

    def encoding(self, weight: ops.Weight) -> Encoding:
        return self.encodings.get(weight.name, DENSE)

    def order(self, weight: ops.Weight) -> npt.NDArray[np.int32] | None:
        if weight.name not in self.reordered:
            return None
        return _generator(weight.name).permutation(weight.shape[1]).astype(np.int32)

    def row_chunks(self, weight: ops.Weight) -> Iterator[Array | Quantized]:
        yield _draw(weight, self.encoding(weight))

    def floats(self, weight: ops.Weight) -> Floats:
        drawn, order = _draw(weight, self.encoding(weight)), self.order(weight)
        values = drawn.values() if isinstance(drawn, Quantized) else drawn
        return values if order is None else values[:, order.argsort()]

    def kv_scales(self, where: ops.KvScales) -> Floats:
        scales = _generator(where.module).uniform(0.02, 0.2, (len(where.heads), 2))
        return scales.astype(np.float32)


@dataclass(frozen=True)
class Probe:
    node: ops.Node  # whose inputs come from `random_input`
    source: Noise = field(default_factory=Noise)
    fp8_kv: bool = False

    def tolerance(self, device: Device) -> float:
        return TOLERANCES["fp8" if self.fp8_kv else device.dtype_name]

    def error(self, device: Device, seed: int = 0, offload_bytes: int = 0) -> float:
        """Of the worst row in a few ragged steps on scattered pages. Infinite for a stray write."""
        graph, dtype = Graph(self.node), device.dtype_name
        layout = CacheLayout.of(graph)
        pages, kv_dtype = (_PAGES,) * len(layout.groups), "fp8" if self.fp8_kv else dtype
        rows, threads = max(map(sum, _STEPS)), torch.get_num_threads()
        settings = Settings(dtype, kv_dtype, pages, _POSITIONS, rows, threads)
        program, own = Program(graph, layout, self.source, settings), copy.copy(device)
        oracle, backend = ReferenceBackend(program), TritonBackend(program, own, 3, offload_bytes)
        for pool, memory in zip(oracle.pools, backend.pages, strict=True):
            pool.memory.fill(_UNWRITTEN)
            memory.fill_(_UNWRITTEN)

        # The first step takes the tiles of a long prompt, however many experts share its rows.
        own.tiles = replace(device.tiles, few_rows=device.tiles.many_rows)
        expected, got = [], []
        for step in _steps(layout, random.Random(seed)):
            expected.append(oracle.forward(step))
            got.append(backend.forward(step))
            own.tiles = device.tiles
        for pool, memory in zip(oracle.pools, backend.pages, strict=True):
            written = (memory != _UNWRITTEN).any(1).cpu().numpy()
            if (written != (pool.memory != _UNWRITTEN).any(1)).any():
                return np.inf
        return worst_row(np.concatenate(got), np.concatenate(expected))


def worst_row(got: Floats, expected: Floats) -> float:
    lengths = np.linalg.norm(expected, axis=1)
    errors = np.linalg.norm(got - expected, axis=1) / np.maximum(lengths, lengths.mean())
    return float(errors.max()) if np.isfinite(errors).all() else np.inf


def _steps(layout: CacheLayout, rng: random.Random) -> Iterator[list[DummySegment]]:
    free, each = rng.sample(range(1, _PAGES + 1), _PAGES), _POSITIONS // PAGE_TOKENS
    owned, done = [free[i * each : (i + 1) * each] for i in range(3)], [0, 0, 0]
    for step, counts in enumerate(_STEPS):
        segments = []
        for i, (pages, count) in enumerate(zip(owned, counts, strict=True)):
            tables = []
            for group in layout.groups:
                if isinstance(group, KvGroup):
                    gone = group.first_page(done[i])
                    tables.append([0] * gone + pages[gone:])
                else:  # the state stays, then moves, then stays
                    tables.append([pages[step // 2], pages[(step + 1) // 2]])
            segments.append(
                DummySegment(done[i], rng.choices(range(_TOKENS), k=count), tables, count)
            )
            done[i] += count
        yield segments


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


@functools.lru_cache(maxsize=128)
def _draw(weight: ops.Weight, encoding: Encoding) -> Floats | Quantized:
    rng, shape, codec = _generator(weight.name), weight.shape, encoding.codec
    if codec is not Codec.DENSE:
        codes = rng.integers(1 << codec.bits, size=shape, dtype=np.uint8)
        groups = (shape[0], encoding.groups(shape[1]))
        scales = rng.uniform(0.5, 1.5, groups) / _SPREADS[codec] / shape[1] ** 0.5
        integers = codec in (Codec.INT8, Codec.INT4)
        zeros = rng.integers(1 << codec.bits if integers else 1, size=groups, dtype=np.uint8)
        codes &= 0xBF if codec is Codec.FP8 else 0xFF  # below 2, and so never NaN
        return Quantized(encoding, codes, scales.astype(np.float32), zeros)
    values: Floats = rng.standard_normal(shape).astype(np.float32)
    if weight.name.startswith("input"):
        return values
    if weight.name.endswith("log_rate"):
        return values - 3  # slow enough that the state matters
    if weight.name.endswith("gains"):
        return (1 + values / 4).astype(np.float32)
    values /= shape[-1] ** 0.5 if len(shape) > 1 else 4
    return values
