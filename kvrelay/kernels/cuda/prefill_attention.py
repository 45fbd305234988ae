"""Flash attention of prompt rows over pages.

A program's queries are (token, query head) pairs of one KV head, so that the query heads of a
group share each read of the cache.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.cuda.attention_tiles import prefill_tiles
from kvrelay.kernels.cuda.batch import SPAN_TOKENS, DeviceBatch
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
    softmax_step,
)
from kvrelay.kernels.cuda.fp8 import load_kv
from kvrelay.kernels.cuda.tiles import MIN_DOT_SIZE, cdiv, next_power_of_2

# The longest tiles of this many KV heads start together. More would push each other's keys out of
# the L2 cache, and fewer would leave the last head's longest tiles to run on an idle GPU.
_INTERLEAVED_HEADS = 8

# A tile's keys fall into three stretches. In the middle one, every query sees every key.
_WINDOW_EDGE = tl.constexpr(0)
_MIDDLE = tl.constexpr(1)
_STRETCHES = tl.constexpr(3)


@triton.jit
def _tile_vectors(
    span,
    kv_head,
    first_query,
    KV_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
):
    """Returns the index of each of a tile's queries in [row, head], and whether the span has it.

    The loads are volatile so that a second call computes this again. The compiler would otherwise
    keep the first call's results through the loops, which have no registers to spare.
    """
    first_row = tl.load(span, volatile=True)
    end_row = first_row + tl.load(span + 1, volatile=True)
    query = first_row * GROUP_HEADS + first_query + tl.arange(0, QUERY_BLOCK)[:, None]
    row = query // GROUP_HEADS
    vector = (row * KV_HEADS + kv_head) * GROUP_HEADS + query % GROUP_HEADS
    return vector.to(tl.int64), row < end_row


@triton.jit
def _attend_prefills(
    out,
    queries,
    cache,
    kv_scales,
    sinks,
    spans,
    positions,
    table_starts,
    tables,
    scale,
    KV_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    INTERLEAVED_HEADS: tl.constexpr,
    TILES_PER_SPAN: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Attends with a tile of QUERY_BLOCK queries of one span and one KV head.

    Grid: (spans * TILES_PER_SPAN * INTERLEAVED_HEADS, KV_HEADS / INTERLEAVED_HEADS)
    out, queries: [row, KV_HEADS * GROUP_HEADS, DIM]
    cache: [page, KV_HEADS, key | value, slot, DIM], strided
    kv_scales: [KV_HEADS, key | value] for an FP8 cache, and else None
    sinks: [head], as scores for base 2, or None
    spans: [span, first row | token count]
    """
    IS_LOCAL: tl.constexpr = WINDOW > 0 or CHUNK > 0
    dtype: tl.constexpr = queries.dtype.element_ty

    kv_head = tl.program_id(1) * INTERLEAVED_HEADS + tl.program_id(0) % INTERLEAVED_HEADS
    tile = tl.program_id(0) // INTERLEAVED_HEADS
    span = spans + 2 * (tile // TILES_PER_SPAN)
    first_query = (TILES_PER_SPAN - 1 - tile % TILES_PER_SPAN) * QUERY_BLOCK
    first_row = tl.load(span)
    query_count = tl.load(span + 1) * GROUP_HEADS
    if first_query >= query_count:
        return
    span_start = tl.load(positions + first_row)
    table = tables + tl.load(table_starts + first_row)
    cache += kv_head * HEAD_STRIDE
    if kv_scales is not None:
        scale *= tl.load(kv_scales + 2 * kv_head)

    position = span_start + (first_query + tl.arange(0, QUERY_BLOCK)[:, None]) // GROUP_HEADS
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    vector, is_query = _tile_vectors(span, kv_head, first_query, KV_HEADS, GROUP_HEADS, QUERY_BLOCK)
    q = tl.load(queries + vector * DIM + dim, is_query & (dim < DIM), 0.0)

    first_position = span_start + first_query // GROUP_HEADS
    last_query = tl.minimum(first_query + QUERY_BLOCK, query_count) - 1
    last_position = span_start + last_query // GROUP_HEADS
    key_start = first_key(first_position, WINDOW, CHUNK)
    key_end = last_position + 1
    middle_start = round_up(first_key(last_position, WINDOW, CHUNK), KEY_BLOCK)
    middle_end = tl.maximum(middle_start, round_down(first_position + 1, KEY_BLOCK))
    bounds = (round_down(key_start, KEY_BLOCK), middle_start, middle_end, key_end)

    max_score = tl.full([QUERY_BLOCK], LOWEST_SCORE, tl.float32)
    weight_sum = tl.full([QUERY_BLOCK], 0.0, tl.float32)
    value_sum = tl.full([QUERY_BLOCK, DIM_BLOCK], 0.0, tl.float32)
    for stretch in tl.static_range(_WINDOW_EDGE if IS_LOCAL else _MIDDLE, _STRETCHES):
        for block_start in range(bounds[stretch], bounds[stretch + 1], KEY_BLOCK):
            key = block_start + tl.arange(0, KEY_BLOCK)
            if stretch == _MIDDLE:
                is_cached = None
                kv_mask = dim < DIM
            else:
                # Other slots may hold NaN, which even a weight of 0 would pass on.
                is_cached = key < key_end
                if IS_LOCAL:
                    is_cached &= key >= key_start
                kv_mask = is_cached[:, None] & (dim < DIM)
            k_pointers = block_pointers(
                cache, table, block_start, is_cached, dim, PAGE_STRIDE, SLOT_STRIDE, KEY_BLOCK
            )
            k = load_kv(k_pointers, kv_mask, dtype, NATIVE_FP8)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
            if stretch != _MIDDLE:
                is_visible = key[None, :] <= position
                if IS_LOCAL:
                    is_visible &= key[None, :] >= first_key(position, WINDOW, CHUNK)
                scores = tl.where(is_visible, scores, -float("inf"))
            weights, max_score, weight_sum, value_sum = softmax_step(
                scores, scale, max_score, weight_sum, value_sum
            )
            v = load_kv(k_pointers + PAGE_SLOTS * SLOT_STRIDE, kv_mask, dtype, NATIVE_FP8)
            value_sum = tl.dot(weights.to(dtype), v, value_sum, input_precision=PRECISION)

    if sinks is not None:
        query = first_query + tl.arange(0, QUERY_BLOCK)
        sink = tl.load(sinks + kv_head * GROUP_HEADS + query % GROUP_HEADS)
        weight_sum += tl.exp2(sink - max_score)  # An overflow makes the result 0, which is right.
    if kv_scales is not None:
        weight_sum /= tl.load(kv_scales + 2 * kv_head + 1)
    result = (value_sum / weight_sum[:, None]).to(dtype)
    vector, is_query = _tile_vectors(span, kv_head, first_query, KV_HEADS, GROUP_HEADS, QUERY_BLOCK)
    tl.store(out + vector * DIM + dim, result, is_query & (dim < DIM))


class PrefillAttention:
    """Launches one layer's attention for the prompt rows of a step."""

    def __init__(
        self, device: Device, kv: PagedKv, *, heads: int, scale: float, sinks: Tensor | None
    ) -> None:
        self._device = device
        self._kv = kv
        self._sinks = sinks
        self._group_heads = heads // kv.group.heads
        self._scale = base_2_scale(scale)
        dim = kv.group.head_dim
        self._tiles = prefill_tiles(
            device.arch,
            device.dtype_name,
            dim,
            is_fp8=kv.scales is not None,
            is_local=bool(kv.group.window or kv.group.chunk),
        )
        self._kind = f"prefill attention, {heads} heads on {kv.description}"

    def __call__(self, out: Tensor, batch: DeviceBatch, queries: Tensor) -> None:
        """Fills the prompt rows of `out`. The step's KV must be in its pages already."""
        device = self._device
        kv = self._kv
        group = kv.group
        tile = device.tile(self._kind, self._tiles)
        spans = len(batch.prefill_spans) // 2
        tiles_per_span = cdiv(SPAN_TOKENS * self._group_heads, tile.rows)
        interleaved_heads = math.gcd(group.heads, _INTERLEAVED_HEADS)
        page_stride, head_stride, _, slot_stride, _ = kv.cache.stride()
        device.launch(
            _attend_prefills,
            (spans * tiles_per_span * interleaved_heads, group.heads // interleaved_heads),
            out=out,
            queries=queries,
            cache=kv.cache,
            kv_scales=kv.scales,
            sinks=self._sinks,
            spans=batch.prefill_spans,
            positions=batch.positions,
            table_starts=batch.table_starts[kv.group_index],
            tables=batch.tables,
            scale=self._scale,
            KV_HEADS=group.heads,
            GROUP_HEADS=self._group_heads,
            DIM=group.head_dim,
            WINDOW=group.window or 0,
            CHUNK=group.chunk or 0,
            PAGE_STRIDE=page_stride,
            HEAD_STRIDE=head_stride,
            SLOT_STRIDE=slot_stride,
            NATIVE_FP8=device.has_fp8,
            PRECISION=device.dot_precision,
            INTERLEAVED_HEADS=interleaved_heads,
            TILES_PER_SPAN=tiles_per_span,
            DIM_BLOCK=next_power_of_2(group.head_dim, at_least=MIN_DOT_SIZE),
            QUERY_BLOCK=tile.rows,
            KEY_BLOCK=tile.columns,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
