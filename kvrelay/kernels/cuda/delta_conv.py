"""Gated DeltaNet's causal convolution, which makes the queries, keys and values.

A key head's convolved channels come in parts: its query, its key, and a value for each value head
of its group. The conv state is a sequence's last CONV_SIZE - 1 inputs, oldest first. It holds them
in float32, so an input has the same value there as in the step's rows.
"""

# Triton allows no annotation on a kernel's tuples, so mypy takes them to stay empty.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, assignment, misc"

import triton
import triton.language as tl

from kvrelay.kernels.cuda.delta_rule import load_pages, silu

_L2_NORM_EPS = tl.constexpr(1e-6)
# The parts that come before the values. These are the ones that get an L2 norm.
QUERY_AND_KEY = tl.constexpr(2)


@triton.jit
def _load_inputs(x, conv_state, offset, mask, segment_position, X_STRIDE, CHANNELS, CONV_SIZE):
    """Loads the inputs at these offsets from the segment's first token.

    Those at negative offsets are in the conv state, which may be None if there are none. Those
    before position 0 are 0.
    """
    in_step = mask & (offset >= 0)
    inputs = tl.load(x + offset.to(tl.int64) * X_STRIDE, in_step, 0.0).to(tl.float32)
    if conv_state is not None:
        in_state = mask & (offset < 0) & (segment_position + offset >= 0)
        from_state = tl.load(conv_state + (CONV_SIZE - 1 + offset) * CHANNELS, in_state, 0.0)
        inputs = tl.where(in_state, from_state, inputs)
    return inputs


@triton.jit
def convolve(
    qkv,
    conv_states,
    x,
    conv_weight,
    spans,
    segment_offsets,
    positions,
    table_starts,
    tables,
    KEY_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    SPAN_TOKENS: tl.constexpr,
    RUNS: tl.constexpr,
    RUN_TOKENS: tl.constexpr,
    HISTORY_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    """Convolves one part of one key head over a span of tokens, and applies SiLU and the L2 norm.

    A span has up to SPAN_TOKENS tokens of one segment, or the whole segment if that is None. Only
    a segment's first span reaches back into the conv state, so that span also writes the new one.
    The kernel takes RUNS runs of RUN_TOKENS consecutive tokens at once. A thread stays within one
    run, whose tokens share most of their inputs.

    Grid: (spans, KEY_HEADS, parts)
    qkv: [row, KEY_HEADS, q | k | GROUP_HEADS values]
    conv_states: [page, KEY_HEADS, CONV_SIZE - 1, channel], strided
    x: [row, KEY_HEADS, channel], with X_STRIDE between rows
    conv_weight: [CONV_SIZE, KEY_HEADS, channel]
    spans: [span, first row | tokens from there to the segment's end]
    """
    HISTORY: tl.constexpr = CONV_SIZE - 1
    tl.static_assert(SPAN_TOKENS is None or SPAN_TOKENS >= HISTORY)
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP_HEADS * VALUE_DIM

    span_row = tl.load(spans + 2 * tl.program_id(0))
    span_start = tl.load(segment_offsets + span_row)
    segment_end = span_start + tl.load(spans + 2 * tl.program_id(0) + 1)
    span_end = segment_end
    if SPAN_TOKENS is not None:
        span_end = tl.minimum(segment_end, span_start + SPAN_TOKENS)
    segment_row = (span_row - span_start).to(tl.int64)
    segment_position = tl.load(positions + span_row) - span_start
    source_page, target_page = load_pages(tables, table_starts, span_row)

    key_head = tl.program_id(1)
    part = tl.program_id(2)
    is_value = part >= QUERY_AND_KEY
    dim = tl.arange(0, DIM_BLOCK)[None, :]
    dim_mask = dim < tl.where(is_value, VALUE_DIM, KEY_DIM)
    earlier_values = tl.maximum(part - QUERY_AND_KEY, 0)
    channel = (part - earlier_values) * KEY_DIM + earlier_values * VALUE_DIM + dim
    x += segment_row * X_STRIDE + key_head * CHANNELS + channel
    qkv += (segment_row * KEY_HEADS + key_head) * CHANNELS + channel
    conv_states += key_head * HEAD_STRIDE + channel
    source = conv_states + source_page * PAGE_STRIDE

    # Loaded in the inputs' shape, the weights get the inputs' layout, and nothing is converted.
    weight_pointers = conv_weight + key_head * CHANNELS + channel
    weight_pointers = tl.broadcast_to(weight_pointers, [RUNS, DIM_BLOCK])
    weights = ()
    for index in tl.static_range(CONV_SIZE):
        weights += (tl.load(weight_pointers + index * KEY_HEADS * CHANNELS, dim_mask, 0.0),)

    for block_start in range(span_start, span_end, RUNS * RUN_TOKENS):
        run_start = block_start + tl.arange(0, RUNS)[:, None] * RUN_TOKENS
        inputs = ()
        for index in tl.static_range(HISTORY + RUN_TOKENS):
            offset = run_start + (index - HISTORY)
            mask = (offset < span_end) & dim_mask
            state = source if index < HISTORY else None
            inputs += (
                _load_inputs(
                    x, state, offset, mask, segment_position, X_STRIDE, CHANNELS, CONV_SIZE
                ),
            )

        for token in tl.static_range(RUN_TOKENS):
            total = inputs[token] * weights[0]
            for index in tl.static_range(1, CONV_SIZE):
                total += inputs[token + index] * weights[index]
            result = silu(total)
            inverse_norm = tl.rsqrt(tl.sum(result * result, 1) + _L2_NORM_EPS)
            result *= tl.where(is_value, 1.0, inverse_norm)[:, None]
            offset = run_start + token
            pointers = qkv + offset.to(tl.int64) * (KEY_HEADS * CHANNELS)
            tl.store(pointers, result.to(qkv.dtype.element_ty), (offset < span_end) & dim_mask)

    if span_start == 0:
        slot = tl.arange(0, HISTORY_BLOCK)[:, None]
        slot_mask = (slot < HISTORY) & dim_mask
        slot_offset = segment_end - HISTORY + slot
        history = _load_inputs(
            x, source, slot_offset, slot_mask, segment_position, X_STRIDE, CHANNELS, CONV_SIZE
        )
        # The target is usually the source's own page, so all loads must end before any store.
        tl.debug_barrier()
        tl.store(conv_states + target_page * PAGE_STRIDE + slot * CHANNELS, history, slot_mask)
