"""Piecewise CUDA graphs, for the steps that have prompt tokens.

What attention launches depends on a step's sequences, so it cannot be captured. What the layers
between two attentions launch depends only on the number of rows. Each such run of layers is a
piece, which is captured for a few numbers of rows. A step is padded to the next of those.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.graph import Graph
from kvrelay.kernels.cuda.batch import DeviceBatch
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.layers import Results

# This launches some nodes' layers in order. It reads the results so far, and adds to them.
RunNodes = Callable[[Sequence[ops.Node], DeviceBatch, Results], None]


@dataclass(frozen=True)
class _Stage:
    """Nodes that run one after the other, and are either all captured or all launched eagerly."""

    nodes: tuple[ops.Node, ...]
    is_captured: bool
    inputs: tuple[ops.Node, ...]  # These come from earlier stages.
    outputs: tuple[ops.Node, ...]  # Later stages read these.


class PiecewiseGraphs:
    """Stages hand their results on in buffers at fixed addresses, which all sizes share."""

    def __init__(
        self,
        graph: Graph,
        device: Device,
        run_nodes: RunNodes,
        dtypes: Mapping[ops.Node, torch.dtype],
        max_rows: int,
    ) -> None:
        """`dtypes` has the type of each node's result."""
        self._graph = graph
        self._device = device
        self._run_nodes = run_nodes
        self._stages = _stages(graph)
        self._buffers = self._allocate_buffers(dtypes, max_rows)
        self._replays: dict[int, dict[int, Callable[[], Tensor]]] = {}  # by size, then by stage

    def size_for(self, num_rows: int) -> int | None:
        """Returns the smallest captured size that has room for a step, if any has."""
        return min((size for size in self._replays if size >= num_rows), default=None)

    def capture(self, batch: DeviceBatch) -> None:
        """Captures every piece for steps of as many rows as this one has."""
        self._replays[len(batch.tokens)] = {
            index: self._device.capture(functools.partial(self._run_piece, stage, batch))
            for index, stage in enumerate(self._stages)
            if stage.is_captured
        }

    def run(self, batch: DeviceBatch, size: int, on_stage: Callable[[], object] | None) -> Tensor:
        """Launches a step that is not padded, and returns its logits.

        The pieces also compute the rows up to `size`, from whatever earlier steps left there. No
        row's result depends on another row, and only eager layers write to the cache.
        """
        num_rows = len(batch.tokens)
        replays = self._replays[size]
        results: Results = {}
        for index, stage in enumerate(self._stages):
            if stage.is_captured:
                replays[index]()
                continue
            for node in stage.inputs:
                if node in self._buffers:
                    results[node] = self._buffers[node][:num_rows]
            self._run_nodes(stage.nodes, batch, results)
            for node in stage.outputs:
                if node in self._buffers:
                    self._buffers[node][:num_rows].copy_(results.pop(node))
            if on_stage:
                on_stage()
        logits = self._graph.logits
        return self._buffers[logits][:num_rows] if logits in self._buffers else results[logits]

    def _run_piece(self, stage: _Stage, batch: DeviceBatch) -> Tensor:
        size = len(batch.tokens)
        results = {node: self._buffers[node][:size] for node in stage.inputs}
        self._run_nodes(stage.nodes, batch, results)
        for node in stage.outputs:
            self._buffers[node][:size].copy_(results[node])
        return self._buffers[stage.outputs[-1]]

    def _allocate_buffers(
        self, dtypes: Mapping[ops.Node, torch.dtype], max_rows: int
    ) -> dict[ops.Node, Tensor]:
        """Gives a buffer to each result that leaves its stage, until its last reader has run."""
        last_reader = {node: stage for stage in self._stages for node in stage.inputs}
        buffers: dict[ops.Node, Tensor] = {}
        unused: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        for stage in self._stages:
            for node in stage.outputs:
                if node in self._graph.sampled:
                    continue  # Only eager stages read it.
                width = self._graph.widths[node]
                if spare := unused[width, dtypes[node]]:
                    buffers[node] = spare.pop()
                else:
                    buffers[node] = self._device.zeros(max_rows, width, dtype=dtypes[node])
            for node in stage.inputs:
                is_spent = last_reader[node] is stage and node is not self._graph.logits
                if is_spent and node in buffers:
                    unused[self._graph.widths[node], dtypes[node]].append(buffers[node])
        return buffers


def _stages(graph: Graph) -> list[_Stage]:
    def can_be_captured(node: ops.Node) -> bool:
        return node.cache_spec is None and node not in graph.sampled

    stages = []
    for is_captured, run in itertools.groupby(graph.nodes, can_be_captured):
        nodes = tuple(run)
        inside = set(nodes)
        inputs = (source for node in nodes for source in node.inputs if source not in inside)
        outputs = (
            node
            for node in nodes
            if node is graph.logits or not inside.issuperset(graph.readers(node))
        )
        stages.append(_Stage(nodes, is_captured, tuple(dict.fromkeys(inputs)), tuple(outputs)))
    return stages
