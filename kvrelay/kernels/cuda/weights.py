"""Puts weights on the device, a slab at a time, and quantized ones as they are."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.floats import BFLOAT16, Array
from kvrelay.graph.graph import matrices_of
from kvrelay.graph.weights import DENSE, NF4_LEVELS, Codec, Encoding, Quantized, norm_weight
from kvrelay.kernels.backend import Program, rope_table
from kvrelay.kernels.cuda import sizes
from kvrelay.kernels.cuda.device import Device

FusedMatrices = tuple[
    ops.Weight, ...
]  # matrices of one encoding and input order, one below the other


@dataclass(frozen=True)
class StackedWeights:
    """Matrices of one shape and encoding: some of a layer's experts, or just one."""

    encoding: Encoding
    inputs: int
    codes: Tensor  # [matrix, output, input or byte]
    scales: Tensor | None  # [matrix, group, output]
    zeros: Tensor | None  # likewise
    orders: Tensor | None  # [matrix, input]
    levels: Tensor | None  # of NF4
    offloaded: bool

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    def fetched(self, device: Device) -> "StackedWeights":
        """A passing copy on the device."""
        codes, scales, zeros = (
            None if part is None else part.to(device.where, non_blocking=True, copy=True)
            for part in (self.codes, self.scales, self.zeros)
        )
        assert codes is not None
        return replace(self, codes=codes, scales=scales, zeros=zeros, offloaded=False)


class WeightLoader:
    def __init__(self, program: Program, device: Device, offload_bytes: int = 0) -> None:
        self.source, self.device = program.source, device
        self._positions = program.settings.max_positions
        self._tables: dict[ops.Weight, StackedWeights] = {}
        self.rope = functools.cache(self._rope)
        # Experts leave the card first, because a step reads only some of them.
        experts = [node for node in program.graph.nodes if isinstance(node, ops.Experts)]
        expert_bytes = sum(self._size(w) for node in experts for w in matrices_of(node))
        self._to_offload = {True: offload_bytes, False: offload_bytes - expert_bytes}

    def floats(self, weight: ops.Weight, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.device.constant(self.source.floats(weight), dtype)

    def norm_weight(self, norm: ops.Norm, width: int) -> Tensor:
        return self.device.constant(norm_weight(self.source, norm, width))

    def table(self, weight: ops.Weight) -> Tensor:
        """An embedding. A head that is tied to it shares its memory."""
        self._tables[weight] = self._load([(weight,)], DENSE, offloaded=False)
        return self._tables[weight].codes[0]

    def stacked(self, stacks: Sequence[FusedMatrices], *, experts: bool) -> StackedWeights:
        first = stacks[0][0]
        if stacks == [(first,)] and first in self._tables:
            return self._tables[first]
        offloaded = self._to_offload[experts] > 0
        self._to_offload[experts] -= sum(self._size(w) for stack in stacks for w in stack)
        return self._load(stacks, self.source.encoding(first), offloaded)

    def _size(self, weight: ops.Weight) -> int:
        return sizes.matrix_bytes(weight, self.source.encoding(weight), self.device.dtype_name)

    def _rope(self, rope: ops.Rope) -> Tensor:
        return self.device.constant(rope_table(rope, self._positions))

    def _load(
        self, stacks: Sequence[FusedMatrices], encoding: Encoding, offloaded: bool
    ) -> StackedWeights:
        stacked = self._allocate(stacks, encoding, offloaded)
        for index, stack in enumerate(stacks):
            row = 0
            for row_chunk in (
                row_chunk for weight in stack for row_chunk in self.source.row_chunks(weight)
            ):
                rows, row = slice(row, row + len(row_chunk)), row + len(row_chunk)
                if not isinstance(row_chunk, Quantized):
                    stacked.codes[index, rows].copy_(_tensor(row_chunk))
                elif stacked.scales is None:
                    stacked.codes[index, rows].copy_(_tensor(row_chunk.values()))
                else:
                    stacked.codes[index, rows].copy_(_tensor(_packed(row_chunk)))
                    stacked.scales[index, :, rows].copy_(_tensor(row_chunk.scales.T))
                    if stacked.zeros is not None:
                        stacked.zeros[index, :, rows].copy_(_tensor(row_chunk.zeros.T))
        return stacked

    def _allocate(
        self, stacks: Sequence[FusedMatrices], encoding: Encoding, offloaded: bool
    ) -> StackedWeights:
        device, codec, count = self.device, encoding.codec, len(stacks)
        outputs, inputs = sum(weight.shape[0] for weight in stacks[0]), stacks[0][0].shape[1]
        new = device.mapped if offloaded else device.empty
        scales = zeros = None
        if codec is Codec.DENSE:
            dtype = getattr(torch, stacks[0][0].dtype(device.dtype_name))
            codes = new(count, outputs, inputs, dtype=dtype)
        else:
            codes = new(count, outputs, sizes.code_bytes(codec, inputs), dtype=torch.uint8)
            shape = (count, encoding.groups(inputs), outputs)
            scales = new(*shape, dtype=getattr(torch, sizes.scale_dtype(codec, device.dtype_name)))
            zeros = new(*shape, dtype=torch.uint8) if sizes.has_zeros(codec) else None
        listed = [o for stack in stacks if (o := self.source.order(stack[0])) is not None]
        orders = device.constant(np.stack(listed), torch.int32) if listed else None
        levels = device.constant(NF4_LEVELS) if codec is Codec.NF4 else None
        return StackedWeights(encoding, inputs, codes, scales, zeros, orders, levels, offloaded)


def _packed(row_chunk: Quantized) -> Array:
    if row_chunk.encoding.codec.bits == 8:
        return row_chunk.codes
    codes = np.pad(row_chunk.codes, ((0, 0), (0, -row_chunk.codes.shape[1] % sizes.NIBBLE_RUN)))
    halves = codes.reshape(len(codes), -1, 2, sizes.NIBBLE_RUN // 2)
    packed: Array = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(codes), -1)
    return packed


def _tensor(values: Array) -> Tensor:
    values = np.require(values, requirements=["C", "W", "A"])
    if values.dtype == BFLOAT16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
