"""Weights as the native kernels read them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.backend import Program, allocate
from kvrelay.kernels.cpu.abi import PANEL
from kvrelay.kernels.ops import Projection, Weight


class PackedWeights:
    """Reads each tensor when it is first asked for, and gives out addresses that stay valid."""

    def __init__(self, program: Program) -> None:
        self._read = program.read
        self._dtype = program.dtype
        self._matrices: dict[tuple[Weight, ...], int] = {}
        self._kept: list[Tensor] = []
        # One arena, so that small matrices share huge pages. The part left over is never touched.
        padded = [(w.shape[0] + PANEL) * (w.shape[-1] + 1) for w in program.graph.weights]
        self._arena = allocate([sum(padded)], program.dtype)

    def keep(self, tensor: Tensor) -> int:
        self._kept.append(tensor)
        return tensor.data_ptr()

    def vector(self, weight: Weight | None) -> int | None:
        return None if weight is None else self.keep(self._float_vector(weight))

    def matrix(self, parts: Sequence[Weight], *, gated: bool = False) -> int:
        """Packs the parts' rows as [panel][32-bit word of inputs][output]."""
        key = tuple(parts)
        if key not in self._matrices:
            columns, total = _columns(parts, gated)
            per_word = 4 // self._dtype.itemsize
            padding = -parts[0].shape[1] % per_word
            size = total * (parts[0].shape[1] + padding)
            packed, self._arena = self._arena[:size], self._arena[size:]
            panels = packed.view(torch.int32).view(total // PANEL, -1, PANEL)
            for part, at in zip(parts, columns, strict=True):
                rows = self._read(part).to(self._dtype)
                words = (functional.pad(rows, (0, padding)) if padding else rows).view(torch.int32)
                panels[at // PANEL, :, at % PANEL] = words
            self._matrices[key] = self.keep(packed)
        return self._matrices[key]

    def bias(self, parts: Sequence[Projection], *, gated: bool = False) -> int | None:
        if all(part.bias is None for part in parts):
            return None
        columns, total = _columns([part.weight for part in parts], gated)
        packed = torch.zeros(total)
        for part, at in zip(parts, columns, strict=True):
            if part.bias is not None:
                packed[at] = self._float_vector(part.bias)
        return self.keep(packed)

    def _float_vector(self, weight: Weight) -> Tensor:
        return self._read(weight).to(self._dtype).to(torch.float32, copy=True)


def _columns(parts: Sequence[Weight], gated: bool) -> tuple[Sequence[Tensor], int]:
    """The packed column of each part's outputs, and the number of columns in whole panels."""
    sizes = [part.shape[0] for part in parts]
    columns: Sequence[Tensor]
    if gated:
        half = PANEL // 2
        outputs = torch.arange(sizes[0])
        gate = outputs // half * PANEL + outputs % half
        columns = [gate, gate + half]
    else:
        columns = torch.arange(sum(sizes)).split_with_sizes(sizes)
    return columns, (int(columns[-1][-1]) // PANEL + 1) * PANEL
