"""A model's dense matmuls beside plain cuBLAS, which is free to sum in any order."""

import torch

from kvrelay.graph import ops
from kvrelay.kernels.backend import Program
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.lone_layer import LoneLayer, StepSizes
from kvrelay.kernels.cuda.probe import VOCABULARY, Probe, RepeatedWeights, random_input
from kvrelay.kernels.cuda.tile_trials import Step

Shape = tuple[int, int]  # outputs, inputs


class DenseMatmuls:
    """Times each shape of matmul alone, with a cold L2 cache and with the device's tuned tiles."""

    def __init__(self, program: Program, device: Device, repeats: int) -> None:
        self._device = device
        self._repeats = repeats
        self._graph = program.graph
        self._shapes: dict[ops.Node, Shape] = {
            node: (sum(matrix.shape[0] for matrix in node.matrices), self._graph.widths[node.x])
            for node in self._graph.nodes
            if isinstance(node, ops.Linear | ops.SwiGlu)
        }

    def seconds(self, *, rows: int, sampled_rows: int) -> tuple[float, float]:
        """Returns what all the matmuls of a step take with our kernel, and with cuBLAS."""
        matmuls = [
            (shape, sampled_rows if node in self._graph.sampled else rows)
            for node, shape in self._shapes.items()
        ]
        ours_s = 0.0
        cublas_s = 0.0
        for matmul in set(matmuls):
            ours_s += matmuls.count(matmul) * self._time_ours(*matmul)
            cublas_s += matmuls.count(matmul) * self._time_cublas(*matmul)
        return ours_s, cublas_s

    def _time_ours(self, shape: Shape, rows: int) -> float:
        node = ops.Linear(random_input("x", shape[1]), (ops.Projection(ops.Weight("w", shape)),))
        sizes = StepSizes(max_rows=rows, max_sequences=1)
        layer = LoneLayer(Probe(node, RepeatedWeights()), self._device, sizes)
        tokens = [row % VOCABULARY for row in range(rows)]
        step = Step(layer, f"{rows} rows", [layer.segment(0, tokens, pages=(), is_reply=False)])
        ((kind, candidates),) = step.offers().items()
        tile = self._device.tile(kind, candidates)
        return min(step.seconds(kind, tile) for _ in range(self._repeats))

    def _time_cublas(self, shape: Shape, rows: int) -> float:
        device = self._device
        outputs, inputs = shape
        matrix = device.empty(outputs, inputs).normal_(std=inputs**-0.5)
        x = device.empty(rows, inputs).normal_()
        out = torch.mm(x, matrix.T)

        def seconds() -> float:
            stop_timer = device.start_timer()
            torch.mm(x, matrix.T, out=out)
            return stop_timer()

        return min(seconds() for _ in range(self._repeats))
