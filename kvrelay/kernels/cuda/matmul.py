"""The matmul for quantized weights and for experts. Weights are dequantized in registers.

The weights are the left operand, because tensor cores take that one from registers and want it
tall. So a step of a few rows uses the tensor cores as well as a step of many.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph.weights import Codec
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.fp8 import from_fp8
from kvrelay.kernels.cuda.sizes import NIBBLE_RUN
from kvrelay.kernels.cuda.stacked import StackedWeights
from kvrelay.kernels.cuda.tiles import TileConfig, cdiv, next_power_of_2

_INPUT_BLOCK = NIBBLE_RUN // 2  # inputs in one tl.dot: the low or the high nibbles of a run
_MAX_FEW_ROWS = 32  # A matrix that gets more rows than this takes the tile for many rows.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(left, right, sums, PRECISION: tl.constexpr):
    """Returns left @ right + sums. The interpreter sums in float64, to hide NumPy's order."""
    if _INTERPRETED:
        wide = tl.dot(left.to(tl.float64), right.to(tl.float64), out_dtype=tl.float64)
        sums = (wide + sums.to(tl.float64)).to(tl.float32)
    else:
        sums = tl.dot(left, right, sums, input_precision=PRECISION)
    return sums


@dataclass(frozen=True)
class PicksByExpert:
    """Which rows go to which expert. Pick p is choice p % top_k of row p // top_k."""

    counts: Tensor  # [expert]
    picks: Tensor  # [expert, row]: the first `count` of them are the expert's picks, in any order
    mean_count: int  # all that the host knows of the counts


@triton.jit
def _find_expert_block(
    pick_counts, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr
):
    """Returns this program's expert, and the index of its first pick among that expert's.

    The grid's second axis has the blocks of expert 0's picks, then those of expert 1, and so on.
    A program beyond the last block gets the expert EXPERT_BLOCK, which does not exist.
    """
    experts = tl.arange(0, EXPERT_BLOCK)
    blocks = (tl.load(pick_counts + experts, experts < EXPERTS, 0) + ROW_BLOCK - 1) // ROW_BLOCK
    is_earlier = tl.cumsum(blocks, 0) <= tl.program_id(1)
    earlier_blocks = tl.sum(tl.where(is_earlier, blocks, 0), 0)
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    return expert, (tl.program_id(1) - earlier_blocks) * ROW_BLOCK


@triton.jit
def _load_by_group(
    pointers,
    first_input,
    output_mask,
    outputs,
    inputs,
    GROUP_SIZE: tl.constexpr,
    GROUP_RUN: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
):
    """Loads the scale or zero point of each weight of a block, as float32.

    `pointers` lead to each output's value for group 0. No run of GROUP_RUN inputs crosses the end
    of a group, so one load serves each run.
    """
    RUNS: tl.constexpr = INPUT_BLOCK // GROUP_RUN
    run_starts = first_input + tl.arange(0, RUNS)[None, :] * GROUP_RUN
    run_pointers = pointers + run_starts // GROUP_SIZE * outputs
    by_run = tl.load(run_pointers, output_mask & (run_starts < inputs), 0)
    by_input = tl.broadcast_to(by_run.to(tl.float32)[:, :, None], (OUTPUT_BLOCK, RUNS, GROUP_RUN))
    return tl.reshape(by_input, (OUTPUT_BLOCK, INPUT_BLOCK))


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    out,
    x,
    codes,
    scales,
    zeros,
    orders,
    levels,
    bias,
    pick_counts,
    expert_picks,
    expert_matrices,
    rows,
    outputs,
    inputs,
    out_stride,
    code_stride,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_RUN: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    PICKS_PER_X_ROW: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
):
    """Multiplies ROW_BLOCK rows of x by OUTPUT_BLOCK outputs of one matrix.

    The tensors that are given tell the codec: NF4 has levels, INT4 and INT8 have zeros, FP8 has
    only scales, and dense weights have none of them. A GROUP_SIZE of 0 means one group for each
    output, whose scale is applied at the end.

    Grid: (blocks of outputs, blocks of rows or of one expert's picks)
    out: [rows, outputs], or [pick, outputs] for experts, with `out_stride` between rows
    x: [rows of out / PICKS_PER_X_ROW, inputs]
    codes: [matrix, outputs, code_stride]
    scales, zeros: [matrix, group, outputs] or None
    orders: [matrix, inputs] or None
    levels: [code] or None
    bias: [outputs] or None
    pick_counts: [EXPERTS]. This and the next two are None unless the matrices are experts.
    expert_picks: [EXPERTS, rows]
    expert_matrices: [EXPERTS]: each expert's matrix, or -1 if another launch has it
    """
    dtype: tl.constexpr = x.dtype.element_ty
    # The low bits of the float 2^23 count in ones. So setting a code in them gives 2^23 + code,
    # several times faster than a conversion would.
    TWO_POW_23: tl.constexpr = 8388608.0
    TWO_POW_23_BITS: tl.constexpr = 0x4B000000

    # Find this program's matrix, and its rows of `out`.
    if pick_counts is not None:
        expert, first_pick = _find_expert_block(pick_counts, EXPERTS, EXPERT_BLOCK, ROW_BLOCK)
        matrix = tl.load(expert_matrices + expert, expert < EXPERTS, -1).to(tl.int64)
        if matrix < 0:
            return
        pick_index = first_pick + tl.arange(0, ROW_BLOCK)
        row_mask = pick_index < tl.load(pick_counts + expert)
        row = tl.load(expert_picks + expert * rows + pick_index, row_mask, 0)
    else:
        matrix = 0
        row = tl.program_id(1) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
        row_mask = row < rows

    output = tl.program_id(0) * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)[:, None]
    output_mask = output < outputs
    block_input = tl.arange(0, INPUT_BLOCK)
    x_rows = x + (row // PICKS_PER_X_ROW).to(tl.int64)[None, :] * inputs
    codes += (matrix * outputs + output.to(tl.int64)) * code_stride
    if GROUP_SIZE > 0:
        scale_offset = matrix * ((inputs + GROUP_SIZE - 1) // GROUP_SIZE) * outputs + output
    else:
        scale_offset = matrix * outputs + output
        if zeros is not None:
            zero = tl.load(zeros + scale_offset, output_mask, 0).to(tl.float32)

    sums = tl.full([OUTPUT_BLOCK, ROW_BLOCK], 0.0, tl.float32)
    for first_code in range(0, code_stride, INPUT_BLOCK):
        code_index = first_code + block_input[None, :]
        stored = tl.load(codes + code_index, output_mask & (code_index < code_stride), 0)
        # Bytes of 4-bit codes hold two blocks of inputs: one in the low nibbles, one in the high.
        for nibble in tl.static_range(2 if BITS == 4 else 1):
            first_input = first_code * 2 + nibble * INPUT_BLOCK if BITS == 4 else first_code
            if scales is None:
                weights = stored
            else:
                code = (stored.to(tl.int32) >> (4 * nibble)) & ((1 << BITS) - 1)
                if levels is not None:
                    dequantized = tl.load(levels + code)
                elif zeros is None:
                    dequantized = from_fp8(stored, NATIVE_FP8).to(tl.float32)
                else:
                    if GROUP_SIZE > 0:
                        zero = _load_by_group(
                            zeros + scale_offset,
                            first_input,
                            output_mask,
                            outputs,
                            inputs,
                            GROUP_SIZE,
                            GROUP_RUN,
                            OUTPUT_BLOCK,
                            INPUT_BLOCK,
                        )
                    shifted_code = (code | TWO_POW_23_BITS).to(tl.float32, bitcast=True)
                    dequantized = shifted_code - (zero + TWO_POW_23)
                if GROUP_SIZE > 0:
                    dequantized *= _load_by_group(
                        scales + scale_offset,
                        first_input,
                        output_mask,
                        outputs,
                        inputs,
                        GROUP_SIZE,
                        GROUP_RUN,
                        OUTPUT_BLOCK,
                        INPUT_BLOCK,
                    )
                weights = dequantized.to(dtype)

            input_index = first_input + block_input[:, None]
            input_mask = input_index < inputs
            if orders is not None:
                input_index = tl.load(orders + matrix * inputs + input_index, input_mask, 0)
            activations = tl.load(x_rows + input_index, input_mask & row_mask[None, :], 0.0)
            sums = dot(weights, activations, sums, PRECISION)

    if scales is not None and GROUP_SIZE == 0:
        sums *= tl.load(scales + scale_offset, output_mask, 0.0).to(tl.float32)
    if bias is not None:
        sums += tl.load(bias + output, output_mask, 0.0).to(tl.float32)
    out_pointers = out + row.to(tl.int64)[None, :] * out_stride + output
    if ACCUMULATE:
        sums += tl.load(out_pointers, output_mask & row_mask[None, :], 0.0).to(tl.float32)
    tl.store(out_pointers, sums.to(dtype), output_mask & row_mask[None, :])


def matmul(
    device: Device,
    out: Tensor,
    x: Tensor,
    weights: StackedWeights,
    *,
    bias: Tensor | None = None,
    accumulate: bool = False,
    by_expert: PicksByExpert | None = None,
    expert_matrices: Tensor | None = None,
) -> None:
    """Writes the result to `out`, or adds it. `out` may be some columns of a wider tensor.

    With `by_expert`, `out` has a row for each pick, and x has one for each pick or for each token.
    `expert_matrices` then has each expert's index in `weights`, or -1.
    """
    out_rows = len(out)
    rows_per_matrix = by_expert.mean_count if by_expert else out_rows
    has_many_rows = rows_per_matrix > _MAX_FEW_ROWS
    if x.dtype.itemsize == 4 and not triton.knobs.runtime.interpret:
        tile = TileConfig(rows=16, columns=32, warps=8, stages=1)
    elif has_many_rows:
        tile = TileConfig(rows=64, columns=128, warps=8, stages=3)
    else:
        tile = TileConfig(rows=16, columns=64, warps=4, stages=3)

    orders = weights.orders
    if by_expert:
        experts, rows = by_expert.picks.shape
        # At worst, each expert that is picked at all has a block that is nearly empty.
        row_blocks = min(experts, out_rows) + out_rows // tile.rows
    else:
        experts = 0
        rows = out_rows
        row_blocks = cdiv(rows, tile.rows)
        if orders is not None:
            # With only one matrix, the inputs can be reordered once, and not in every program.
            x = x.index_select(1, orders[0])
            orders = None

    codec = weights.encoding.codec
    has_several_groups = weights.encoding.group < weights.inputs
    group_size = weights.encoding.group if has_several_groups else 0
    device.launch(
        _matmul,
        (cdiv(weights.outputs, tile.columns), row_blocks),
        out=out,
        x=x,
        codes=weights.codes,
        scales=weights.scales,
        zeros=weights.zeros,
        orders=orders,
        levels=weights.levels,
        bias=bias,
        pick_counts=by_expert.counts if by_expert else None,
        expert_picks=by_expert.picks if by_expert else None,
        expert_matrices=expert_matrices,
        rows=rows,
        outputs=weights.outputs,
        inputs=weights.inputs,
        out_stride=out.stride(0),
        code_stride=weights.codes.shape[2],
        BITS=0 if codec is Codec.DENSE else codec.bits,
        GROUP_SIZE=group_size,
        GROUP_RUN=math.gcd(group_size, _INPUT_BLOCK),
        ACCUMULATE=accumulate,
        EXPERTS=experts,
        EXPERT_BLOCK=next_power_of_2(experts),
        PICKS_PER_X_ROW=out_rows // len(x),
        NATIVE_FP8=device.has_fp8,
        PRECISION="ieee" if x.dtype.itemsize == 4 else None,
        INPUT_BLOCK=_INPUT_BLOCK,
        ROW_BLOCK=tile.rows,
        OUTPUT_BLOCK=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
