"""Random weights, for benchmarks and for planning, quantized as the config says real ones are."""

import hashlib
import math
import re
import zlib
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvrelay.graph.floats import Array
from kvrelay.graph.ops import Weight
from kvrelay.graph.weights import Codec, Encoding
from kvrelay.models.loader.canonical import scheme_text
from kvrelay.models.loader.quantized import QuantizedMatrix, QuantizedRows, ReadRows
from kvrelay.models.loader.scheme import Scheme
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model

# Drawing billions of numbers would take minutes, so every row is a window on one buffer of noise.
_NOISE_LENGTH = 1 << 20
_ROW_STRIDE = 104_729  # It is a prime, so that the windows of a matrix's rows seldom coincide.
_INPUT_SCALE = 1 / 32  # With it, FP8 holds inputs of up to 14 times the unit size.
# Vectors that multiply activations lie around 1. Biases, sinks and the rest lie around 0.
_FACTOR = re.compile(r"(norm\w*\.weight|scale|scalar)$")


class _Noise(NamedTuple):
    normal: Array
    codes: Array


class _CodeDistribution(NamedTuple):
    mask: int  # the bits of a random byte that are kept
    zero_point: int
    deviation: float  # roughly, of the values that the codes stand for


_CODE_DISTRIBUTIONS = {
    Codec.INT8: _CodeDistribution(mask=0xFF, zero_point=128, deviation=74.0),
    Codec.INT4: _CodeDistribution(mask=0x0F, zero_point=8, deviation=4.6),
    Codec.FP8: _CodeDistribution(mask=0xBF, zero_point=0, deviation=0.6),  # This mask avoids NaN.
    Codec.NF4: _CodeDistribution(mask=0x0F, zero_point=0, deviation=0.5),
    Codec.NVFP4: _CodeDistribution(mask=0x0F, zero_point=0, deviation=2.9),
    Codec.MXFP4: _CodeDistribution(mask=0x0F, zero_point=0, deviation=2.9),
}


class DummyWeights(WeightLoader):
    """The weights of --load-format dummy. They keep activations near unit size."""

    def __init__(self, model: Model, load_scheme: Scheme | None = None) -> None:
        super().__init__(model)
        self._scheme = load_scheme or self._scheme

    def stored(self, weight: Weight) -> QuantizedMatrix | ReadRows:
        inputs = weight.stored_shape[-1]

        def read_plain(rows: Array, columns: slice) -> Array:
            values = _random_rows(_noise().normal, weight, rows)
            if values.ndim == 1:
                mean = 1 if _FACTOR.search(weight.name) else 0
                return values / 10 + mean
            return values[:, columns] / math.sqrt(inputs)

        if self._scheme and (rule := self._scheme.rule_for(weight.name)):
            return _RandomCodes(weight, rule.encoding(inputs), self._scheme.reordered)
        return read_plain

    def input_scale(self, weight: Weight) -> float:
        return _INPUT_SCALE

    def digest_share(self, part: int = 0, parts: int = 1) -> int:
        if part > 0:
            return 0
        # NumPy does not promise the same numbers from a seed in its later releases.
        digest = hashlib.sha256(scheme_text(self._scheme).encode())
        for noise in _noise():
            digest.update(noise.data)
        return int.from_bytes(digest.digest()[:16])


@dataclass(frozen=True)
class _RandomCodes(QuantizedMatrix):
    weight: Weight
    encoding: Encoding
    reordered: bool

    @property
    def tensor_scale(self) -> float:  # type: ignore[override]
        # This leaves NVFP4's groups a scale of 1, which FP8 holds exactly.
        return self._scale if self.encoding.codec is Codec.NVFP4 else 1.0

    @property
    def _scale(self) -> float:
        inputs = self.weight.stored_shape[1]
        scale = 1 / math.sqrt(inputs) / _CODE_DISTRIBUTIONS[self.encoding.codec].deviation
        if self.encoding.codec is Codec.MXFP4:
            return math.ldexp(1, round(math.log2(scale)))
        return float(np.float32(scale))

    def read(self, rows: Array, columns: slice) -> QuantizedRows:
        distribution = _CODE_DISTRIBUTIONS[self.encoding.codec]
        groups = self.encoding.groups(self.weight.stored_shape[1])
        scales = np.full((len(rows), groups), self._scale / self.tensor_scale)
        codes = _random_rows(_noise().codes, self.weight, rows)[:, columns] & distribution.mask
        return QuantizedRows(codes, scales, distribution.zero_point)


@cache
def _noise() -> _Noise:
    generator = np.random.default_rng(0)
    return _Noise(
        normal=generator.standard_normal(_NOISE_LENGTH, np.float32),
        codes=generator.integers(256, size=_NOISE_LENGTH, dtype=np.uint8),
    )


def _random_rows(noise: Array, weight: Weight, rows: Array) -> Array:
    """Returns rows that depend only on the weight's name, so that all ranks agree on them."""
    row_shape = weight.stored_shape[1:]
    windows = sliding_window_view(noise, math.prod(row_shape))
    starts = (zlib.crc32(weight.name.encode()) + rows * _ROW_STRIDE) % len(windows)
    return np.asarray(windows[starts]).reshape(len(rows), *row_shape)
