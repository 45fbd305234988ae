"""The gated delta rule in chunks, for prompts. It is the UT form, and runs on the tensor cores.

Token i of a chunk writes k_i^T u_i to the state. Its update u_i depends on the state S that enters
the chunk, and on the updates before it. With g_i for the decay from the chunk's start to token i:

    (I + L) U = beta (V - g K S),  where L_ij = beta_i (g_i / g_j) k_i . k_j for j < i

1. `solve_chunks` computes T = (I + L)^-1 beta, which does not depend on S. All chunks run at once.
2. `pass_states` computes U = T (V - g K S), and from it the next chunk's S. Chunks run in turn.
3. `read_chunks` computes the outputs from each chunk's S and U. All chunks run at once.

Matmuls add in float32, and the state that is handed on stays in float32. Their operands are float16
for a bfloat16 model too: on repeated keys, bfloat16's rounding adds up to errors of 4%. They need
no more range, since q, k and T are at most 1, and V is a projection of normed activations.

Chunks are counted from a segment's first token, so the bits are the same under any cuts at
multiples of CHUNK. A token beyond the segment's end is zeros, and lets nothing decay.

The kernels share these tensors:
qkv: [row, KEY_HEADS, q | k | GROUP_HEADS values]
chunks: [chunk, first row | tokens from there to the segment's end]
transforms: [chunk, value head, CHUNK, CHUNK], which is T
log2_decays: [chunk, value head, CHUNK], which is log2(g)
decays: [chunk, value head, g | the decay from each token to the chunk's end, CHUNK]
chunk_states: [chunk, value head, VALUE_DIM, KEY_DIM], which is S transposed
updates: [row, value head, VALUE_DIM], which is U
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from kvrelay.graph.cache_specs import PROMPT_CHUNK_TOKENS
from kvrelay.kernels.cuda.delta_rule import gated_norm, load_beta_and_decay, load_pages

CHUNK = tl.constexpr(PROMPT_CHUNK_TOKENS)
_LOG2_CHUNK = tl.constexpr(PROMPT_CHUNK_TOKENS.bit_length() - 1)
# A token with this decay leaves nothing that float32 can tell from 0. Larger terms in the running
# sum of logs would round away the weak decays that follow them.
_MIN_LOG2_DECAY = tl.constexpr(-32.0)


@triton.jit
def _dot(a, b, accumulator=None):
    """The precision applies only to float32 operands, which are for checking."""
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def _load_block(first, rows, columns, STRIDE, ROW_BLOCK: tl.constexpr, COLUMN_BLOCK: tl.constexpr):
    """Loads [ROW_BLOCK, COLUMN_BLOCK], with zeros beyond `rows` and `columns`."""
    row = tl.arange(0, ROW_BLOCK)[:, None]
    column = tl.arange(0, COLUMN_BLOCK)[None, :]
    return tl.load(
        first + column + row.to(tl.int64) * STRIDE, (row < rows) & (column < columns), 0.0
    )


@triton.jit
def _store_block(first, values, rows, columns, STRIDE):
    row = tl.arange(0, values.shape[0])[:, None]
    column = tl.arange(0, values.shape[1])[None, :]
    mask = (row < rows) & (column < columns)
    tl.store(first + column + row.to(tl.int64) * STRIDE, values.to(first.dtype.element_ty), mask)


@triton.jit
def _decay_between(log2_decay, mask):
    """Returns how much is left at token i of what token j wrote, and 0 outside the mask."""
    return tl.where(mask, tl.exp2(log2_decay[:, None] - log2_decay[None, :]), 0.0)


@triton.jit
def _invert_unit_lower(lower, dtype: tl.constexpr):
    """Returns the inverse of I + lower, where `lower` is strictly lower triangular.

    It starts with the inverses of the diagonal's 2 x 2 blocks. Each round of block substitution
    then doubles the size of the inverted blocks. Keys have unit length and beta is at most 1, so
    the blocks' entries are at most 1. A series in powers of `lower` overflows on repeated keys.
    """
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i == j ^ 1, -lower, 0.0))
    negated = (-lower).to(dtype)
    for level in tl.static_range(1, _LOG2_CHUNK):
        blocks = inverse.to(dtype)
        corners = _dot(_dot(blocks, negated).to(dtype), blocks)
        is_corner = (i >> level) == (j >> level) ^ 1
        inverse = tl.where(is_corner, corners, inverse)
    return inverse


@triton.jit
def solve_chunks(
    transforms,
    log2_decays,
    decays,
    qkv,
    beta_and_decay,
    log_rates,
    decay_biases,
    chunks,
    KEY_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    X_STRIDE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
):
    """Writes T and the decays for one chunk of one value head.

    Grid: (chunks, value heads)
    beta_and_decay: [row, beta | decay, value head], with X_STRIDE between rows
    log_rates, decay_biases: [value head]
    """
    HEADS: tl.constexpr = KEY_HEADS * GROUP_HEADS
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP_HEADS * VALUE_DIM

    chunk = tl.program_id(0)
    head = tl.program_id(1)
    chunk_and_head = chunk.to(tl.int64) * HEADS + head
    first_row = tl.load(chunks + 2 * chunk).to(tl.int64)
    tokens = tl.load(chunks + 2 * chunk + 1)
    token = tl.arange(0, CHUNK)

    keys = qkv + (first_row * KEY_HEADS + head // GROUP_HEADS) * CHANNELS + KEY_DIM
    k = _load_block(keys, tokens, KEY_DIM, KEY_HEADS * CHANNELS, CHUNK, KEY_BLOCK)
    row_inputs = beta_and_decay + first_row * X_STRIDE + token * X_STRIDE
    beta, token_log2_decay = load_beta_and_decay(
        row_inputs, log_rates, decay_biases, head, token < tokens, HEADS
    )
    log2_decay = tl.cumsum(tl.maximum(token_log2_decay, _MIN_LOG2_DECAY), 0)
    chunk_log2_decay = tl.min(log2_decay, 0)
    tl.store(log2_decays + chunk_and_head * CHUNK + token, log2_decay)
    decays += chunk_and_head * 2 * CHUNK
    tl.store(decays + token, tl.exp2(log2_decay))
    tl.store(decays + CHUNK + token, tl.exp2(chunk_log2_decay - log2_decay))

    is_earlier = token[None, :] < token[:, None]
    lower = _dot(k, tl.trans(k)) * _decay_between(log2_decay, is_earlier) * beta[:, None]
    transform = _invert_unit_lower(lower, k.dtype) * beta[None, :]
    _store_block(transforms + chunk_and_head * CHUNK * CHUNK, transform, CHUNK, CHUNK, CHUNK)


@triton.jit
def pass_states(
    chunk_states,
    updates,
    states,
    transforms,
    decays,
    qkv,
    chunks,
    first_chunks,
    positions,
    table_starts,
    tables,
    KEY_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Takes VALUE_BLOCK dimensions of one value head's state through one segment's chunks.

    S and U are held transposed. Each result is then the left operand of the next matmul, which the
    tensor cores read from registers. V has a matmul of its own, because Triton prefetches 16-bit
    values asynchronously only if they are a matmul's operand.

    Grid: (segments, value heads, blocks of VALUE_BLOCK dimensions)
    states: [page, KEY_HEADS, GROUP_HEADS, KEY_DIM, STATE_STRIDE], strided
    first_chunks: [segment], the index of its first chunk
    """
    HEADS: tl.constexpr = KEY_HEADS * GROUP_HEADS
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP_HEADS * VALUE_DIM
    QKV_STRIDE: tl.constexpr = KEY_HEADS * CHANNELS
    dtype: tl.constexpr = qkv.dtype.element_ty

    first_chunk = tl.load(first_chunks + tl.program_id(0))
    first_row = tl.load(chunks + 2 * first_chunk)
    segment_tokens = tl.load(chunks + 2 * first_chunk + 1)
    has_history = tl.load(positions + first_row) > 0
    source_page, target_page = load_pages(tables, table_starts, first_row)

    head = tl.program_id(1)
    key_head = head // GROUP_HEADS
    head_in_group = head % GROUP_HEADS
    first_dim = tl.program_id(2) * VALUE_BLOCK
    dims = VALUE_BLOCK if VALUE_DIM % VALUE_BLOCK == 0 else VALUE_DIM - first_dim
    keys = qkv + key_head * CHANNELS + KEY_DIM
    values = keys + KEY_DIM + head_in_group * VALUE_DIM + first_dim
    states += key_head * HEAD_STRIDE + head_in_group * KEY_DIM * STATE_STRIDE + first_dim
    source = states + source_page * PAGE_STRIDE
    state = _load_block(source, KEY_DIM, dims, STATE_STRIDE, KEY_BLOCK, VALUE_BLOCK)
    state = tl.where(has_history, tl.trans(state), 0.0)

    token = tl.arange(0, CHUNK)[None, :]
    # Addresses that are hoisted out of the loop would make the kernel spill.
    for index in tl.range(tl.cdiv(segment_tokens, CHUNK), num_stages=STAGES, disable_licm=True):
        row = (first_row + index * CHUNK).to(tl.int64)
        tokens = segment_tokens - index * CHUNK
        chunk_and_head = (first_chunk + index).to(tl.int64) * HEADS + head
        k = _load_block(keys + row * QKV_STRIDE, tokens, KEY_DIM, QKV_STRIDE, CHUNK, KEY_BLOCK)
        v = _load_block(values + row * QKV_STRIDE, tokens, dims, QKV_STRIDE, CHUNK, VALUE_BLOCK)
        chunk_transform = transforms + chunk_and_head * CHUNK * CHUNK
        transform = tl.trans(_load_block(chunk_transform, CHUNK, CHUNK, CHUNK, CHUNK, CHUNK))
        chunk_decays = decays + chunk_and_head * 2 * CHUNK
        decay_from_start = tl.load(chunk_decays + token)
        decay_to_end = tl.load(chunk_decays + CHUNK + token)
        chunk_decay = tl.load(chunk_decays + CHUNK - 1)

        rounded_state = state.to(dtype)
        chunk_state = chunk_states + (chunk_and_head * VALUE_DIM + first_dim) * KEY_DIM
        _store_block(chunk_state, rounded_state, dims, KEY_DIM, KEY_DIM)
        recalled = _dot(rounded_state, tl.trans(k)) * decay_from_start
        u = _dot(tl.trans(v), transform)
        u = _dot((-recalled).to(dtype), transform, u)
        chunk_updates = updates + (row * HEADS + head) * VALUE_DIM + first_dim
        _store_block(chunk_updates, tl.trans(u), tokens, dims, HEADS * VALUE_DIM)
        state = _dot((u * decay_to_end).to(dtype), k, state * chunk_decay)
    _store_block(states + target_page * PAGE_STRIDE, tl.trans(state), KEY_DIM, dims, STATE_STRIDE)


@triton.jit
def read_chunks(
    out,
    chunk_states,
    updates,
    log2_decays,
    qkv,
    gates,
    norm_weight,
    chunks,
    eps,
    KEY_HEADS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    X_STRIDE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
):
    """Computes what one chunk's queries read from one value head, and applies the gated norm.

    Grid: (chunks, value heads)
    out: [row, value head, VALUE_DIM]
    gates: [row, value head, VALUE_DIM], with X_STRIDE between rows
    norm_weight: [VALUE_DIM]
    """
    HEADS: tl.constexpr = KEY_HEADS * GROUP_HEADS
    CHANNELS: tl.constexpr = 2 * KEY_DIM + GROUP_HEADS * VALUE_DIM

    chunk = tl.program_id(0)
    head = tl.program_id(1)
    key_head = head // GROUP_HEADS
    first_row = tl.load(chunks + 2 * chunk).to(tl.int64)
    tokens = tl.load(chunks + 2 * chunk + 1)
    token = tl.arange(0, CHUNK)
    value_dim = tl.arange(0, VALUE_BLOCK)[None, :]
    chunk_and_head = chunk.to(tl.int64) * HEADS + head
    first_value = (first_row * HEADS + head) * VALUE_DIM

    queries = qkv + (first_row * KEY_HEADS + key_head) * CHANNELS
    q = _load_block(queries, tokens, KEY_DIM, KEY_HEADS * CHANNELS, CHUNK, KEY_BLOCK)
    chunk_state = chunk_states + chunk_and_head * VALUE_DIM * KEY_DIM
    state = _load_block(chunk_state, VALUE_DIM, KEY_DIM, KEY_DIM, VALUE_BLOCK, KEY_BLOCK)
    log2_decay = tl.load(log2_decays + chunk_and_head * CHUNK + token)
    outputs = _dot(q, tl.trans(state)) * tl.exp2(log2_decay)[:, None]

    # Loaded only here, K and U can take the state's shared memory.
    k = _load_block(queries + KEY_DIM, tokens, KEY_DIM, KEY_HEADS * CHANNELS, CHUNK, KEY_BLOCK)
    u = _load_block(updates + first_value, tokens, VALUE_DIM, HEADS * VALUE_DIM, CHUNK, VALUE_BLOCK)
    gates += first_row * X_STRIDE + head * VALUE_DIM
    gate = _load_block(gates, tokens, VALUE_DIM, X_STRIDE, CHUNK, VALUE_BLOCK)
    is_visible = token[None, :] <= token[:, None]
    scores = _dot(q, tl.trans(k)) * _decay_between(log2_decay, is_visible)
    outputs = _dot(scores.to(u.dtype), u, outputs) * KEY_DIM**-0.5

    weight = tl.load(norm_weight + value_dim, value_dim < VALUE_DIM, 0.0)
    result = gated_norm(outputs, gate, weight, eps, VALUE_DIM)
    _store_block(out + first_value, result, tokens, VALUE_DIM, HEADS * VALUE_DIM)
