"""The matmuls as a GPU would get them: their instruction counts, and what their tiles need.

KVRELAY_COMPILE_ALL=1 compiles every tile of every encoding for every architecture.
"""

import itertools
import re
from dataclasses import replace

import pytest

from kvrelay.kernels.cuda.matmul_tiles import ROW_CLASSES
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard
from support.cubins import COMPILE_ALL, CompilingDevice, assert_fit, compile_model
from support.matmuls import ENCODINGS, SHAPES, Shape, compile_matmul, weights_per_iteration
from support.shapes import save_shape

pytestmark = [pytest.mark.triton, pytest.mark.slow]

MAX_INSTRUCTIONS_PER_WEIGHT = 3.5
ALL_SHAPES = SHAPES | {
    "router": Shape(384, 7168, float32=True),
    "narrow": Shape(1280, 8192),  # Even dense weights are summed in splits.
    "one output": Shape(1, 2048),  # the gate of a shared expert
    "reordered experts": replace(SHAPES["experts"], reordered=True),
}
BUILDS = [("w8a8/128", "down", 90), ("dense", "router", 100)]
if COMPILE_ALL:
    BUILDS = [
        (weights, shape, arch)
        for arch in (80, 89, 90, 100)
        for weights, shape in [
            *itertools.product(ENCODINGS, ["narrow", "experts"]),
            *itertools.product(["dense", "w8a8/128", "fp8/128"], ["gate_up"]),
            ("mxfp4", "gpt-oss"),
            ("nvfp4", "qwen3-235b"),
            ("nvfp4", "gemma-4"),
            ("dense", "router"),
            ("dense", "one output"),
            ("int4/128", "reordered experts"),
        ]
    ]


@pytest.mark.parametrize(
    ("weights", "shape", "arch"),
    [
        *itertools.product(
            ["int4/32", "int4/128", "fp8/128", "fp8/row"], ["down", "experts"], [90]
        ),
        ("mxfp4", "gpt-oss", 80),
        ("mxfp4", "gpt-oss", 90),
        ("nvfp4", "qwen3-235b", 90),
        ("nvfp4", "gemma-4", 100),
    ],
)
def test_a_decode_step_dequantizes_within_its_budget(weights, shape, arch):
    device = CompilingDevice("bfloat16", arch, only={"tiled_matmul"})
    (cubin,) = compile_matmul(device, ENCODINGS[weights], SHAPES[shape], rows=1)
    loop = cubin.hot_loop
    assert loop.instructions_per(weights_per_iteration(cubin)) <= MAX_INSTRUCTIONS_PER_WEIGHT
    assert not loop.unpipelined_loads
    assert not cubin.spilled_bytes


@pytest.mark.parametrize(
    ("name", "arch", "own_kernels"),
    [
        ("gpt-oss-120b", 90, []),
        ("gemma-4-26b-a4b", 100, ["_soft_cap"]),
        ("minimax-m2.7", 80, ["_sum_squares", "_section_norm"]),
    ],
)
def test_the_kernels_between_the_matmuls_fit_at_real_widths(tmp_path, name, arch, own_kernels):
    model = describe_model(save_shape(tmp_path, name, num_hidden_layers=1)).on_rank(Shard(0, 2))
    kernels = {"_route", "_swiglu", "_combine"}.union(own_kernels)
    cubins = compile_model(model, arch, "bfloat16", only=kernels)
    assert {cubin.name for cubin in cubins} == kernels
    assert_fit(cubins, arch)


def tensor_core_instructions(cubin):
    """Returns the instructions' names and types, without the shapes, which follow the tile."""
    return frozenset(
        tuple(part for part in opcode.split(".") if not part[0].isdigit())
        for opcode in cubin.hot_loop.tensor_core_opcodes
    )


@pytest.mark.parametrize(("weights", "shape", "arch"), BUILDS)
def test_all_tiles_fit_and_use_one_tensor_core_instruction(weights, shape, arch):
    encoding = ENCODINGS[weights]
    shape = ALL_SHAPES[shape]
    device = CompilingDevice("bfloat16", arch)
    rows_for_one_each = max(1, shape.experts // shape.top_k)
    while device.candidate < device.most_candidates:
        for rows in (1, *(rows_for_one_each * (limit + 1) for limit in ROW_CLASSES)):
            cubins = compile_matmul(device, encoding, shape, rows)
        device.candidate += 1

    assert_fit(cubins, arch)
    matmuls = [cubin for cubin in cubins if cubin.name == "tiled_matmul"]
    (instructions,) = set(map(tensor_core_instructions, matmuls))
    assert instructions
    # This decides which inputs share an instruction, and so the order of the sum.
    assert len({frozenset(re.findall(r"kWidth = \d+", cubin.ttgir)) for cubin in matmuls}) == 1
    if arch == 90:
        multiplies_in_fp8 = weights.startswith("w8a8")
        assert {name for name, *_ in instructions} == {"QGMMA" if multiplies_in_fp8 else "HGMMA"}
