"""Rounds a matmul's inputs to FP8, as a W8A8 checkpoint asks. A row's scales depend on it alone."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph.weights import InputScaling
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.fp8 import to_fp8
from kvrelay.kernels.cuda.stacked import StackedWeights
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2

_PROGRAM_INPUTS = 2048  # how many inputs one program takes, unless one scale covers more
_INPUTS_PER_WARP = 1024
_WARP_RANGE = (4, 16)


@triton.jit(do_not_specialize=["rows"])
def _quantize(
    codes,
    scales,
    x,
    static_scales,
    pick_experts,
    expert_matrices,
    input_weights,
    rows,
    PICKS_PER_X_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
):
    """Quantizes GROUP_BLOCK groups of inputs, counted through all rows.

    Grid: (blocks of groups,)
    codes: [rows, PADDED_INPUTS], as bytes
    scales: [group, rows]
    x: [rows / PICKS_PER_X_ROW, INPUTS]
    static_scales: [matrix], or None if each group's largest magnitude gives its scale
    pick_experts, input_weights: [rows] or None
    expert_matrices: [expert] or None
    """
    LARGEST_CODE: tl.constexpr = 448.0
    TINY: tl.constexpr = 1e-10  # It keeps a row of zeros from dividing by zero.
    GROUPS: tl.constexpr = (PADDED_INPUTS + GROUP_SIZE - 1) // GROUP_SIZE

    index = tl.program_id(0) * GROUP_BLOCK + tl.arange(0, GROUP_BLOCK)[:, None]
    row = (index // GROUPS).to(tl.int64)
    group = index % GROUPS
    row_mask = row < rows
    group_input = tl.arange(0, INPUT_BLOCK)[None, :]
    column = group * GROUP_SIZE + group_input
    mask = row_mask & (group_input < GROUP_SIZE)
    x_pointers = x + row // PICKS_PER_X_ROW * INPUTS + column
    values = tl.load(x_pointers, mask & (column < INPUTS), 0.0).to(tl.float32)

    if static_scales is None:
        largest = tl.maximum(tl.max(tl.abs(values), 1)[:, None], TINY)
        scale = tl.div_rn(largest, LARGEST_CODE)
    else:
        matrix = tl.full([GROUP_BLOCK, 1], 0, tl.int32)
        if pick_experts is not None:
            expert = tl.load(pick_experts + row, row_mask, -1)
            matrix = tl.load(expert_matrices + expert, expert >= 0, -1)
        scale = tl.load(static_scales + matrix, matrix >= 0, 1.0)
        if input_weights is not None:
            weight = tl.abs(tl.load(input_weights + row, row_mask, 1.0))
            scale = tl.div_rn(scale, tl.maximum(weight, TINY))

    tl.store(scales + group * rows + row, scale, row_mask)
    scaled = values * tl.div_rn(1.0, scale)
    tl.store(codes + row * PADDED_INPUTS + column, to_fp8(scaled), mask & (column < PADDED_INPUTS))


def quantize_inputs(
    device: Device,
    x: Tensor,
    weights: StackedWeights,
    input_unit: int,
    pick_experts: Tensor | None = None,
    expert_matrices: Tensor | None = None,
    input_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the codes, padded with zeros to whole `input_unit`s, and the scales as [group, row].

    Experts with static scales each have their own, so the result then has a row for each pick.
    `input_weights` is for a model that weighs each pick's input. Its static scales were calibrated
    on weighted inputs, so they are divided by the weights, which the caller applies afterwards.
    """
    scaling = weights.encoding.input_scaling
    padded_inputs = cdiv(weights.inputs, input_unit) * input_unit
    group_size = padded_inputs
    if scaling is InputScaling.PER_GROUP and weights.encoding.group < weights.inputs:
        group_size = weights.encoding.group
    if scaling is not InputScaling.STATIC:
        pick_experts = expert_matrices = input_weights = None

    rows = len(x if pick_experts is None else pick_experts)
    groups = cdiv(padded_inputs, group_size)
    codes = device.empty(rows, padded_inputs, dtype=torch.uint8)
    scales = device.empty(groups, rows, dtype=torch.float32)
    input_block = next_power_of_2(group_size)
    group_block = max(1, _PROGRAM_INPUTS // input_block)
    fewest_warps, most_warps = _WARP_RANGE
    device.launch(
        _quantize,
        (cdiv(rows * groups, group_block),),
        codes=codes,
        scales=scales,
        x=x,
        static_scales=weights.input_scales,
        pick_experts=pick_experts,
        expert_matrices=expert_matrices,
        input_weights=input_weights,
        rows=rows,
        PICKS_PER_X_ROW=rows // len(x),
        INPUTS=weights.inputs,
        PADDED_INPUTS=padded_inputs,
        GROUP_SIZE=group_size,
        GROUP_BLOCK=group_block,
        INPUT_BLOCK=input_block,
        num_warps=min(max(input_block // _INPUTS_PER_WARP, fewest_warps), most_warps),
    )
    return codes.view(torch.float8_e4m3fn), scales
