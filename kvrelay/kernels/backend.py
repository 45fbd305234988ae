"""What every back end is given and what it does."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from kvrelay.graph.cache_specs import CacheLayout, page_bytes
from kvrelay.graph.floats import Floats
from kvrelay.graph.graph import Graph
from kvrelay.graph.ops import Attention, LatentAttention, Rope
from kvrelay.graph.weights import WeightSource
from kvrelay.kernels.memory import Pool, host_pool


class Ranks(Protocol):
    """The processes that share a model. Every one makes the same calls in the same order."""

    def sum(self, rows: Any) -> None:
        """Replaces a tensor, or an array of floats, with the sum of every rank's."""

    def join(self, rows: Any, widths: Sequence[int]) -> Any:
        """A tensor of every rank's rows side by side."""


@dataclass(frozen=True)
class Settings:
    dtype: str  # of dense weights
    kv_dtype: str
    pages: tuple[int, ...]  # in each group's pool, not counting the null page
    max_positions: int
    max_tokens: int  # in a step
    threads: int
    shared_pools: bool = False


@dataclass(frozen=True)
class Program:
    """A model, its weights, and the sizes that it must run at."""

    graph: Graph
    layout: CacheLayout
    source: WeightSource
    settings: Settings
    ranks: Ranks | None = None  # set if the graph has collective nodes

    def kv_scales(self, node: Attention | LatentAttention) -> Floats | None:
        """What keys and values are divided by as they enter an FP8 cache: [KV head, key | value].
        None for any other cache.
        """
        if self.settings.kv_dtype != "fp8":
            return None
        if node.kv_scales is None:
            return np.ones((node.kv_heads if isinstance(node, Attention) else 1, 2), np.float32)
        scales = self.source.kv_scales(node.kv_scales)
        if isinstance(node, LatentAttention):
            return scales[:, [0, 0]]  # a latent is both, and takes the keys' scale as in vLLM
        return scales

    def host_pools(self) -> list[Pool]:
        settings = self.settings
        return [
            host_pool(page_bytes(group, settings.kv_dtype), pages + 1, shared=settings.shared_pools)
            for group, pages in zip(self.layout.groups, settings.pages, strict=True)
        ]


class Segment(Protocol):
    """Consecutive new tokens of one sequence."""

    @property
    def start(self) -> int: ...

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def tables(self) -> Sequence[Sequence[int]]:
        """For each group of KV, the sequence's pages in order, with the null page where one is out
        of reach. For a group of state: the page to read, unless `start` is 0, and the one to write.
        """

    @property
    def wanted_rows(self) -> int:
        """After how many of its last tokens the logits are wanted."""


class Backend(Protocol):
    pools: list[Pool]  # one a group

    def forward(self, batch: Sequence[Segment]) -> Floats:
        """Caches the batch's KV. Returns a row of logits for each that is wanted.

        The rows are valid until the next call.
        """


def rope_table(rope: Rope, positions: int) -> Floats:
    """[position, cos | sin, frequency]. The angle is a float32 product, as in training."""
    angles = np.outer(
        np.arange(positions, dtype=np.float32), np.array(rope.frequencies, np.float32)
    )
    table: Floats = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return table * np.float32(rope.magnitude)
