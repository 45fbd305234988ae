"""Multiplies each head's vectors by that head's matrix, for latent attention.

It sums over the inputs in one order for any number of rows, which cuBLAS does not promise.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.tiles import MIN_DOT_SIZE, TileConfig, cdiv, next_power_of_2

_MAX_INPUT_BLOCK = 64


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["out_decodes", "x_decodes"])
def _matmul_by_head(
    out,
    x,
    matrices,
    out_decodes,
    x_decodes,
    rows,
    out_head_stride,
    OUT_ROW_STRIDE: tl.constexpr,
    X_ROW_STRIDE: tl.constexpr,
    X_HEAD_STRIDE: tl.constexpr,
    MATRIX_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
):
    """Computes a tile of one head's product.

    Grid: (blocks of ROW_BLOCK rows * blocks of OUTPUT_BLOCK outputs, heads)
    out: [row, head, OUTPUTS], strided
    x: [row, head, INPUTS], strided
    matrices: [head, INPUTS, OUTPUTS], strided
    out_decodes, x_decodes: [rows, row | 1] to pick that tensor's rows, or None to take them in turn
    """
    OUTPUT_BLOCKS: tl.constexpr = (OUTPUTS + OUTPUT_BLOCK - 1) // OUTPUT_BLOCK
    head = tl.program_id(1).to(tl.int64)
    index = tl.program_id(0) // OUTPUT_BLOCKS * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    output = tl.program_id(0) % OUTPUT_BLOCKS * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)[None, :]
    row_mask = index < rows
    x_row = index if x_decodes is None else tl.load(x_decodes + 2 * index, row_mask, 0)
    vectors = x + x_row.to(tl.int64) * X_ROW_STRIDE + head * X_HEAD_STRIDE
    columns = matrices + head * MATRIX_STRIDE + output * OUTPUT_STRIDE

    total = tl.full([ROW_BLOCK, OUTPUT_BLOCK], 0.0, tl.float32)
    for first_input in range(0, INPUTS, INPUT_BLOCK):
        dim = first_input + tl.arange(0, INPUT_BLOCK)
        values = tl.load(vectors + dim[None, :], row_mask & (dim[None, :] < INPUTS), 0.0)
        weight_mask = (dim[:, None] < INPUTS) & (output < OUTPUTS)
        weights = tl.load(columns + dim[:, None] * INPUT_STRIDE, weight_mask, 0.0)
        total = tl.dot(values, weights, total, input_precision=PRECISION)

    out_row = index if out_decodes is None else tl.load(out_decodes + 2 * index, row_mask, 0)
    pointers = out + out_row.to(tl.int64) * OUT_ROW_STRIDE + head * out_head_stride + output
    tl.store(pointers, total.to(out.dtype.element_ty), row_mask & (output < OUTPUTS))


class HeadMatmul:
    """A matrix for each head, as [head, input, output]."""

    def __init__(self, device: Device, matrices: Tensor, tiles: Sequence[TileConfig]) -> None:
        self._device = device
        self._matrices = matrices
        self._tiles = tiles
        heads, inputs, outputs = matrices.shape
        self._kind = f"matmul by head, {heads} heads, {inputs} to {outputs}, {tiles[0].rows} rows"

    def __call__(
        self,
        out: Tensor,
        x: Tensor,
        *,
        out_decodes: Tensor | None = None,
        x_decodes: Tensor | None = None,
    ) -> None:
        """Multiplies `x`, [row, head, input], into `out`, [row, head, output].

        One of the two may have all of a step's rows. A slice of the batch's `decodes` then picks
        those that stand for the other's rows.
        """
        device = self._device
        tile = device.tile(self._kind, self._tiles)
        heads, inputs, outputs = self._matrices.shape
        matrix_stride, input_stride, output_stride = self._matrices.stride()
        rows = len(x) if x_decodes is None else len(out)
        device.launch(
            _matmul_by_head,
            (cdiv(rows, tile.rows) * cdiv(outputs, tile.columns), heads),
            out=out,
            x=x,
            matrices=self._matrices,
            out_decodes=out_decodes,
            x_decodes=x_decodes,
            rows=rows,
            out_head_stride=out.stride(1),
            OUT_ROW_STRIDE=out.stride(0),
            X_ROW_STRIDE=x.stride(0),
            X_HEAD_STRIDE=x.stride(1),
            MATRIX_STRIDE=matrix_stride,
            INPUT_STRIDE=input_stride,
            OUTPUT_STRIDE=output_stride,
            INPUTS=inputs,
            OUTPUTS=outputs,
            PRECISION=device.dot_precision,
            ROW_BLOCK=tile.rows,
            INPUT_BLOCK=min(next_power_of_2(inputs, at_least=MIN_DOT_SIZE), _MAX_INPUT_BLOCK),
            OUTPUT_BLOCK=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
