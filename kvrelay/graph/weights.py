"""Weights as a back end gets them, whatever format the checkpoint is in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import numpy as np
import numpy.typing as npt

from kvrelay.graph.floats import FP8_LEVELS, Array, Floats
from kvrelay.graph.ops import KvScales, Norm, Weight

# A quantization group has a multiple of this many inputs, unless it is the whole row.
GROUP_UNIT = 8
# Each row chunk but a matrix's last has a multiple of this many rows.
ROW_CHUNK_UNIT = 64

# The quantiles of NormalFloat4 (Dettmers et al., "QLoRA", 2023).
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
# The values of E2M1, the 4-bit float of NVFP4 and MXFP4. The highest bit of a code is its sign.
_FP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
FP4_LEVELS = np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES])


class Codec(IntEnum):
    """What a stored code stands for, before it is multiplied by its scale."""

    DENSE = 0  # not quantized
    INT8 = 1  # code - zero point, both unsigned
    INT4 = 2  # code - zero point, both unsigned
    FP8 = 3  # FP8_LEVELS[code]
    NF4 = 4  # NF4_LEVELS[code]
    # A back end can keep each scale of these two in one byte.
    NVFP4 = 5  # FP4_LEVELS[code]. Each scale is an FP8 value, and there is a `tensor_scale` too.
    MXFP4 = 6  # FP4_LEVELS[code]. Each scale is a power of two (E8M0).

    @property
    def bits(self) -> int:
        return 4 if self in (Codec.INT4, Codec.NF4, *FP4_CODECS) else 8


FP4_CODECS = (Codec.NVFP4, Codec.MXFP4)
_LEVELS = {
    Codec.FP8: FP8_LEVELS,
    Codec.NF4: NF4_LEVELS,
    Codec.NVFP4: FP4_LEVELS,
    Codec.MXFP4: FP4_LEVELS,
}
_INTEGER_LEVELS = np.arange(256, dtype=np.float32)


class InputScaling(IntEnum):
    """How a W8A8 checkpoint scales an FP8 matrix's inputs before it rounds them to FP8.

    A back end that does not multiply in FP8 ignores this, and keeps the inputs as they are.
    """

    NONE = 0  # The inputs are not quantized.
    STATIC = 1  # one calibrated scale for the matrix, which `WeightSource.input_scale` gives
    PER_TOKEN = 2  # from the largest magnitude of each token's inputs
    PER_GROUP = 3  # from the largest magnitude of each `Encoding.group` inputs of a token


@dataclass(frozen=True)
class Encoding:
    """How a matrix is quantized, if it is."""

    codec: Codec = Codec.DENSE
    group: int = 0  # how many neighbouring inputs share a scale; the last group may be short
    reordered: bool = False  # whether the source may give an order for the inputs (act-order)
    input_scaling: InputScaling = InputScaling.NONE  # always NONE, unless the codec is FP8

    def groups(self, inputs: int) -> int:
        """Returns how many groups a row of this many inputs has."""
        return math.ceil(inputs / self.group)


DENSE = Encoding()


@dataclass(frozen=True)
class Quantized:
    """Some rows of a quantized matrix."""

    encoding: Encoding
    codes: npt.NDArray[np.uint8]  # [row, input], with a byte for each code of any size
    scales: Floats  # [row, group]
    zeros: npt.NDArray[np.uint8]  # [row, group]; the zero points, which only integers have
    tensor_scale: float = 1.0  # NVFP4's second factor, which all the rows of a matrix share

    def __len__(self) -> int:
        return len(self.codes)

    def values(self) -> Floats:
        """Returns the rows dequantized."""
        levels = _LEVELS.get(self.encoding.codec, _INTEGER_LEVELS)
        num_inputs = self.codes.shape[1]
        group_size = self.encoding.group
        values: Floats = levels.take(self.codes)
        values -= self.zeros.repeat(group_size, axis=1)[:, :num_inputs]
        scales = self.scales * np.float32(self.tensor_scale)
        values *= scales.repeat(group_size, axis=1)[:, :num_inputs]
        return values


class WeightSource(Protocol):
    """Gives a back end the values of a graph's weights."""

    def encoding(self, weight: Weight) -> Encoding:
        """Returns how `row_chunks` will give this matrix."""

    def row_chunks(self, weight: Weight) -> Iterator[Array | Quantized]:
        """Yields a matrix's rows, a few MB at a time. Dense rows may have any float type."""

    def order(self, weight: Weight) -> npt.NDArray[np.int32] | None:
        """Returns the input that each column of the row chunks multiplies, if they are permuted."""

    def floats(self, weight: Weight) -> Floats:
        """Returns any weight whole, dequantized, and with its inputs in their natural order."""

    def input_scale(self, weight: Weight) -> float:
        """Returns what a matrix's inputs are divided by, if their scaling is STATIC.

        Raises StartError unless the checkpoint has a positive, finite number for it.
        """

    def kv_scales(self, where: KvScales) -> Floats:
        """Returns [KV head, key | value], which is all ones if the checkpoint has no scales."""


def norm_weight(source: WeightSource, norm: Norm, width: int) -> Floats:
    """Returns what a normalized row is multiplied by, with the norm's offset added."""
    if norm.weight is None:
        return np.ones(width, np.float32)
    return source.floats(norm.weight) + np.float32(norm.offset)
