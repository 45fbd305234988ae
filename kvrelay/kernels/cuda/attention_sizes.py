"""How attention cuts up its work, and the scratch memory that follows. It needs no torch."""

from kvrelay.graph import ops
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2

DECODE_HEAD_BLOCK = 16  # the query heads of one KV head that a decode program takes
MAX_DECODE_SLICE_ROWS = 256
EXPANSION_BLOCK = 128  # Latents are expanded in blocks of this many. Every key block divides it.

_PROGRAMS_FOR_ONE_ROW = 256  # About two for each SM of the largest GPUs.
_MAX_SPLITS_RANGE = (16, 128)
_SPLIT_BUDGET_BYTES = 512 << 20
_EXPANSION_BUDGET_BYTES = 256 << 20
_FLOAT32_BYTES = 4


def max_splits(heads: int, kv_heads: int) -> int:
    """Returns how many splits the keys of a long sequence have: enough for it to fill a GPU."""
    programs_per_split = kv_heads * cdiv(heads // kv_heads, DECODE_HEAD_BLOCK)
    least, most = _MAX_SPLITS_RANGE
    return min(next_power_of_2(cdiv(_PROGRAMS_FOR_ONE_ROW, programs_per_split), least), most)


def decode_slice_rows(heads: int, kv_heads: int, dim: int) -> int:
    """Returns how many reply rows one launch of decode attention takes."""
    row_bytes = heads * max_splits(heads, kv_heads) * dim * _FLOAT32_BYTES
    return min(max(_SPLIT_BUDGET_BYTES // row_bytes, 1), MAX_DECODE_SLICE_ROWS)


def pass_keys(node: ops.LatentAttention, item_bytes: int) -> int:
    """Returns how many keys latent attention expands at once."""
    block_bytes = EXPANSION_BLOCK * _expanded_key_bytes(node, item_bytes)
    return max(_EXPANSION_BUDGET_BYTES // block_bytes, 1) * EXPANSION_BLOCK


def scratch_bytes(
    node: ops.Attention | ops.LatentAttention, item_bytes: int, *, rows: int, has_prompts: bool
) -> int:
    """Returns the most that a layer allocates, besides its result, in a step of this many rows."""
    if isinstance(node, ops.Attention):
        query_bytes = rows * node.heads * node.head_dim * item_bytes
        slice_rows = min(rows, decode_slice_rows(node.heads, node.kv_heads, node.head_dim))
        return query_bytes + slice_rows * _partial_bytes(node.heads, node.kv_heads, node.head_dim)

    rope_query_bytes = rows * node.heads * node.rotary_dim * item_bytes
    slice_rows = min(rows, decode_slice_rows(node.heads, 1, node.latent_dim))
    absorbed_bytes = 2 * node.heads * node.latent_dim * item_bytes  # a row's queries and results
    reply_bytes = slice_rows * (absorbed_bytes + _partial_bytes(node.heads, 1, node.latent_dim))
    if not has_prompts:
        return rope_query_bytes + reply_bytes
    workspace_bytes = pass_keys(node, item_bytes) * _expanded_key_bytes(node, item_bytes)
    saved_bytes = rows * node.heads * (node.value_dim + 2) * _FLOAT32_BYTES
    return rope_query_bytes + max(reply_bytes, workspace_bytes + saved_bytes)


def _partial_bytes(heads: int, kv_heads: int, dim: int) -> int:
    """Returns the size of the results and the log sums of one reply row's splits."""
    return heads * max_splits(heads, kv_heads) * (dim + 1) * _FLOAT32_BYTES


def _expanded_key_bytes(node: ops.LatentAttention, item_bytes: int) -> int:
    """Returns the size of one token's latent, with every head's key and value."""
    expanded = node.heads * (node.qk_nope_head_dim + node.value_dim)
    return (node.latent_dim + node.rotary_dim + expanded) * item_bytes
