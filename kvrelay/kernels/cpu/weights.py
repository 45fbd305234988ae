"""Weights as the native kernels read them. csrc/abi.h and csrc/codecs.h give the layouts."""

from collections.abc import Iterable

import numpy as np

from kvrelay.graph import ops
from kvrelay.graph.floats import Array, to_bfloat16, widen
from kvrelay.graph.weights import DENSE, NF4_LEVELS, Encoding, Quantized, norm_weight
from kvrelay.kernels.backend import Program
from kvrelay.kernels.cpu import abi
from kvrelay.kernels.cpu.abi import PANEL
from kvrelay.kernels.cpu.sizes import matrix_bytes, packed_bytes, packed_group
from kvrelay.kernels.memory import allocate


class PackedWeights:
    """Reads each tensor when it is first asked for, and gives out addresses that stay valid."""

    def __init__(self, program: Program) -> None:
        self._source, self._dtype = program.source, program.settings.dtype
        self._matrices: dict[ops.Weight, abi.Matrix] = {}
        self._kept: list[Array] = []
        # One arena, so that small matrices share huge pages.
        self._arena = allocate(packed_bytes(program.graph, self._source.encoding, self._dtype))
        self.size_bytes = 0

    def keep(self, values: Array) -> int:
        self._kept.append(np.ascontiguousarray(values))
        self.size_bytes += values.nbytes
        return int(self._kept[-1].ctypes.data)

    def vector(self, weight: ops.Weight | None) -> int | None:
        return None if weight is None else self.keep(self._source.floats(weight))

    def norm(self, norm: ops.Norm | None, width: int) -> abi.Norm:
        if norm is None:
            return abi.Norm()
        return abi.Norm(self.keep(norm_weight(self._source, norm, width)), norm.eps)

    def matrix(self, weight: ops.Weight, bias: ops.Weight | None = None) -> abi.Matrix:
        if weight not in self._matrices:
            source = self._source
            dtype = weight.dtype(self._dtype)
            matrix = self.pack(
                weight.shape, source.row_chunks(weight), dtype, source.encoding(weight)
            )
            if (order := source.order(weight)) is not None:
                matrix.order = self.keep(order)
            self._matrices[weight] = matrix
        matrix = abi.Matrix.from_buffer_copy(self._matrices[weight])
        if bias:
            matrix.bias = self.keep(np.pad(self._source.floats(bias), (0, -matrix.outputs % 16)))
        return matrix

    def pack(
        self,
        shape: tuple[int, ...],
        row_chunks: Iterable[Array | Quantized],
        dtype: str,
        encoding: Encoding = DENSE,
    ) -> abi.Matrix:
        size_bytes, (outputs, inputs) = matrix_bytes(shape, encoding, dtype), shape
        packed, self._arena = self._arena[:size_bytes], self._arena[size_bytes:]
        panels = packed.view(np.uint32).reshape(-(-outputs // PANEL), -1, PANEL)
        group, panel = packed_group(encoding, inputs), 0
        for row_chunk in row_chunks:
            words = (
                _quantized(row_chunk, group)
                if isinstance(row_chunk, Quantized)
                else _dense(row_chunk, dtype)
            )
            for rows in np.split(words, range(PANEL, len(words), PANEL)):
                panels[panel, :, : len(rows)] = rows.T
                panel += 1
        self._kept.append(packed)
        self.size_bytes += size_bytes
        levels = NF4_LEVELS.ctypes.data
        return abi.Matrix(
            packed.ctypes.data, None, None, levels, outputs, inputs, encoding.codec, group
        )


def _dense(rows: Array, dtype: str) -> Array:
    rows = np.ascontiguousarray(to_bfloat16(rows) if dtype == "bfloat16" else widen(rows))
    if rows.shape[1] * rows.itemsize % 4:
        rows = np.concatenate([rows, np.zeros((len(rows), 1), rows.dtype)], axis=1)
    return np.asarray(rows.view(np.uint32))


def _quantized(row_chunk: Quantized, group: int) -> Array:
    (rows, inputs), bits = row_chunk.codes.shape, row_chunk.encoding.codec.bits
    codes: Array = np.pad(row_chunk.codes, [(0, 0), (0, -inputs % group)])
    codes = codes.reshape(rows, -1, 16 // bits, 2)
    if bits == 4:
        codes = codes[:, :, 0::2] | codes[:, :, 1::2] << 4
    evens_then_odds = np.stack([codes[:, :, i, j] for j in (0, 1) for i in (0, 1)], axis=-1)
    words = evens_then_odds.view(np.uint32).reshape(rows, -1, group * bits // 32)
    headers = (
        np.ascontiguousarray(row_chunk.scales).view(np.uint32) + 0x80
    ) & 0xFFFFFF00 | row_chunk.zeros
    headers = np.broadcast_to(headers, words.shape[:2])
    return np.concatenate([headers[..., None], words], axis=2).reshape(rows, -1)
