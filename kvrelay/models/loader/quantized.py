"""A quantized matrix in terms that do not depend on the format, and quantizing while loading."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvrelay.graph.floats import FP8_MAX, Array, to_fp8, widen
from kvrelay.graph.packing import PackedMatrix
from kvrelay.graph.weights import NF4_LEVELS, Codec, Encoding

# Reads a plain tensor, given the numbers of some rows and a range of columns.
ReadRows = Callable[[Array, slice], Array]

INT8_MAX = 127
INT8_ZERO_POINT = 128  # Codes are unsigned, so this one stands for a signed 0.
_LARGEST_LEVELS = {Codec.INT8: INT8_MAX, Codec.FP8: FP8_MAX, Codec.NF4: 1.0}


class QuantizedRows(NamedTuple):
    codes: Array  # [row, column], one a byte, for the columns that were asked for
    scales: Array  # [row, group], for every group of the whole row
    zero_points: Array | int = 0  # like the scales, or one for all


class QuantizedMatrix(ABC):
    """A matrix whose rows are read as codes, with a scale for each group of inputs."""

    encoding: Encoding
    reordered = False  # Whether the config allows groups whose inputs are not neighbours.
    tensor_scale = 1.0  # a factor on all the scales, which only NVFP4 has

    @abstractmethod
    def read(self, rows: Array, columns: slice) -> QuantizedRows: ...

    def group_index(self) -> Array | None:
        """Returns each input's group, if the format stores that. GPTQ calls it g_idx."""
        return None

    def packed(self) -> PackedMatrix | None:
        """Returns where its codes, scales and zero points lie, if files hold them as tables."""
        return None


class SomeRows(QuantizedMatrix):
    """Evenly spaced rows of another matrix, as an expert's up_proj is of its gate_up_proj."""

    def __init__(self, whole: QuantizedMatrix, rows: range) -> None:
        self._whole = whole
        self._rows = rows
        self.encoding = whole.encoding
        self.reordered = whole.reordered

    @property
    def tensor_scale(self) -> float:  # type: ignore[override]
        return self._whole.tensor_scale

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        return self._whole.read(self._rows.start + rows * self._rows.step, columns)

    def group_index(self) -> Array | None:
        return self._whole.group_index()

    def packed(self) -> PackedMatrix | None:
        packed = self._whole.packed()
        return packed.of_rows(self._rows) if packed else None


@dataclass(frozen=True)
class QuantizedOnLoad(QuantizedMatrix):
    """A plain matrix that is rounded to the nearest codes as it is read.

    Scales come from whole rows, so that every tensor-parallel size has the same weights.
    """

    read_plain: ReadRows
    encoding: Encoding

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        codec = self.encoding.codec
        values = widen(self.read_plain(rows, slice(None)))
        inputs = values.shape[1]
        group_starts = np.arange(0, inputs, self.encoding.group)
        group_maxima = np.maximum.reduceat(np.abs(values), group_starts, axis=1)
        scales = group_maxima / np.float32(_LARGEST_LEVELS[codec])

        divisors = np.where(scales > 0, scales, 1)
        if len(group_starts) > 1:  # A single group's divisor is broadcast instead.
            by_input = divisors.repeat(self.encoding.group, axis=1)[:, :inputs]
            divisors = by_input[:, columns]
        scaled = np.divide(values[:, columns], divisors, dtype=np.float32)

        if codec is Codec.INT8:
            codes = (np.rint(scaled) + INT8_ZERO_POINT).astype(np.uint8)
            return QuantizedRows(codes, scales, INT8_ZERO_POINT)
        if codec is Codec.FP8:
            return QuantizedRows(to_fp8(scaled), scales)
        return QuantizedRows(_to_nf4(scaled), scales)


def _to_nf4(values: Array) -> Array:
    """Returns the nearest level's code, which is the number of midpoints below the value."""
    codes = np.zeros(values.shape, np.uint8)
    for midpoint in (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2:
        codes += values > midpoint
    return codes
