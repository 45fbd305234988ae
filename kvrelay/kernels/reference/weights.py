"""A model's weights as torch tensors, and the projections, norms and rotations that use them."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.kernels.backend import Program, rope_table


class Weights:
    """Holds the matrices dequantized and rounded to the model's dtype, and the rest in float32."""

    def __init__(self, program: Program) -> None:
        self._tensors: dict[ops.Weight, Tensor] = {}
        for weight in program.graph.weights:
            is_matrix = len(weight.shape) == 2
            dtype = weight.dtype(program.settings.dtype) if is_matrix else "float32"
            values = torch.from_numpy(program.source.floats(weight))
            self._tensors[weight] = values.to(getattr(torch, dtype))
        self._rope_tables = {
            rope: torch.from_numpy(rope_table(rope, program.settings.max_positions))
            for rope in program.graph.ropes
        }

    def __getitem__(self, weight: ops.Weight) -> Tensor:
        return self._tensors[weight]

    def project(self, x: Tensor, weight: ops.Weight, bias: ops.Weight | None = None) -> Tensor:
        matrix = self[weight]
        result = functional.linear(x.to(matrix.dtype), matrix).float()
        return result if bias is None else result + self[bias]

    def norm(self, x: Tensor, norm: ops.Norm | None, mean_square: Tensor | None = None) -> Tensor:
        """Applies an RMS norm. `mean_square` is given if x is only a shard of what is normed."""
        if norm is None:
            return x
        if mean_square is None:
            mean_square = x.square().mean(-1, keepdim=True)
        x = x * torch.rsqrt(mean_square + norm.eps)
        return x if norm.weight is None else x * (self[norm.weight] + norm.offset)

    def rotate(self, x: Tensor, rope: ops.Rope | None, positions: Tensor) -> Tensor:
        """Applies the rotary embedding to x, which is [token, head, dim]."""
        if rope is None:
            return x
        cos, sin = self._rope_tables[rope][positions, :, None].unbind(1)
        half = len(rope.frequencies)
        low, high, unrotated = x.tensor_split([half, 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, unrotated], dim=-1)
