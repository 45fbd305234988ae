"""Norms and rotates queries and keys, and writes the new tokens to their pages, in one pass."""

import triton
import triton.language as tl

from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.kernels.cuda.fp8 import store_kv

PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def slot_offsets(table, position, mask, PAGE_STRIDE: tl.constexpr, SLOT_STRIDE: tl.constexpr):
    """Of these positions, from the start of page 0."""
    page = tl.load(table + position // PAGE, mask, 0).to(tl.int64)
    return page * PAGE_STRIDE + (position % PAGE) * SLOT_STRIDE


@triton.jit
def _partners(dim, HALF: tl.constexpr):
    return tl.where(dim < HALF, dim + HALF, dim - HALF)


@triton.jit
def _rotate(values, partners, rope, position, dim, mask, HALF: tl.constexpr):
    """Changes nothing where the mask is off. `rope` is [position, cos | sin, frequency]."""
    angle = rope + position.to(tl.int64) * (2 * HALF) + dim % HALF
    cos, sin = tl.load(angle, mask, 1.0), tl.load(angle + HALF, mask, 0.0)
    return values * cos + tl.where(dim < HALF, -partners, partners) * sin


@triton.jit(do_not_specialize=["rows"])
def place_heads(
    queries,
    cache,
    kv_scales,
    x,
    weight,
    rope,
    positions,
    table_starts,
    tables,
    rows,
    q_eps,
    k_eps,
    temperature_gain,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    Q_NORM: tl.constexpr,
    K_NORM: tl.constexpr,
    TEMPERATURE_STEP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A line of x is one head of one row: a query, a key or a value. `weight` is [q | k, DIM]."""
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    dim = tl.arange(0, BLOCK)[None, :]
    row, head = line // (HEADS + 2 * KV_HEADS), line % (HEADS + 2 * KV_HEADS)
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    inside = (row < rows) & (dim < DIM)
    position = tl.load(positions + row, row < rows, 0)
    source = x + line.to(tl.int64) * DIM
    values = tl.load(source + dim, inside, 0.0).to(tl.float32)

    if Q_NORM or K_NORM:
        normed = tl.where(is_q, Q_NORM, tl.where(is_v, 0, K_NORM)) != 0
        mean = tl.sum(values * values, 1)[:, None] / DIM
        factor = tl.where(normed, tl.rsqrt(mean + tl.where(is_q, q_eps, k_eps)), 1.0)
        own_norm_weight = weight + tl.where(is_q, 0, DIM)
        values *= factor * tl.load(own_norm_weight + dim, inside & normed, 1.0)
    if HALF > 0:
        turned = inside & (head < HEADS + KV_HEADS) & (dim < 2 * HALF)
        partner = _partners(dim, HALF)
        partners = tl.load(source + partner, turned, 0.0).to(tl.float32)
        if Q_NORM or K_NORM:
            partners *= factor * tl.load(own_norm_weight + partner, turned & normed, 1.0)
        values = _rotate(values, partners, rope, position, dim, turned, HALF)
    if TEMPERATURE_STEP > 0:
        steps = ((position + 1) // TEMPERATURE_STEP).to(tl.float32)
        values *= tl.where(is_q, 1.0 + temperature_gain * tl.log(1.0 + steps), 1.0)

    query = queries + (row.to(tl.int64) * HEADS + head) * DIM
    tl.store(query + dim, values.to(queries.dtype.element_ty), inside & is_q)
    table = tables + tl.load(table_starts + row, row < rows, 0)
    slot = slot_offsets(table, position, row < rows, PAGE_STRIDE, SLOT_STRIDE)
    kv_head = (head - HEADS) % KV_HEADS
    slot += kv_head * HEAD_STRIDE + tl.where(is_v, PAGE * SLOT_STRIDE, 0)
    if kv_scales is not None:
        values /= tl.load(kv_scales + 2 * kv_head + tl.where(is_v, 1, 0), head >= HEADS, 1.0)
    store_kv(cache + slot + dim, values, inside & (head >= HEADS))


@triton.jit(do_not_specialize=["rows"])
def place_latents(
    cache,
    kv_scales,
    latents,
    weight,
    rope,
    positions,
    table_starts,
    tables,
    rows,
    eps,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    TAIL_BLOCK: tl.constexpr,
):
    """A row of `latents` is [DIM to be normed | 2 * HALF to be rotated]."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    position = tl.load(positions + row, row < rows, 0)
    table = tables + tl.load(table_starts + row, row < rows, 0)
    slot = cache + slot_offsets(table, position, row < rows, PAGE_STRIDE, SLOT_STRIDE)
    source = latents + row.to(tl.int64) * (DIM + 2 * HALF)

    dim = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (dim < DIM)
    values = tl.load(source + dim, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
    values *= tl.load(weight + dim, dim < DIM, 0.0)
    if kv_scales is not None:
        values /= tl.load(kv_scales)
    store_kv(slot + dim, values, inside)

    tail = tl.arange(0, TAIL_BLOCK)[None, :]
    in_tail = (row < rows) & (tail < 2 * HALF)
    rotary = tl.load(source + DIM + tail, in_tail, 0.0).to(tl.float32)
    partners = tl.load(source + DIM + _partners(tail, HALF), in_tail, 0.0).to(tl.float32)
    rotary = _rotate(rotary, partners, rope, position, tail, in_tail, HALF)
    if kv_scales is not None:
        rotary /= tl.load(kv_scales)
    store_kv(slot + DIM + tail, rotary, in_tail)


@triton.jit(do_not_specialize=["rows"])
def rotate_tails(
    out,
    x,
    rope,
    positions,
    rows,
    HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    HALF: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The rotary part of each head of x, which is [row, head, PLAIN | 2 * HALF]."""
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    row, dim = line // HEADS, tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (dim < 2 * HALF)
    source = x + line * (NOPE_DIM + 2 * HALF) + NOPE_DIM
    values = tl.load(source + dim, inside, 0.0).to(tl.float32)
    partners = tl.load(source + _partners(dim, HALF), inside, 0.0).to(tl.float32)
    position = tl.load(positions + row, row < rows, 0)
    values = _rotate(values, partners, rope, position, dim, inside, HALF)
    tl.store(out + line * (2 * HALF) + dim, values.to(out.dtype.element_ty), inside)
