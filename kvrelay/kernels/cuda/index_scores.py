"""The indexer's score for each position that a row may attend to.

A score is stored as its grade: an int32 that is in the same order as the float32, and that is
equal for -0.0 and 0.0. Blocks of keys start at multiples of their size, and a row takes each block
by itself. So a grade does not depend on the other rows, or on which program computes it.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from kvrelay.kernels.cuda.flash import block_pointers
from kvrelay.kernels.cuda.fp8 import load_kv


@triton.jit
def _load_row(queries, head_weights, row, dim, HEADS, DIM, HEAD_BLOCK: tl.constexpr):
    """Returns a row's queries as [head, dim], and its heads' weights."""
    head = tl.arange(0, HEAD_BLOCK)
    vector = row.to(tl.int64) * HEADS + head
    q = tl.load(queries + vector[:, None] * DIM + dim, (head[:, None] < HEADS) & (dim < DIM), 0.0)
    return q, tl.load(head_weights + vector, head < HEADS, 0.0).to(tl.float32)


@triton.jit
def _grade_block(k, q, weights, PRECISION: tl.constexpr):
    """Returns the grades of a block of keys. None is the lowest int32, not even that of a NaN."""
    products = tl.maximum(tl.dot(k, tl.trans(q), input_precision=PRECISION), 0.0)
    # The compiler could fuse a plain product into the sum, and not alike in each copy of a loop.
    weighted = tl.fma(products, weights[None, :], 0.0)
    bits = tl.sum(weighted, 1).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(do_not_specialize=["first_listed"])
def score_replies(
    grades,
    queries,
    head_weights,
    cache,
    listed_rows,
    positions,
    table_starts,
    tables,
    first_listed,
    width,
    top_k,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Keeps one row's queries, and goes through its share of that row's blocks of keys.

    Grid: (rows of the slice, any number)
    grades: [row of the slice, width]
    queries: [row, HEADS, DIM]
    head_weights: [row, HEADS]
    cache: [page, slot, DIM], strided
    listed_rows: [index, row | 1]. The slice begins at index `first_listed`.
    """
    row = tl.load(listed_rows + 2 * (first_listed + tl.program_id(0)))
    position = tl.load(positions + row)
    first_block_start = tl.program_id(1) * KEY_BLOCK
    if position < top_k or first_block_start > position:
        return
    table = tables + tl.load(table_starts + row)
    grades += tl.program_id(0).to(tl.int64) * width
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    q, weights = _load_row(queries, head_weights, row, dim, HEADS, DIM, HEAD_BLOCK)

    for block_start in range(first_block_start, position + 1, tl.num_programs(1) * KEY_BLOCK):
        key = block_start + tl.arange(0, KEY_BLOCK)
        is_visible = key <= position
        k_pointers = block_pointers(
            cache, table, block_start, is_visible, dim, PAGE_STRIDE, SLOT_STRIDE, KEY_BLOCK
        )
        k = load_kv(k_pointers, is_visible[:, None] & (dim < DIM), q.dtype, NATIVE_FP8)
        tl.store(grades + key, _grade_block(k, q, weights, PRECISION), is_visible)


@triton.jit(do_not_specialize_on_alignment=["runs"])
def score_prompts(
    grades,
    queries,
    head_weights,
    cache,
    runs,
    positions,
    table_starts,
    tables,
    width,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Keeps one block of keys, and goes through a run of one prompt's rows.

    Grid: (blocks of KEY_BLOCK keys, runs)
    runs: [run, first row | row count | the first row's index in the slice]
    The other tensors are those of `score_replies`.
    """
    run = runs + 3 * tl.program_id(1)
    first_row = tl.load(run)
    row_count = tl.load(run + 1)
    first_position = tl.load(positions + first_row)
    block_start = tl.program_id(0) * KEY_BLOCK
    if block_start >= first_position + row_count:
        return
    table = tables + tl.load(table_starts + first_row)
    first_index = tl.load(run + 2).to(tl.int64)
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    key = block_start + tl.arange(0, KEY_BLOCK)
    is_cached = key < first_position + row_count
    k_pointers = block_pointers(
        cache, table, block_start, is_cached, dim, PAGE_STRIDE, SLOT_STRIDE, KEY_BLOCK
    )
    k = load_kv(k_pointers, is_cached[:, None] & (dim < DIM), queries.dtype.element_ty, NATIVE_FP8)

    for offset in range(row_count):
        row = first_row + offset
        q, weights = _load_row(queries, head_weights, row, dim, HEADS, DIM, HEAD_BLOCK)
        row_grades = grades + (first_index + offset) * width
        is_visible = key <= first_position + offset
        tl.store(row_grades + key, _grade_block(k, q, weights, PRECISION), is_visible)
