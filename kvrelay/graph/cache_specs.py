"""Cache groups: the layers that share a page table, and the pages that they need."""

import math
from dataclasses import dataclass, replace

from kvrelay.graph import ops
from kvrelay.graph.graph import Graph

PAGE_TOKENS = 16
MAX_SCORED_ROWS = 256  # in a step. Each is as wide as the vocabulary
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "fp8": 1}


def padded(width: int) -> int:
    """Whole vectors."""
    return -(-width // 16) * 16


@dataclass(frozen=True)
class KvGroup:
    """A page is [KV head][layer][plane][tile]. How a tile is ordered is up to the back end."""

    layers: int
    heads: int
    head_dim: int
    window: int | None = None
    chunk: int | None = None
    page_tokens: int = PAGE_TOKENS
    planes: int = 2  # K and V, or one latent that is both

    def first_key(self, position: int) -> int:
        """The earliest token that the one at this position attends to."""
        if self.chunk:
            return position - position % self.chunk
        return max(0, position - self.window + 1) if self.window else 0

    def first_page(self, computed: int) -> int:
        """The first page that is needed to go on after this many tokens."""
        return self.first_key(computed) // self.page_tokens

    @property
    def page_shape(self) -> tuple[int, ...]:
        return (self.heads, self.layers, self.planes, self.page_tokens, padded(self.head_dim))

    def dtype(self, kv_dtype: str) -> str:
        return kv_dtype


@dataclass(frozen=True)
class StateGroup:
    """A page is [head][layer][state]: all that is needed to go on after some token."""

    layers: int
    heads: int
    state_floats: int
    page_tokens: int = PAGE_TOKENS
    snapshot_tokens: int = 2048  # a long prompt leaves a snapshot this often

    @property
    def page_shape(self) -> tuple[int, ...]:
        return (self.heads, self.layers, self.state_floats)

    def dtype(self, kv_dtype: str) -> str:
        return "float32"  # any rounding would be carried through every later token


CacheGroup = KvGroup | StateGroup


def page_bytes(group: CacheGroup, kv_dtype: str) -> int:
    return math.prod(group.page_shape) * ITEM_BYTES[group.dtype(kv_dtype)]


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]  # the group that keeps the most history comes first
    places: dict[ops.Cached, tuple[int, int]]  # each node's group, and its layer within the group

    @classmethod
    def of(cls, graph: Graph) -> "CacheLayout":
        alike: dict[CacheGroup, list[ops.Cached]] = {}
        for node in graph.nodes:
            if isinstance(node, ops.Cached):
                alike.setdefault(_one_layer(node), []).append(node)
        kinds = sorted(alike, key=_history, reverse=True)
        return cls(
            tuple(replace(kind, layers=len(alike[kind])) for kind in kinds),
            {
                node: (group, layer)
                for group, kind in enumerate(kinds)
                for layer, node in enumerate(alike[kind])
            },
        )


def _one_layer(node: ops.Cached) -> CacheGroup:
    if isinstance(node, ops.Attention):
        return KvGroup(1, node.kv_heads, node.head_dim, node.window, node.chunk)
    if isinstance(node, ops.LatentAttention):
        return KvGroup(1, 1, node.latent_dim + node.rotary_dim, planes=1)
    # [value head][key dim][value dim, padded], then the convolution's [earlier token][channel].
    floats = (
        node.fan * node.key_dim * padded(node.value_dim)
        + (node.conv_kernel_size - 1) * node.channels
    )
    return StateGroup(1, node.key_heads, padded(floats))


def _history(group: CacheGroup) -> float:
    return (group.window or group.chunk or math.inf) if isinstance(group, KvGroup) else 0
