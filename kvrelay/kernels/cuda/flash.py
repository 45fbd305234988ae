"""Flash attention over pages. One kernel serves prefills and, with its keys split, decodes.

A program's queries are (token, query head) pairs of one KV head, so that the query heads of a
group share each read of the cache.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.graph.cache_specs import KvGroup
from kvrelay.kernels.cuda.batch import SPAN_TOKENS, DeviceBatch
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.fp8 import load_kv
from kvrelay.kernels.cuda.rope import PAGE_SLOTS, slot_offsets
from kvrelay.kernels.cuda.sizes import MAX_KV_SPLITS
from kvrelay.kernels.cuda.tiles import MIN_DOT_SIZE, cdiv, config_for_head, next_power_of_2

_MAX_PREFILL_VALUE_BLOCK = 256  # The sums of more dimensions would not fit a program's registers.
_DECODE_PROGRAMS_PER_SM = 4
_MIN_KV_SPLITS = 2
_MERGE_PROGRAM_OUTPUTS = 128


@triton.jit
def _first_key(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
    """Returns the earliest position that the query at this position attends to."""
    if CHUNK > 0:
        first = position - position % CHUNK
    elif WINDOW > 0:
        first = tl.maximum(position - WINDOW + 1, 0)
    else:
        first = position * 0
    return first


@triton.jit
def _attend(
    out,
    log_sums,
    queries,
    rope_queries,
    cache,
    kv_scales,
    segments,
    positions,
    table_starts,
    tables,
    scale,
    BLOCKS_PER_SEGMENT: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Attends with QUERY_BLOCK queries of one segment and one KV head, by online softmax.

    A ROPE_DIM above 0 means latent attention. A slot then holds DIM numbers that are both key and
    value, and ROPE_DIM more of the key. `scale` includes log2(e), as the softmax is in base 2.

    Grid: (segments * BLOCKS_PER_SEGMENT, KV_HEADS, parts). For prefills, a part is VALUE_BLOCK
        dimensions of the value. For decodes, it is a split of the keys.
    out: [row, head, DIM] for prefills, and [segment, head, split, DIM] for decodes
    log_sums: None for prefills, and [segment, head, split] for decodes
    queries: [row, KV_HEADS * GROUP_HEADS, DIM]
    rope_queries: [row, KV_HEADS * GROUP_HEADS, ROPE_DIM] or None
    cache: [page, KV_HEADS, key | value, slot, DIM], strided
    kv_scales: [KV_HEADS, key | value] for an FP8 cache, and else None
    segments: [segment, first row | token count]
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP_HEADS
    IS_LATENT: tl.constexpr = ROPE_DIM > 0
    dtype: tl.constexpr = queries.dtype.element_ty

    segment = tl.program_id(0) // BLOCKS_PER_SEGMENT
    kv_head = tl.program_id(1)
    first_query = tl.program_id(0) % BLOCKS_PER_SEGMENT * QUERY_BLOCK
    first_row = tl.load(segments + 2 * segment)
    token_count = tl.load(segments + 2 * segment + 1)
    if first_query >= token_count * GROUP_HEADS:
        return
    first_position = tl.load(positions + first_row)
    table = tables + tl.load(table_starts + first_row)
    cache += kv_head * HEAD_STRIDE
    if kv_scales is not None:
        scale *= tl.load(kv_scales + 2 * kv_head)

    # Load the queries.
    query = first_query + tl.arange(0, QUERY_BLOCK)
    query_mask = query < token_count * GROUP_HEADS
    head = kv_head * GROUP_HEADS + query % GROUP_HEADS
    position = first_position + query // GROUP_HEADS
    vector = (first_row + query // GROUP_HEADS).to(tl.int64) * HEADS + head
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    q = tl.load(queries + vector[:, None] * DIM + dim, query_mask[:, None] & (dim < DIM), 0.0)
    if IS_LATENT:
        rope_dim = tl.arange(0, ROPE_BLOCK)[None, :]
        q_rope_pointers = rope_queries + vector[:, None] * ROPE_DIM + rope_dim
        q_rope = tl.load(q_rope_pointers, query_mask[:, None] & (rope_dim < ROPE_DIM), 0.0)

    # Find the keys that any of the queries sees, and this program's part of the work.
    key_start = _first_key(first_position + first_query // GROUP_HEADS, WINDOW, CHUNK)
    last_token = (first_query + QUERY_BLOCK - 1) // GROUP_HEADS
    key_end = first_position + tl.minimum(token_count, last_token + 1)
    value_dim = tl.arange(0, VALUE_BLOCK)[None, :]
    if log_sums is not None:
        split_blocks = (key_end - key_start - 1) // (tl.num_programs(2) * KEY_BLOCK) + 1
        split_keys = split_blocks * KEY_BLOCK
        key_start += tl.program_id(2) * split_keys
        key_end = tl.minimum(key_end, key_start + split_keys)
    else:
        value_dim += tl.program_id(2) * VALUE_BLOCK

    # The maximum starts finite, because a block may hold no key that some query sees.
    max_score = tl.full([QUERY_BLOCK], -1e30, tl.float32)
    weight_sum = tl.full([QUERY_BLOCK], 0.0, tl.float32)
    value_sum = tl.full([QUERY_BLOCK, VALUE_BLOCK], 0.0, tl.float32)
    for block_start in range(key_start, key_end, KEY_BLOCK):
        key = block_start + tl.arange(0, KEY_BLOCK)
        slots = cache + slot_offsets(table, key, key < key_end, PAGE_STRIDE, SLOT_STRIDE)[:, None]
        key_mask = (key < key_end)[:, None]
        k = load_kv(slots + dim, key_mask & (dim < DIM), dtype, NATIVE_FP8)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        if IS_LATENT:
            k_rope_pointers = slots + DIM + rope_dim
            k_rope = load_kv(k_rope_pointers, key_mask & (rope_dim < ROPE_DIM), dtype, NATIVE_FP8)
            scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision=PRECISION)
        is_visible = key[None, :] <= position[:, None]
        if WINDOW > 0 or CHUNK > 0:
            is_visible &= key[None, :] >= _first_key(position, WINDOW, CHUNK)[:, None]
        scores = tl.where(is_visible, scores * scale, -float("inf"))

        new_max = tl.maximum(max_score, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(max_score - new_max)
        weight_sum = weight_sum * rescale + tl.sum(weights, 1)
        max_score = new_max

        if IS_LATENT and VALUE_BLOCK == DIM_BLOCK:
            v = k
        else:
            v_pointers = slots + (0 if IS_LATENT else PAGE_SLOTS * SLOT_STRIDE) + value_dim
            v = load_kv(v_pointers, key_mask & (value_dim < DIM), dtype, NATIVE_FP8)
        value_sum = tl.dot(
            weights.to(dtype), v, value_sum * rescale[:, None], input_precision=PRECISION
        )

    # A split with no keys must not divide by zero. Its log sum of -1e30 gives it no weight.
    weight_sum = tl.where(weight_sum == 0, 1.0, weight_sum)
    if log_sums is not None:
        vector = (segment * HEADS + head).to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_sums + vector, max_score + tl.log2(weight_sum), query_mask)
    if kv_scales is not None:
        weight_sum /= tl.load(kv_scales + 2 * kv_head + 1)
    result = (value_sum / weight_sum[:, None]).to(out.dtype.element_ty)
    out_pointers = out + vector[:, None] * DIM + value_dim
    tl.store(out_pointers, result, query_mask[:, None] & (value_dim < DIM))


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    out,
    split_results,
    log_sums,
    decodes,
    splits,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """Averages the results of a decode's splits, each by its share of the softmax.

    Grid: (decodes, blocks of HEAD_BLOCK heads, blocks of DIM_BLOCK dimensions)
    out: [row, HEADS, DIM]
    split_results: [decode, HEADS, splits, DIM]
    log_sums: [decode, HEADS, splits]
    decodes: [decode, row | 1]
    """
    decode = tl.program_id(0)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None, None]
    split = tl.arange(0, SPLIT_BLOCK)[None, :, None]
    dim = tl.program_id(2) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)[None, None, :]
    vector = (decode * HEADS + head).to(tl.int64) * splits + split
    split_mask = split < splits
    log_sum = tl.load(log_sums + vector, split_mask & (head < HEADS), -1e30)
    weights = tl.exp2(log_sum - tl.max(log_sum, 1, keep_dims=True))
    out_mask = (head < HEADS) & (dim < DIM)
    values = tl.load(split_results + vector * DIM + dim, split_mask & out_mask, 0.0)
    result = tl.sum(values * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    row = tl.load(decodes + 2 * decode).to(tl.int64)
    tl.store(out + (row * HEADS + head) * DIM + dim, result.to(out.dtype.element_ty), out_mask)


@dataclass(frozen=True)
class PagedKv:
    """One layer's part of a KV pool."""

    cache: Tensor  # [page, head, plane, slot, dim]
    group: KvGroup
    group_index: int
    scales: Tensor | None  # of an FP8 cache: [head, key | value]


class FlashAttention:
    """Launches one layer's attention. `dim` is the width of a value, and of a query's main part."""

    def __init__(self, device: Device, kv: PagedKv, *, heads: int, dim: int, scale: float) -> None:
        self._device = device
        self._kv = kv
        self._heads = heads
        self._group_heads = heads // kv.group.heads
        self._dim = dim
        self._dim_block = next_power_of_2(dim, at_least=MIN_DOT_SIZE)
        self._prefill_tile = config_for_head(device.tiles.prefill, dim)
        self._decode_tile = config_for_head(device.tiles.decode, dim)

        rope_dim = kv.group.head_dim - dim
        page_stride, head_stride, _, slot_stride, _ = kv.cache.stride()
        # These arguments of `_attend` are the same in every launch of this layer.
        self._layer_arguments = {
            "cache": kv.cache,
            "kv_scales": kv.scales,
            "scale": scale / math.log(2),
            "KV_HEADS": kv.group.heads,
            "GROUP_HEADS": self._group_heads,
            "DIM": dim,
            "ROPE_DIM": rope_dim,
            "WINDOW": kv.group.window or 0,
            "CHUNK": kv.group.chunk or 0,
            "PAGE_STRIDE": page_stride,
            "HEAD_STRIDE": head_stride,
            "SLOT_STRIDE": slot_stride,
            "DIM_BLOCK": self._dim_block,
            "ROPE_BLOCK": next_power_of_2(rope_dim, at_least=MIN_DOT_SIZE),
            "NATIVE_FP8": device.has_fp8,
            "PRECISION": device.dot_precision,
        }

    def __call__(
        self, batch: DeviceBatch, queries: Tensor, rope_queries: Tensor | None = None
    ) -> Tensor:
        """Returns [row, head, dim], like `queries`. The step's KV must be in its pages already."""
        out = torch.empty_like(queries)
        if len(batch.prefill_spans):
            self._attend_prefills(out, batch, queries, rope_queries)
        if len(batch.decodes):
            split_results, log_sums = self._attend_decodes(batch, queries, rope_queries)
            self._merge(out, batch, split_results, log_sums)
        return out

    def _attend_prefills(
        self, out: Tensor, batch: DeviceBatch, queries: Tensor, rope_queries: Tensor | None
    ) -> None:
        kv = self._kv
        tile = self._prefill_tile
        spans = len(batch.prefill_spans) // 2
        blocks_per_span = cdiv(SPAN_TOKENS * self._group_heads, tile.rows)
        value_block = min(self._dim_block, _MAX_PREFILL_VALUE_BLOCK)
        if value_block < self._dim_block and kv.cache.dtype == torch.uint8:
            value_block //= 2  # Converting such wide keys from FP8 takes registers too.
        self._device.launch(
            _attend,
            (spans * blocks_per_span, kv.group.heads, cdiv(self._dim, value_block)),
            out=out,
            log_sums=None,
            queries=queries,
            rope_queries=rope_queries,
            segments=batch.prefill_spans,
            positions=batch.positions,
            table_starts=batch.table_starts[kv.group_index],
            tables=batch.tables,
            BLOCKS_PER_SEGMENT=blocks_per_span,
            VALUE_BLOCK=value_block,
            QUERY_BLOCK=tile.rows,
            KEY_BLOCK=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self._layer_arguments,
        )

    def _attend_decodes(
        self, batch: DeviceBatch, queries: Tensor, rope_queries: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the result and the log sum of each split of each decode's keys."""
        device = self._device
        kv = self._kv
        tile = self._decode_tile
        decodes = len(batch.decodes) // 2
        blocks_per_decode = cdiv(self._group_heads, tile.rows)

        # There are enough splits to fill the GPU. Their number must not depend on the sequences'
        # lengths, which a CUDA graph does not know.
        programs_per_split = decodes * blocks_per_decode * kv.group.heads
        splits = cdiv(_DECODE_PROGRAMS_PER_SM * device.sm_count, programs_per_split)
        splits = min(max(splits, _MIN_KV_SPLITS), MAX_KV_SPLITS)

        split_results = device.empty(decodes, self._heads, splits, self._dim, dtype=torch.float32)
        log_sums = device.empty(decodes, self._heads, splits, dtype=torch.float32)
        device.launch(
            _attend,
            (decodes * blocks_per_decode, kv.group.heads, splits),
            out=split_results,
            log_sums=log_sums,
            queries=queries,
            rope_queries=rope_queries,
            segments=batch.decodes,
            positions=batch.positions,
            table_starts=batch.table_starts[kv.group_index],
            tables=batch.tables,
            BLOCKS_PER_SEGMENT=blocks_per_decode,
            VALUE_BLOCK=self._dim_block,
            QUERY_BLOCK=tile.rows,
            KEY_BLOCK=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **self._layer_arguments,
        )
        return split_results, log_sums

    def _merge(
        self, out: Tensor, batch: DeviceBatch, split_results: Tensor, log_sums: Tensor
    ) -> None:
        decodes, heads, splits, dim = split_results.shape
        dim_block = min(self._dim_block, _MERGE_PROGRAM_OUTPUTS)
        head_block = _MERGE_PROGRAM_OUTPUTS // dim_block
        self._device.launch(
            _merge_splits,
            (decodes, cdiv(heads, head_block), cdiv(dim, dim_block)),
            out=out,
            split_results=split_results,
            log_sums=log_sums,
            decodes=batch.decodes,
            splits=splits,
            HEADS=heads,
            DIM=dim,
            SPLIT_BLOCK=MAX_KV_SPLITS,
            HEAD_BLOCK=head_block,
            DIM_BLOCK=dim_block,
        )
