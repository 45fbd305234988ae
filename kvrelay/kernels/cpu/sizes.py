"""How much memory the native kernels take, which is known before any weight is read."""

import math
from collections.abc import Callable

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES, PAGE_TOKENS, padded
from kvrelay.graph.graph import Graph
from kvrelay.graph.weights import DENSE, FP4_CODECS, GROUP_UNIT, Encoding
from kvrelay.kernels.cpu.abi import PANEL_OUTPUTS

WORD_BYTES = 4  # Packed matrices are made of 32-bit words.
WORD_BITS = 32
_MAX_GROUP_SIZE = 256  # A group of this many inputs still fits the L1 cache once it is decoded.

# These repeat csrc/indexer.h and csrc/attention.h.
_CANDIDATE_BYTES = 8  # a score and a position
_INDEXER_TASKS_PER_THREAD = 4
_INDEXER_BLOCK_KEYS = 64
_ATTENTION_BLOCK_KEYS = 256
_ATTENTION_TASK_QUERIES = 256

EncodingOf = Callable[[ops.Weight], Encoding]


def packed_group_size(encoding: Encoding, inputs: int) -> int:
    """Returns how many inputs a packed group has, or 0 for a dense matrix.

    If a whole row shares one scale, it is cut into nearly equal groups that each repeat the scale.
    """
    if encoding.group < inputs:
        return encoding.group
    num_groups = math.ceil(inputs / _MAX_GROUP_SIZE)
    return math.ceil(inputs / num_groups / GROUP_UNIT) * GROUP_UNIT


def matrix_bytes(shape: tuple[int, ...], encoding: Encoding, dtype: str) -> int:
    """Returns the size of one packed matrix."""
    outputs, inputs = shape
    if encoding == DENSE:
        row_bytes = math.ceil(inputs * ITEM_BYTES[dtype] / WORD_BYTES) * WORD_BYTES
    else:
        group_size = packed_group_size(encoding, inputs)
        code_bytes = group_size * encoding.codec.bits // WORD_BITS * WORD_BYTES
        # A group's header has its scale, and its zero point if the codec has those.
        header_bytes = 1 if encoding.codec in FP4_CODECS else WORD_BYTES
        row_bytes = math.ceil(inputs / group_size) * (header_bytes + code_bytes)
    num_panels = math.ceil(outputs / PANEL_OUTPUTS)
    return num_panels * PANEL_OUTPUTS * row_bytes


def input_order_bytes(weight: ops.Weight, encoding: Encoding) -> int:
    """Returns the size of the int32 indices that reorder a matrix's inputs, if it may have any."""
    return weight.shape[1] * WORD_BYTES if encoding.reordered else 0


def packed_bytes(graph: Graph, encoding_of: EncodingOf, dtype: str) -> int:
    """Returns the size of all the packed matrices."""
    total = 0
    for weight in _packed_weights(graph):
        total += matrix_bytes(weight.shape, encoding_of(weight), weight.dtype(dtype))
    for node in graph.nodes:
        if isinstance(node, ops.LatentAttention):
            # Its kv_b_proj is packed as two dense matrices for each head.
            query_to_latent = matrix_bytes((node.latent_dim, node.qk_nope_head_dim), DENSE, dtype)
            latent_to_value = matrix_bytes((node.value_dim, node.latent_dim), DENSE, dtype)
            total += node.heads * (query_to_latent + latent_to_value)
    return total


def weight_bytes(graph: Graph, encoding_of: EncodingOf, dtype: str) -> int:
    """Returns the size of all the weights. Those that are not matrices are kept in float32."""
    total = packed_bytes(graph, encoding_of, dtype)
    for weight in _packed_weights(graph):
        total += input_order_bytes(weight, encoding_of(weight))
    for weight in graph.weights:
        if len(weight.shape) != 2:
            total += math.prod(weight.shape) * ITEM_BYTES["float32"]
    return total


def sparse_scratch_bytes(graph: Graph, threads: int) -> int:
    """Returns the most working memory that sparse attention takes, for any step and any context.

    Each thread keeps its memory from one op to the next, so the layers do not add up.
    """
    indexer_bytes = 0
    attention_bytes = 0
    for node in graph.nodes:
        if isinstance(node, ops.Indexer):
            indexer_bytes = max(indexer_bytes, _indexer_thread_bytes(node))
        elif isinstance(node, ops.LatentAttention) and node.selection:
            attention_bytes = max(attention_bytes, _sparse_attention_thread_bytes(node))
    return threads * (indexer_bytes + attention_bytes)


def _indexer_thread_bytes(node: ops.Indexer) -> int:
    """A task ranks keys for one page of tokens, and holds twice `top_k` candidates for each."""
    candidates = PAGE_TOKENS * 2 * node.top_k
    finalists = _INDEXER_TASKS_PER_THREAD * PAGE_TOKENS * node.top_k
    queries_and_keys = PAGE_TOKENS * node.heads + _INDEXER_BLOCK_KEYS
    floats = queries_and_keys * padded(node.head_dim) + 2 * node.top_k
    return (candidates + finalists) * _CANDIDATE_BYTES + floats * ITEM_BYTES["float32"]


def _sparse_attention_thread_bytes(node: ops.LatentAttention) -> int:
    """A task holds its queries and their results, and a block of latents as keys and as values."""
    queries = min(_ATTENTION_TASK_QUERIES + PAGE_TOKENS, PAGE_TOKENS * node.heads)
    rows = 2 * queries + 2 * _ATTENTION_BLOCK_KEYS + PAGE_TOKENS
    return rows * padded(node.cache_spec.head_dim) * ITEM_BYTES["float32"]


def _packed_weights(graph: Graph) -> set[ops.Weight]:
    """Returns the matrices and the embedding tables. A tied table counts once."""
    weights = {matrix for node in graph.nodes for matrix in node.matrices}
    return weights | {node.table for node in graph.nodes if isinstance(node, ops.Embed)}
