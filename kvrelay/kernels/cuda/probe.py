"""Runs one node on the device and on the reference back end, with random weights and inputs."""

import functools
import random
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import numpy.typing as npt
import torch

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS, CacheGroup, CacheLayout, KvGroup, StateGroup
from kvrelay.graph.floats import FP8_LEVELS, Array, Floats, to_fp8
from kvrelay.graph.graph import Graph
from kvrelay.graph.weights import DENSE, Codec, Encoding, InputScaling, Quantized
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.cuda.backend import DummySegment, TritonBackend
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.reference.backend import ReferenceBackend

# The largest error that a row may have, as a share of its L2 norm.
_TOLERANCES = {"float32": 1e-4, "float16": 8e-3, "bfloat16": 4e-2, "fp8": 4e-2}
# The reference does not round a W8A8 matmul's inputs to FP8, which moves its result by about 3%.
# Gate and up both add to the error of a SwiGLU, and an expert rounds that result once more.
_W8A8_TOLERANCES = {ops.Linear: 0.06, ops.SwiGlu: 0.1, ops.Experts: 0.12}
# In a row of few outputs, such as a shared expert's gate, FP8's rounding does not average out.
_NARROW_OUTPUTS = 16
_NARROW_ROW_FACTOR = 3
VOCABULARY = 199
_SEQUENCES = 3
_PROMPT = False
_REPLY = True
# What each sequence gets in each step: a number of tokens, and whether they are a reply's.
_KV_STEPS = (
    ((137, _PROMPT), (1, _PROMPT), (15, _PROMPT)),
    ((1, _PROMPT), (2, _REPLY), (19, _PROMPT)),
    ((1, _REPLY), (1, _REPLY), (3, _REPLY)),
)
# With a recurrent state, a prompt is cut only at multiples of PROMPT_CHUNK_TOKENS.
_STATE_STEPS = (
    ((64, _PROMPT), (1, _PROMPT), (64, _PROMPT)),
    ((73, _PROMPT), (2, _REPLY), (1, _PROMPT)),
    ((1, _REPLY), (1, _REPLY), (3, _REPLY)),
)
_MAX_STEP_TOKENS = 153
_REPEATED_ROWS = 256
_MAX_POSITIONS = 144
_POOL_PAGES = 32
UNWRITTEN_BYTE = 0xFF  # It makes a NaN in every type.
# Roughly how large random codes are before their scale is applied.
_CODE_MAGNITUDES = {
    Codec.INT8: 100.0,
    Codec.INT4: 6.0,
    Codec.FP8: 0.6,
    Codec.NF4: 0.5,
    Codec.NVFP4: 3.0,
    Codec.MXFP4: 3.0,
}


def random_input(name: str, width: int) -> ops.Node:
    """Returns a node of random rows: an embedding, which a probe feeds with random tokens."""
    return ops.Embed(ops.Weight(f"input {name}", (VOCABULARY, width)))


def after_its_cache_owner(node: ops.Attention) -> ops.Attention:
    """Gives attention whose x has only queries an earlier layer like it, whose KV it reads."""
    qkv = random_input("qkv", (node.heads + 2 * node.kv_heads) * node.head_dim)
    owner = replace(node, x=qkv, kv_from=None)
    # The owner runs first only if the queries depend on it, as they do in a model.
    return replace(node, x=ops.Add(node.x, owner), kv_from=owner)


@dataclass(frozen=True)
class RandomWeights:
    """A WeightSource of random weights, each seeded by its name.

    Names that start with "input", or end with "norm_weight", "log_rate" or "sinks", get values
    that suit that use.
    """

    encodings: Mapping[str, Encoding] = field(default_factory=dict)  # The others are dense.
    reordered: frozenset[str] = frozenset()

    def encoding(self, weight: ops.Weight) -> Encoding:
        return self.encodings.get(weight.name, DENSE)

    def order(self, weight: ops.Weight) -> npt.NDArray[np.int32] | None:
        if weight.name not in self.reordered:
            return None
        return _generator(weight.name).permutation(weight.shape[1]).astype(np.int32)

    def row_chunks(self, weight: ops.Weight) -> Iterator[Array | Quantized]:
        yield _random_weight(weight, self.encoding(weight))

    def floats(self, weight: ops.Weight) -> Floats:
        stored = _random_weight(weight, self.encoding(weight))
        values = stored.values() if isinstance(stored, Quantized) else stored
        order = self.order(weight)
        return values if order is None else values[:, order.argsort()]

    def input_scale(self, weight: ops.Weight) -> float:
        return float(np.float32(_generator(weight.name).uniform(0.02, 0.04)))

    def kv_scales(self, where: ops.KvScales) -> Floats:
        scales = _generator(where.module).uniform(0.02, 0.2, (len(where.heads), 2))
        return scales.astype(np.float32)


@dataclass(frozen=True)
class RepeatedWeights(RandomWeights):
    """Matrices whose first rows repeat, so that those of a real size take no time to draw.

    Matrices with equally many inputs share their order and their input scale. So they fuse as a
    checkpoint's do, which were calibrated on the same inputs.
    """

    def order(self, weight: ops.Weight) -> npt.NDArray[np.int32] | None:
        if weight.name not in self.reordered:
            return None
        return _generator("order").permutation(weight.shape[1]).astype(np.int32)

    def input_scale(self, weight: ops.Weight) -> float:
        return super().input_scale(replace(weight, name="any"))

    def row_chunks(self, weight: ops.Weight) -> Iterator[Array | Quantized]:
        outputs, inputs = weight.shape
        for first_row in range(0, outputs, _REPEATED_ROWS):
            rows = min(_REPEATED_ROWS, outputs - first_row)
            yield _random_weight(ops.Weight(weight.name, (rows, inputs)), self.encoding(weight))

    def floats(self, weight: ops.Weight) -> Floats:
        if len(weight.shape) != 2:
            return super().floats(weight)
        outputs, inputs = weight.shape
        first_rows = ops.Weight(weight.name, (min(_REPEATED_ROWS, outputs), inputs))
        return np.resize(super().floats(first_rows), weight.shape)


@dataclass(frozen=True)
class Probe:
    """A node to compare with the reference. Its inputs come from `random_input`."""

    node: ops.Node
    source: RandomWeights = field(default_factory=RandomWeights)
    fp8_kv: bool = False

    @property
    def name(self) -> str:
        """What a message calls the node, such as "Linear (4096 x 14336, INT4)"."""
        facts = [" x ".join(map(str, matrix.shape)) for matrix in self.node.matrices[:1]]
        facts += sorted({encoding.codec.name for encoding in self.source.encodings.values()})
        if isinstance(self.node, ops.Attention) and (reach := self.node.window or self.node.chunk):
            facts.append(f"over {reach} tokens")
        if isinstance(self.node, ops.LatentAttention) and self.node.selection:
            facts.append(f"over {self.node.selection.top_k} picked tokens")
        op = type(self.node).__name__
        return f"{op} ({', '.join(facts)})" if facts else op

    def tolerance(self, device: Device) -> float:
        encodings = self.source.encodings.values()
        is_w8a8 = any(encoding.input_scaling is not InputScaling.NONE for encoding in encodings)
        if is_w8a8 and device.has_fp8:
            tolerance = _W8A8_TOLERANCES[type(self.node)]
            is_narrow = Graph(self.node).widths[self.node] < _NARROW_OUTPUTS
            return tolerance * _NARROW_ROW_FACTOR if is_narrow else tolerance
        return _TOLERANCES["fp8" if self.fp8_kv else device.dtype_name]

    def error(self, device: Device, seed: int = 0, offload_bytes: int = 0) -> float:
        """Runs a few ragged steps on scattered pages, and returns the worst row's error.

        The error is infinite if the two back ends do not write to the same pages.
        """
        program = self.program(device.dtype_name)
        reference = ReferenceBackend(program)
        for pool in reference.pools:
            pool.memory.fill(UNWRITTEN_BYTE)
        backend = probe_backend(program, device, offload_bytes)

        expected = []
        got = []
        for step in random_steps(program.layout, seed):
            expected.append(reference.forward(step))
            got.append(backend.forward(step))

        if not _wrote_the_same_pages(reference, backend):
            return np.inf
        return worst_row_error(np.concatenate(got), np.concatenate(expected))

    def program(self, dtype: str) -> Program:
        graph = Graph(self.node)
        layout = CacheLayout.of(graph)
        settings = Settings(
            dtype=dtype,
            kv_dtype="fp8" if self.fp8_kv else dtype,
            pages=(_POOL_PAGES,) * len(layout.groups),
            max_positions=_MAX_POSITIONS,
            max_tokens=_MAX_STEP_TOKENS,
            threads=torch.get_num_threads(),
        )
        return Program(graph, layout, self.source, settings)


def probe_backend(program: Program, device: Device, offload_bytes: int = 0) -> TritonBackend:
    """Returns a back end for `random_steps`, whose pools are full of NaN."""
    backend = TritonBackend(program, device, _SEQUENCES, offload_bytes)
    for pages in backend.pages:
        pages.fill_(UNWRITTEN_BYTE)
    return backend


def _wrote_the_same_pages(reference: ReferenceBackend, backend: TritonBackend) -> bool:
    for pool, pages in zip(reference.pools, backend.pages, strict=True):
        expected = (pool.memory != UNWRITTEN_BYTE).any(1)
        written = (pages != UNWRITTEN_BYTE).any(1).cpu().numpy()
        if not np.array_equal(written, expected):
            return False
    return True


def worst_row_error(got: Floats, expected: Floats) -> float:
    norms = np.linalg.norm(expected, axis=1)
    # A row near zero is measured against the mean norm, or its rounding would look like an error.
    errors = np.linalg.norm(got - expected, axis=1) / np.maximum(norms, norms.mean())
    return float(errors.max()) if np.isfinite(errors).all() else np.inf


def random_steps(layout: CacheLayout, seed: int) -> Iterator[list[DummySegment]]:
    """Yields a few ragged steps. A sequence has the same place in each."""
    rng = random.Random(seed)
    shuffled_pages = rng.sample(range(1, _POOL_PAGES + 1), _POOL_PAGES)
    pages_each = _MAX_POSITIONS // PAGE_TOKENS
    computed = [0] * _SEQUENCES
    has_state = any(isinstance(group, StateGroup) for group in layout.groups)
    for step, shares in enumerate(_STATE_STEPS if has_state else _KV_STEPS):
        segments = []
        for sequence, (length, is_reply) in enumerate(shares):
            start = computed[sequence]
            pages = shuffled_pages[sequence * pages_each : (sequence + 1) * pages_each]
            tables = [_page_table(group, pages, start, step) for group in layout.groups]
            tokens = rng.choices(range(VOCABULARY), k=length)
            segments.append(DummySegment(start, tokens, tables, length, is_reply))
            computed[sequence] += length
        yield segments


def _page_table(group: CacheGroup, pages: list[int], computed: int, step: int) -> list[int]:
    if isinstance(group, KvGroup):
        released = group.first_page(computed)
        return [0] * released + pages[released:]
    # A state stays on its page in the first step, moves in the second, and stays in the third.
    return [pages[step // 2], pages[(step + 1) // 2]]


def forget_random_weights() -> None:
    """Frees the host memory of the weights that probes have drawn."""
    _random_weight.cache_clear()


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


@functools.lru_cache(maxsize=128)
def _random_weight(weight: ops.Weight, encoding: Encoding) -> Floats | Quantized:
    if encoding.codec is Codec.DENSE:
        return _random_dense(weight)
    return _random_quantized(weight, encoding)


def _random_dense(weight: ops.Weight) -> Floats:
    values: Floats = _generator(weight.name).standard_normal(weight.shape).astype(np.float32)
    if weight.name.startswith("input"):
        return values
    if weight.name.endswith("log_rate"):
        return values - 3  # The decay is then slow enough that the state matters.
    if weight.name.endswith("sinks"):
        return values + 4  # A sink then weighs about as much as all of a probe's keys.
    if weight.name.endswith("norm_weight"):
        return (1 + values / 4).astype(np.float32)
    is_bias = len(weight.shape) == 1
    values /= 4 if is_bias else weight.shape[-1] ** 0.5
    return values


def _random_quantized(weight: ops.Weight, encoding: Encoding) -> Quantized:
    rng = _generator(weight.name)
    codec = encoding.codec
    outputs, inputs = weight.shape
    code_count = 1 << codec.bits
    codes = rng.integers(code_count, size=weight.shape, dtype=np.uint8)
    if codec is Codec.FP8:
        codes &= 0xBF  # Without the exponent's top bit, a value is below 2, and so never NaN.
    scales_shape = (outputs, encoding.groups(inputs))
    scales = rng.uniform(0.5, 1.5, scales_shape) / _CODE_MAGNITUDES[codec] / inputs**0.5
    if codec in (Codec.INT8, Codec.INT4):
        zeros = rng.integers(code_count, size=scales_shape, dtype=np.uint8)
    else:
        zeros = np.zeros(scales_shape, np.uint8)
    tensor_scale = 1.0
    if codec is Codec.NVFP4:
        tensor_scale = float(np.float32(_generator(weight.name).uniform(1e-4, 1e-3)))
        scales = FP8_LEVELS[to_fp8((scales / tensor_scale).astype(np.float32))]
    elif codec is Codec.MXFP4:
        scales = np.exp2(np.rint(np.log2(scales)))
    return Quantized(encoding, codes, scales.astype(np.float32), zeros, tensor_scale)
