"""The interface of a back end: what it is given, and what it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Protocol

import numpy as np

from kvrelay.graph.cache_specs import CacheLayout, page_bytes
from kvrelay.graph.floats import Floats
from kvrelay.graph.graph import Graph
from kvrelay.graph.ops import Attention, Indexer, LatentAttention, Rope
from kvrelay.graph.weights import WeightSource
from kvrelay.kernels.memory import Pool, host_pool

NamedRows = Mapping[str, Floats]
NO_INPUTS: NamedRows = MappingProxyType({})


class Ranks(Protocol):
    """The processes that share a model. Each one makes the same calls in the same order."""

    size: int

    def all_reduce(self, rows: Any) -> None:
        """Replaces a tensor or an array in host memory with the sum of every rank's."""

    def stack(self, values: Any) -> Any:
        """Returns every rank's flat tensor, as [rank, value]."""

    def all_to_all(self, shares: Any) -> Any:
        """Sends each rank its row of [rank, value], and returns the row that each has sent."""

    def broadcast(self, values: Any) -> None:
        """Replaces a tensor with rank 0's."""

    def all_gather(self, rows: Any, widths: Sequence[int]) -> Any:
        """Returns a tensor of every rank's rows side by side."""


@dataclass(frozen=True)
class Settings:
    """The number formats and the sizes that a back end is opened with."""

    dtype: str  # of the weights that are not quantized
    kv_dtype: str
    pages: tuple[int, ...]  # in each group's pool, not counting the null page
    max_positions: int
    max_tokens: int  # in a step
    threads: int
    shared_pools: bool = False  # whether other processes on this host can map the pools


@dataclass(frozen=True)
class Program:
    """A model, its weights, and the sizes that it must run at."""

    graph: Graph
    layout: CacheLayout
    source: WeightSource
    settings: Settings
    ranks: Ranks | None = None  # set if the graph has collective ops

    def kv_scales(self, node: Attention | LatentAttention | Indexer) -> Floats | None:
        """Returns what keys and values are divided by as they enter an FP8 cache.

        The shape is [KV head, key | value]. Any other cache has no scales, and gives None.
        """
        if self.settings.kv_dtype != "fp8":
            return None
        if isinstance(node, Indexer) or node.kv_scales is None:
            return np.ones((node.cache_spec.heads, 2), np.float32)
        scales = self.source.kv_scales(node.kv_scales)
        if isinstance(node, LatentAttention):
            # A latent is both key and value. It takes the keys' scale, as in vLLM.
            return scales[:, [0, 0]]
        return scales

    def host_pools(self) -> list[Pool]:
        """Allocates a pool in host memory for each cache group."""
        settings = self.settings
        return [
            host_pool(page_bytes(group, settings.kv_dtype), pages + 1, shared=settings.shared_pools)
            for group, pages in zip(self.layout.groups, settings.pages, strict=True)
        ]


class Segment(Protocol):
    """One sequence's share of a step: some consecutive new tokens."""

    @property
    def start(self) -> int:
        """The position of the first of the tokens."""

    @property
    def tokens(self) -> Sequence[int]: ...

    @property
    def tables(self) -> Sequence[Sequence[int]]:
        """The sequence's page table in each cache group.

        A KV group's table has the pages in order, with the null page in place of any that the
        window has left behind. A state group's table has two pages: the one to read, which is
        ignored if `start` is 0, and the one to write.
        """

    @property
    def wanted_rows(self) -> int:
        """How many of the last tokens are sampled, which means that their logits are wanted."""

    @property
    def is_reply(self) -> bool:
        """Whether the tokens belong to the reply, which on a GPU decides their arithmetic."""


class Backend(Protocol):
    """Runs a program's graph, one step at a time."""

    pools: list[Pool]  # one for each cache group
    is_exact: bool  # whether a token's bits are the same in any batch, and under any chunking
    separates_replies: bool  # whether a reply's tokens have another arithmetic than a prompt's

    def forward(self, batch: Sequence[Segment]) -> Floats:
        """Caches the batch's KV, and returns a row of logits for each sampled token.

        The rows are valid until the next call.
        """


class BackendWithNamedRows(Backend, Protocol):
    """A back end that runs `ops.Input` and `ops.Output`."""

    def forward(self, batch: Sequence[Segment], inputs: NamedRows = NO_INPUTS) -> Floats:
        """Runs a step. `inputs` has a row for each of the batch's tokens under each name."""

    def output(self, name: str) -> Floats:
        """Returns the last step's rows of a named output. They are valid until the next step."""


def check_inputs(graph: Graph, inputs: NamedRows, num_tokens: int) -> None:
    """Raises ValueError unless these are exactly the graph's named inputs, in the right shapes."""
    if inputs.keys() != graph.inputs.keys():
        raise ValueError(f"the graph's inputs are {sorted(graph.inputs)}, not {sorted(inputs)}")
    for name, rows in inputs.items():
        expected = (num_tokens, graph.inputs[name].width)
        if rows.shape != expected:
            raise ValueError(f"the input {name!r} has the shape {rows.shape}, not {expected}")


def rope_table(rope: Rope, positions: int) -> Floats:
    """Returns [position, cos | sin, frequency]. Angles are rounded to float32, as in training.

    The functions are computed in float64 and then rounded, so that every host gets the same table.
    The last bit of NumPy's float32 functions depends on its release and on the processor.
    """
    frequencies = np.array(rope.frequencies, np.float32)
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies)
    table = np.empty((positions, 2, len(frequencies)), np.float32)
    np.cos(angles, dtype=np.float64, out=table[:, 0])
    np.sin(angles, dtype=np.float64, out=table[:, 1])
    table *= np.float32(rope.magnitude)
    return table
