"""The nodes that lead to a model's logits, in an order that they can run in."""

import math
from collections.abc import Iterator
from functools import cached_property
from graphlib import TopologicalSorter
from typing import assert_never, get_args

from kvrelay.graph import ops

_NODES = get_args(ops.Node)
_HOLDERS = (ops.Projection, ops.Norm, ops.Routing, ops.Expert)


class Graph:
    def __init__(self, logits: ops.Node) -> None:
        self._inputs: dict[ops.Node, tuple[ops.Node, ...]] = {}
        pending = [logits]
        while pending:
            if (node := pending.pop()) not in self._inputs:
                inputs = (value for value in vars(node).values() if isinstance(value, _NODES))
                self._inputs[node] = tuple(dict.fromkeys(inputs))
                pending += self._inputs[node]
        self.nodes = tuple(TopologicalSorter(self._inputs).static_order())
        self.weights = tuple(dict.fromkeys(w for node in self.nodes for w in weights_of(node)))
        self.widths: dict[ops.Node, int] = {}
        self.sampled: set[ops.Node] = set()  # the nodes that have only the wanted rows
        self._last_reader: dict[ops.Node, ops.Node] = {}
        for node in self.nodes:
            self.widths[node] = self._width(node)
            self._last_reader |= dict.fromkeys(self._inputs[node], node)
            if isinstance(node, ops.SampledRows) or self.sampled.intersection(self._inputs[node]):
                self.sampled.add(node)

    @property
    def tensors(self) -> list[ops.Weight]:
        """The checkpoint's tensors that the weights are taken from."""
        return [weight.whole for weight in {w.name: w for w in self.weights}.values()]

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)

    def spent_after(self, node: ops.Node) -> list[ops.Node]:
        """The inputs of this node that no later node reads."""
        return [x for x in self._inputs[node] if self._last_reader[x] is node]

    def _width(self, node: ops.Node) -> int:
        match node:
            case ops.Embed():
                return node.table.shape[1]
            case ops.Linear():
                return sum(part.weight.shape[0] for part in node.projections)
            case ops.SwiGlu():
                return node.gate.weight.shape[0]
            case ops.Attention():
                return node.heads * node.head_dim
            case ops.LatentAttention():
                return node.heads * node.value_dim
            case ops.DeltaNet():
                return node.key_heads * node.fan * node.value_dim
            case ops.AllGather():
                return sum(node.widths)
            case ops.RmsNorm() | ops.Gate() | ops.Experts() | ops.SampledRows() | ops.AllReduce():
                return self.widths[node.x]
            case _:
                assert_never(node)


def weights_of(node: ops.Node) -> Iterator[ops.Weight]:
    pending = list(vars(node).values())
    for value in pending:
        if isinstance(value, ops.Weight):
            yield value
        elif isinstance(value, _HOLDERS):
            pending += vars(value).values()
        elif isinstance(value, tuple):
            pending += value


def matrices_of(node: ops.Node) -> list[ops.Weight]:
    """The weights that a back end multiplies by as they are, and so may keep quantized."""
    match node:
        case ops.Linear():
            return [part.weight for part in node.projections]
        case ops.SwiGlu():
            return [node.gate.weight, node.up.weight]
        case ops.Experts():
            return [weight for e in node.experts for weight in (e.gate, e.up, e.down)]
    return []
