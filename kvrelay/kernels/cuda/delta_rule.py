"""The gated delta rule a token at a time, for replies, and the parts that prompts share with it.

Each token decays a value head's state S, then writes S += k^T beta (v - k S), and then reads q S.
The decay and beta, the write strength, come from the token's input. Each key head serves a group
of GROUP_HEADS value heads.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _sigmoid(x):
    """Squares an rsqrt, which costs less than a division. An overflow gives 0, which is right."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def silu(x):
    return x * _sigmoid(x)


@triton.jit
def load_pages(tables, table_starts, row):
    """Returns the page that a row's segment reads its state from, and the page that it writes."""
    table = tables + tl.load(table_starts + row)
    return tl.load(table).to(tl.int64), tl.load(table + 1).to(tl.int64)


@triton.jit
def load_beta_and_decay(row_inputs, log_rates, decay_biases, head, mask, HEADS):
    """Returns a value head's beta and the log2 of its decay. Both are 0 for a masked token.

    `row_inputs` points to each token's [beta | decay, HEADS].
    """
    inputs = row_inputs + head
    beta = _sigmoid(tl.load(inputs, mask, 0.0).to(tl.float32))
    step = tl.load(inputs + HEADS, mask, 0.0).to(tl.float32) + tl.load(decay_biases + head)
    softplus = tl.maximum(step, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(step)))
    log2_decay = -LOG2_E * tl.exp(tl.load(log_rates + head)) * softplus
    return tl.where(mask, beta, 0.0), tl.where(mask, log2_decay, 0.0)


@triton.jit
def gated_norm(outputs, gate, norm_weight, eps, DIM):
    """Applies RMSNorm to each row of [token, dim], and multiplies it by silu(gate)."""
    outputs *= tl.rsqrt(tl.sum(outputs * outputs, 1) / DIM + eps)[:, None]
    return outputs * norm_weight * silu(gate.to(tl.float32))


@triton.jit
def run_recurrence(
    out,
    states,
    qkv,
    gates,
    beta_and_decay,
    log_rates,
    decay_biases,
    norm_weight,
    segments,
    positions,
    table_starts,
    tables,
    eps,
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
):
    """Runs one segment through one value head, and applies the gated norm.

    The state is read once and written once, and stays in registers in between. It is float32 there
    as on its page, so the bits do not depend on how a reply's tokens are spread over steps.

    Grid: (segments, value heads)
    out: [row, value head, VALUE_DIM]
    states: [page, KEY_HEADS, GROUP_HEADS, KEY_DIM, STATE_STRIDE], strided
    qkv: [row, KEY_HEADS, q | k | GROUP_HEADS values]
    gates: [row, value head, VALUE_DIM], with X_STRIDE between rows
    beta_and_decay: [row, beta | decay, value head], with X_STRIDE between rows
    log_rates, decay_biases: [value head]
    norm_weight: [VALUE_DIM]
    segments: [segment, first row | token count]
    """
    HEADS: tl.constexpr = KEY_HEADS * GROUP_HEADS
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP_HEADS * VALUE_DIM

    first_row = tl.load(segments + 2 * tl.program_id(0))
    token_count = tl.load(segments + 2 * tl.program_id(0) + 1)
    has_history = tl.load(positions + first_row) > 0
    source_page, target_page = load_pages(tables, table_starts, first_row)

    head = tl.program_id(1)
    key_head = head // GROUP_HEADS
    head_in_group = head % GROUP_HEADS
    key_dim = tl.arange(0, KEY_BLOCK)[:, None]
    value_dim = tl.arange(0, VALUE_BLOCK)[None, :]
    key_mask = key_dim < KEY_DIM
    value_mask = value_dim < VALUE_DIM

    # With a flat index, a thread's addresses differ by constants, and take no registers.
    element = tl.arange(0, KEY_BLOCK * VALUE_BLOCK)
    state_offsets = element // VALUE_BLOCK * STATE_STRIDE + element % VALUE_BLOCK
    state_mask = (element < KEY_DIM * VALUE_BLOCK) & (element % VALUE_BLOCK < VALUE_DIM)
    states += key_head * HEAD_STRIDE + head_in_group * KEY_DIM * STATE_STRIDE
    state = tl.load(states + source_page * PAGE_STRIDE + state_offsets, state_mask, 0.0)
    state = tl.reshape(tl.where(has_history, state, 0.0), [KEY_BLOCK, VALUE_BLOCK])

    weight = tl.load(norm_weight + value_dim, value_mask, 0.0)
    group_value_dim = head_in_group * VALUE_DIM + value_dim
    # Addresses that are hoisted out of the loop would make the kernel spill.
    for offset in tl.range(token_count, disable_licm=True):
        row = (first_row + offset).to(tl.int64)
        head_qkv = qkv + (row * KEY_HEADS + key_head) * CHANNELS
        k = tl.load(head_qkv + KEY_DIM + key_dim, key_mask, 0.0)
        v = tl.load(head_qkv + 2 * KEY_DIM + group_value_dim, value_mask, 0.0)
        head_gates = gates + row * X_STRIDE + head * VALUE_DIM
        gate = tl.load(head_gates + value_dim, value_mask, 0.0)
        beta, log2_decay = load_beta_and_decay(
            beta_and_decay + row * X_STRIDE, log_rates, decay_biases, head, True, HEADS
        )

        state *= tl.exp2(log2_decay)
        update = (v - tl.sum(state * k, 0)[None, :]) * beta
        state += k * update
        q = tl.load(head_qkv + key_dim, key_mask, 0.0)  # Loaded late, it takes k's registers.
        outputs = tl.sum(state * q, 0)[None, :] * KEY_DIM**-0.5

        result = gated_norm(outputs, gate, weight, eps, VALUE_DIM)
        head_out = out + (row * HEADS + head) * VALUE_DIM
        tl.store(head_out + value_dim, result.to(out.dtype.element_ty), value_mask)
    state = tl.reshape(state, [KEY_BLOCK * VALUE_BLOCK])
    tl.store(states + target_page * PAGE_STRIDE + state_offsets, state, state_mask)
