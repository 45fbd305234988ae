"""Packs weights as the native kernels read them. csrc/abi.h and csrc/codecs.h give the layouts."""

import math
from collections.abc import Iterable

import numpy as np

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import padded
from kvrelay.graph.floats import Array, to_bfloat16, widen
from kvrelay.graph.weights import (
    DENSE,
    FP4_CODECS,
    FP4_LEVELS,
    NF4_LEVELS,
    Codec,
    Encoding,
    Quantized,
    norm_weight,
)
from kvrelay.kernels.backend import Program
from kvrelay.kernels.cpu import abi, sizes
from kvrelay.kernels.cpu.abi import PANEL_OUTPUTS
from kvrelay.kernels.cpu.sizes import WORD_BITS, WORD_BYTES
from kvrelay.kernels.memory import allocate

# A group's header is its float32 scale, with the zero point in place of the lowest byte.
_SCALE_MASK = 0xFFFFFF00
_SCALE_ROUNDING = 0x80  # half of the last bit that the mask keeps
# For the FP4 codecs it is one byte of the float32 scale, as `Fp4` in csrc/codecs.h describes.
_FLOAT_MANTISSA_BITS = 23
_NVFP4_MANTISSA_BITS = 3
_NVFP4_EXPONENT_OFFSET = 112


class PackedWeights:
    """Reads each tensor when it is first asked for, and gives out addresses that stay valid."""

    def __init__(self, program: Program) -> None:
        self._source = program.source
        self._dtype = program.settings.dtype
        self._matrices: dict[ops.Weight, abi.Matrix] = {}
        self._kept: list[Array] = []
        # All matrices are cut from one allocation, so that the small ones share huge pages.
        arena_bytes = sizes.packed_bytes(program.graph, self._source.encoding, self._dtype)
        self._free_arena = allocate(arena_bytes)
        self.size_bytes = 0

    def keep(self, values: Array) -> int:
        """Returns the address of the values, in contiguous memory that lasts."""
        contiguous = np.ascontiguousarray(values)
        self._kept.append(contiguous)
        self.size_bytes += contiguous.nbytes
        return int(contiguous.ctypes.data)

    def vector(self, weight: ops.Weight | None) -> int | None:
        return None if weight is None else self.keep(self._source.floats(weight))

    def norm(self, norm: ops.Norm | None, width: int) -> abi.Norm:
        if norm is None:
            return abi.Norm()
        return abi.Norm(weight=self.keep(norm_weight(self._source, norm, width)), eps=norm.eps)

    def matrix(self, weight: ops.Weight, bias: ops.Weight | None = None) -> abi.Matrix:
        """Returns a structure that the caller may change. The packed values are shared."""
        if weight not in self._matrices:
            self._matrices[weight] = self._read_matrix(weight)
        matrix = abi.Matrix.from_buffer_copy(self._matrices[weight])
        if bias:
            padding = padded(matrix.outputs) - matrix.outputs
            matrix.bias = self.keep(np.pad(self._source.floats(bias), (0, padding)))
        return matrix

    def pack(
        self,
        shape: tuple[int, ...],
        row_chunks: Iterable[Array | Quantized],
        dtype: str,
        encoding: Encoding = DENSE,
    ) -> abi.Matrix:
        """Writes a matrix into the arena as [panel][word][output]."""
        outputs, inputs = shape
        group_size = sizes.packed_group_size(encoding, inputs)
        size_bytes = sizes.matrix_bytes(shape, encoding, dtype)
        memory = self._free_arena[:size_bytes]
        self._free_arena = self._free_arena[size_bytes:]

        free_panels = memory.reshape(math.ceil(outputs / PANEL_OUTPUTS), -1)
        tensor_scale = 1.0
        for chunk in row_chunks:
            num_panels = math.ceil(len(chunk) / PANEL_OUTPUTS)
            panels = free_panels[:num_panels]
            free_panels = free_panels[num_panels:]
            if isinstance(chunk, Quantized):
                _write_quantized(chunk, group_size, panels)
                tensor_scale = chunk.tensor_scale
            else:
                _write_rows(_dense_words(chunk, dtype), panels)
        levels = FP4_LEVELS if encoding.codec in FP4_CODECS else NF4_LEVELS
        return abi.Matrix(
            data=self.keep(memory),
            levels=levels.ctypes.data,
            outputs=outputs,
            inputs=inputs,
            codec=encoding.codec,
            group_size=group_size,
            tensor_scale=tensor_scale,
        )

    def _read_matrix(self, weight: ops.Weight) -> abi.Matrix:
        source = self._source
        dtype = weight.dtype(self._dtype)
        matrix = self.pack(weight.shape, source.row_chunks(weight), dtype, source.encoding(weight))
        input_order = source.order(weight)
        if input_order is not None:
            matrix.input_order = self.keep(input_order)
        return matrix


def _dense_words(rows: Array, dtype: str) -> Array:
    """Returns [row, word]. An odd number of bfloat16 inputs is padded with a zero."""
    rows = np.ascontiguousarray(to_bfloat16(rows) if dtype == "bfloat16" else widen(rows))
    row_bytes = rows.shape[1] * rows.itemsize
    if row_bytes % WORD_BYTES:
        rows = np.concatenate([rows, np.zeros((len(rows), 1), rows.dtype)], axis=1)
    return np.asarray(rows.view(np.uint32))


def _write_rows(rows: Array, panel_bytes: Array) -> None:
    """Writes [row, ..., item] into [panel, ..., byte], as [panel, ..., item, row in the panel]."""
    panels = panel_bytes.view(rows.dtype).reshape(*panel_bytes.shape[:-1], -1, PANEL_OUTPUTS)
    for index, panel in enumerate(panels):
        panel_rows = rows[index * PANEL_OUTPUTS : (index + 1) * PANEL_OUTPUTS]
        panel[..., : len(panel_rows)] = np.moveaxis(panel_rows, 0, -1)


def _write_quantized(chunk: Quantized, group_size: int, panel_bytes: Array) -> None:
    """Writes each group's headers, followed by its words of codes."""
    words = _code_words(chunk, group_size)
    num_rows, num_groups, _ = words.shape
    # A row's only scale is repeated.
    headers = np.broadcast_to(_headers(chunk), (num_rows, num_groups))
    if chunk.encoding.codec is Codec.NVFP4 and not chunk.scales.all():
        words *= chunk.scales[..., None] != 0  # Its headers cannot be zero, so the codes are.

    group_bytes = panel_bytes.reshape(len(panel_bytes), num_groups, -1)
    codes_start = PANEL_OUTPUTS * headers.itemsize
    _write_rows(headers[..., None], group_bytes[..., :codes_start])
    _write_rows(words, group_bytes[..., codes_start:])


def _headers(chunk: Quantized) -> Array:
    """Returns [row, group]."""
    scale_bits = np.ascontiguousarray(chunk.scales).view(np.uint32)
    if chunk.encoding.codec is Codec.MXFP4:
        return (scale_bits >> _FLOAT_MANTISSA_BITS).astype(np.uint8)
    if chunk.encoding.codec is Codec.NVFP4:
        offset_bits = scale_bits - (_NVFP4_EXPONENT_OFFSET << _FLOAT_MANTISSA_BITS)
        return (offset_bits >> (_FLOAT_MANTISSA_BITS - _NVFP4_MANTISSA_BITS)).astype(np.uint8)
    return ((scale_bits + _SCALE_ROUNDING) & _SCALE_MASK) | chunk.zeros


def _code_words(chunk: Quantized, group_size: int) -> Array:
    """Returns [row, group, word]."""
    num_rows, inputs = chunk.codes.shape
    bits = chunk.encoding.codec.bits
    codes: Array = np.pad(chunk.codes, [(0, 0), (0, -inputs % group_size)])

    # A word's low half holds its even inputs, and its high half the odd ones.
    pairs_per_word = WORD_BITS // bits // 2
    codes = codes.reshape(num_rows, -1, pairs_per_word, 2)  # [row, word, pair, even | odd]
    if bits == 4:
        codes = codes[:, :, 0::2] | (codes[:, :, 1::2] << 4)  # [row, word, byte, even | odd]
    word_bytes = [codes[:, :, byte, half] for half in (0, 1) for byte in (0, 1)]
    words = np.stack(word_bytes, axis=-1).view(np.uint32)
    return words.reshape(num_rows, -1, group_size * bits // WORD_BITS)
