"""Random weights, for benchmarks and for planning: stored as the config says that real ones are."""

import math
import zlib
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvrelay.graph.floats import Array
from kvrelay.graph.ops import Weight
from kvrelay.graph.weights import Codec, Encoding
from kvrelay.models.loader.quantized import QuantizedMatrix, QuantizedRows, ReadRows
from kvrelay.models.loader.scheme import Scheme
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model

_POOL = 1 << 20
# For random codes: the bits kept, the zero point, and roughly the spread of their values.
_CODES = {
    Codec.INT8: (0xFF, 128, 74.0),
    Codec.INT4: (0x0F, 8, 4.6),
    Codec.FP8: (0xBF, 0, 0.6),
    Codec.NF4: (0x0F, 0, 0.5),
}


@cache
def _noise() -> tuple[Array, Array]:
    generator = np.random.default_rng(0)
    normal = generator.standard_normal(_POOL, np.float32)
    return normal, generator.integers(256, size=_POOL, dtype=np.uint8)


def _rows_of(pool: Array, weight: Weight, rows: Array) -> Array:
    """Each row is a window on the pool, and is the same whichever rank asks."""
    windows = sliding_window_view(pool, math.prod(weight.stored_shape[1:]))
    starts = (zlib.crc32(weight.name.encode()) + rows * 104_729) % len(windows)
    return np.asarray(windows[starts]).reshape(len(rows), *weight.stored_shape[1:])


@dataclass(frozen=True)
class _RandomCodes(QuantizedMatrix):
    weight: Weight
    encoding: Encoding
    reordered: bool

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        (mask, zero, spread), inputs = _CODES[self.encoding.codec], self.weight.stored_shape[1]
        scales = np.full((len(rows), self.encoding.groups(inputs)), inputs**-0.5 / spread)
        return QuantizedRows(
            _rows_of(_noise()[1], self.weight, rows)[:, columns] & mask, scales, zero
        )


class DummyWeights(WeightLoader):
    def __init__(self, model: Model, rounding: Scheme | None = None) -> None:
        super().__init__(model)
        self._scheme = rounding or model.scheme

    def stored(self, weight: Weight) -> QuantizedMatrix | ReadRows:
        inputs = weight.stored_shape[-1]

        def plain(rows: Array, columns: slice) -> Array:
            values = _rows_of(_noise()[0], weight, rows)
            if values.ndim == 1:
                return values / 10 + ("norm" in weight.name)
            return values[:, columns] / math.sqrt(inputs)

        if self._scheme and (rule := self._scheme.rule_for(weight.name)):
            return _RandomCodes(weight, rule.encoding(inputs), self._scheme.reordered)
        return plain

    def digest_share(self, part: int = 0, parts: int = 1) -> int:
        return 0 if part else zlib.crc32(repr(self._scheme).encode())
