"""Interprets a graph node by node. Only weights and KV are narrower than float32."""

from collections.abc import Sequence

import torch

from kvrelay.graph import ops
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import NO_INPUTS, NamedRows, Program, Segment, check_inputs
from kvrelay.kernels.op_support import check_ops
from kvrelay.kernels.reference.handlers import HANDLERS
from kvrelay.kernels.reference.step import Caches, Step
from kvrelay.kernels.reference.weights import Weights


class ReferenceBackend:
    """The plainest way to run a graph. The other back ends are tested against it."""

    is_exact = False  # torch picks the order of a matmul's sums by its shape.
    separates_replies = False

    def __init__(self, program: Program) -> None:
        check_ops(program.graph, "reference")
        torch.set_num_threads(program.settings.threads)
        self._program = program
        self._weights = Weights(program)
        self.pools = program.host_pools()
        self._caches = Caches(program, self.pools)
        self._results: dict[ops.Node, torch.Tensor] = {}  # the last step's logits and outputs

    def forward(self, batch: Sequence[Segment], inputs: NamedRows = NO_INPUTS) -> Floats:
        graph = self._program.graph
        check_inputs(graph, inputs, num_tokens=sum(len(segment.tokens) for segment in batch))
        step = Step(batch, inputs, self._weights, self._caches, self._program.ranks)
        for node in graph.nodes:
            step.values[node] = HANDLERS[type(node)](node, step)
            for spent in graph.spent_after(node):
                del step.values[spent]
        self._results = step.values
        return self._results[graph.logits].numpy()

    def output(self, name: str) -> Floats:
        return self._results[self._program.graph.outputs[name]].numpy()
