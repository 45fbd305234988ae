"""How much GPU memory a model takes, besides its KV pools. The planner reads this without torch."""

import math
from collections.abc import Callable

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES, MAX_PROMPT_LOGPROB_ROWS, PAGE_TOKENS, CacheLayout
from kvrelay.graph.graph import Graph
from kvrelay.graph.weights import FP4_CODECS, Codec, Encoding
from kvrelay.kernels.cuda.attention_sizes import scratch_bytes
from kvrelay.kernels.cuda.delta_sizes import delta_net_scratch_bytes
from kvrelay.kernels.cuda.fp4_sizes import fp4_row_bytes
from kvrelay.kernels.cuda.sampling.sizes import sampler_bytes
from kvrelay.kernels.cuda.staging_sizes import STAGING_BUFFERS, STAGING_SLOT_BYTES
from kvrelay.kernels.cuda.tiles import cdiv

CODE_BLOCK = 128  # A row of codes is padded to whole blocks of this many inputs.
WORD_INPUTS = 32  # The 4-bit codes of one word lie within this many inputs.
MAX_ROWS_FOR_PARALLEL_SPLITS = 128  # Up to here, each split of a matmul has its own programs.
_MAX_CAPTURE_SIZE = 256  # A larger decode step is long enough to hide its launches.
# A larger step with a prompt keeps the GPU busy for longer than the host takes to launch it.
_PIECE_SIZES = (16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)

# The next three are allowances, not measurements.
CONTEXT_BYTES = 1 << 30  # the CUDA context, the matmuls' split sums, kernel code and UCX's buffers
_NCCL_BYTES = 1 << 30
_CUDA_GRAPH_BYTES_PER_NODE_AND_ROW = 1024

_FLOAT32_BYTES = 4
_INT32_BYTES = 4

EncodingOf = Callable[[ops.Weight], Encoding]


def code_bytes(codec: Codec, inputs: int) -> int:
    """Returns the size of the codes in one row of a quantized matrix."""
    return cdiv(inputs, CODE_BLOCK) * CODE_BLOCK * codec.bits // 8


def scale_dtype(codec: Codec, dtype: str) -> str:
    """Returns the scales' dtype. INT4 has many, and checkpoints hold those in 16 bits anyway."""
    return dtype if codec is Codec.INT4 else "float32"


def has_zeros(codec: Codec) -> bool:
    return codec in (Codec.INT8, Codec.INT4)


def group_words(encoding: Encoding, inputs: int, dtype: str) -> int:
    """Returns how many words hold a row's scales and zero points together, or 0 if they are apart.

    They are together for the INT4 that `dequantize.fast_int4` serves.
    """
    if encoding.codec is not Codec.INT4 or dtype == "float32":
        return 0
    if encoding.group >= inputs:
        return 1
    if encoding.group == WORD_INPUTS:
        return 3 * cdiv(inputs, CODE_BLOCK)
    return encoding.groups(inputs) if encoding.group % WORD_INPUTS == 0 else 0


def matrix_bytes(weight: ops.Weight, encoding: Encoding, dtype: str) -> int:
    outputs, inputs = weight.shape
    codec = encoding.codec
    if codec is Codec.DENSE:
        return outputs * inputs * ITEM_BYTES[weight.dtype(dtype)]
    if codec in FP4_CODECS:
        return outputs * fp4_row_bytes(encoding, inputs, code_bytes(codec, inputs))
    if words := group_words(encoding, inputs, dtype):
        return outputs * (code_bytes(codec, inputs) + words * _INT32_BYTES)
    zero_bytes = 1 if has_zeros(codec) else 0
    group_bytes = ITEM_BYTES[scale_dtype(codec, dtype)] + zero_bytes
    return outputs * (code_bytes(codec, inputs) + encoding.groups(inputs) * group_bytes)


def weight_bytes(graph: Graph, encoding_of: EncodingOf, dtype: str) -> int:
    matrices = _matrices(graph)
    total = 0
    for weight in graph.weights:
        if weight in matrices:
            total += matrix_bytes(weight, encoding_of(weight), dtype)
        else:
            stored_dtype = dtype if len(weight.shape) == 2 else "float32"
            total += math.prod(weight.shape) * ITEM_BYTES[stored_dtype]
    return total


def offloadable_bytes(graph: Graph, encoding_of: EncodingOf, dtype: str) -> int:
    """Returns the most that --cpu-offload-gb can move: all matrices but a tied embedding."""
    embeddings = {node.table for node in graph.nodes if isinstance(node, ops.Embed)}
    offloadable = _matrices(graph) - embeddings
    return sum(matrix_bytes(weight, encoding_of(weight), dtype) for weight in offloadable)


def capture_sizes(max_sequences: int) -> list[int]:
    """Returns the sizes of decode step that get a CUDA graph, smallest first."""
    largest = min(max_sequences, _MAX_CAPTURE_SIZE)
    candidates = (1, 2, 4, *range(8, 64, 8), *range(64, largest, 16))
    return [*(size for size in candidates if size < largest), largest]


def piece_sizes(max_tokens: int) -> list[int]:
    """Returns the numbers of rows for which a step's pieces are captured, smallest first."""
    largest = min(max_tokens, _PIECE_SIZES[-1])
    return [*(size for size in _PIECE_SIZES if size < largest), largest]


def working_bytes(
    graph: Graph,
    dtype: str,
    *,
    max_tokens: int,
    max_sequences: int,
    max_positions: int,
    max_draft_tokens: int = 0,
    graphs: bool = True,
    offloads: bool = False,
) -> int:
    """Estimates, on the high side, all that a worker needs besides its weights and pools."""
    item_bytes = ITEM_BYTES[dtype]
    sequences = min(max_sequences, max_tokens)
    reply_rows = sequences * (1 + max_draft_tokens)
    sampled_rows = min(max_tokens, reply_rows + MAX_PROMPT_LOGPROB_ROWS)
    vocabulary = graph.widths[graph.logits]

    # Each staging buffer packs one slot on the GPU.
    total = CONTEXT_BYTES + STAGING_BUFFERS * STAGING_SLOT_BYTES
    peak_bytes = step_bytes(
        graph, item_bytes, rows=max_tokens, sampled_rows=sampled_rows, prompts=sequences
    )
    total += peak_bytes * 3 // 2  # The extra half is for what the allocator holds and cannot reuse.
    total += sampler_bytes(vocabulary, slots=sequences, rows=sampled_rows)
    if graphs:
        total += _cuda_graph_bytes(graph, item_bytes, sequences, vocabulary)
        total += _piece_bytes(graph, item_bytes, max_tokens)
    if offloads:
        # A matmul's matrices are copied to the GPU. Eager steps and CUDA graphs do not share that.
        copies = 2 if graphs else 1
        total += copies * _largest_linear_parameters(graph) * item_bytes
    if any(isinstance(node, ops.Collective) for node in graph.nodes):
        total += _NCCL_BYTES
    for rope in graph.ropes:
        total += max_positions * 2 * len(rope.frequencies) * _FLOAT32_BYTES  # cos and sin
    tables = sequences * len(CacheLayout.of(graph).groups)
    page_table_bytes = tables * cdiv(max_positions, PAGE_TOKENS) * _INT32_BYTES
    return total + page_table_bytes


def _matrices(graph: Graph) -> set[ops.Weight]:
    return {weight for node in graph.nodes for weight in node.matrices}


def _largest_linear_parameters(graph: Graph) -> int:
    """Leaves out experts, which kernels read from host memory in place."""
    return max(
        sum(math.prod(weight.shape) for weight in node.matrices)
        for node in graph.nodes
        if not isinstance(node, ops.Experts)
    )


def _cuda_graph_bytes(graph: Graph, item_bytes: int, sequences: int, vocabulary: int) -> int:
    """Estimates the activations that all CUDA graphs share, plus what each keeps for itself."""
    sizes = capture_sizes(sequences)
    largest = sizes[-1]
    shared_bytes = step_bytes(graph, item_bytes, rows=largest, sampled_rows=largest, prompts=0)
    row_bytes = vocabulary * item_bytes + _CUDA_GRAPH_BYTES_PER_NODE_AND_ROW * len(graph.nodes)
    return shared_bytes + sum(sizes) * row_bytes


def _piece_bytes(graph: Graph, item_bytes: int, max_tokens: int) -> int:
    """Estimates the activations that piecewise graphs share, and as much again between pieces."""
    largest = piece_sizes(max_tokens)[-1]
    return 2 * step_bytes(graph, item_bytes, rows=largest, sampled_rows=0, prompts=None)


def step_bytes(
    graph: Graph, item_bytes: int, *, rows: int, sampled_rows: int, prompts: int | None
) -> int:
    """Returns the peak of the results that are alive plus the running node's temporaries.

    The step has up to `prompts` prompts. None leaves out the layers that have a cache.
    """
    result_bytes: dict[ops.Node, int] = {}
    alive_bytes = 0
    peak_bytes = 0
    for node in graph.nodes:
        node_rows = sampled_rows if node in graph.sampled else rows
        result_bytes[node] = node_rows * graph.widths[node] * _result_item_bytes(node, item_bytes)
        alive_bytes += result_bytes[node]
        temporary_bytes = node_rows * _temporary_bytes_per_row(graph, node, item_bytes)
        temporary_bytes += node_rows * _copied_input_bytes_per_row(node, item_bytes)
        if prompts is not None:
            temporary_bytes += _cached_layer_bytes(node, item_bytes, rows=rows, prompts=prompts)
        peak_bytes = max(peak_bytes, alive_bytes + temporary_bytes)
        alive_bytes -= sum(result_bytes[spent] for spent in graph.spent_after(node))
    return peak_bytes


def _result_item_bytes(node: ops.Node, item_bytes: int) -> int:
    match node:
        case ops.Indexer():
            return _INT32_BYTES
        case ops.SumSquares() | ops.AllReduce(x=ops.SumSquares()):
            return _FLOAT32_BYTES
    return item_bytes


def _temporary_bytes_per_row(graph: Graph, node: ops.Node, item_bytes: int) -> int:
    """Returns what a node allocates besides its result. Most ops allocate nothing more."""
    width = graph.widths[node]
    match node:
        case ops.Linear(float32=True):  # x and the result, in float32
            return (graph.widths[node.x] + width) * _FLOAT32_BYTES
        case ops.SwiGlu() | ops.AllGather():  # gate and up, or the ranks' parts and their copy
            return 2 * width * item_bytes
        case ops.Experts():  # each pick's gate, up, SwiGLU and result, and each expert's picks
            intermediate = node.experts[0].gate.shape[0]
            pick_bytes = (3 * intermediate + width) * item_bytes
            return node.routing.top_k * pick_bytes + len(node.experts) * _INT32_BYTES
    return 0


def _copied_input_bytes_per_row(node: ops.Node, item_bytes: int) -> int:
    """Allows for a matmul's copy of its inputs, which act-order and W8A8 make."""
    match node:
        case ops.Linear() | ops.SwiGlu():
            return node.matrices[0].shape[1] * item_bytes
        case ops.Experts():  # With static scales, each pick has its own FP8 inputs.
            return node.routing.top_k * max(node.experts[0].gate.shape)
    return 0


def _cached_layer_bytes(node: ops.Node, item_bytes: int, *, rows: int, prompts: int) -> int:
    """Returns what attention or a recurrent layer allocates besides its result."""
    match node:
        case ops.Attention() | ops.LatentAttention() | ops.Indexer():
            return scratch_bytes(node, item_bytes, rows=rows, has_prompts=prompts > 0)
        case ops.DeltaNet():
            return delta_net_scratch_bytes(node, item_bytes, rows=rows, prompts=prompts)
    return 0
