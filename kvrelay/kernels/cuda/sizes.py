"""How much of a card's memory a model takes, besides its pools."""

import math
from collections.abc import Callable

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES, MAX_SCORED_ROWS, PAGE_TOKENS
from kvrelay.graph.graph import Graph, matrices_of
from kvrelay.graph.weights import Codec, Encoding

NIBBLE_RUN = 128  # byte i of a run of 4-bit codes holds its inputs i and i + 64
MAX_KV_SPLITS = 32  # of one sequence's keys, in decode attention
LARGEST_BUCKET = 256  # a larger decode step is long enough to hide its launches
SAMPLED_TOGETHER = 64  # rows; bounds the sampler's temporary memory
# The CUDA context, cuBLAS's workspaces, the kernels' code and UCX's buffers. An allowance.
CONTEXT_BYTES = 1 << 30
_NCCL_BYTES = 1 << 30  # likewise
_SAMPLER_BYTES_A_LOGIT = 64  # float64 scores, weights and sums, and a sort with its indices

EncodingOf = Callable[[ops.Weight], Encoding]


def code_bytes(codec: Codec, inputs: int) -> int:
    """Of one row of a quantized matrix."""
    return inputs if codec.bits == 8 else -(-inputs // NIBBLE_RUN) * NIBBLE_RUN // 2


def scale_dtype(codec: Codec, dtype: str) -> str:
    """INT4 has so many scales that they count, and checkpoints hold them in 16 bits anyway."""
    return dtype if codec is Codec.INT4 else "float32"


def has_zeros(codec: Codec) -> bool:
    return codec in (Codec.INT8, Codec.INT4)


def matrix_bytes(weight: ops.Weight, encoding: Encoding, dtype: str) -> int:
    (rows, inputs), codec = weight.shape, encoding.codec
    if codec is Codec.DENSE:
        return rows * inputs * ITEM_BYTES[weight.dtype(dtype)]
    group_bytes = ITEM_BYTES[scale_dtype(codec, dtype)] + has_zeros(codec)
    return rows * (code_bytes(codec, inputs) + encoding.groups(inputs) * group_bytes)


def weight_bytes(graph: Graph, encoding_of: EncodingOf, dtype: str) -> int:
    matrices = {weight for node in graph.nodes for weight in matrices_of(node)}
    return sum(
        matrix_bytes(weight, encoding_of(weight), dtype)
        if weight in matrices
        else math.prod(weight.shape) * ITEM_BYTES[dtype if len(weight.shape) == 2 else "float32"]
        for weight in graph.weights
    )


def offloadable_bytes(graph: Graph, encoding_of: EncodingOf, dtype: str) -> int:
    """The most that --cpu-offload-gb can take off the card: all matrices but the embedding."""
    matrices = {weight for node in graph.nodes for weight in matrices_of(node)}
    matrices -= {node.table for node in graph.nodes if isinstance(node, ops.Embed)}
    return sum(matrix_bytes(weight, encoding_of(weight), dtype) for weight in matrices)


def buckets(max_sequences: int) -> list[int]:
    """The sizes of decode step that get a CUDA graph."""
    largest = min(max_sequences, LARGEST_BUCKET)
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, largest, 16))
    return [*(size for size in sizes if size < largest), largest]


def working_bytes(
    graph: Graph,
    dtype: str,
    *,
    max_tokens: int,
    max_sequences: int,
    max_positions: int,
    graphs: bool = True,
    offloads: bool = False,
) -> int:
    """An estimate, on the high side, of all that a worker needs besides weights and pools."""
    item, sequences = ITEM_BYTES[dtype], min(max_sequences, max_tokens)
    vocabulary = graph.widths[graph.nodes[-1]]
    sampled = min(max_tokens, sequences + MAX_SCORED_ROWS)
    # Half as much again, for what the allocator holds and cannot reuse.
    total = _step_bytes(graph, item, max_tokens, sampled, sequences) * 3 // 2
    total += min(sampled, SAMPLED_TOGETHER) * vocabulary * _SAMPLER_BYTES_A_LOGIT
    if graphs:
        sizes = buckets(sequences)
        total += _step_bytes(graph, item, sizes[-1], sizes[-1], sizes[-1])
        total += sum(sizes) * (vocabulary * item + 1024 * len(graph.nodes))
    if offloads:  # a product's matrices are copied over, in an eager step and in the graphs
        matmuls = (node for node in graph.nodes if not isinstance(node, ops.Experts))
        largest = max(sum(math.prod(w.shape) for w in matrices_of(node)) for node in matmuls)
        total += (1 + graphs) * largest * item
    total += _NCCL_BYTES * any(isinstance(node, ops.Collective) for node in graph.nodes)
    ropes = {rope for node in graph.nodes if (rope := getattr(node, "rope", None))}
    total += sum(8 * max_positions * len(rope.frequencies) for rope in ropes)
    return CONTEXT_BYTES + total + 8 * sequences * max_positions // PAGE_TOKENS


def _step_bytes(graph: Graph, item: int, tokens: int, sampled: int, decodes: int) -> int:
    """The peak of the results that are alive and the running node's temporaries."""
    sizes: dict[ops.Node, int] = {}
    alive = peak = 0
    for node in graph.nodes:
        rows = sampled if node in graph.sampled else tokens
        sizes[node] = rows * graph.widths[node] * item
        alive += sizes[node]
        temporary = rows * _temporary_bytes_a_row(node, graph.widths[node], item)
        if isinstance(node, ops.Linear) and node.float32:
            temporary += rows * (graph.widths[node.x] + graph.widths[node]) * 4
        elif isinstance(node, ops.Attention):
            temporary += decodes * MAX_KV_SPLITS * node.heads * node.head_dim * 4
        elif isinstance(node, ops.LatentAttention):
            temporary += decodes * MAX_KV_SPLITS * node.heads * node.latent_dim * 4
        peak = max(peak, alive + temporary)
        alive -= sum(sizes[spent] for spent in graph.spent_after(node))
    return peak


def _temporary_bytes_a_row(node: ops.Node, width: int, item: int) -> int:
    match node:
        case ops.SwiGlu() | ops.AllGather():
            return 2 * width * item
        case ops.Attention() | ops.Gate():
            return width * item
        case ops.LatentAttention():
            return node.heads * (2 * node.latent_dim + node.rotary_dim) * item
        case ops.DeltaNet():
            return (node.key_heads * node.channels + width) * 4
        case ops.Experts():
            inner = node.experts[0].gate.shape[0]
            return node.routing.top_k * (3 * inner + width) * item + 4 * len(node.experts)
    return 0
