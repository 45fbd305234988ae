"""A model's graph: the nodes that lead to its outputs, in an order that they can run in."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from graphlib import TopologicalSorter

from kvrelay.graph import ops


class Graph:
    """Everything that must run to give `logits`, and any further `outputs` by name.

    Raises ValueError if the nodes do not fit together.
    """

    def __init__(self, logits: ops.Node, outputs: Mapping[str, ops.Node] | None = None) -> None:
        self.logits = logits
        self.outputs = {name: ops.Output(node, name) for name, node in (outputs or {}).items()}
        self._inputs_of = _find_inputs([*self.outputs.values(), logits])
        self.nodes = tuple(TopologicalSorter(self._inputs_of).static_order())
        self.inputs = _named_inputs(self.nodes)
        self.weights = _unique_weights(self.nodes)
        self.widths: dict[ops.Node, int] = {}
        self.sampled: set[ops.Node] = set()  # the nodes that have only the sampled tokens' rows
        self._readers: dict[ops.Node, list[ops.Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            self.widths[node] = node.output_width(self.widths)
            if self._has_sampled_rows(node):
                self.sampled.add(node)
            for source in self._inputs_of[node]:
                self._readers[source].append(node)

    @property
    def tensors(self) -> list[ops.Weight]:
        """The checkpoint's tensors that the weights are taken from."""
        by_name = {weight.name: weight for weight in self.weights}
        return [weight.whole for weight in by_name.values()]

    @cached_property
    def parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)

    @cached_property
    def ropes(self) -> frozenset[ops.Rope]:
        return frozenset(rope for node in self.nodes for rope in node.ropes)

    def readers(self, node: ops.Node) -> list[ops.Node]:
        """Returns the nodes that read this one, in the order in which they run."""
        return self._readers[node]

    def spent_after(self, node: ops.Node) -> list[ops.Node]:
        """Returns the inputs of this node whose memory is free once it has run."""
        return [
            source
            for source in self._inputs_of[node]
            if self._readers[source][-1] is node and source is not self.logits
        ]

    def _has_sampled_rows(self, node: ops.Node) -> bool:
        """Returns whether the node's result has only the sampled rows. Its inputs are known."""
        inputs_are_sampled = [source in self.sampled for source in self._inputs_of[node]]
        if not any(inputs_are_sampled):
            return node.selects_sampled_rows
        name = type(node).__name__
        if node.selects_sampled_rows or node.cache_spec is not None:
            raise ValueError(f"{name} needs a row for every token, but gets only the sampled rows.")
        if not all(inputs_are_sampled):
            raise ValueError(f"Some inputs of {name} have only the sampled rows, and some all.")
        return True


def _find_inputs(results: Iterable[ops.Node]) -> dict[ops.Node, tuple[ops.Node, ...]]:
    """Returns the distinct inputs of every node that the results depend on.

    The order of the walk settles the order of the nodes, and so which layer of a cache group each
    one is. Workers that exchange pages must agree on that.
    """
    inputs_of: dict[ops.Node, tuple[ops.Node, ...]] = {}
    pending = list(results)
    while pending:
        node = pending.pop()
        if node not in inputs_of:
            inputs_of[node] = tuple(dict.fromkeys(node.inputs))
            pending += inputs_of[node]
    return inputs_of


def _named_inputs(nodes: Iterable[ops.Node]) -> dict[str, ops.Input]:
    inputs: dict[str, ops.Input] = {}
    for node in nodes:
        if isinstance(node, ops.Input):
            if node.name in inputs:
                raise ValueError(f"The graph has two inputs that are named {node.name!r}.")
            inputs[node.name] = node
    return inputs


def _unique_weights(nodes: Iterable[ops.Node]) -> tuple[ops.Weight, ...]:
    """Returns each weight once, in the order of first use. Tied embeddings are used twice."""
    return tuple(dict.fromkeys(weight for node in nodes for weight in node.weights))
