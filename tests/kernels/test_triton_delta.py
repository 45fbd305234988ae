"""Gated DeltaNet on the GPU: its numbers and bits under the interpreter, and its machine code."""

import itertools
import re
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PROMPT_CHUNK_TOKENS
from kvrelay.kernels.cuda.backend import DummySegment, TritonBackend
from kvrelay.kernels.cuda.delta_sizes import delta_net_scratch_bytes
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.probe import Probe, RandomWeights
from kvrelay.kernels.reference.backend import ReferenceBackend
from support.cubins import SHARED_KIB, TENSOR_MEMORY_COLUMNS, CompilingDevice
from support.interpreter import interpreted

pytestmark = pytest.mark.triton

MAX_TOKENS = 1024
MAX_SEQUENCES = 8
CONV_SIZE = 4
NAN_BYTE = 0xFF
NAN_TOKEN = MAX_TOKENS - 1  # Its input is NaN.
# The largest error that a row or a state may have, as a share of its L2 norm.
TOLERANCES = {"float32": 1e-4, "float16": 8e-3}
DTYPES = list(TOLERANCES)


@dataclass(frozen=True)
class GivenWeights(RandomWeights):
    """The weights that are not given are random."""

    given: dict = field(default_factory=dict)

    def floats(self, weight):
        if weight.name in self.given:
            return self.given[weight.name].astype(np.float32)
        return super().floats(weight)

    def row_chunks(self, weight):
        yield self.floats(weight)


@dataclass(frozen=True)
class Layer:
    """A layer whose input for token t is row t of a random table."""

    key_heads: int = 1
    group_heads: int = 1
    key_dim: int = 24
    value_dim: int = 20
    log_rate: float = -3.0
    beta_bias: float = 0.0
    decay_spread: float = 1.0
    distinct_keys: int = MAX_TOKENS  # Queries and keys repeat with this period. Values do not.

    @property
    def node(self):
        heads = self.key_heads * self.group_heads
        channels = self.key_heads * 2 * self.key_dim + heads * self.value_dim
        width = channels + heads * (self.value_dim + 2)
        return ops.DeltaNet(
            x=ops.Embed(ops.Weight("input", (MAX_TOKENS, width))),
            key_heads=self.key_heads,
            value_heads_per_key=self.group_heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            convolution=ops.Weight("convolution", (channels, 1, CONV_SIZE)),
            log_rate=ops.Weight("log_rate", (heads,)),
            decay_bias=ops.Weight("decay_bias", (heads,)),
            norm=ops.Norm(ops.Weight("norm_weight", (self.value_dim,)), 1e-6),
        )

    def inputs(self):
        rng = np.random.default_rng(0)
        value_heads = self.key_heads * self.group_heads
        head_width = 2 * self.key_dim + self.group_heads * self.value_dim
        by_head = rng.standard_normal((MAX_TOKENS, self.key_heads, head_width))
        queries_and_keys = by_head[:, :, : 2 * self.key_dim]
        queries_and_keys[:] = queries_and_keys[np.arange(MAX_TOKENS) % self.distinct_keys]
        gates = rng.standard_normal((MAX_TOKENS, value_heads * self.value_dim))
        betas = rng.standard_normal((MAX_TOKENS, value_heads)) + self.beta_bias
        decays = rng.standard_normal((MAX_TOKENS, value_heads)) * self.decay_spread
        table = np.hstack([by_head.reshape(MAX_TOKENS, -1), gates, betas, decays])
        table[NAN_TOKEN] = np.nan
        return table.astype(np.float16)  # Both back ends then get the same values.

    def program(self, dtype):
        log_rates = np.full(self.key_heads * self.group_heads, self.log_rate)
        source = GivenWeights(given={"input": self.inputs(), "log_rate": log_rates})
        program = Probe(self.node, source).program(dtype)
        settings = replace(program.settings, max_positions=MAX_TOKENS, max_tokens=MAX_TOKENS)
        return replace(program, settings=settings)


def prompt(start, end, page=1, *, source=None, first_token=None):
    """Returns a segment whose tokens count up, by default from its start."""
    first_token = start if first_token is None else first_token
    tokens = range(first_token, first_token + end - start)
    return DummySegment(start, tokens, [[source or page, page]], len(tokens), is_reply=False)


def reply(start, end, page=1, **options):
    return replace(prompt(start, end, page, **options), is_reply=True)


def poison(page, is_reply):
    """Returns a segment of another sequence, whose every number is NaN."""
    return DummySegment(0, [NAN_TOKEN] * 3, [[page, page]], 3, is_reply)


def steps_between(cuts, segment):
    return [[segment(start, end)] for start, end in itertools.pairwise(cuts)]


class NanFillingDevice(Device):
    """What a kernel reads of memory that nothing has written shows as NaN."""

    def empty(self, *shape, dtype=None):
        tensor = super().empty(*shape, dtype=dtype)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def outputs_on_page(backend, steps, page):
    """Runs the steps, and returns the rows of the segments that write this page."""
    outputs = []
    for step in steps:
        pages = [segment.tables[0][1] for segment in step for _ in segment.tokens]
        outputs.append(backend.forward(step)[np.equal(pages, page)])
    return np.concatenate(outputs)


def run(layer, dtype, steps, page, arch=90):
    """Returns one sequence's outputs and its state's page, from the kernels."""
    backend = TritonBackend(layer.program(dtype), NanFillingDevice(dtype, arch=arch), MAX_SEQUENCES)
    (pages,) = backend.pages
    pages.fill_(NAN_BYTE)
    outputs = outputs_on_page(backend, steps, page)
    return outputs, state_on(layer, pages[page].numpy())


def run_reference(layer, steps, page):
    backend = ReferenceBackend(layer.program("float32"))
    (pool,) = backend.pools
    outputs = outputs_on_page(backend, steps, page)
    return outputs, state_on(layer, pool.memory[page])


def state_on(layer, page):
    """Returns a row for each key head: its matrices and its conv state, without their padding."""
    node = layer.node
    floats = page.view(np.float32).reshape(layer.key_heads, -1)
    matrices, rest = np.hsplit(floats, [node.recurrent_state_floats])
    matrices = matrices.reshape(layer.key_heads, layer.group_heads * layer.key_dim, -1)
    matrices = matrices[:, :, : layer.value_dim].reshape(layer.key_heads, -1)
    return matrices, rest[:, : node.conv_state_floats].copy()


def worst_row_error(got, expected):
    """A row near zero is measured against the mean norm."""
    norms = np.linalg.norm(expected, axis=1)
    return (np.linalg.norm(got - expected, axis=1) / np.maximum(norms, norms.mean())).max()


def assert_matches_reference(layer, dtype, steps, arch=90):
    page = 1
    outputs, (matrices, conv_state) = interpreted(run, layer, dtype, steps, page, arch)
    expected_outputs, (expected_matrices, expected_conv_state) = run_reference(layer, steps, page)
    assert worst_row_error(outputs, expected_outputs) < TOLERANCES[dtype]
    assert worst_row_error(matrices, expected_matrices) < TOLERANCES[dtype]
    np.testing.assert_array_equal(conv_state, expected_conv_state)


def bits(layer, dtype, steps, page=1):
    outputs, state = interpreted(run, layer, dtype, steps, page)
    assert all(np.isfinite(values).all() for values in (outputs, *state))
    return [values.tobytes() for values in (outputs, *state)]


ONE_WIDE_HEAD = Layer(key_dim=128, value_dim=64, log_rate=-9)
HARD_LAYERS = {
    "weak decay": ONE_WIDE_HEAD,
    "strong decay": replace(ONE_WIDE_HEAD, log_rate=3),
    "decays of every size": replace(ONE_WIDE_HEAD, log_rate=5, decay_spread=20),
    "one key, written in full": replace(ONE_WIDE_HEAD, beta_bias=8, distinct_keys=1),
    "one key, written faintly": replace(ONE_WIDE_HEAD, beta_bias=-4, distinct_keys=1),
    "three keys": replace(ONE_WIDE_HEAD, beta_bias=3, distinct_keys=3),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", HARD_LAYERS)
def test_a_long_prompt_and_its_reply_match_the_reference(name, dtype):
    assert_matches_reference(HARD_LAYERS[name], dtype, [[prompt(0, 400)], [reply(400, 402)]])


@pytest.mark.parametrize(("dtype", "arch"), [("float32", 90), ("float16", 90), ("float16", 80)])
def test_segments_that_start_anywhere_match_the_reference(dtype, arch):
    steps = steps_between([0, 1, 3, 70], prompt) + steps_between([70, 72, 73], reply)
    assert_matches_reference(Layer(key_heads=2, group_heads=2, value_dim=40), dtype, steps, arch)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_prompt_has_the_same_bits_under_any_cuts_between_chunks(dtype):
    layer = Layer()
    whole = bits(layer, dtype, [[prompt(0, 193)]])
    for inner_cuts in ([128], [64, 128, 192]):
        assert bits(layer, dtype, steps_between([0, *inner_cuts, 193], prompt)) == whole


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_prompt_token_does_not_depend_on_the_tokens_after_it(dtype):
    layer = Layer()
    all_outputs, *_ = bits(layer, dtype, [[prompt(0, 128)]])
    for length in (1, 37, 65, 127):
        outputs, *_ = bits(layer, dtype, [[prompt(0, length)]])
        assert all_outputs.startswith(outputs)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("prompt_tokens", [1, 70])
def test_a_reply_has_the_same_bits_however_its_tokens_are_spread_over_steps(prompt_tokens, dtype):
    def reply_bits(offsets):
        steps = steps_between([prompt_tokens + offset for offset in offsets], reply)
        return bits(Layer(), dtype, [[prompt(0, prompt_tokens)], *steps])

    one_a_step = reply_bits(range(9))
    assert reply_bits([0, 8]) == one_a_step
    assert reply_bits([0, 2, 5, 8]) == one_a_step


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sequence_has_the_same_bits_alone_and_in_a_batch(dtype):
    first, second, third = prompt(0, 64), prompt(64, 100), reply(100, 102)
    in_a_batch = [
        [prompt(0, 5, page=2, first_token=300), first, poison(3, is_reply=False)],
        [reply(5, 6, page=2), poison(3, is_reply=True), second, poison(4, is_reply=False)],
        [prompt(0, 65, page=5), poison(3, is_reply=True), third, reply(6, 9, page=2)],
    ]
    assert bits(Layer(), dtype, in_a_batch) == bits(Layer(), dtype, [[first], [second], [third]])


def test_a_state_that_is_read_from_a_snapshot_gives_the_same_bits_and_leaves_it_alone():
    snapshot = [prompt(0, 64, page=2)]
    resumed = [prompt(64, 70, page=3, source=2), reply(64, 66, page=4, source=2)]
    layer = Layer()
    steps = [snapshot, resumed]
    assert bits(layer, "float16", steps, page=2) == bits(layer, "float16", [snapshot], page=2)
    for page, in_place in ((3, prompt(64, 70)), (4, reply(64, 66))):
        outputs, *state = bits(layer, "float16", steps, page)
        all_outputs, *expected_state = bits(layer, "float16", [[prompt(0, 64)], [in_place]])
        assert all_outputs.endswith(outputs)
        assert state == expected_state


def qwen3_next(ranks):
    return Layer(key_heads=16 // ranks, group_heads=2, key_dim=128, value_dim=128)


class AllocationCounter(Device):
    """Notes the size of each allocation, and launches nothing."""

    def __init__(self):
        super().__init__("bfloat16", torch_device="meta")
        self.allocations = []

    def empty(self, *shape, dtype=None):
        tensor = super().empty(*shape, dtype=dtype)
        self.allocations.append(tensor.nbytes)
        return tensor

    def launch(self, kernel, grid, **arguments):
        pass


@pytest.mark.parametrize(
    "step",
    [[prompt(0, 1024)], [prompt(0, 65)] * 8, [prompt(0, 1)] * 8, [reply(5, 8)] * 8],
    ids=["a long prompt", "ragged prompts", "tiny prompts", "replies"],
)
def test_a_step_allocates_the_planned_bytes(step):
    layer = qwen3_next(ranks=8)
    device = AllocationCounter()
    backend = TritonBackend(layer.program("bfloat16"), device, MAX_SEQUENCES)
    device.allocations.clear()
    backend.launch(step)
    _input, _result, *scratch = device.allocations
    rows = sum(len(segment.tokens) for segment in step)
    prompts = sum(not segment.is_reply for segment in step)
    assert sum(scratch) == delta_net_scratch_bytes(layer.node, 2, rows=rows, prompts=prompts)


CHUNK_KERNELS = {"solve_chunks", "pass_states", "read_chunks"}
KERNELS = {"convolve", "run_recurrence", *CHUNK_KERNELS}
REGISTERS_OF_AN_SM = 65536
WARP_LANES = 32


def compile_layer(layer, arch, dtype):
    """Returns the kernels for prompts and replies, with each tile that a tuner could choose."""
    device = CompilingDevice(dtype, arch, only=KERNELS)
    backend = TritonBackend(layer.program(dtype), device, MAX_SEQUENCES)
    while device.candidate < device.most_candidates:
        backend.launch([prompt(0, 2 * PROMPT_CHUNK_TOKENS), reply(5, 6, page=2)])
        device.candidate += 1
    compiled_count = len(device.compiled)
    backend.launch([reply(5, 9), prompt(0, 1, page=2), prompt(0, 77, page=3)])
    assert len(device.compiled) == compiled_count, "Another batch got other machine code."
    return device.cubins()


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90, 100])
def test_the_kernels_fit_the_gpu_and_use_its_tensor_cores(arch):
    layer = qwen3_next(ranks=1)
    cubins = compile_layer(layer, arch, "bfloat16")
    assert {cubin.name for cubin in cubins} == KERNELS
    # sm_86, sm_89 and sm_120 take sm_80's tiles, and have less shared memory.
    shared_bytes = SHARED_KIB[86 if arch == 80 else arch] * 1024
    for cubin in cubins:
        assert cubin.spilled_bytes == 0, cubin.name
        assert cubin.shared_bytes <= shared_bytes, cubin.name
        assert cubin.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS, cubin.name
        if cubin.name in CHUNK_KERNELS:
            assert re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", cubin.ptx), cubin.name
            assert cubin.uses_wgmma == (arch == 90), cubin.name
            assert "tf32" not in cubin.ptx, cubin.name

    state_passes = [cubin for cubin in cubins if cubin.name == "pass_states"]
    assert len(state_passes) > 1
    # Candidates that multiplied with other instructions could give other bits.
    assert len({cubin.hot_loop.tensor_core_opcodes for cubin in state_passes}) == 1
    for cubin in state_passes:
        blocks = layer.value_dim // cubin.constants["VALUE_BLOCK"]
        # Without wgmma, Triton prefetches V into registers, with one load for each thread.
        assert cubin.hot_loop.unpipelined_loads <= (0 if arch == 90 else 1)
        assert "tcgen05" not in cubin.ptx  # Triton 3.6 and 3.7 compile a race with it.
        per_token_and_head = blocks * cubin.hot_loop.instructions_per(PROMPT_CHUNK_TOKENS)
        assert per_token_and_head < (3000 if arch == 90 else 8000)

    # An H100 could issue about 80 instructions while it reads and writes one element of the state.
    (recurrence,) = (cubin for cubin in cubins if cubin.name == "run_recurrence")
    assert recurrence.hot_loop.instructions_per(layer.key_dim * layer.value_dim) < 11
    assert 2 * recurrence.registers * recurrence.warps * WARP_LANES <= REGISTERS_OF_AN_SM


@pytest.mark.slow
def test_float32_fits_the_smallest_shared_memory():
    """Of the kernels, `read_chunks` has the most operands."""
    device = CompilingDevice("float32", arch=89, only={"read_chunks"})
    backend = TritonBackend(qwen3_next(ranks=16).program("float32"), device, MAX_SEQUENCES)
    backend.launch([prompt(0, PROMPT_CHUNK_TOKENS)])
    (cubin,) = device.cubins()
    assert cubin.shared_bytes <= SHARED_KIB[89] * 1024
