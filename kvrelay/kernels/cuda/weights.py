"""Puts weights on the device, a row chunk at a time. Quantized weights stay quantized."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.floats import BFLOAT16, Array
from kvrelay.graph.weights import (
    DENSE,
    NF4_LEVELS,
    Codec,
    Encoding,
    Quantized,
    WeightSource,
    norm_weight,
)
from kvrelay.kernels.backend import Program, rope_table
from kvrelay.kernels.cuda import sizes
from kvrelay.kernels.cuda.device import Device

# Matrices of one encoding and input order, stored one below the other as if they were one matrix.
FusedMatrices = tuple[ops.Weight, ...]


def fuse_matrices(
    source: WeightSource, matrices: Sequence[ops.Weight]
) -> Iterator[tuple[range, FusedMatrices]]:
    """Yields each run of matrices that one matmul can serve, with its columns of the result."""

    def storage(weight: ops.Weight) -> Hashable:
        order = source.order(weight)
        return source.encoding(weight), None if order is None else order.tobytes()

    start = 0
    for _, run in itertools.groupby(matrices, storage):
        fused = tuple(run)
        end = start + sum(weight.shape[0] for weight in fused)
        yield range(start, end), fused
        start = end


@dataclass(frozen=True)
class StackedWeights:
    """Matrices of one shape and encoding: some of a layer's experts, or just one matrix."""

    encoding: Encoding
    inputs: int
    codes: Tensor  # [matrix, output, input or byte]; the values themselves, if they are dense
    scales: Tensor | None  # [matrix, group, output]
    zeros: Tensor | None  # [matrix, group, output]
    orders: Tensor | None  # [matrix, input]: the input that each column multiplies
    levels: Tensor | None  # [code]: NF4's values
    offloaded: bool  # whether the codes, scales and zeros are in host memory

    @property
    def outputs(self) -> int:
        return self.codes.shape[1]

    def copied_to(self, device: Device) -> "StackedWeights":
        """Returns a temporary copy of offloaded weights on the device."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(device.torch_device, non_blocking=True, copy=True)

        return replace(
            self,
            codes=copy(self.codes),
            scales=None if self.scales is None else copy(self.scales),
            zeros=None if self.zeros is None else copy(self.zeros),
            offloaded=False,
        )


class DeviceWeights:
    """Loads the weights that the layers ask for, and decides which of them are offloaded."""

    def __init__(self, program: Program, device: Device, offload_bytes: int = 0) -> None:
        self.source = program.source
        self.device = device
        self._max_positions = program.settings.max_positions
        self._embeddings: dict[ops.Weight, StackedWeights] = {}
        self._rope_tables: dict[ops.Rope, Tensor] = {}

        # Experts are offloaded first, because a step reads only some of them.
        expert_layers = [node for node in program.graph.nodes if isinstance(node, ops.Experts)]
        expert_bytes = sum(self._bytes_of(node.matrices) for node in expert_layers)
        self._expert_bytes_to_offload = offload_bytes
        self._linear_bytes_to_offload = offload_bytes - expert_bytes

    def floats(self, weight: ops.Weight, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.device.constant(self.source.floats(weight), dtype)

    def norm_weight(self, norm: ops.Norm, width: int) -> Tensor:
        return self.device.constant(norm_weight(self.source, norm, width))

    def rope_table(self, rope: ops.Rope) -> Tensor:
        """Returns [position, cos | sin, frequency]. Layers with equal RoPE share the table."""
        if rope not in self._rope_tables:
            self._rope_tables[rope] = self.device.constant(rope_table(rope, self._max_positions))
        return self._rope_tables[rope]

    def embedding(self, weight: ops.Weight) -> Tensor:
        """Loads an embedding table. An output head that is tied to it will share its memory."""
        self._embeddings[weight] = self._load([(weight,)], DENSE, offloaded=False)
        return self._embeddings[weight].codes[0]

    def linear(self, fused: FusedMatrices) -> StackedWeights:
        """Loads the matrices of one matmul, as a stack of one."""
        is_tied = len(fused) == 1 and fused[0] in self._embeddings
        if is_tied:
            return self._embeddings[fused[0]]
        offloaded = self._linear_bytes_to_offload > 0
        self._linear_bytes_to_offload -= self._bytes_of(fused)
        return self._load([fused], self.source.encoding(fused[0]), offloaded=offloaded)

    def experts(self, stack: Sequence[FusedMatrices]) -> StackedWeights:
        """Loads the matrices of several experts, which must be stored alike."""
        offloaded = self._expert_bytes_to_offload > 0
        self._expert_bytes_to_offload -= sum(self._bytes_of(fused) for fused in stack)
        return self._load(stack, self.source.encoding(stack[0][0]), offloaded=offloaded)

    def _bytes_of(self, matrices: Sequence[ops.Weight]) -> int:
        return sum(
            sizes.matrix_bytes(weight, self.source.encoding(weight), self.device.dtype_name)
            for weight in matrices
        )

    def _load(
        self, stack: Sequence[FusedMatrices], encoding: Encoding, *, offloaded: bool
    ) -> StackedWeights:
        stacked = self._allocate(stack, encoding, offloaded=offloaded)
        for matrix, fused in enumerate(stack):
            first_row = 0
            for weight in fused:
                for row_chunk in self.source.row_chunks(weight):
                    _write_rows(stacked, matrix, first_row, row_chunk)
                    first_row += len(row_chunk)
        return stacked

    def _allocate(
        self, stack: Sequence[FusedMatrices], encoding: Encoding, *, offloaded: bool
    ) -> StackedWeights:
        device = self.device
        codec = encoding.codec
        first_weight = stack[0][0]
        inputs = first_weight.shape[1]
        outputs = sum(weight.shape[0] for weight in stack[0])
        allocate = device.mapped if offloaded else device.empty

        scales = None
        zeros = None
        if codec is Codec.DENSE:
            dtype = getattr(torch, first_weight.dtype(device.dtype_name))
            codes = allocate(len(stack), outputs, inputs, dtype=dtype)
        else:
            row_bytes = sizes.code_bytes(codec, inputs)
            codes = allocate(len(stack), outputs, row_bytes, dtype=torch.uint8)
            scales_shape = (len(stack), encoding.groups(inputs), outputs)
            scale_dtype = getattr(torch, sizes.scale_dtype(codec, device.dtype_name))
            scales = allocate(*scales_shape, dtype=scale_dtype)
            if sizes.has_zeros(codec):
                zeros = allocate(*scales_shape, dtype=torch.uint8)
        return StackedWeights(
            encoding=encoding,
            inputs=inputs,
            codes=codes,
            scales=scales,
            zeros=zeros,
            orders=self._input_orders(stack),
            levels=device.constant(NF4_LEVELS) if codec is Codec.NF4 else None,
            offloaded=offloaded,
        )

    def _input_orders(self, stack: Sequence[FusedMatrices]) -> Tensor | None:
        """Loads each matrix's input order. Either all matrices of a stack have one, or none has."""
        orders = [self.source.order(fused[0]) for fused in stack]
        given = [order for order in orders if order is not None]
        return self.device.constant(np.stack(given), torch.int32) if given else None


def _write_rows(
    stacked: StackedWeights, matrix: int, first_row: int, row_chunk: Array | Quantized
) -> None:
    rows = slice(first_row, first_row + len(row_chunk))
    codes = stacked.codes[matrix, rows]
    if not isinstance(row_chunk, Quantized):
        codes.copy_(_as_tensor(row_chunk))
    elif stacked.scales is None:  # An embedding is kept dense, even if the checkpoint's is not.
        codes.copy_(_as_tensor(row_chunk.values()))
    else:
        codes.copy_(_as_tensor(_packed_codes(row_chunk)))
        stacked.scales[matrix, :, rows].copy_(_as_tensor(row_chunk.scales.T))
        if stacked.zeros is not None:
            stacked.zeros[matrix, :, rows].copy_(_as_tensor(row_chunk.zeros.T))


def _packed_codes(row_chunk: Quantized) -> Array:
    """Returns the codes as the matmul kernel reads them, with two 4-bit codes in a byte."""
    if row_chunk.encoding.codec.bits == 8:
        return row_chunk.codes
    rows, inputs = row_chunk.codes.shape
    codes = np.pad(row_chunk.codes, ((0, 0), (0, -inputs % sizes.NIBBLE_RUN)))
    runs = codes.reshape(rows, -1, 2, sizes.NIBBLE_RUN // 2)  # [row, run, half, input]
    packed: Array = runs[:, :, 0] | (runs[:, :, 1] << 4)
    return packed.reshape(rows, -1)


def _as_tensor(values: Array) -> Tensor:
    values = np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])
    if values.dtype == BFLOAT16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
