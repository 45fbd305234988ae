"""Projections side by side. Neighbours that are stored alike become one matmul."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.floats import Array
from kvrelay.graph.weights import WeightSource
from kvrelay.kernels.cuda.matmul import matmul
from kvrelay.kernels.cuda.weights import DeviceWeights, fuse_matrices


class Linear:
    """Multiplies rows by some projections, and adds their biases."""

    def __init__(self, projections: Sequence[ops.Projection], loader: DeviceWeights) -> None:
        self._device = loader.device
        matrices = [projection.weight for projection in projections]
        self._width = sum(matrix.shape[0] for matrix in matrices)
        self._dtype = getattr(torch, matrices[0].dtype(self._device.dtype_name))
        # Each matmul has its columns of the result, and its weights.
        self._matmuls = [
            (slice(columns.start, columns.stop), loader.linear(fused))
            for columns, fused in fuse_matrices(loader.source, matrices)
        ]
        self._bias = None
        if any(projection.bias for projection in projections):
            biases = [_bias_or_zeros(loader.source, projection) for projection in projections]
            self._bias = self._device.constant(np.concatenate(biases), self._dtype)

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Projects x. It adds to `add_to` in place, so that a residual costs no pass of its own."""
        device = self._device
        x = x.to(self._dtype)
        accumulate = add_to is not None
        out = device.empty(len(x), self._width, dtype=self._dtype) if add_to is None else add_to
        for columns, stored in self._matmuls:
            weights = stored.copied_to(device) if stored.offloaded else stored
            bias = None if self._bias is None else self._bias[columns]
            matmul(device, out[:, columns], x, weights, bias=bias, accumulate=accumulate)
        return out


def _bias_or_zeros(source: WeightSource, projection: ops.Projection) -> Array:
    if projection.bias is None:
        return np.zeros(projection.weight.shape[0])
    return source.floats(projection.bias)
