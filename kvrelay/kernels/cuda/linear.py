"""Projections side by side. Neighbours that are stored alike become one product."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.weights import Codec, WeightSource
from kvrelay.kernels.cuda.matmul import matmul
from kvrelay.kernels.cuda.weights import FusedMatrices, WeightLoader


def fuse_matrices(
    source: WeightSource, matrices: Sequence[ops.Weight]
) -> Iterator[tuple[range, FusedMatrices]]:
    """Runs of matrices that can be multiplied by at once, each with its columns of the result."""

    def storage(weight: ops.Weight) -> Hashable:
        order = source.order(weight)
        return source.encoding(weight), None if order is None else order.tobytes()

    end = 0
    for _, run in itertools.groupby(matrices, storage):
        stack = tuple(run)
        start, end = end, end + sum(weight.shape[0] for weight in stack)
        yield range(start, end), stack


class Linear:
    def __init__(self, projections: Sequence[ops.Projection], weights: WeightLoader) -> None:
        self._device, source = weights.device, weights.source
        self._column_ranges = [
            (slice(columns.start, columns.stop), weights.stacked([stack], experts=False))
            for columns, stack in fuse_matrices(source, [part.weight for part in projections])
        ]
        self._dtype = getattr(torch, projections[0].weight.dtype(self._device.dtype_name))
        self._bias = None
        if any(part.bias for part in projections):
            biases = [
                source.floats(part.bias) if part.bias else np.zeros(part.weight.shape[0])
                for part in projections
            ]
            self._bias = self._device.constant(np.concatenate(biases), self._dtype)

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Adds to `onto` in place, so that a residual costs no pass of its own."""
        device, width = self._device, self._column_ranges[-1][0].stop
        x = x.to(self._dtype)
        out = device.empty(len(x), width, dtype=self._dtype) if onto is None else onto
        for columns, stored in self._column_ranges:
            stacked = stored.fetched(device) if stored.offloaded else stored
            if (
                stacked.encoding.codec is Codec.DENSE
                and stacked.outputs == width
                and stacked.orders is None
            ):
                self._with_cublas(out, x, stacked.codes[0].T, add=onto is not None)
            else:
                bias = None if self._bias is None else self._bias[columns]
                matmul(device, out[:, columns], x, stacked, bias=bias, add=onto is not None)
        return out

    def _with_cublas(self, out: Tensor, x: Tensor, matrix: Tensor, *, add: bool) -> None:
        if add:
            out.addmm_(x, matrix)
            if self._bias is not None:
                out += self._bias
        elif self._bias is None:
            torch.mm(x, matrix, out=out)
        else:
            torch.addmm(self._bias, x, matrix, out=out)
