"""Puts weights on the device. Quantized weights stay quantized.

The device unpacks a checkpoint's bytes itself. What only the host can make, such as dummy weights
or those of bitsandbytes, is copied a row chunk at a time.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.floats import BFLOAT16, Array
from kvrelay.graph.packing import PackedMatrix, PackedSource
from kvrelay.graph.weights import (
    DENSE,
    Encoding,
    Quantized,
    WeightSource,
    norm_weight,
)
from kvrelay.kernels.backend import Program, rope_table
from kvrelay.kernels.cuda import sizes
from kvrelay.kernels.cuda.device import Device
from kvrelay.kernels.cuda.stacked import (
    FusedMatrices,
    StackedWeights,
    allocate_stack,
    write_dense,
    write_quantized,
)
from kvrelay.kernels.cuda.unpacking import PlacedWeight, Unpacker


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


class DeviceWeights:
    """Loads the weights that the layers ask for, and decides which of them are offloaded."""

    def __init__(self, program: Program, device: Device, offload_bytes: int = 0) -> None:
        self.source = program.source
        self.device = device
        self._unpacker = None
        if isinstance(self.source, PackedSource):
            self._unpacker = Unpacker(device, self.source)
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
        stacked = allocate_stack(self.device, self.source, stack, encoding, offloaded=offloaded)
        packed_weights = []
        for matrix, fused in enumerate(stack):
            first_row = 0
            for weight in fused:
                if packed := self._packed(weight, encoding):
                    packed_weights.append(PlacedWeight(weight, packed, matrix, first_row))
                else:
                    self._load_row_chunks(stacked, weight, matrix, first_row)
                first_row += weight.shape[0]
        if self._unpacker:
            self._unpacker.load(stacked, packed_weights)
        return stacked

    def _packed(self, weight: ops.Weight, encoding: Encoding) -> PackedMatrix | None:
        """Returns where a weight lies, if the device can unpack it into this encoding."""
        if self._unpacker is None or self.source.encoding(weight) != encoding:
            return None
        return self._unpacker.source.packed(weight)

    def _load_row_chunks(
        self, stacked: StackedWeights, weight: ops.Weight, matrix: int, first_row: int
    ) -> None:
        for row_chunk in self.source.row_chunks(weight):
            self._write_rows(stacked, matrix, first_row, row_chunk)
            first_row += len(row_chunk)

    def _write_rows(
        self, stacked: StackedWeights, matrix: int, first_row: int, row_chunk: Array | Quantized
    ) -> None:
        def on_device(values: Array) -> Tensor:
            return _as_tensor(values)[None].to(self.device.torch_device)

        matrices = slice(matrix, matrix + 1)
        rows = slice(first_row, first_row + len(row_chunk))
        if not isinstance(row_chunk, Quantized):
            write_dense(stacked, matrices, rows, on_device(row_chunk))
        elif stacked.scales is None:  # An embedding is kept dense, even if the checkpoint's is not.
            write_dense(stacked, matrices, rows, on_device(row_chunk.values()))
        else:
            codes = on_device(row_chunk.codes)
            scales = on_device(row_chunk.scales)
            zeros = on_device(row_chunk.zeros)
            tensor_scales = scales.new_full((1,), row_chunk.tensor_scale)
            write_quantized(stacked, matrices, rows, codes, scales, zeros, tensor_scales)


def _as_tensor(values: Array) -> Tensor:
    values = np.require(values, requirements=["C_CONTIGUOUS", "WRITEABLE", "ALIGNED"])
    if values.dtype == BFLOAT16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
