"""Weights as torch tensors, and the two things that every layer does with them."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.kernels.backend import Program, rope_table


class Weights:
    """Matrices are dequantized and rounded to the program's dtype. All else is float32."""

    def __init__(self, program: Program) -> None:
        dtype = program.settings.dtype
        self._tensors = {
            weight: torch.from_numpy(program.source.floats(weight)).to(
                getattr(torch, weight.dtype(dtype)) if len(weight.shape) == 2 else torch.float32
            )
            for weight in program.graph.weights
        }
        ropes = {getattr(node, "rope", None) for node in program.layout.places}
        self._ropes = {
            rope: torch.from_numpy(rope_table(rope, program.settings.max_positions))
            for rope in ropes
            if rope
        }

    def __getitem__(self, weight: ops.Weight) -> Tensor:
        return self._tensors[weight]

    def project(self, x: Tensor, weight: ops.Weight, bias: ops.Weight | None = None) -> Tensor:
        y = functional.linear(x.to(self[weight].dtype), self[weight]).float()
        return y if bias is None else y + self[bias]

    def norm(self, x: Tensor, norm: ops.Norm | None) -> Tensor:
        if norm is None:
            return x
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
        return x if norm.weight is None else x * (self[norm.weight] + norm.offset)

    def rotate(self, x: Tensor, rope: ops.Rope | None, positions: Tensor) -> Tensor:
        """x is [token, head, dim]."""
        if rope is None:
            return x
        cos, sin = self._ropes[rope][positions, :, None].unbind(1)
        n = len(rope.frequencies)
        low, high, rest = x[..., :n], x[..., n : 2 * n], x[..., 2 * n :]
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
