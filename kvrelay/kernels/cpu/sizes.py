"""How much memory the native kernels' weights take, known before any is read."""

import math
from collections.abc import Callable

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES
from kvrelay.graph.graph import Graph, matrices_of
from kvrelay.graph.weights import DENSE, GROUP_UNIT, Encoding
from kvrelay.kernels.cpu.abi import PANEL

_LONGEST_RUN = 256  # a row with one scale is cut into groups that fit the cache when decoded


def packed_group(encoding: Encoding, inputs: int) -> int:
    if encoding.group < inputs:
        return encoding.group
    return math.ceil(inputs / math.ceil(inputs / _LONGEST_RUN) / GROUP_UNIT) * GROUP_UNIT


def matrix_bytes(shape: tuple[int, ...], encoding: Encoding, dtype: str) -> int:
    outputs, inputs = shape
    words = -(-inputs * ITEM_BYTES[dtype] // 4)
    if encoding != DENSE:
        group = packed_group(encoding, inputs)
        words = -(-inputs // group) * (1 + group * encoding.codec.bits // 32)
    return -(-outputs // PANEL) * PANEL * words * 4


def packed_bytes(graph: Graph, encoding_of: Callable[[ops.Weight], Encoding], dtype: str) -> int:
    """Of all matrices."""
    total = sum(matrix_bytes(w.shape, encoding_of(w), w.dtype(dtype)) for w in _matrices(graph))
    for node in graph.nodes:
        if isinstance(node, ops.LatentAttention):
            shapes = (node.latent_dim, node.qk_nope_head_dim), (node.value_dim, node.latent_dim)
            total += node.heads * sum(matrix_bytes(shape, DENSE, dtype) for shape in shapes)
    return total


def weight_bytes(graph: Graph, encoding_of: Callable[[ops.Weight], Encoding], dtype: str) -> int:
    vectors = sum(math.prod(weight.shape) for weight in graph.weights if len(weight.shape) != 2)
    orders = sum(weight.shape[1] for weight in _matrices(graph) if encoding_of(weight).reordered)
    return packed_bytes(graph, encoding_of, dtype) + 4 * (vectors + orders)


def _matrices(graph: Graph) -> set[ops.Weight]:
    tables = {node.table for node in graph.nodes if isinstance(node, ops.Embed)}
    return tables.union(*map(matrices_of, graph.nodes))
