"""The op interface. A model is a graph of these nodes, which every back end can run.

Nodes name their weights and hold no data. So a model can be checked against a checkpoint and
sized without torch, and a back end can record it once and replay it for every step.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import TypeAlias


@dataclass(frozen=True)
class Weight:
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Projection:
    weight: Weight  # [outputs, inputs]
    bias: Weight | None = None


@dataclass(frozen=True)
class Rope:
    """Rotates dimension i with dimension i + head_dim / 2, by position * frequencies[i]."""

    frequencies: tuple[float, ...]
    magnitude: float = 1.0


@dataclass(frozen=True, eq=False)
class Embed:
    table: Weight


@dataclass(frozen=True, eq=False)
class RmsNorm:
    x: Node
    gains: Weight
    eps: float


@dataclass(frozen=True, eq=False)
class Linear:
    """The projections of x side by side, plus the residual."""

    x: Node
    projections: tuple[Projection, ...]
    residual: Node | None = None


@dataclass(frozen=True, eq=False)
class SwiGlu:
    """silu(gate(x)) * up(x)"""

    x: Node
    gate: Projection
    up: Projection


@dataclass(frozen=True, eq=False)
class Attention:
    """Norms and rotates x = [queries | keys | values], caches the keys and values, and attends."""

    x: Node
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None = None  # how many keys a query sees, its own included
    q_norm: Weight | None = None
    k_norm: Weight | None = None
    eps: float = 0.0


@dataclass(frozen=True, eq=False)
class SampledRows:
    """Keeps only the rows that a token will be sampled from."""

    x: Node


Node: TypeAlias = Embed | RmsNorm | Linear | SwiGlu | Attention | SampledRows


def inputs_of(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Embed):
        return ()
    if isinstance(node, Linear) and node.residual is not None:
        return (node.x, node.residual)
    return (node.x,)


def weights_of(node: Node) -> Iterator[Weight]:
    pending = list(vars(node).values())
    for value in pending:
        if isinstance(value, Weight):
            yield value
        elif isinstance(value, Projection):
            pending += [value.weight, value.bias]
        elif isinstance(value, tuple):
            pending += value


class Graph:
    """The nodes that lead to a model's logits, in an order that they can run in."""

    def __init__(self, logits: Node) -> None:
        edges: dict[Node, tuple[Node, ...]] = {}
        pending = [logits]
        while pending:
            if (node := pending.pop()) not in edges:
                edges[node] = inputs_of(node)
                pending += edges[node]
        self.nodes = tuple(TopologicalSorter(edges).static_order())
        self.weights = tuple(dict.fromkeys(w for node in self.nodes for w in weights_of(node)))
        self._last_reader = {source: node for node in self.nodes for source in edges[node]}

    def spent_after(self, node: Node) -> list[Node]:
        """The inputs of this node that no later node reads."""
        return [x for x in dict.fromkeys(inputs_of(node)) if self._last_reader[x] is node]
