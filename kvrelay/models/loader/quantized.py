"""One weight as it is stored, in terms that no longer depend on the format."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvrelay.graph.floats import FP8_MAX, Array, to_fp8, widen
from kvrelay.graph.weights import NF4_LEVELS, Codec, Encoding

ReadRows = Callable[[Array, slice], Array]  # by row numbers, and a run of columns


class QuantizedRows(NamedTuple):
    codes: Array  # for the columns that were asked for
    scales: Array  # [row, group], for every group of the whole row
    zeros: Array | int = 0


class QuantizedMatrix(ABC):
    """A quantized matrix."""

    encoding: Encoding
    reordered = False

    @abstractmethod
    def read(self, rows: Array, columns: slice) -> QuantizedRows: ...

    def groups_of_inputs(self) -> Array | None:
        """Each input's group, where groups need not be runs of neighbours."""
        return None


@dataclass(frozen=True)
class QuantizedOnLoad(QuantizedMatrix):
    """A plain matrix, rounded to the nearest codes as it is read. Scales come from whole rows, so
    that every parallel layout has the same weights.
    """

    plain: ReadRows
    encoding: Encoding

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        values, codec = widen(self.plain(rows, slice(None))), self.encoding.codec
        starts = np.arange(0, values.shape[1], self.encoding.group)
        largest = {Codec.INT8: 127.0, Codec.FP8: FP8_MAX, Codec.NF4: 1.0}[codec]
        scales = np.maximum.reduceat(np.abs(values), starts, axis=1) / np.float32(largest)
        divisors = np.where(scales > 0, scales, 1)
        if len(starts) > 1:
            divisors = divisors.repeat(self.encoding.group, axis=1)[:, : values.shape[1]][
                :, columns
            ]
        values = np.divide(values[:, columns], divisors, dtype=np.float32)
        if codec is Codec.INT8:
            return QuantizedRows((np.rint(values) + 128).astype(np.uint8), scales, 128)
        if codec is Codec.FP8:
            return QuantizedRows(to_fp8(values), scales)
        codes = np.zeros(values.shape, np.uint8)
        for middle in (NF4_LEVELS[1:] + NF4_LEVELS[:-1]) / 2:
            codes += values > middle
        return QuantizedRows(codes, scales)
