"""Cache groups: the layers that share a page table, and the shape of their pages.

The scheduler, the page pool and the KV transfer know a model only through these groups.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Ops import this module, in order to state their own cache specs.
    from kvrelay.graph.graph import Graph
    from kvrelay.graph.ops import Node

PAGE_TOKENS = 16
# On a GPU, a recurrent state takes a prompt in chunks of this many tokens, at absolute positions.
PROMPT_CHUNK_TOKENS = 64
# The most rows of prompt logprobs in one step. Each row is as wide as the vocabulary.
MAX_PROMPT_LOGPROB_ROWS = 256
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}
VECTOR_FLOATS = 16  # in the widest SIMD vector that the CPU kernels use


def padded(width: int) -> int:
    """Returns the width rounded up to whole SIMD vectors."""
    return width + -width % VECTOR_FLOATS


@dataclass(frozen=True)
class KvGroup:
    """Attention layers that keep the same tokens, in pages of the same shape.

    A page is [KV head][layer][plane][tile]. A tile has `page_tokens` keys or values, in an order
    that is up to the back end.
    """

    layers: int
    heads: int
    head_dim: int
    window: int | None = None
    chunk: int | None = None
    page_tokens: int = PAGE_TOKENS
    planes: int = 2  # K and V, or one latent that serves as both

    def first_key(self, position: int) -> int:
        """Returns the earliest position that the token at this position attends to."""
        if self.chunk:
            return position - position % self.chunk
        if self.window:
            return max(0, position - self.window + 1)
        return 0

    def first_page(self, computed: int) -> int:
        """Returns the index of the first page that is needed to go on after this many tokens."""
        return self.first_key(computed) // self.page_tokens

    @property
    def history_tokens(self) -> float:
        """The most tokens whose KV a sequence needs at once."""
        return self.window or self.chunk or math.inf

    @property
    def page_shape(self) -> tuple[int, ...]:
        return (self.heads, self.layers, self.planes, self.page_tokens, padded(self.head_dim))

    @property
    def padding(self) -> tuple[range, ...]:
        """The numbers of a row that are padding, if a tile's order is [token][dim]."""
        padding = range(self.head_dim, padded(self.head_dim))
        return (padding,) if padding else ()

    def dtype(self, kv_dtype: str) -> str:
        return kv_dtype


@dataclass(frozen=True)
class StateGroup:
    """Recurrent layers with states of the same shape.

    A page is [head][layer][state], and holds all that is needed to go on after some token.
    """

    layers: int
    heads: int
    state_floats: int
    page_tokens: int = PAGE_TOKENS
    snapshot_tokens: int = 2048  # a long prompt leaves a snapshot of its state this often
    # These floats of a state are padding, which some kernels never write.
    padding: tuple[range, ...] = field(default=(), repr=False)

    @property
    def history_tokens(self) -> float:
        """A state stands for all the earlier tokens, so none of them is kept."""
        return 0

    @property
    def page_shape(self) -> tuple[int, ...]:
        return (self.heads, self.layers, self.state_floats)

    def dtype(self, kv_dtype: str) -> str:
        """Returns float32, because any rounding would be carried through every later token."""
        return "float32"


CacheGroup = KvGroup | StateGroup


def page_bytes(group: CacheGroup, kv_dtype: str) -> int:
    return math.prod(group.page_shape) * ITEM_BYTES[group.dtype(kv_dtype)]


@dataclass(frozen=True)
class CacheLayout:
    """A model's cache groups, and where in them each node keeps its cache."""

    groups: tuple[CacheGroup, ...]  # the group that keeps the most history comes first
    places: dict[Node, tuple[int, int]]  # each node's group, and its layer within the group

    @classmethod
    def of(cls, graph: Graph) -> CacheLayout:
        """Returns the layout in which nodes with equal cache specs form one group."""
        nodes_by_spec: dict[CacheGroup, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if node.cache_spec is not None and node.cache_owner is node:
                nodes_by_spec[node.cache_spec].append(node)

        groups = []
        places = {}
        specs = sorted(nodes_by_spec, key=lambda spec: spec.history_tokens, reverse=True)
        for group_index, spec in enumerate(specs):
            nodes = nodes_by_spec[spec]
            groups.append(replace(spec, layers=len(nodes)))
            for layer, node in enumerate(nodes):
                places[node] = (group_index, layer)
        for node in graph.nodes:
            if node.cache_owner is not node:
                places[node] = places[node.cache_owner]
        return cls(tuple(groups), places)
