"""Launches a matmul. A row's result has the same bits for any number of rows, in any place.

cuBLAS is not used: it chooses its kernel by the number of rows, and does not promise that all of
them sum in one order, even with split-K off.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from kvrelay.graph.weights import FP4_CODECS, Codec, Encoding, InputScaling
from kvrelay.kernels.cuda import matmul_tiles, sizes
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.fp4_sizes import stored_group
from kvrelay.kernels.cuda.fp8_inputs import quantize_inputs
from kvrelay.kernels.cuda.matmul_kernels import add_splits, tiled_matmul
from kvrelay.kernels.cuda.matmul_tiles import Operands
from kvrelay.kernels.cuda.stacked import StackedWeights, fp8_input_block
from kvrelay.kernels.cuda.tiles import TileConfig, cdiv, next_power_of_2

_IS_INTERPRETED: bool = triton.knobs.runtime.interpret
_DENSE_BLOCK_BYTES = 128  # of one output's weights: a cache line
_MAX_BAND_BLOCKS = 8
_MIN_FP4_PTX_GROUP = 16
_ADD_SPLITS_TILE = TileConfig(rows=8, columns=128, warps=4, stages=1)


@dataclass(frozen=True)
class PicksByExpert:
    """Which rows go to which expert. Pick p is choice p % top_k of row p // top_k."""

    counts: Tensor  # [expert]
    picks: Tensor  # [expert, row]: the first `count` of them are the expert's picks, in any order
    experts: Tensor  # [pick]: its expert, or -1 if another rank has that
    mean_count: int  # all that the host knows of the counts


@dataclass(frozen=True)
class _Arithmetic:
    """All that decides the bits of a matmul's results. It does not depend on the rows."""

    operands: Operands
    splits: int
    split_blocks: int
    sums_blocks_apart: bool
    constants: dict[str, Any]  # those of `tiled_matmul`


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
    input_weights: Tensor | None = None,
) -> None:
    """Writes the result to `out`, or adds it. `out` may be some columns of a wider tensor.

    With `by_expert`, `out` has a row for each pick, and x has one for each pick or for each token.
    `expert_matrices` then has each expert's index in `weights`, or -1. `input_weights` is for
    `quantize_inputs`.
    """
    out_rows = len(out)
    experts, rows = by_expert.picks.shape if by_expert else (0, out_rows)
    arithmetic = _arithmetic(
        weights.encoding,
        inputs=weights.inputs,
        outputs_per_row=weights.outputs * out_rows // rows,
        x_dtype=x.dtype,
        dtype_name=device.dtype_name,
        fp8_block=fp8_input_block(device, weights.encoding, weights.inputs),
    )
    constants = arithmetic.constants

    orders = weights.orders
    if orders is not None and not by_expert:
        # With only one matrix, the inputs can be reordered once, and not in every program.
        x = x.index_select(1, orders[0])
        orders = None
    x_scales = None
    if arithmetic.operands is Operands.W8A8:
        pick_experts = by_expert.experts if by_expert else None
        x, x_scales = quantize_inputs(
            device,
            x,
            weights,
            constants["INPUT_BLOCK"],
            pick_experts,
            expert_matrices,
            input_weights,
        )

    split_sums = None
    if arithmetic.splits > 1 and out_rows <= sizes.MAX_ROWS_FOR_PARALLEL_SPLITS:
        split_sums = device.empty(arithmetic.splits, out_rows, weights.outputs, dtype=torch.float32)
    splits_in_turn = arithmetic.splits > 1 and split_sums is None
    rows_per_matrix = by_expert.mean_count if by_expert else rows
    tile = _tile(device, weights, arithmetic, rows_per_matrix, splits_in_turn=splits_in_turn)

    row_blocks = _row_blocks(out_rows, experts, tile)
    bands = cdiv(row_blocks, _MAX_BAND_BLOCKS)
    band_blocks = cdiv(row_blocks, bands)
    output_blocks = cdiv(weights.outputs, tile.columns)
    shared_arguments = {
        "out": out,
        "split_sums": split_sums,
        "pick_counts": by_expert.counts if by_expert else None,
        "expert_picks": by_expert.picks if by_expert else None,
        "expert_matrices": expert_matrices,
        "rows": rows,
        "out_rows": out_rows,
        "outputs": weights.outputs,
        "out_stride": out.stride(0),
        "EXPERTS": experts,
        "EXPERT_BLOCK": next_power_of_2(experts),
        "PICKS_PER_X_ROW": out_rows // len(x),
        "maxnreg": matmul_tiles.register_limit(device.arch),
    }
    device.launch(
        tiled_matmul,
        (band_blocks * output_blocks, bands, 1 if split_sums is None else arithmetic.splits),
        x=x,
        x_scales=x_scales,
        codes=weights.codes,
        scales=weights.scales,
        output_scales=weights.output_scales,
        zeros=weights.zeros,
        orders=orders,
        levels=weights.levels,
        bias=bias if split_sums is None else None,
        inputs=x.shape[1],
        code_stride=weights.codes.stride(0) // weights.outputs,
        matrix_scales=_matrix_stride(weights.scales),
        x_scale_stride=len(x),
        band_blocks=band_blocks,
        split_blocks=arithmetic.split_blocks,
        SPAN=weights.span,
        PTX=not _IS_INTERPRETED,
        SPLITS_IN_TURN=splits_in_turn,
        LOAD_STAGES=tile.stages if constants["SCALED"] == "blocks" else None,
        ADD=accumulate and split_sums is None,
        ROW_BLOCK=tile.rows,
        OUTPUT_BLOCK=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **shared_arguments,
        **constants,
    )
    if split_sums is not None:
        tile = _ADD_SPLITS_TILE
        scales = weights.scales if constants["SCALED"] == "results" else weights.output_scales
        device.launch(
            add_splits,
            (cdiv(weights.outputs, tile.columns), _row_blocks(out_rows, experts, tile)),
            x_scales=x_scales if constants["X_SCALED"] == "results" else None,
            scales=scales,
            bias=bias,
            matrix_scales=_matrix_stride(scales),
            splits=arithmetic.splits,
            ADD=accumulate,
            ROW_BLOCK=tile.rows,
            OUTPUT_BLOCK=tile.columns,
            num_warps=tile.warps,
            **shared_arguments,
        )


def _matrix_stride(scales: Tensor | None) -> int:
    return 0 if scales is None else scales.stride(0)


def _row_blocks(out_rows: int, experts: int, tile: TileConfig) -> int:
    if not experts:
        return cdiv(out_rows, tile.rows)
    # At worst, each expert that is picked at all has a block that is nearly empty.
    return min(experts, out_rows) + out_rows // tile.rows


def _tile(
    device: Device,
    weights: StackedWeights,
    arithmetic: _Arithmetic,
    rows_per_matrix: int,
    *,
    splits_in_turn: bool,
) -> TileConfig:
    rows_class = matmul_tiles.row_class(rows_per_matrix)
    sum_sets = 1
    if arithmetic.sums_blocks_apart:
        sum_sets += 1
    if splits_in_turn:
        sum_sets += 1
    # Experts gather each row's scale for every block. That takes registers, so their tiles are
    # limited as if they kept a third set of sums.
    if len(weights.codes) > 1 and arithmetic.constants["X_SCALED"] == "blocks":
        sum_sets = max(sum_sets, 3)
    encoding = weights.encoding
    kind = (
        f"matmul {len(weights.codes)}x{weights.outputs}x{weights.inputs} "
        f"{arithmetic.operands.value} {encoding.codec.name}/{encoding.group}, "
        f"class {rows_class} of rows, {sum_sets} sums"
    )
    tiles = matmul_tiles.candidates(
        arithmetic.operands, device.arch, rows_class, sum_sets, interpreted=_IS_INTERPRETED
    )
    return device.tile(kind, tiles)


@functools.cache
def _arithmetic(
    encoding: Encoding,
    *,
    inputs: int,
    outputs_per_row: int,
    x_dtype: torch.dtype,
    dtype_name: str,
    fp8_block: int | None,
) -> _Arithmetic:
    codec = encoding.codec
    is_dense = codec is Codec.DENSE
    is_packed = not is_dense and fp8_block is None
    block = _DENSE_BLOCK_BYTES // x_dtype.itemsize if is_dense else fp8_block or sizes.CODE_BLOCK
    padded_inputs = cdiv(inputs, sizes.CODE_BLOCK) * sizes.CODE_BLOCK
    is_fp4 = codec in FP4_CODECS
    has_one_group = is_dense or (encoding.group >= inputs and not is_fp4)
    if is_fp4:
        group = stored_group(encoding, inputs)
    else:
        group = padded_inputs if has_one_group else encoding.group
    summed_inputs = cdiv(inputs, block) * block if fp8_block else inputs

    if is_dense:
        scaled = None
    elif has_one_group and codec is not Codec.INT4:
        scaled = "results"
    elif codec is Codec.FP8 and group % block == 0:
        scaled = "blocks"
    else:
        scaled = "weights"
    x_scaled = None
    if fp8_block:
        x_scaled = scaled if encoding.input_scaling is InputScaling.PER_GROUP else "results"

    is_float32 = x_dtype is torch.float32
    suits_int4_ptx = sizes.group_words(encoding, inputs, dtype_name) > 0
    suits_fp8_ptx = codec is Codec.FP8 and scaled != "weights"
    suits_fp4_ptx = is_fp4 and group >= _MIN_FP4_PTX_GROUP
    precision = None
    if fp8_block:
        operands = Operands.W8A8
    elif is_float32 and is_dense and dtype_name != "float32":
        operands = Operands.FLOAT32
        precision = "tf32x3"  # Three products on the tensor cores come close to float32.
    elif is_float32:
        operands = Operands.CHECKING
        precision = "ieee"
    elif is_dense:
        operands = Operands.DENSE
    elif suits_int4_ptx or suits_fp8_ptx or suits_fp4_ptx:
        operands = Operands.FAST_CODES
    else:
        operands = Operands.PLAIN_CODES

    blocks = cdiv(summed_inputs, block)
    split_blocks = cdiv(blocks, matmul_tiles.split_count(operands, outputs_per_row, inputs))
    return _Arithmetic(
        operands=operands,
        splits=cdiv(blocks, split_blocks),
        split_blocks=split_blocks,
        sums_blocks_apart=scaled == "blocks" or operands is Operands.W8A8,
        constants={
            "BITS": codec.bits if is_packed else 0,
            "FAST": operands is Operands.FAST_CODES,
            "SCALED": scaled,
            "X_SCALED": x_scaled,
            "GROUP_SIZE": 0 if has_one_group else group,
            "GROUP_RUN": math.gcd(group, block),
            "RAGGED": summed_inputs % block != 0,
            "PRECISION": precision,
            "INPUT_BLOCK": block,
        },
    )
