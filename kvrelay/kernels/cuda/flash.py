"""Flash attention over pages. One kernel serves prompts, and with split keys, single tokens.

A tile's lines are (token, query head) pairs of one KV head, so that a head group shares each read.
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
from kvrelay.kernels.cuda.rope import PAGE, slot_offsets
from kvrelay.kernels.cuda.sizes import MAX_KV_SPLITS
from kvrelay.kernels.cuda.tiles import cdiv, for_head, next_power_of_2

_MOST_PREFILL_VALUES = 256  # dimensions that one program sums. More would not fit its registers
_PROGRAMS_A_PROCESSOR = 4


@triton.jit
def _first_key(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr):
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
    query_tails,
    cache,
    kv_scales,
    spans,
    positions,
    table_starts,
    tables,
    scale,
    TILES_A_SPAN: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    TAIL_BLOCK: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """With a TAIL, a slot is a latent: DIM that are both key and value, then TAIL more of key.

    With `log_sums`, the grid's third axis splits the keys and `out` is [span, head, split, DIM].
    Without, it splits the value's dimensions and `out` is [row, head, DIM].
    """
    span, kv_head = tl.program_id(0) // TILES_A_SPAN, tl.program_id(1)
    first_line = tl.program_id(0) % TILES_A_SPAN * ROWS
    first_row, count = tl.load(spans + 2 * span), tl.load(spans + 2 * span + 1)
    if first_line >= count * GROUP:
        return
    dtype: tl.constexpr = queries.dtype.element_ty
    start = tl.load(positions + first_row)
    table = tables + tl.load(table_starts + first_row)
    cache += kv_head * HEAD_STRIDE
    if kv_scales is not None:
        scale *= tl.load(kv_scales + 2 * kv_head)

    line = first_line + tl.arange(0, ROWS)
    real = line < count * GROUP
    head = kv_head * GROUP + line % GROUP
    position = start + line // GROUP
    at = (first_row + line // GROUP).to(tl.int64) * (KV_HEADS * GROUP) + head
    dim = tl.arange(0, BLOCK)[None, :]
    q = tl.load(queries + at[:, None] * DIM + dim, real[:, None] & (dim < DIM), 0.0)
    if TAIL > 0:
        tail = tl.arange(0, TAIL_BLOCK)[None, :]
        q_tail = tl.load(
            query_tails + at[:, None] * TAIL + tail, real[:, None] & (tail < TAIL), 0.0
        )

    low = _first_key(start + first_line // GROUP, WINDOW, CHUNK)
    high = start + tl.minimum(count, (first_line + ROWS - 1) // GROUP + 1)
    value_dim = tl.arange(0, VALUE_BLOCK)[None, :]
    if log_sums is not None:
        each = ((high - low - 1) // (tl.num_programs(2) * COLUMNS) + 1) * COLUMNS
        low += tl.program_id(2) * each
        high = tl.minimum(high, low + each)
    else:
        value_dim += tl.program_id(2) * VALUE_BLOCK

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, as a block may hold no key for some line
    total = tl.full([ROWS], 0.0, tl.float32)
    sums = tl.full([ROWS, VALUE_BLOCK], 0.0, tl.float32)
    for first in range(low, high, COLUMNS):
        key = first + tl.arange(0, COLUMNS)
        slots = cache + slot_offsets(table, key, key < high, PAGE_STRIDE, SLOT_STRIDE)[:, None]
        held = (key < high)[:, None]
        k = load_kv(slots + dim, held & (dim < DIM), dtype, NATIVE_FP8)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        if TAIL > 0:
            k_tail = load_kv(slots + DIM + tail, held & (tail < TAIL), dtype, NATIVE_FP8)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision=PRECISION)
        seen = key[None, :] <= position[:, None]
        if WINDOW > 0 or CHUNK > 0:
            seen &= key[None, :] >= _first_key(position, WINDOW, CHUNK)[:, None]
        scores = tl.where(seen, scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak
        if TAIL > 0 and VALUE_BLOCK == BLOCK:
            v = k
        else:
            values = slots + (0 if TAIL > 0 else PAGE * SLOT_STRIDE) + value_dim
            v = load_kv(values, held & (value_dim < DIM), dtype, NATIVE_FP8)
        sums = tl.dot(weights.to(dtype), v, sums * fade[:, None], input_precision=PRECISION)

    total = tl.where(total == 0, 1.0, total)  # a split with no keys weighs 2^-1e30
    if log_sums is not None:
        at = (span * (KV_HEADS * GROUP) + head).to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
        tl.store(log_sums + at, peak + tl.log2(total), real)
    if kv_scales is not None:
        total /= tl.load(kv_scales + 2 * kv_head + 1)
    result = (sums / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + at[:, None] * DIM + value_dim, result, real[:, None] & (value_dim < DIM))


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    out,
    parts,
    log_sums,
    decodes,
    splits,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    decode = tl.program_id(0)
    head = tl.program_id(1) * LINES + tl.arange(0, LINES)[:, None, None]
    split = tl.arange(0, SPLITS)[None, :, None]
    dim = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    at, inside = (decode * HEADS + head).to(tl.int64) * splits + split, split < splits
    logs = tl.load(log_sums + at, inside & (head < HEADS), -1e30)
    weights = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    wanted = (head < HEADS) & (dim < DIM)
    values = tl.load(parts + at * DIM + dim, inside & wanted, 0.0)
    result = tl.sum(values * weights, 1, keep_dims=True) / tl.sum(weights, 1, keep_dims=True)
    row = tl.load(decodes + 2 * decode).to(tl.int64)
    tl.store(out + (row * HEADS + head) * DIM + dim, result.to(out.dtype.element_ty), wanted)


@dataclass(frozen=True)
class PagedKv:
    """One layer's part of a pool."""

    memory: Tensor  # [page, head, plane, slot, dim]
    group: KvGroup
    index: int  # of the group
    scales: Tensor | None  # of an FP8 cache: [head, key | value]

    @property
    def strides(self) -> dict[str, int]:
        page, head, _, slot, _ = self.memory.stride()
        return {"PAGE_STRIDE": page, "HEAD_STRIDE": head, "SLOT_STRIDE": slot}


def attend(
    device: Device, kv: PagedKv, batch: DeviceBatch, q: Tensor, tails: Tensor | None, scale: float
) -> Tensor:
    """q and the result are [row, head, dim]. The new tokens are in their pages already."""
    out, (_, heads, dim), kv_heads = torch.empty_like(q), q.shape, kv.group.heads
    group, tail, width = heads // kv_heads, kv.group.head_dim - dim, next_power_of_2(dim, 16)
    tables = (batch.positions, batch.table_starts[kv.index], batch.tables, scale / math.log(2))
    settings = {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": dim,
        "TAIL": tail,
        "WINDOW": kv.group.window or 0,
        "CHUNK": kv.group.chunk or 0,
        "BLOCK": width,
        "TAIL_BLOCK": next_power_of_2(tail, 16),
        "NATIVE_FP8": device.has_fp8,
        "PRECISION": device.precision,
        **kv.strides,
    }
    if spans := len(batch.spans) // 2:
        tile, values = for_head(device.tiles.prefill, dim), min(width, _MOST_PREFILL_VALUES)
        if width > values and kv.memory.dtype == torch.uint8:
            values //= 2  # decoding such wide keys takes registers too
        each = cdiv(SPAN_TOKENS * group, tile.rows)
        grid = (spans * each, kv_heads, cdiv(dim, values))
        arguments: tuple[object, ...] = (
            out,
            None,
            q,
            tails,
            kv.memory,
            kv.scales,
            batch.spans,
            *tables,
            each,
            values,
        )
        device.launch(_attend, grid, *arguments, **settings, **tile.launch)
    if decodes := len(batch.decodes) // 2:
        tile = for_head(device.tiles.decode, dim)
        each = cdiv(group, tile.rows)
        # Enough to fill the card. It must not depend on the lengths, which a graph does not know.
        splits = cdiv(_PROGRAMS_A_PROCESSOR * device.processors, decodes * each * kv_heads)
        splits = min(max(splits, 2), MAX_KV_SPLITS)
        parts = device.empty(decodes, heads, splits, dim, dtype=torch.float32)
        log_sums = device.empty(decodes, heads, splits, dtype=torch.float32)
        grid = (decodes * each, kv_heads, splits)
        arguments = (parts, log_sums, q, tails, kv.memory, kv.scales)
        arguments += (batch.decodes, *tables, each, width)
        device.launch(_attend, grid, *arguments, **settings, **tile.launch)
        values = min(width, 128)
        lines = 128 // values
        grid = (decodes, cdiv(heads, lines), cdiv(dim, values))
        merged = (out, parts, log_sums, batch.decodes, splits)
        device.launch(_merge_splits, grid, *merged, heads, dim, MAX_KV_SPLITS, lines, values)
    return out
