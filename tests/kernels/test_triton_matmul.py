"""The GPU's matmuls under the interpreter: their values, and that no batch changes their bits."""

import functools
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvrelay.graph import ops
from kvrelay.graph.floats import FP8_LEVELS
from kvrelay.graph.weights import DENSE, Codec, Encoding, InputScaling, Quantized
from kvrelay.kernels.cuda import dequantize
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.experts import Experts
from kvrelay.kernels.cuda.linear import Linear
from kvrelay.kernels.cuda.matmul import matmul
from kvrelay.kernels.cuda.probe import Probe, RandomWeights, random_input
from kvrelay.kernels.cuda.rowwise import rms_norm, soft_cap, swiglu
from kvrelay.kernels.cuda.sections import SectionNorm, concat, sum_squares
from kvrelay.kernels.cuda.sizes import matrix_bytes
from kvrelay.kernels.cuda.stacked import allocate_stack, write_dense, write_quantized
from kvrelay.kernels.reference.experts import apply_glu
from support import ptx
from support.interpreter import interpreted
from support.matmuls import BY_ROW
from support.matmuls import ENCODINGS as COMMON_ENCODINGS

pytestmark = pytest.mark.triton

ENCODINGS = COMMON_ENCODINGS | {
    "int4/24": Encoding(Codec.INT4, 24),
    "int4/96": Encoding(Codec.INT4, 96),
    "mxfp4/8": Encoding(Codec.MXFP4, 8),  # A rank's columns begin inside a group.
    "nvfp4/96": Encoding(Codec.NVFP4, 96),
    "fp8/24": Encoding(Codec.FP8, 24),
    "fp8/256": Encoding(Codec.FP8, 256),
    "w8a8/64": Encoding(Codec.FP8, 64, input_scaling=InputScaling.PER_GROUP),
    "w8a8/256": Encoding(Codec.FP8, 256, input_scaling=InputScaling.PER_GROUP),
    "w8a8/token, block weights": Encoding(Codec.FP8, 128, input_scaling=InputScaling.PER_TOKEN),
}
INPUTS = 1064  # They are summed in two splits, and the last block is short.
ROWS = 131  # With this many, one program takes the splits in turn.
OUTPUTS = 21


@dataclass(frozen=True)
class Loader:
    """Loads random weights of one encoding, in two runs of rows."""

    device: Device
    encoding: Encoding
    reordered: bool = False

    @functools.cached_property
    def source(self):
        return SimpleNamespace(
            encoding=self.encoding_of,
            order=lambda weight: self.random(weight).order(weight),
            floats=lambda weight: self.random(weight).floats(weight),
            input_scale=static_scale,
        )

    def encoding_of(self, weight):
        if len(weight.shape) == 1:
            return DENSE
        return replace(self.encoding, group=min(self.encoding.group, weight.shape[1]))

    def random(self, weight):
        reordered = frozenset([weight.name] if self.reordered and len(weight.shape) == 2 else [])
        return RandomWeights({weight.name: self.encoding_of(weight)}, reordered)

    def linear(self, fused):
        return self.experts([fused])

    def experts(self, stack):
        encoding = self.encoding_of(stack[0][0])
        stacked = allocate_stack(self.device, self.source, stack, encoding, offloaded=False)
        for index, fused in enumerate(stack):
            first_row = 0
            for weight in fused:
                chunk = next(self.random(weight).row_chunks(weight))
                for rows in (slice(0, 3), slice(3, len(chunk))):
                    write_rows(stacked, index, first_row, chunk, rows)
                first_row += len(chunk)
        return stacked

    def expected(self, x, weight, fused_with=()):
        """Returns x times a matrix in float64, after rounding x as a W8A8 checkpoint asks."""
        scaling = self.encoding.input_scaling if self.device.has_fp8 else InputScaling.NONE
        if scaling is InputScaling.STATIC:
            x = through_fp8(x, torch.tensor(max(map(static_scale, (weight, *fused_with)))))
        elif scaling is not InputScaling.NONE:
            group = self.encoding.group if scaling is InputScaling.PER_GROUP else BY_ROW
            parts = x.float().split(group, 1)
            scales = [part.abs().amax(1, keepdim=True).clamp(min=1e-10) / 448 for part in parts]
            x = torch.cat(list(map(through_fp8, parts, scales)), 1)
        return x.double() @ torch.from_numpy(self.source.floats(weight)).double().T


def write_rows(stacked, matrix, first_row, chunk, rows):
    def tensor(values):
        return torch.from_numpy(values)[None, rows]

    place = (slice(matrix, matrix + 1), slice(first_row + rows.start, first_row + rows.stop))
    if isinstance(chunk, Quantized):
        parts = map(tensor, (chunk.codes, chunk.scales, chunk.zeros))
        write_quantized(stacked, *place, *parts, torch.tensor([chunk.tensor_scale]))
    else:
        write_dense(stacked, *place, tensor(chunk))


def static_scale(weight):
    """Differs between matrices, and clips the inputs of some."""
    return 0.002 * (1 + sum(weight.name.encode()) % 5)


def through_fp8(x, scale):
    codes = (x.float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.double() * scale


def random_rows(rows, width, dtype, seed=0):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_close(got, expected, tolerance):
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    assert errors.max() < tolerance


def assert_rows_are_independent(layer, *inputs):
    """Returns the layer's result, which is the same for a row alone, and beside rows of NaN."""
    together = layer(*inputs)
    assert torch.equal(layer(*(each[-1:] for each in inputs)), together[-1:])
    few = [each[70:89].clone() for each in inputs]
    for each in few:
        each[0] = torch.nan
    assert torch.equal(layer(*few)[1:], together[71:89])
    return together


def projection(name, inputs=INPUTS):
    return ops.Projection(
        ops.Weight(name, (OUTPUTS, inputs)), ops.Weight(f"{name} bias", (OUTPUTS,))
    )


def check_linear(name, dtype, arch=90, reordered=False):
    loader = Loader(Device(dtype, arch=arch), ENCODINGS[name], reordered)
    projections = [projection("a"), projection("b")]
    linear = Linear(projections, loader)
    x = random_rows(ROWS, INPUTS, loader.device.dtype)
    x[5] = 0
    residual = random_rows(ROWS, 2 * OUTPUTS, x.dtype, seed=1)
    got = assert_rows_are_independent(lambda x, y: linear(x, add_to=y.clone()), x, residual)

    fused = [each.weight for each in projections]
    products = torch.cat([loader.expected(x, weight, fused) for weight in fused], 1)
    bias = np.concatenate([loader.source.floats(each.bias) for each in projections])
    expected = products + torch.from_numpy(bias) + residual
    assert_close(got, expected, 1e-6 if dtype == "float32" else 1e-3)


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_linear_is_right_and_has_the_same_bits_in_any_batch(name):
    interpreted(check_linear, name, "float16")


@pytest.mark.parametrize(
    "name", ["dense", "int4/32", "nvfp4", "fp8/128", "w8a8/static", "w8a8/128"]
)
def test_float32_shows_no_difference_that_rounding_to_16_bits_would_hide(name):
    interpreted(check_linear, name, "float32")


@pytest.mark.parametrize("name", ["int4/32", "nvfp4", "int8/row", "nf4/64", "w8a8/128"])
def test_sm_80_has_its_own_packing_and_leaves_inputs_unrounded(name):
    interpreted(check_linear, name, "float16", 80)


def test_a_linear_follows_its_order_of_inputs():
    interpreted(check_linear, "int4/128", "float16", 90, True)


@pytest.mark.parametrize("name", ["w8a8/static", "w8a8/128", "nvfp4"])
def test_quantized_projections_run_beside_plain_ones(name):
    # The odd width leaves the last matmul's columns unaligned.
    widths = {"qkv": 48, "z": 16, "b": 3, "a": 2, "last": 20}
    projections = [ops.Projection(ops.Weight(each, (widths[each], 256))) for each in widths]
    encoding = replace(ENCODINGS[name], group=min(ENCODINGS[name].group, 256))
    source = RandomWeights(dict.fromkeys(["qkv", "z", "last"], encoding))
    node = ops.Linear(random_input("x", 256), tuple(projections))
    interpreted(check_probe, Probe(node, source), "float16")


def check_experts(name, dtype, reordered=False, weigh_input=False):
    loader = Loader(Device(dtype), ENCODINGS[name], reordered)
    hidden = 24
    local_experts = tuple(
        ops.Expert(
            gate=ops.Weight(f"gate {index}", (hidden, INPUTS)),
            up=ops.Weight(f"up {index}", (hidden, INPUTS)),
            down=ops.Weight(f"down {index}", (INPUTS, hidden)),
        )
        for index in (1, 2)
    )
    routing = ops.Routing(top_k=2, score="softmax", weigh_input=weigh_input)
    inputs = {"x": random_input("x", INPUTS), "logits": random_input("logits", 4)}
    node = ops.Experts(**inputs, routing=routing, experts=local_experts, first_expert=1)
    layer = Experts(node, loader)
    x = random_rows(90, INPUTS, loader.device.dtype)
    logits = random_rows(90, 4, torch.float32, seed=1)
    logits[-1, 1] = 2  # The row that is also run alone picks a local expert.
    got = assert_rows_are_independent(lambda x, logits: layer(x, logits, None), x, logits)

    weights, picked = logits.softmax(1).topk(2)
    expected = torch.zeros_like(x, dtype=torch.float64)
    for index, expert in enumerate(local_experts, 1):
        weight = (weights * (picked == index)).sum(1, keepdim=True)
        expert_x = x * weight if weigh_input else x
        gate = loader.expected(expert_x, expert.gate, [expert.up])
        up = loader.expected(expert_x, expert.up, [expert.gate])
        result = loader.expected(torch.nn.functional.silu(gate) * up, expert.down)
        expected += result if weigh_input else result * weight
    assert_close(got, expected, 1e-5 if dtype == "float32" else 4e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ("dense", "float32"),
        ("int4/32", "float16", True),
        ("nvfp4", "float16"),
        ("w8a8/128", "float32"),
        ("w8a8/token", "float32"),
        ("w8a8/static", "float32"),
        ("w8a8/static", "float32", False, True),
    ],
    ids=str,
)
def test_experts_are_right_and_have_the_same_bits_in_any_batch(arguments):
    interpreted(check_experts, *arguments)


def check_norm():
    weight = random_rows(1, 200, torch.float32, seed=1)[0]
    norm = functools.partial(rms_norm, Device("float32"), weight=weight, eps=1e-5)
    assert_rows_are_independent(norm, random_rows(ROWS, 200, torch.float32))


def test_a_norm_has_the_same_bits_in_any_batch():
    interpreted(check_norm)


def check_section_norm():
    device = Device("float16")
    norms = (
        ops.Norm(ops.Weight("q norm_weight", (70,)), eps=1e-6),
        ops.Norm(ops.Weight("k norm_weight", (20,)), eps=4000.0, offset=1.0),
    )
    unused = random_input("x", 100)
    loader = Loader(device, DENSE)
    layer = SectionNorm(ops.SectionNorm(unused, unused, norms, ranks=2), loader)
    # The sums of these squares are beyond float16's range.
    own, other_rank = (100 * random_rows(ROWS, 100, device.dtype, seed) for seed in (0, 1))

    def normed(x, other_x):
        return layer(x, sum_squares(device, x, (70, 20)) + sum_squares(device, other_x, (70, 20)))

    got = assert_rows_are_independent(normed, own, other_rank)
    for norm, columns in zip(norms, (slice(0, 70), slice(70, 90)), strict=True):
        whole = torch.cat([own[:, columns], other_rank[:, columns]], 1).double()
        expected = torch.rms_norm(whole, whole.shape[1:], eps=norm.eps).chunk(2, 1)[0]
        expected *= torch.from_numpy(loader.source.floats(norm.weight)) + norm.offset
        assert_close(got[:, columns], expected, 1e-3)
    assert torch.equal(got[:, 90:], own[:, 90:])


def test_sections_are_normed_over_all_ranks_and_have_the_same_bits_in_any_batch():
    interpreted(check_section_norm)


def check_soft_cap():
    sizes = torch.cat([torch.logspace(-20, 6, 2000), torch.tensor([0, torch.inf])])
    logits = torch.stack([sizes, -sizes])
    got = soft_cap(Device("float16"), logits, 30.0)
    expected = (logits.double() / 30).tanh() * 30
    torch.testing.assert_close(got, expected.float(), rtol=5e-7, atol=0)


def test_a_soft_cap_keeps_the_precision_of_float32_logits():
    interpreted(check_soft_cap)


def test_concat_gives_the_models_dtype_unless_all_its_parts_are_float32():
    device = Device("float16")
    wide = torch.arange(12.0).view(2, 6)
    mixed = concat(device, [(wide, range(4, 6)), (-wide.half(), range(1, 2))])
    assert mixed.dtype is torch.float16
    assert mixed.tolist() == [[4, 5, -1], [10, 11, -7]]
    assert concat(device, [(wide, range(2))]).dtype is torch.float32


CLAMPED = ops.Glu("clamped", alpha=1.702, limit=0.8)


def check_glu(glu):
    x = 3 * random_rows(5, 50, torch.float32)
    x[0, 0] = x[1, 25] = torch.nan  # Clamping must not hide these.
    expected = apply_glu(glu, *x.chunk(2, 1))
    torch.testing.assert_close(swiglu(Device("float32"), x, glu), expected, equal_nan=True)


@pytest.mark.parametrize("glu", [ops.GEGLU, CLAMPED], ids=lambda glu: glu.kind)
def test_a_gated_linear_unit_agrees_with_the_reference(glu):
    interpreted(check_glu, glu)


def check_probe(probe, dtype):
    device = Device(dtype)
    assert probe.error(device) <= probe.tolerance(device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("glu", "weigh_input", "has_down_bias"),
    [(CLAMPED, False, True), (ops.GEGLU, True, False)],
    ids=["clamped", "weighed inputs, and another rank has the down bias"],
)
def test_experts_with_biases_and_scales_agree_with_the_reference(glu, weigh_input, has_down_bias):
    x = random_input("x", 40)
    experts = tuple(
        ops.Expert(
            gate=ops.Weight(f"gate {index}", (24, 40)),
            up=ops.Weight(f"up {index}", (24, 40)),
            down=ops.Weight(f"down {index}", (40, 24)),
            gate_bias=ops.Weight(f"gate {index} bias", (24,)),
            up_bias=ops.Weight(f"up {index} bias", (24,)),
            down_bias=ops.Weight(f"down {index} bias", (40,)) if has_down_bias else None,
        )
        for index in (1, 2)
    )
    routing = ops.Routing(
        top_k=2,
        score="softmax",
        normalize=True,
        weigh_input=weigh_input,
        expert_scales=ops.Weight("scales", (4,)),
    )
    router = ops.Projection(ops.Weight("router", (4, 40)), ops.Weight("router bias", (4,)))
    node = ops.Experts(x, ops.Linear(x, (router,)), routing, experts, first_expert=1, glu=glu)
    interpreted(check_probe, Probe(node), "float32")


class PtxDevice(Device):
    """Takes the path of a GPU through the kernels, and emulates its inline assembly."""

    def launch(self, kernel, grid, **arguments):
        if "PTX" in arguments:
            assert arguments["FAST"]
            arguments["PTX"] = True
        super().launch(kernel, grid, **arguments)


def check_ptx(name, arch):
    ptx.teach_interpreter()
    inputs = 200
    x = torch.eye(inputs, dtype=torch.float16)
    with_ptx, without = (
        Linear([projection("a", inputs)], Loader(kind("float16", arch=arch), ENCODINGS[name]))(x)
        for kind in (PtxDevice, Device)
    )
    assert torch.equal(with_ptx, without)


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("int4/32", 90),
        ("int4/32", 80),
        ("int4/64", 90),
        ("fp8/row", 90),
        ("nvfp4", 90),
        ("nvfp4", 80),
        ("mxfp4", 90),
    ],
)
def test_the_ptx_gives_each_weight_the_value_that_the_interpreter_gives_it(name, arch):
    interpreted(check_ptx, name, arch)


@pytest.mark.parametrize(
    ("assembly", "dtype"),
    [(dequantize.FP8_TO_FLOAT16, torch.float16), (dequantize.FP8_TO_BFLOAT16, torch.bfloat16)],
    ids=["float16", "bfloat16"],
)
def test_the_fp8_ptx_is_exact_for_every_code_beside_every_other(assembly, dtype):
    numbers = [code for code in range(256) if code & 0x7F != 0x7F]
    first, second = (each.ravel() for each in np.meshgrid(numbers, numbers))
    codes = np.stack([first, second, second, first], 1).astype(np.uint8)
    got = ptx.run(assembly.value, 4, [codes.view(np.uint32)[:, 0]])
    expected = torch.from_numpy(codes).view(torch.float8_e4m3fn).to(dtype)
    assert torch.equal(ptx.as_floats(np.stack(got, 1), dtype), expected)


@pytest.mark.parametrize(
    ("assembly", "dtype"),
    [(dequantize.INT4_TO_FLOAT16, torch.float16), (dequantize.INT4_TO_BFLOAT16, torch.bfloat16)],
    ids=["float16", "bfloat16"],
)
def test_the_int4_ptx_rounds_once_for_every_code_and_zero_point(assembly, dtype):
    scale_bits = np.arange(0, 1 << 16, 61)  # of every exponent, and both signs
    scale_bits = scale_bits[ptx.as_floats(scale_bits, dtype).isfinite().numpy()]
    first_codes, zeros, scale_bits = (
        each.ravel() for each in np.meshgrid(range(16), range(16), scale_bits)
    )
    codes = (first_codes[:, None] + 5 * np.arange(8)) % 16
    words = (codes << [0, 16, 4, 20, 8, 24, 12, 28]).sum(1)
    group_words = scale_bits | zeros << 16 | 0xA5 << 24
    operands = np.broadcast_arrays(words, group_words, 0x1010, group_words, 0x0606)
    got = ptx.run(assembly.value, 8, [each.astype(np.uint32) for each in operands])
    scales = ptx.as_floats(scale_bits, dtype).double()[:, None]
    expected = (torch.from_numpy(codes - zeros[:, None]) * scales).to(dtype)
    assert torch.equal(ptx.as_floats(np.stack(got, 1), dtype), expected)


def every_fp4_weight(codec, tensor_scale):
    """Returns rows that have every code in every place of a word, under every usable scale."""
    if codec is Codec.NVFP4:
        encoding = ENCODINGS["nvfp4"]
        numbers = FP8_LEVELS[:0x7F]
        scales = np.resize(numbers, (16, 128))
    else:
        encoding = ENCODINGS["mxfp4"]
        # Each row has its own largest scale, and all others down to 2^-24 of it.
        exponents = np.linspace(-70, 120, 16).round()[:, None] - np.arange(28).clip(max=24)
        scales = np.exp2(exponents).astype(np.float32)
    inputs = scales.shape[1] * encoding.group
    codes = (np.arange(16)[:, None] + np.random.default_rng(0).integers(16, size=inputs)) % 16
    zeros = np.zeros(scales.shape, np.uint8)
    return Quantized(encoding, codes.astype(np.uint8), scales, zeros, tensor_scale)


def stack_of(device, chunk):
    weight = ops.Weight("w", chunk.codes.shape)
    stacked = allocate_stack(device, RandomWeights(), [(weight,)], chunk.encoding, offloaded=False)
    write_rows(stacked, 0, 0, chunk, slice(0, len(chunk)))
    return stacked


@pytest.mark.parametrize(("codec", "tensor_scale"), [(Codec.NVFP4, 2**-40), (Codec.MXFP4, 1.0)])
@pytest.mark.parametrize(
    ("assembly", "dtype"),
    [(dequantize.FP4_TO_FLOAT16, "float16"), (dequantize.FP4_TO_BFLOAT16, "bfloat16")],
    ids=["float16", "bfloat16"],
)
def test_the_fp4_ptx_is_exact_for_every_code_and_scale(assembly, dtype, codec, tensor_scale):
    chunk = every_fp4_weight(codec, tensor_scale)
    device = Device(dtype)
    stacked = stack_of(device, chunk)
    rows = len(chunk)
    # The axes are [row, run of 32 inputs, thread].
    words = stacked.codes[0].unflatten(2, (4, 4)).permute(1, 0, 3, 2).reshape(rows, -1, 4)
    scale_bytes = stacked.scales[0].T.contiguous().view(torch.uint8).view(*words.shape[:2], -1)
    scale_words = scale_bytes[..., :1].int() | scale_bytes[..., -1:].int() << 8
    operands = np.broadcast_arrays(words.numpy(), scale_words.numpy(), 0x4140)
    bits = ptx.run(assembly.value, 8, [each.astype(np.uint32) for each in operands])
    by_pair = ptx.as_floats(np.stack(bits, -1), device.dtype).unflatten(3, (4, 2))
    got = by_pair.transpose(2, 3).reshape(rows, -1).float() * stacked.output_scales[0, :, None]

    expected = torch.from_numpy(chunk.values())
    has_scale = torch.from_numpy(chunk.scales.repeat(chunk.encoding.group, 1) > 0)
    assert torch.equal(got[has_scale], expected[has_scale])
    assert (got[~has_scale].abs() < expected.max() * 2**-29).all()


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp4/8"])
@pytest.mark.parametrize("inputs", [8, 352, 2880])
def test_fp4_takes_the_planned_bytes(name, inputs):
    weight = ops.Weight("w", (OUTPUTS, inputs))
    loader = Loader(Device("bfloat16"), ENCODINGS[name])
    tensors = filter(torch.is_tensor, vars(loader.linear((weight,))).values())
    planned = matrix_bytes(weight, loader.encoding_of(weight), "bfloat16")
    assert sum(tensor.nbytes for tensor in tensors) == planned


def check_fp4_range(codec, tensor_scale, x_size):
    chunk = every_fp4_weight(codec, tensor_scale)
    device = Device("float16")
    x = x_size * random_rows(3, chunk.codes.shape[1], device.dtype)
    got = device.empty(len(x), len(chunk), dtype=torch.float32)
    matmul(device, got, x, stack_of(device, chunk))
    expected = x.double() @ torch.from_numpy(chunk.values()).double().T
    assert ((got - expected).abs().amax(0) < 1e-5 * expected.abs().amax(0)).all()


@pytest.mark.parametrize(
    "arguments", [(Codec.NVFP4, 3e-9, 1e4), (Codec.NVFP4, 700.0, 1e-4), (Codec.MXFP4, 1.0, 1e-2)]
)
def test_fp4_weights_beyond_the_range_of_float16_lose_nothing(arguments):
    interpreted(check_fp4_range, *arguments)
