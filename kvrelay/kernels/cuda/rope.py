"""Norms and rotates queries and keys, and writes the new tokens' KV to their pages, in one pass.

`cos_sin` is RoPE's table, [position, cos | sin, ROPE_PAIRS]. Dimension i < ROPE_PAIRS is rotated
with its partner, which is dimension i + ROPE_PAIRS.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from kvrelay.kernels.cuda.flash import PAGE_SLOTS, slot_offsets
from kvrelay.kernels.cuda.fp8 import store_kv


@triton.jit
def _partner_dims(dim, ROPE_PAIRS: tl.constexpr):
    return tl.where(dim < ROPE_PAIRS, dim + ROPE_PAIRS, dim - ROPE_PAIRS)


@triton.jit
def _rotate(values, partners, cos_sin, position, dim, mask, ROPE_PAIRS: tl.constexpr):
    """Rotates each value with its partner. It changes nothing where the mask is off."""
    entry = cos_sin + position.to(tl.int64) * (2 * ROPE_PAIRS) + dim % ROPE_PAIRS
    cos = tl.load(entry, mask, 1.0)
    sin = tl.load(entry + ROPE_PAIRS, mask, 0.0)
    # The compiler could fuse either product, and need not choose alike for each row of a block.
    return tl.fma(values, cos, tl.where(dim < ROPE_PAIRS, -partners, partners) * sin)


@triton.jit(do_not_specialize=["rows"])
def rope_and_cache_kv(
    queries,
    cache,
    kv_scales,
    qkv,
    norm_weights,
    cos_sin,
    positions,
    table_starts,
    tables,
    rows,
    q_eps,
    k_eps,
    v_eps,
    temperature_gain,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_PAIRS: tl.constexpr,
    Q_NORM: tl.constexpr,
    K_NORM: tl.constexpr,
    TEMPERATURE_STEP: tl.constexpr,
    TEMPERATURE_SHIFT: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    VECTOR_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """Writes the finished queries to `queries`, and the keys and values to `cache`.

    A vector is one head of one row of `qkv`: a query, a key or a value. A ROPE_PAIRS or a
    TEMPERATURE_STEP of 0 turns that feature off, and a `v_eps` of None the values' norm. With a
    KV_HEADS of 0, there are only queries.

    Grid: (blocks of VECTOR_BLOCK vectors,)
    queries: [rows, HEADS, DIM]
    cache: [page, KV_HEADS, key | value, slot, DIM], strided
    kv_scales: [KV_HEADS, key | value] for an FP8 cache, and else None
    qkv: [rows, HEADS queries | KV_HEADS keys | KV_HEADS values, DIM]
    norm_weights: [query | key | value, DIM]
    """
    ROW_VECTORS: tl.constexpr = HEADS + 2 * KV_HEADS
    vector = tl.program_id(0) * VECTOR_BLOCK + tl.arange(0, VECTOR_BLOCK)[:, None]
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    row = vector // ROW_VECTORS
    head = vector % ROW_VECTORS
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    row_mask = row < rows
    mask = row_mask & (dim < DIM)
    position = tl.load(positions + row, row_mask, 0)
    source = qkv + vector.to(tl.int64) * DIM
    values = tl.load(source + dim, mask, 0.0).to(tl.float32)

    V_NORM: tl.constexpr = 0 if v_eps is None else 1
    if Q_NORM or K_NORM or V_NORM:
        is_normed = tl.where(is_query, Q_NORM, tl.where(is_value, V_NORM, K_NORM)) != 0
        mean_square = tl.sum(values * values, 1)[:, None] / DIM
        eps = tl.where(is_query, q_eps, k_eps)
        if V_NORM:
            eps = tl.where(is_value, v_eps, eps)
        inverse_rms = tl.where(is_normed, tl.rsqrt(mean_square + eps), 1.0)
        norm_weight = norm_weights + tl.where(is_query, 0, DIM)
        if V_NORM:
            norm_weight += tl.where(is_value, DIM, 0)
        values *= inverse_rms * tl.load(norm_weight + dim, mask & is_normed, 1.0)
    if ROPE_PAIRS > 0:
        is_rotated = mask & (head < HEADS + KV_HEADS) & (dim < 2 * ROPE_PAIRS)
        partner_dim = _partner_dims(dim, ROPE_PAIRS)
        partners = tl.load(source + partner_dim, is_rotated, 0.0).to(tl.float32)
        if Q_NORM or K_NORM:
            partner_weight = tl.load(norm_weight + partner_dim, is_rotated & is_normed, 1.0)
            partners *= inverse_rms * partner_weight
        values = _rotate(values, partners, cos_sin, position, dim, is_rotated, ROPE_PAIRS)
    if TEMPERATURE_STEP > 0:
        steps = ((position + TEMPERATURE_SHIFT) // TEMPERATURE_STEP).to(tl.float32)
        values *= tl.where(is_query, 1.0 + temperature_gain * tl.log(1.0 + steps), 1.0)

    query = queries + (row.to(tl.int64) * HEADS + head) * DIM
    tl.store(query + dim, values.to(queries.dtype.element_ty), mask & is_query)

    if KV_HEADS > 0:
        table = tables + tl.load(table_starts + row, row_mask, 0)
        slot = slot_offsets(table, position, row_mask, PAGE_STRIDE, SLOT_STRIDE)
        kv_head = (head - HEADS) % KV_HEADS
        slot += kv_head * HEAD_STRIDE + tl.where(is_value, PAGE_SLOTS * SLOT_STRIDE, 0)
        if kv_scales is not None:
            kv_scale = kv_scales + 2 * kv_head + tl.where(is_value, 1, 0)
            values /= tl.load(kv_scale, head >= HEADS, 1.0)
        store_kv(cache + slot + dim, values, mask & (head >= HEADS))


@triton.jit(do_not_specialize=["rows"])
def rope_and_cache_latents(
    cache,
    kv_scales,
    latents,
    norm_weight,
    cos_sin,
    positions,
    table_starts,
    tables,
    rows,
    eps,
    LATENT_DIM: tl.constexpr,
    ROPE_PAIRS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    LATENT_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
):
    """Norms each row's latent, rotates the rest of the row, and writes both to the row's slot.

    Grid: (blocks of ROW_BLOCK rows,)
    cache: [page, slot, LATENT_DIM | 2 * ROPE_PAIRS], strided
    kv_scales: for an FP8 cache, a tensor whose first value is the scale, and else None
    latents: [rows, LATENT_DIM | 2 * ROPE_PAIRS]
    norm_weight: [LATENT_DIM]
    """
    row = tl.program_id(0) * ROW_BLOCK + tl.arange(0, ROW_BLOCK)[:, None]
    row_mask = row < rows
    position = tl.load(positions + row, row_mask, 0)
    table = tables + tl.load(table_starts + row, row_mask, 0)
    slot = cache + slot_offsets(table, position, row_mask, PAGE_STRIDE, SLOT_STRIDE)
    source = latents + row.to(tl.int64) * (LATENT_DIM + 2 * ROPE_PAIRS)

    dim = tl.arange(0, LATENT_BLOCK)[None, :]
    latent_mask = row_mask & (dim < LATENT_DIM)
    latent = tl.load(source + dim, latent_mask, 0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent, 1) / LATENT_DIM + eps)[:, None]
    latent *= tl.load(norm_weight + dim, dim < LATENT_DIM, 0.0)
    if kv_scales is not None:
        latent /= tl.load(kv_scales)
    store_kv(slot + dim, latent, latent_mask)

    rope_dim = tl.arange(0, ROPE_BLOCK)[None, :]
    rope_mask = row_mask & (rope_dim < 2 * ROPE_PAIRS)
    rope_source = source + LATENT_DIM
    k_rope = tl.load(rope_source + rope_dim, rope_mask, 0.0).to(tl.float32)
    partner_dim = _partner_dims(rope_dim, ROPE_PAIRS)
    partners = tl.load(rope_source + partner_dim, rope_mask, 0.0).to(tl.float32)
    k_rope = _rotate(k_rope, partners, cos_sin, position, rope_dim, rope_mask, ROPE_PAIRS)
    if kv_scales is not None:
        k_rope /= tl.load(kv_scales)
    store_kv(slot + LATENT_DIM + rope_dim, k_rope, rope_mask)


@triton.jit(do_not_specialize=["rows"])
def rope_latent_queries(
    out,
    queries,
    cos_sin,
    positions,
    rows,
    HEADS: tl.constexpr,
    NOPE_DIM: tl.constexpr,
    ROPE_PAIRS: tl.constexpr,
    VECTOR_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
):
    """Rotates the RoPE part of latent attention's queries. A vector is one head of one row.

    Grid: (blocks of VECTOR_BLOCK vectors,)
    out: [rows, HEADS, 2 * ROPE_PAIRS]
    queries: [rows, HEADS, NOPE_DIM | 2 * ROPE_PAIRS]
    """
    vector = tl.program_id(0).to(tl.int64) * VECTOR_BLOCK + tl.arange(0, VECTOR_BLOCK)[:, None]
    row = vector // HEADS
    dim = tl.arange(0, ROPE_BLOCK)[None, :]
    mask = (row < rows) & (dim < 2 * ROPE_PAIRS)
    source = queries + vector * (NOPE_DIM + 2 * ROPE_PAIRS) + NOPE_DIM
    values = tl.load(source + dim, mask, 0.0).to(tl.float32)
    partners = tl.load(source + _partner_dims(dim, ROPE_PAIRS), mask, 0.0).to(tl.float32)
    position = tl.load(positions + row, row < rows, 0)
    values = _rotate(values, partners, cos_sin, position, dim, mask, ROPE_PAIRS)
    tl.store(out + vector * (2 * ROPE_PAIRS) + dim, values.to(out.dtype.element_ty), mask)


@triton.jit
def _load_query_or_key(query, key, is_key, dim, mask):
    """Loads from one of two tensors, whose types may differ."""
    query_values = tl.load(query + dim, mask & ~is_key, 0.0).to(tl.float32)
    return tl.where(is_key, tl.load(key + dim, mask & is_key, 0.0).to(tl.float32), query_values)


@triton.jit
def _scale_and_shift(values, norm_weight, norm_bias, dim, mask):
    weight = tl.load(norm_weight + dim, mask, 0.0)
    return tl.fma(values, weight, tl.load(norm_bias + dim, mask, 0.0))


@triton.jit(do_not_specialize=["rows"])
def rope_and_cache_index_keys(
    out,
    cache,
    queries,
    keys,
    norm_weight,
    norm_bias,
    cos_sin,
    positions,
    table_starts,
    tables,
    rows,
    eps,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROPE_PAIRS: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    VECTOR_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """Rotates an indexer's queries into `out`. Its keys get a LayerNorm first, and go to `cache`.

    A vector is one of a row's HEADS queries, or the key that follows them.

    Grid: (blocks of VECTOR_BLOCK vectors,)
    out, queries: [rows, HEADS, DIM]
    cache: [page, slot, DIM], strided
    keys: [rows, DIM]
    norm_weight, norm_bias: [DIM]
    """
    vector = tl.program_id(0) * VECTOR_BLOCK + tl.arange(0, VECTOR_BLOCK)[:, None]
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    row = vector // (HEADS + 1)
    head = vector % (HEADS + 1)
    is_key = head == HEADS
    row_mask = row < rows
    mask = row_mask & (dim < DIM)
    is_rotated = mask & (dim < 2 * ROPE_PAIRS)
    partner_dim = _partner_dims(dim, ROPE_PAIRS)
    query_offset = (row.to(tl.int64) * HEADS + head) * DIM
    key = keys + row.to(tl.int64) * DIM
    values = _load_query_or_key(queries + query_offset, key, is_key, dim, mask)
    partners = _load_query_or_key(queries + query_offset, key, is_key, partner_dim, is_rotated)

    mean = tl.sum(values, 1)[:, None] / DIM
    centered = tl.where(mask, values - mean, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / DIM + eps)
    normed = _scale_and_shift(centered * inverse_deviation, norm_weight, norm_bias, dim, dim < DIM)
    normed_partners = _scale_and_shift(
        (partners - mean) * inverse_deviation,
        norm_weight,
        norm_bias,
        partner_dim,
        dim < 2 * ROPE_PAIRS,
    )
    values = tl.where(is_key, normed, values)
    partners = tl.where(is_key, normed_partners, partners)

    position = tl.load(positions + row, row_mask, 0)
    values = _rotate(values, partners, cos_sin, position, dim, is_rotated, ROPE_PAIRS)
    tl.store(out + query_offset + dim, values.to(out.dtype.element_ty), mask & ~is_key)
    table = tables + tl.load(table_starts + row, row_mask, 0)
    slot = slot_offsets(table, position, row_mask, PAGE_STRIDE, SLOT_STRIDE)
    store_kv(cache + slot + dim, values, mask & is_key)
