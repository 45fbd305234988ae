"""The kernels of every matmul: dense or quantized, for one matrix or for experts.

The weights are the left operand, because tensor cores take that one from registers and want it
tall. So a step of a few rows uses the tensor cores as well as a step of many.

A result is summed in one order, whatever the tile and the other rows: block by block within each
split of the inputs, and then split by split. A product that feeds a sum is written as `tl.fma`,
so that the compiler cannot fuse it in one kernel and round it in another.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from kvrelay.kernels.cuda import dequantize


@triton.jit
def _find_tile(
    pick_counts,
    expert_picks,
    expert_matrices,
    rows,
    band_blocks,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
):
    """Returns this program's matrix (-1 if it has no work), rows of `out`, row mask and outputs.

    Programs that run together take a band of `band_blocks` blocks of rows, so that they share both
    their weights and their rows in the L2 cache. With experts, the blocks of rows are those of
    expert 0's picks, then those of expert 1, and so on.
    """
    row_block = tl.program_id(1) * band_blocks + tl.program_id(0) % band_blocks
    output = tl.program_id(0) // band_blocks * OUTPUT_BLOCK + tl.arange(0, OUTPUT_BLOCK)
    if pick_counts is not None:
        experts = tl.arange(0, EXPERT_BLOCK)
        counts = tl.load(pick_counts + experts, experts < EXPERTS, 0)
        blocks = (counts + ROW_BLOCK - 1) // ROW_BLOCK
        is_earlier = tl.cumsum(blocks, 0) <= row_block
        expert = tl.sum(is_earlier.to(tl.int32), 0)  # EXPERT_BLOCK, beyond the last block
        earlier_blocks = tl.sum(tl.where(is_earlier, blocks, 0), 0)
        pick_index = (row_block - earlier_blocks) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
        matrix = tl.load(expert_matrices + expert, expert < EXPERTS, -1)
        row_mask = pick_index < tl.load(pick_counts + expert, expert < EXPERTS, 0)
        row = tl.load(expert_picks + expert * rows + pick_index, row_mask, 0)
    else:
        matrix = tl.where(row_block * ROW_BLOCK < rows, 0, -1)
        row = row_block * ROW_BLOCK + tl.arange(0, ROW_BLOCK)
        row_mask = row < rows
    return matrix.to(tl.int64), row[None, :], row_mask[None, :], output[:, None]


@triton.jit
def _store_results(
    out_pointers, sums, scales, row_scales, bias, output, output_mask, row_mask, ADD: tl.constexpr
):
    """Stores sums * scales * row_scales + bias. With ADD, it adds that to what is there."""
    mask = output_mask & row_mask
    addend = tl.full(sums.shape, 0.0, tl.float32)
    if bias is not None:
        addend += tl.load(bias + output, output_mask, 0.0).to(tl.float32)
    if ADD:
        addend += tl.load(out_pointers, mask, 0.0).to(tl.float32)
    factor = tl.full(sums.shape, 1.0, tl.float32)
    if scales is not None:
        factor *= tl.load(scales + output, output_mask, 0.0)
    if row_scales is not None:
        factor *= tl.load(row_scales, row_mask, 0.0)
    tl.store(out_pointers, tl.fma(sums, factor, addend).to(out_pointers.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["rows", "out_rows", "band_blocks", "split_blocks", "x_scale_stride"])
def tiled_matmul(
    out,
    split_sums,
    x,
    x_scales,
    codes,
    scales,
    output_scales,
    zeros,
    orders,
    levels,
    bias,
    pick_counts,
    expert_picks,
    expert_matrices,
    rows,
    out_rows,
    outputs,
    inputs,
    out_stride,
    code_stride,
    matrix_scales,
    x_scale_stride,
    band_blocks,
    split_blocks,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    FAST: tl.constexpr,
    PTX: tl.constexpr,
    SCALED: tl.constexpr,
    X_SCALED: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GROUP_RUN: tl.constexpr,
    RAGGED: tl.constexpr,
    SPLITS_IN_TURN: tl.constexpr,
    ADD: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    PICKS_PER_X_ROW: tl.constexpr,
    PRECISION: tl.constexpr,
    LOAD_STAGES: tl.constexpr,
    INPUT_BLOCK: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
):
    """Multiplies ROW_BLOCK rows of x by OUTPUT_BLOCK outputs of one matrix.

    A split is `split_blocks` blocks of inputs. With `split_sums`, a program sums one split and
    `add_splits` finishes. With SPLITS_IN_TURN, it sums them all. Otherwise there is just one.

    BITS: the size of a packed code, or 0 if the tensor cores read the weights as they are
    FAST, PTX: which function of `dequantize` serves, and whether it may use PTX
    SCALED, X_SCALED: what the scales multiply: "weights", sums of "blocks", "results" or None
    GROUP_SIZE: 0 for one group. No run of GROUP_RUN inputs crosses the end of a group.
    RAGGED: whether the last block of inputs is short
    LOAD_STAGES: unless it is None, the loads that feed no `tl.dot` are pipelined too

    Grid: (band_blocks * blocks of outputs, bands, splits or 1)
    out: [out_rows, outputs], with `out_stride` between rows. Experts have a row for each pick.
    split_sums: [split, out_rows, outputs] or None
    x: [out_rows / PICKS_PER_X_ROW, inputs]
    x_scales: [group, row of x] or None
    codes, scales, output_scales, zeros, orders, levels, SPAN: as in `StackedWeights`. Each output
        has `code_stride` elements of `codes`, and each matrix `matrix_scales` of `scales`.
    bias: [outputs] or None
    pick_counts: [EXPERTS]. This and the next two are None unless the matrices are experts.
    expert_picks: [EXPERTS, rows]
    expert_matrices: [EXPERTS]: each expert's matrix, or -1 if another launch has it
    """
    matrix, row, row_mask, output = _find_tile(
        pick_counts,
        expert_picks,
        expert_matrices,
        rows,
        band_blocks,
        EXPERTS,
        EXPERT_BLOCK,
        ROW_BLOCK,
        OUTPUT_BLOCK,
    )
    if matrix < 0:
        return

    dtype: tl.constexpr = x.dtype.element_ty
    blocks = (inputs + INPUT_BLOCK - 1) // INPUT_BLOCK
    first_block = tl.program_id(2) * split_blocks
    end_block = blocks if SPLITS_IN_TURN else tl.minimum(first_block + split_blocks, blocks)
    block_input = tl.arange(0, INPUT_BLOCK)
    # Outputs beyond the last one read its weights again, which saves the loop a mask.
    read_output = tl.minimum(output, outputs - 1)

    x_row = row // PICKS_PER_X_ROW
    x_rows = x + x_row.to(tl.int64) * inputs
    codes += matrix * outputs * code_stride
    if BITS > 0:
        WORDS: tl.constexpr = INPUT_BLOCK * BITS // 32
        codes += read_output * WORDS + tl.arange(0, WORDS)[None, :]
        block_stride = outputs * WORDS
    else:
        codes += read_output.to(tl.int64) * code_stride + block_input[None, :]
        block_stride = INPUT_BLOCK
    codes += first_block.to(tl.int64) * block_stride
    if scales is not None:
        scales += matrix * matrix_scales
    if zeros is not None:
        zeros += matrix * matrix_scales

    no_sums = tl.full([OUTPUT_BLOCK, ROW_BLOCK], 0.0, tl.float32)
    sums = no_sums
    total = no_sums  # of the splits that are done
    split_end = split_blocks
    for block in tl.range(first_block, end_block, num_stages=LOAD_STAGES):
        first_input = block * INPUT_BLOCK
        input_index = first_input + block_input[:, None]
        x_mask = row_mask & (input_index < inputs) if RAGGED else row_mask
        if orders is not None:
            input_index = tl.load(orders + matrix * inputs + input_index, input_index < inputs, 0)
        activations = tl.load(x_rows + input_index, x_mask, 0.0)

        if RAGGED and BITS == 0:
            weights = tl.load(codes, first_input + block_input[None, :] < inputs, 0.0)
        else:
            weights = tl.load(codes)
        codes += block_stride
        if BITS > 0:
            run_input = first_input + tl.arange(0, INPUT_BLOCK // GROUP_RUN)[None, :] * GROUP_RUN
            if RAGGED:
                run_input = tl.minimum(run_input, inputs - 1)
            groups = run_input // GROUP_SIZE if GROUP_SIZE > 0 else run_input * 0
            if output_scales is not None:
                weights = dequantize.any_fp4(
                    weights,
                    scales + read_output,
                    block,
                    outputs,
                    GROUP_SIZE,
                    SPAN,
                    dtype,
                    PTX and FAST,
                )
            elif FAST and BITS == 4:
                weights = dequantize.fast_int4(
                    weights,
                    scales + read_output,
                    block,
                    groups,
                    outputs,
                    GROUP_SIZE,
                    SPAN,
                    dtype,
                    PTX,
                )
            elif FAST:
                weights = dequantize.fast_fp8(weights, SPAN, dtype, PTX)
            else:
                offsets = groups * outputs + read_output
                weights = dequantize.plain(
                    weights, scales, zeros, levels, offsets, BITS, SPAN, SCALED == "weights"
                ).to(dtype)

        # Tensor cores keep only about 14 bits of a sum of FP8 products. So each block of those is
        # summed apart, and added in float32.
        if SCALED == "blocks" or dtype == tl.float8e4nv:
            factor = tl.full(sums.shape, 1.0, tl.float32)
            if SCALED == "blocks":
                group = first_input // GROUP_SIZE
                factor *= tl.load(scales + group * outputs + read_output)
            if X_SCALED == "blocks":
                factor *= tl.load(x_scales + group * x_scale_stride + x_row, row_mask, 0.0)
            block_sums = tl.dot(weights, activations, no_sums, input_precision=PRECISION)
            sums = tl.fma(block_sums, factor, sums)
        else:
            sums = tl.dot(weights, activations, sums, input_precision=PRECISION)

        if SPLITS_IN_TURN and block + 1 == split_end:
            total += sums
            sums = no_sums
            split_end = tl.minimum(split_end + split_blocks, blocks)
    if not SPLITS_IN_TURN:
        total = sums

    if split_sums is not None:
        split_row = tl.program_id(2) * out_rows + row
        tl.store(split_sums + split_row * outputs + output, total, (output < outputs) & row_mask)
    else:
        if output_scales is not None:
            output_scales += matrix * outputs
        _store_results(
            out_pointers=out + row.to(tl.int64) * out_stride + output,
            sums=total,
            scales=scales if SCALED == "results" else output_scales,
            row_scales=x_scales + x_row if X_SCALED == "results" else None,
            bias=bias,
            output=output,
            output_mask=output < outputs,
            row_mask=row_mask,
            ADD=ADD,
        )


@triton.jit(do_not_specialize=["rows", "out_rows", "splits"])
def add_splits(
    out,
    split_sums,
    x_scales,
    scales,
    bias,
    pick_counts,
    expert_picks,
    expert_matrices,
    rows,
    out_rows,
    outputs,
    out_stride,
    matrix_scales,
    splits,
    ADD: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    PICKS_PER_X_ROW: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    OUTPUT_BLOCK: tl.constexpr,
):
    """Adds the splits' sums in order, and stores the results. Its tensors are `tiled_matmul`'s.

    Grid: (blocks of outputs, blocks of rows)
    x_scales, scales: None, unless they multiply the results. FP4 passes its output scales.
    """
    matrix, row, row_mask, output = _find_tile(
        pick_counts,
        expert_picks,
        expert_matrices,
        rows,
        1,
        EXPERTS,
        EXPERT_BLOCK,
        ROW_BLOCK,
        OUTPUT_BLOCK,
    )
    if matrix < 0:
        return

    total = tl.full([OUTPUT_BLOCK, ROW_BLOCK], 0.0, tl.float32)
    for split in tl.range(splits, loop_unroll_factor=4):
        split_row = split * out_rows + row
        total += tl.load(split_sums + split_row * outputs + output, (output < outputs) & row_mask)
    _store_results(
        out_pointers=out + row.to(tl.int64) * out_stride + output,
        sums=total,
        scales=None if scales is None else scales + matrix * matrix_scales,
        row_scales=None if x_scales is None else x_scales + row // PICKS_PER_X_ROW,
        bias=bias,
        output=output,
        output_mask=output < outputs,
        row_mask=row_mask,
        ADD=ADD,
    )
