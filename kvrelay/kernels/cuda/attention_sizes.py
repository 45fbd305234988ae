"""How attention cuts up its work, and the scratch memory that follows. It needs no torch."""

from kvrelay.graph import ops
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2

DECODE_HEAD_BLOCK = 16  # the query heads of one KV head that a decode program takes
MAX_DECODE_SLICE_ROWS = 256
EXPANSION_BLOCK = 128  # Latents are expanded in blocks of this many. Every key block divides it.
USUAL_SPLIT_KEYS = 256  # Such a split reads far more of the cache than it writes of its results.

_PROGRAMS_FOR_ONE_ROW = 256  # About two for each SM of the largest GPUs.
_MAX_SPLITS_RANGE = (16, 128)
_SPLIT_BUDGET_BYTES = 512 << 20
_EXPANSION_BUDGET_BYTES = 256 << 20
_INDEX_BUDGET_BYTES = 512 << 20
_INDEX_BYTES_PER_POSITION = 8  # its grade, and its place in the list of candidates
_INDEX_WIDTH_MULTIPLE = 16  # Triton would compile a kernel again for a width that is none.
_FLOAT32_BYTES = 4


def max_splits(heads: int, kv_heads: int, top_k: int | None) -> int:
    """Returns how many splits the keys of a long sequence have: enough for it to fill a GPU.

    `top_k` is the most keys that a row of sparse attention has.
    """
    programs_per_split = kv_heads * cdiv(heads // kv_heads, DECODE_HEAD_BLOCK)
    least, most = _MAX_SPLITS_RANGE
    if top_k:
        most = min(most, next_power_of_2(cdiv(top_k, USUAL_SPLIT_KEYS), at_least=2))
    return min(next_power_of_2(cdiv(_PROGRAMS_FOR_ONE_ROW, programs_per_split), least), most)


def decode_slice_rows(heads: int, splits: int, dim: int) -> int:
    """Returns how many rows one launch of decode attention takes."""
    row_bytes = heads * splits * dim * _FLOAT32_BYTES
    return min(max(_SPLIT_BUDGET_BYTES // row_bytes, 1), MAX_DECODE_SLICE_ROWS)


def pass_keys(node: ops.LatentAttention, item_bytes: int) -> int:
    """Returns how many keys latent attention expands at once."""
    block_bytes = EXPANSION_BLOCK * _expanded_key_bytes(node, item_bytes)
    return max(_EXPANSION_BUDGET_BYTES // block_bytes, 1) * EXPANSION_BLOCK


def index_slice_shape(rows: int, positions: int) -> tuple[int, int]:
    """Returns how many of these rows an indexer scores at once, and the room that each gets."""
    width = cdiv(positions, _INDEX_WIDTH_MULTIPLE) * _INDEX_WIDTH_MULTIPLE
    return min(max(_INDEX_BUDGET_BYTES // (width * _INDEX_BYTES_PER_POSITION), 1), rows), width


def scratch_bytes(
    node: ops.Attention | ops.LatentAttention | ops.Indexer,
    item_bytes: int,
    *,
    rows: int,
    has_prompts: bool,
) -> int:
    """Returns the most that a layer allocates, besides its result, in a step of this many rows."""
    if isinstance(node, ops.Indexer):
        return rows * node.heads * node.head_dim * item_bytes + _INDEX_BUDGET_BYTES
    if isinstance(node, ops.Attention):
        query_bytes = rows * node.heads * node.head_dim * item_bytes
        splits = max_splits(node.heads, node.kv_heads, top_k=None)
        slice_rows = min(rows, decode_slice_rows(node.heads, splits, node.head_dim))
        return query_bytes + slice_rows * _partial_bytes(node.heads, splits, node.head_dim)

    rope_query_bytes = rows * node.heads * node.rotary_dim * item_bytes
    splits = max_splits(node.heads, 1, node.selection.top_k if node.selection else None)
    slice_rows = min(rows, decode_slice_rows(node.heads, splits, node.latent_dim))
    absorbed_bytes = 2 * node.heads * node.latent_dim * item_bytes  # a row's queries and results
    reply_bytes = slice_rows * (
        absorbed_bytes + _partial_bytes(node.heads, splits, node.latent_dim)
    )
    if not has_prompts:
        return rope_query_bytes + reply_bytes
    workspace_bytes = pass_keys(node, item_bytes) * _expanded_key_bytes(node, item_bytes)
    saved_bytes = rows * node.heads * (node.value_dim + 2) * _FLOAT32_BYTES
    return rope_query_bytes + max(reply_bytes, workspace_bytes + saved_bytes)


def _partial_bytes(heads: int, splits: int, dim: int) -> int:
    """Returns the size of the results and the log sums of one reply row's splits."""
    return heads * splits * (dim + 1) * _FLOAT32_BYTES


def _expanded_key_bytes(node: ops.LatentAttention, item_bytes: int) -> int:
    """Returns the size of one token's latent, with every head's key and value."""
    expanded = node.heads * (node.qk_nope_head_dim + node.value_dim)
    return (node.latent_dim + node.rotary_dim + expanded) * item_bytes
