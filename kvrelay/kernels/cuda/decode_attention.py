"""Flash attention of reply rows over pages, with each row's keys cut into splits.

A row's splits follow from its position and the layer's shape, and from nothing else. The splits of
all rows form one list, which the programs share out. So the grid changes no bit, and one long
sequence among many short ones is still spread over the GPU.

In sparse attention, a row's keys are its picks, and the splits cut up that list.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.cuda import attention_sizes
from kvrelay.kernels.cuda.attention_tiles import absorbed_tiles, decode_tiles
from kvrelay.kernels.cuda.batch import DeviceBatch
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.flash import (
    LOWEST_SCORE,
    PAGE_SLOTS,
    PagedKv,
    base_2_scale,
    block_pointers,
    first_key,
    round_down,
    round_up,
    slot_offsets,
    softmax_step,
)
from kvrelay.kernels.cuda.fp8 import from_fp8, load_kv
from kvrelay.kernels.cuda.tiles import MIN_DOT_SIZE, cdiv, next_power_of_2

_USUAL_SPLIT_KEYS = tl.constexpr(attention_sizes.USUAL_SPLIT_KEYS)
# This is several times what an SM holds at once, so that those that end early get more work.
_PROGRAMS_PER_SM = 16
_MERGE_SPLIT_BLOCK = 16
_MERGE_PROGRAM_OUTPUTS = 128


@triton.jit
def _last_key(position, TOP_K: tl.constexpr):
    """Returns the index of a row's last key. Without a TOP_K, a key's index is its position."""
    return tl.minimum(position, TOP_K - 1) if TOP_K > 0 else position


@triton.jit
def _splits_of(
    position,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    TOP_K: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Returns where this position's first split starts, the keys in a split, and their number.

    A short sequence is cut in two, and a long one into MAX_SPLITS.
    """
    start = round_down(first_key(position, WINDOW, CHUNK), KEY_BLOCK)
    keys = _last_key(position, TOP_K) + 1 - start
    least_keys = tl.minimum((keys + 1) // 2, _USUAL_SPLIT_KEYS)
    split_keys = round_up(tl.maximum(least_keys, (keys + MAX_SPLITS - 1) // MAX_SPLITS), KEY_BLOCK)
    return start, split_keys, (keys + split_keys - 1) // split_keys


@triton.jit(do_not_specialize=["first_decode", "decode_count"])
def _attend_decodes(
    split_results,
    log_sums,
    queries,
    rope_queries,
    cache,
    kv_scales,
    picks,
    decodes,
    positions,
    table_starts,
    tables,
    first_decode,
    decode_count,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    TOP_K: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    DECODE_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Attends to some of the splits of up to DECODE_BLOCK rows, with QUERY_BLOCK query heads.

    A ROPE_DIM above 0 means latent attention. A slot then holds DIM numbers that are both key and
    value, and ROPE_DIM more of the key.

    Grid: (KV_HEADS * blocks of a group's query heads, any number)
    split_results: [decode_count, head, MAX_SPLITS, DIM]
    log_sums: [decode_count, head, MAX_SPLITS]
    queries: [row, head, DIM], or for latent attention [decode_count, head, DIM]
    rope_queries: [row, head, ROPE_DIM] or None
    cache: [page, KV_HEADS, key | value, slot, DIM], strided
    kv_scales: [KV_HEADS, key | value] for an FP8 cache, and else None
    picks: [row, TOP_K], the positions that sparse attention reads, or None with a TOP_K of 0
    decodes: [decode, row | 1]
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP_HEADS
    BLOCKS_PER_GROUP: tl.constexpr = (GROUP_HEADS + QUERY_BLOCK - 1) // QUERY_BLOCK
    IS_LATENT: tl.constexpr = ROPE_DIM > 0
    dtype: tl.constexpr = queries.dtype.element_ty

    kv_head = tl.program_id(0) // BLOCKS_PER_GROUP
    head_in_group = tl.program_id(0) % BLOCKS_PER_GROUP * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    head_mask = head_in_group < GROUP_HEADS
    head = kv_head * GROUP_HEADS + head_in_group
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    query_mask = head_mask[:, None] & (dim < DIM)
    cache += kv_head * HEAD_STRIDE
    if kv_scales is not None:
        scale *= tl.load(kv_scales + 2 * kv_head)

    # List the splits of all rows, end to end.
    decodes += 2 * first_decode
    every_decode = tl.arange(0, DECODE_BLOCK)
    decode_mask = every_decode < decode_count
    every_row = tl.load(decodes + 2 * every_decode, decode_mask, 0)
    every_position = tl.load(positions + every_row, decode_mask, 0)
    split_counts = _splits_of(every_position, WINDOW, CHUNK, TOP_K, MAX_SPLITS, KEY_BLOCK)[2]
    split_counts = tl.where(decode_mask, split_counts, 0)
    list_ends = tl.cumsum(split_counts, 0)

    for listed in range(tl.program_id(1), tl.sum(split_counts, 0), tl.num_programs(1)):
        is_earlier = list_ends <= listed
        decode = tl.sum(is_earlier.to(tl.int32), 0)
        split = listed - tl.sum(tl.where(is_earlier, split_counts, 0), 0)
        row = tl.load(decodes + 2 * decode)
        position = tl.load(positions + row)
        table = tables + tl.load(table_starts + row)
        start, split_keys, _ = _splits_of(position, WINDOW, CHUNK, TOP_K, MAX_SPLITS, KEY_BLOCK)
        split_start = start + split * split_keys
        split_end = tl.minimum(split_start + split_keys, _last_key(position, TOP_K) + 1)
        key_start = first_key(position, WINDOW, CHUNK)

        row_vector = row.to(tl.int64) * HEADS + head[:, None]
        if IS_LATENT:
            q = tl.load(queries + (decode * HEADS + head[:, None]) * DIM + dim, query_mask, 0.0)
            rope_dim = tl.arange(0, ROPE_BLOCK)[None, :]
            q_rope_mask = head_mask[:, None] & (rope_dim < ROPE_DIM)
            q_rope = tl.load(rope_queries + row_vector * ROPE_DIM + rope_dim, q_rope_mask, 0.0)
        else:
            q = tl.load(queries + row_vector * DIM + dim, query_mask, 0.0)

        max_score = tl.full([QUERY_BLOCK], LOWEST_SCORE, tl.float32)
        weight_sum = tl.full([QUERY_BLOCK], 0.0, tl.float32)
        value_sum = tl.full([QUERY_BLOCK, DIM_BLOCK], 0.0, tl.float32)
        for block_start in range(split_start, split_end, KEY_BLOCK):
            key = block_start + tl.arange(0, KEY_BLOCK)
            is_visible = key < split_end
            if WINDOW > 0 or CHUNK > 0:
                is_visible &= key >= key_start
            if TOP_K > 0:
                picked = tl.load(picks + row.to(tl.int64) * TOP_K + key, is_visible, 0)
                slots = cache + slot_offsets(table, picked, is_visible, PAGE_STRIDE, SLOT_STRIDE)
                k_pointers = slots[:, None] + dim
            else:
                k_pointers = block_pointers(
                    cache, table, block_start, is_visible, dim, PAGE_STRIDE, SLOT_STRIDE, KEY_BLOCK
                )
            kv_mask = is_visible[:, None] & (dim < DIM)
            k = load_kv(k_pointers, kv_mask, dtype, NATIVE_FP8)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
            if IS_LATENT:
                k_rope_mask = is_visible[:, None] & (rope_dim < ROPE_DIM)
                if TOP_K > 0:
                    k_rope_pointers = slots[:, None] + DIM + rope_dim
                else:
                    k_rope_pointers = block_pointers(
                        cache + DIM,
                        table,
                        block_start,
                        is_visible,
                        rope_dim,
                        PAGE_STRIDE,
                        SLOT_STRIDE,
                        KEY_BLOCK,
                    )
                k_rope = load_kv(k_rope_pointers, k_rope_mask, dtype, NATIVE_FP8)
                scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision=PRECISION)
            scores = tl.where(is_visible[None, :], scores, -float("inf"))
            weights, max_score, weight_sum, value_sum = softmax_step(
                scores, scale, max_score, weight_sum, value_sum
            )
            if IS_LATENT and kv_scales is None:
                v = k
            elif IS_LATENT:
                # Triton does not pipeline a load of FP8 that feeds both products. The modifier
                # keeps it from merging this load with that of the keys.
                codes = tl.load(k_pointers, kv_mask, 0, cache_modifier=".cg")
                v = from_fp8(codes, NATIVE_FP8).to(dtype)
            else:
                v = load_kv(k_pointers + PAGE_SLOTS * SLOT_STRIDE, kv_mask, dtype, NATIVE_FP8)
            value_sum = tl.dot(weights.to(dtype), v, value_sum, input_precision=PRECISION)

        partial = (decode * HEADS + head) * MAX_SPLITS + split
        tl.store(log_sums + partial, max_score + tl.log2(weight_sum), head_mask)
        if kv_scales is not None:
            weight_sum /= tl.load(kv_scales + 2 * kv_head + 1)
        result = value_sum / weight_sum[:, None]
        tl.store(split_results + partial[:, None] * DIM + dim, result, query_mask)


@triton.jit(do_not_specialize=["first_decode"])
def _merge_splits(
    out,
    split_results,
    log_sums,
    sinks,
    decodes,
    positions,
    first_decode,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    IS_LATENT: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    TOP_K: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """Averages the results of a row's splits, each by its share of the softmax.

    Grid: (decode_count, blocks of HEAD_BLOCK heads, blocks of DIM_BLOCK dimensions)
    out: [row, HEADS, DIM], or for latent attention [decode_count, HEADS, DIM]
    sinks: [HEADS], as scores for base 2, or None. They join here, so that each counts once.
    The other tensors are those of `_attend_decodes`.
    """
    decode = tl.program_id(0)
    row = tl.load(decodes + 2 * (first_decode + decode))
    position = tl.load(positions + row)
    split_count = _splits_of(position, WINDOW, CHUNK, TOP_K, MAX_SPLITS, KEY_BLOCK)[2]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None, None]
    dim = tl.program_id(2) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)[None, None, :]
    out_mask = (head < HEADS) & (dim < DIM)
    first_partial = (decode * HEADS + head) * MAX_SPLITS

    every_split = tl.arange(0, MAX_SPLITS)[None, :, None]
    is_written = (head < HEADS) & (every_split < split_count)
    every_log_sum = tl.load(log_sums + first_partial + every_split, is_written, LOWEST_SCORE)
    largest = tl.max(every_log_sum, 1, keep_dims=True)
    weight_sum = tl.sum(tl.exp2(every_log_sum - largest), 1, keep_dims=True)
    if sinks is not None:  # An overflow makes the result 0, which is right.
        weight_sum += tl.exp2(tl.load(sinks + head, head < HEADS, 0.0) - largest)

    sums = tl.full([HEAD_BLOCK, SPLIT_BLOCK, DIM_BLOCK], 0.0, tl.float32)
    for first_split in range(0, split_count, SPLIT_BLOCK):
        split = first_split + tl.arange(0, SPLIT_BLOCK)[None, :, None]
        split_mask = (head < HEADS) & (split < split_count)
        partial = first_partial + split
        weights = tl.exp2(tl.load(log_sums + partial, split_mask, LOWEST_SCORE) - largest)
        values = tl.load(split_results + partial * DIM + dim, split_mask & out_mask, 0.0)
        sums = tl.fma(values, weights, sums)

    result = tl.sum(sums, 1, keep_dims=True) / weight_sum
    out_row = (decode if IS_LATENT else row).to(tl.int64)
    tl.store(out + (out_row * HEADS + head) * DIM + dim, result.to(out.dtype.element_ty), out_mask)


class DecodeAttention:
    """Launches one layer's attention for reply rows. `dim` is the width of a value."""

    def __init__(
        self,
        device: Device,
        kv: PagedKv,
        *,
        heads: int,
        dim: int,
        scale: float,
        sinks: Tensor | None = None,
        top_k: int | None = None,
    ) -> None:
        self._device = device
        self._kv = kv
        self._sinks = sinks
        self._top_k = top_k
        self._heads = heads
        self._dim = dim
        self._dim_block = next_power_of_2(dim, at_least=MIN_DOT_SIZE)
        self._rope_dim = kv.group.head_dim - dim
        self._scale = base_2_scale(scale)
        self._max_splits = attention_sizes.max_splits(heads, kv.group.heads, top_k)
        self._slice_rows = attention_sizes.decode_slice_rows(heads, self._max_splits, dim)
        if self._rope_dim:
            self._tiles = absorbed_tiles(
                device.arch,
                device.dtype_name,
                dim,
                is_fp8=kv.scales is not None,
                is_sparse=bool(top_k),
            )
        else:
            self._tiles = decode_tiles(device.arch, device.dtype_name, dim)
        self._kind = f"decode attention, {heads} heads on {kv.description}"
        if top_k:
            self._kind += f", {top_k} picked"

    def slices(self, batch: DeviceBatch) -> Iterator[range]:
        """Cuts the step's decodes into slices, whose partial results take bounded memory."""
        count = len(batch.decodes) // 2
        for first in range(0, count, self._slice_rows):
            yield range(first, min(first + self._slice_rows, count))

    def __call__(
        self,
        out: Tensor,
        batch: DeviceBatch,
        decodes: range,
        queries: Tensor,
        rope_queries: Tensor | None = None,
        picks: Tensor | None = None,
    ) -> None:
        """Attends with one slice of the decodes. The step's KV must be in its pages already.

        `out` and `queries` are [row, head, dim]. For latent attention they have only the slice's
        rows, and `rope_queries` and `picks` have all of the step's.
        """
        device = self._device
        kv = self._kv
        tile = device.tile(self._kind, self._tiles)
        partials = (len(decodes), self._heads, self._max_splits)
        shared_arguments = {
            "split_results": device.empty(*partials, self._dim, dtype=torch.float32),
            "log_sums": device.empty(*partials, dtype=torch.float32),
            "decodes": batch.decodes,
            "positions": batch.positions,
            "first_decode": decodes.start,
            "DIM": self._dim,
            "WINDOW": kv.group.window or 0,
            "CHUNK": kv.group.chunk or 0,
            "TOP_K": self._top_k or 0,
            "MAX_SPLITS": self._max_splits,
            "KEY_BLOCK": tile.columns,
        }

        group_heads = self._heads // kv.group.heads
        programs_per_split = kv.group.heads * cdiv(group_heads, tile.rows)
        splits_at_once = cdiv(_PROGRAMS_PER_SM * device.sm_count, programs_per_split)
        page_stride, head_stride, _, slot_stride, _ = kv.cache.stride()
        device.launch(
            _attend_decodes,
            (programs_per_split, min(splits_at_once, len(decodes) * self._max_splits)),
            queries=queries,
            rope_queries=rope_queries,
            cache=kv.cache,
            kv_scales=kv.scales,
            picks=picks,
            table_starts=batch.table_starts[kv.group_index],
            tables=batch.tables,
            decode_count=len(decodes),
            scale=self._scale,
            KV_HEADS=kv.group.heads,
            GROUP_HEADS=group_heads,
            ROPE_DIM=self._rope_dim,
            PAGE_STRIDE=page_stride,
            HEAD_STRIDE=head_stride,
            SLOT_STRIDE=slot_stride,
            NATIVE_FP8=device.has_fp8,
            PRECISION=device.dot_precision,
            DECODE_BLOCK=attention_sizes.MAX_DECODE_SLICE_ROWS,
            DIM_BLOCK=self._dim_block,
            ROPE_BLOCK=next_power_of_2(self._rope_dim, at_least=MIN_DOT_SIZE),
            QUERY_BLOCK=tile.rows,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **shared_arguments,
        )

        dim_block = min(self._dim_block, _MERGE_PROGRAM_OUTPUTS)
        head_block = _MERGE_PROGRAM_OUTPUTS // dim_block
        device.launch(
            _merge_splits,
            (len(decodes), cdiv(self._heads, head_block), cdiv(self._dim, dim_block)),
            out=out,
            sinks=self._sinks,
            HEADS=self._heads,
            IS_LATENT=self._rope_dim > 0,
            HEAD_BLOCK=head_block,
            SPLIT_BLOCK=_MERGE_SPLIT_BLOCK,
            DIM_BLOCK=dim_block,
            **shared_arguments,
        )
