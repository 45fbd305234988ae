"""The product with a bank of matrices, which are decoded in registers.

The weights are the left operand, because tensor cores take that one from registers and want it
tall. So a step of a few rows uses them as well as a step of many.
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
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2
from kvrelay.kernels.cuda.weights import StackedWeights

_DEPTH = NIBBLE_RUN // 2  # inputs in one tl.dot
_FEW_ROWS = 32  # for each matrix


@dataclass(frozen=True)
class Picks:
    """Which rows go to which expert. Pick p is choice p % top_k of row p // top_k."""

    counts: Tensor  # [expert]
    members: Tensor  # [expert, row]: the first `count` of them are its picks, in any order
    expected: int  # picks for each expert, on average


@triton.jit
def _find_tile(counts, EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, ROWS: tl.constexpr):
    """Experts have tiles for their picks, one after the other. Returns this program's expert, or
    EXPERT_BLOCK if there is none left, and how many of that expert's picks come before its own.
    """
    experts = tl.arange(0, EXPERT_BLOCK)
    tiles = (tl.load(counts + experts, experts < EXPERTS, 0) + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(1)
    skipped = tl.sum(tl.where(earlier, tiles, 0), 0)
    return tl.sum(earlier.to(tl.int32), 0), (tl.program_id(1) - skipped) * ROWS


@triton.jit
def _by_group(
    values,
    first,
    wanted,
    outputs,
    inputs,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Scales or zero points, as float32, for the inputs from `first` on. RUN in a row share one."""
    starts = first + tl.arange(0, DEPTH // RUN)[None, :] * RUN
    loaded = tl.load(values + starts // GROUP * outputs, wanted & (starts < inputs), 0)
    spread = tl.broadcast_to(loaded.to(tl.float32)[:, :, None], (COLUMNS, DEPTH // RUN, RUN))
    return tl.reshape(spread, (COLUMNS, DEPTH))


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
    counts,
    members,
    places,
    rows,
    outputs,
    inputs,
    out_stride,
    code_stride,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    ADD: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    PICKS_A_ROW: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A GROUP of 0 is a whole row, whose scale is applied at the end."""
    dtype: tl.constexpr = x.dtype.element_ty
    if counts is not None:
        expert, before = _find_tile(counts, EXPERTS, EXPERT_BLOCK, ROWS)
        matrix = tl.load(places + expert, expert < EXPERTS, -1).to(tl.int64)
        if matrix < 0:
            return
        rank = before + tl.arange(0, ROWS)
        real = rank < tl.load(counts + expert)
        row = tl.load(members + expert * rows + rank, real, 0)
    else:
        matrix = 0
        row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        real = row < rows
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    wanted, depth = column < outputs, tl.arange(0, DEPTH)
    sources = x + (row // PICKS_A_ROW).to(tl.int64)[None, :] * inputs
    codes += (matrix * outputs + column.to(tl.int64)) * code_stride
    if GROUP > 0:
        at = matrix * ((inputs + GROUP - 1) // GROUP) * outputs + column
    else:
        at = matrix * outputs + column
        if zeros is not None:
            zero = tl.load(zeros + at, wanted, 0).to(tl.float32)

    sums = tl.full([COLUMNS, ROWS], 0.0, tl.float32)
    for first_code in range(0, code_stride, DEPTH):
        byte = first_code + depth[None, :]
        loaded = tl.load(codes + byte, wanted & (byte < code_stride), 0)
        for half in tl.static_range(2 if BITS == 4 else 1):
            first = first_code * 2 + half * DEPTH if BITS == 4 else first_code
            if scales is None:
                weights = loaded
            else:
                code = (loaded.to(tl.int32) >> (4 * half)) & ((1 << BITS) - 1)
                if levels is not None:
                    decoded = tl.load(levels + code)
                elif zeros is None:
                    decoded = from_fp8(loaded, NATIVE_FP8).to(tl.float32)
                else:
                    if GROUP > 0:
                        zero = _by_group(
                            zeros + at, first, wanted, outputs, inputs, GROUP, RUN, COLUMNS, DEPTH
                        )
                    # These bits are the float 2^23 + code. A conversion is several times slower.
                    decoded = (code | 0x4B000000).to(tl.float32, bitcast=True) - (zero + 8388608.0)
                if GROUP > 0:
                    decoded *= _by_group(
                        scales + at, first, wanted, outputs, inputs, GROUP, RUN, COLUMNS, DEPTH
                    )
                weights = decoded.to(dtype)
            index = first + depth[:, None]
            inside = index < inputs
            if orders is not None:
                index = tl.load(orders + matrix * inputs + index, inside, 0)
            values = tl.load(sources + index, inside & real[None, :], 0.0)
            sums = tl.dot(weights, values, sums, input_precision=PRECISION)

    if scales is not None and GROUP == 0:
        sums *= tl.load(scales + at, wanted, 0.0).to(tl.float32)
    if bias is not None:
        sums += tl.load(bias + column, wanted, 0.0).to(tl.float32)
    targets = out + row.to(tl.int64)[None, :] * out_stride + column
    if ADD:
        sums += tl.load(targets, wanted & real[None, :], 0.0).to(tl.float32)
    tl.store(targets, sums.to(dtype), wanted & real[None, :])


def matmul(
    device: Device,
    out: Tensor,
    x: Tensor,
    stacked: StackedWeights,
    *,
    bias: Tensor | None = None,
    add: bool = False,
    picks: Picks | None = None,
    places: Tensor | None = None,
) -> None:
    """Writes or adds to `out`, which may be some columns of a wider tensor.

    With `picks`, `out` has a row for each pick, and x has that or one for each row. `places` has
    each expert's matrix in the bank, or -1.
    """
    codec, group = stacked.encoding.codec, stacked.encoding.group
    group = group if group < stacked.inputs else 0
    many = (picks.expected if picks else len(x)) > _FEW_ROWS
    tile = device.tiles.many_rows if many else device.tiles.few_rows
    experts, rows = picks.members.shape if picks else (0, len(x))
    # At worst, each expert that is picked at all has a tile that is nearly empty.
    tiles = min(experts, len(out)) + len(out) // tile.rows if picks else cdiv(rows, tile.rows)
    orders = stacked.orders
    if orders is not None and not picks:
        x, orders = x.index_select(1, orders[0]), None  # once, and not in every tile
    device.launch(
        _matmul,
        (cdiv(stacked.outputs, tile.columns), tiles),
        *(out, x, stacked.codes, stacked.scales, stacked.zeros, orders, stacked.levels, bias),
        *((picks.counts, picks.members, places) if picks else (None, None, None)),
        *(rows, stacked.outputs, stacked.inputs, out.stride(0), stacked.codes.shape[2]),
        BITS=0 if codec is Codec.DENSE else codec.bits,
        GROUP=group,
        RUN=math.gcd(group, _DEPTH),
        ADD=add,
        EXPERTS=experts,
        EXPERT_BLOCK=next_power_of_2(experts),
        PICKS_A_ROW=len(out) // len(x),
        NATIVE_FP8=device.has_fp8,
        PRECISION=device.precision,
        DEPTH=_DEPTH,
        **tile.launch,
    )
