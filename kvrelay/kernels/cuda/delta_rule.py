"""The gated delta rule: a recurrent step for decodes, and a chunked form for prefills.

Each token decays a value head's state S by exp(g), then writes S += k^T beta (v - k S), and then
reads q S. Both g and beta, the write strength, come from the token's input.
"""

import triton
import triton.language as tl

from kvrelay.kernels.cuda.rowwise import sigmoid


@triton.jit
def _l2_normalize(x):
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def _invert_unit_lower(
    lower, CHUNK: tl.constexpr, LOG2_CHUNK: tl.constexpr, PRECISION: tl.constexpr
):
    """Returns the inverse of I + lower, where `lower` is strictly lower triangular.

    It starts with the inverses of the diagonal's 2 x 2 blocks. Each round of block substitution
    then doubles the size of the inverted blocks.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LOG2_CHUNK):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        corners = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(corners, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _recurrent_step(state, q, k, v, beta, log_decay):
    """Runs one token. Returns what it reads, and the new state."""
    state *= tl.exp(log_decay)[:, None]
    state += tl.trans(k) * ((v - tl.sum(state * tl.trans(k), 0)[None, :]) * beta)
    return tl.sum(state * tl.trans(q), 0)[None, :], state


@triton.jit
def _chunked_step(
    state,
    q,
    k,
    v,
    beta,
    log_decay,
    token,
    READ_DTYPE: tl.constexpr,
    CHUNK: tl.constexpr,
    LOG2_CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Runs a chunk of tokens at once. Returns what they read, and the new state.

    Token i writes k_i^T u_i, where u_i depends on the earlier tokens' writes. That makes a
    triangular system of equations for u.
    """
    log_decay_so_far = tl.cumsum(log_decay, 0)
    chunk_log_decay = tl.sum(log_decay, 0)
    i = token[:, None]
    j = token[None, :]
    # These say how much is left at token i of what token j wrote, and of the incoming state.
    write_decay = tl.exp(
        tl.where(i >= j, log_decay_so_far[:, None] - log_decay_so_far[None, :], -float("inf"))
    )
    state_decay = tl.exp(log_decay_so_far)[:, None]

    key_overlap = tl.dot(k, tl.trans(k), input_precision=PRECISION) * write_decay * beta
    delta = (v - state_decay * tl.dot(k, state, input_precision=PRECISION)) * beta
    inverse = _invert_unit_lower(tl.where(i > j, key_overlap, 0.0), CHUNK, LOG2_CHUNK, PRECISION)
    u = tl.dot(inverse, delta, input_precision=PRECISION)

    # Reading leaves the state as it is, so it may round as the activations do.
    query = q.to(READ_DTYPE)
    scores = tl.dot(query, tl.trans(k.to(READ_DTYPE)), input_precision=PRECISION) * write_decay
    result = state_decay * tl.dot(query, state.to(READ_DTYPE), input_precision=PRECISION)
    result = tl.dot(scores, u, result, input_precision=PRECISION)

    u *= tl.exp(chunk_log_decay - log_decay_so_far)[:, None]
    state = tl.dot(tl.trans(k), u, state * tl.exp(chunk_log_decay), input_precision=PRECISION)
    return result, state


@triton.jit
def delta_rule(
    out,
    states,
    qkv,
    beta_and_decay,
    log_rates,
    decay_biases,
    segments,
    positions,
    table_starts,
    tables,
    KEY_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    X_STRIDE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    LOG2_CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Runs one segment through VALUE_BLOCK dimensions of one value head, a chunk at a time.

    Each key head serves a group of GROUP_HEADS value heads. A LOG2_CHUNK of 0 selects the
    recurrent step. A segment's table has the page to read its state from, and the page to write.

    Grid: (segments, value heads, blocks of VALUE_BLOCK dimensions)
    out: [row, value head, VALUE_DIM]
    states: [page, KEY_HEADS, GROUP_HEADS, KEY_DIM, STATE_STRIDE], strided
    qkv: [row, KEY_HEADS, q | k | GROUP_HEADS values], after the convolution
    beta_and_decay: [row, KEY_HEADS, beta | decay, GROUP_HEADS], with X_STRIDE between rows
    log_rates, decay_biases: [value head]
    segments: [segment, first row | token count]
    """
    CHUNK: tl.constexpr = 1 << LOG2_CHUNK
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP_HEADS * VALUE_DIM
    dtype: tl.constexpr = beta_and_decay.dtype.element_ty

    first_row = tl.load(segments + 2 * tl.program_id(0))
    token_count = tl.load(segments + 2 * tl.program_id(0) + 1)
    head = tl.program_id(1)
    key_head = head // GROUP_HEADS
    head_in_group = head % GROUP_HEADS
    key_dim = tl.arange(0, KEY_BLOCK)
    value_dim = tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)[None, :]
    decay_rate = tl.exp(tl.load(log_rates + head))
    decay_bias = tl.load(decay_biases + head)

    table = tables + tl.load(table_starts + first_row)
    source_page = tl.load(table).to(tl.int64)
    target_page = tl.load(table + 1).to(tl.int64)
    state_offsets = (
        key_head * HEAD_STRIDE
        + (head_in_group * KEY_DIM + key_dim[:, None]) * STATE_STRIDE
        + value_dim
    )
    state_mask = (key_dim[:, None] < KEY_DIM) & (value_dim < VALUE_DIM)
    state = tl.load(states + source_page * PAGE_STRIDE + state_offsets, state_mask, 0.0)
    has_history = tl.load(positions + first_row) > 0
    state = tl.where(has_history, state, 0.0)

    token = tl.arange(0, CHUNK)
    for chunk_start in range(0, token_count, CHUNK):
        row = (first_row + chunk_start + token).to(tl.int64)
        # A token beyond the segment's end writes nothing, and lets nothing decay.
        token_mask = chunk_start + token < token_count
        head_qkv = qkv + (row[:, None] * KEY_HEADS + key_head) * CHANNELS
        key_mask = token_mask[:, None] & (key_dim[None, :] < KEY_DIM)
        value_mask = token_mask[:, None] & (value_dim < VALUE_DIM)
        q = _l2_normalize(tl.load(head_qkv + key_dim[None, :], key_mask, 0.0)) * KEY_DIM**-0.5
        k = _l2_normalize(tl.load(head_qkv + KEY_DIM + key_dim[None, :], key_mask, 0.0))
        v = tl.load(head_qkv + 2 * KEY_DIM + head_in_group * VALUE_DIM + value_dim, value_mask, 0.0)

        head_beta = beta_and_decay + row * X_STRIDE + key_head * (2 * GROUP_HEADS) + head_in_group
        beta = sigmoid(tl.load(head_beta, token_mask, 0.0).to(tl.float32))[:, None]
        decay_input = tl.load(head_beta + GROUP_HEADS, token_mask, 0.0).to(tl.float32) + decay_bias
        softplus = tl.maximum(decay_input, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(decay_input)))
        log_decay = tl.where(token_mask, -decay_rate * softplus, 0.0)

        if LOG2_CHUNK == 0:
            result, state = _recurrent_step(state, q, k, v, beta, log_decay)
        else:
            result, state = _chunked_step(
                state, q, k, v, beta, log_decay, token, dtype, CHUNK, LOG2_CHUNK, PRECISION
            )
        out_offsets = (row[:, None] * (KEY_HEADS * GROUP_HEADS) + head) * VALUE_DIM + value_dim
        tl.store(out + out_offsets, result, value_mask)
    tl.store(states + target_page * PAGE_STRIDE + state_offsets, state, state_mask)
