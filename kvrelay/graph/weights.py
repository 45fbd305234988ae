"""Weights as a back end gets them, whatever format the checkpoint is in."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import numpy as np
import numpy.typing as npt

from kvrelay.graph.floats import FP8_LEVELS, Array, Floats
from kvrelay.graph.ops import KvScales, Norm, Weight

GROUP_UNIT = 8  # a group of inputs is a multiple of this, unless it is the whole row
ROW_CHUNK_UNIT = 64  # and so are the rows of each slab but the last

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


class Codec(IntEnum):
    """What a code stands for, before its scale."""

    DENSE = 0
    INT8 = 1  # code - zero point, both unsigned
    INT4 = 2
    FP8 = 3  # the bits of an E4M3 number
    NF4 = 4  # NF4_LEVELS[code]

    @property
    def bits(self) -> int:
        return 4 if self in (Codec.INT4, Codec.NF4) else 8


@dataclass(frozen=True)
class Encoding:
    codec: Codec = Codec.DENSE
    group: int = 0  # how many neighbouring inputs share a scale. The last group may be short
    reordered: bool = False  # the source may give an order for the inputs

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group)


DENSE = Encoding()


@dataclass(frozen=True)
class Quantized:
    """Some rows of a quantized matrix."""

    encoding: Encoding
    codes: npt.NDArray[np.uint8]  # [row, input], one a byte
    scales: Floats  # [row, group]
    zeros: npt.NDArray[np.uint8]  # [row, group]; 0 unless the codes are integers

    def __len__(self) -> int:
        return len(self.codes)

    def values(self) -> Floats:
        codec, group = self.encoding.codec, np.arange(self.codes.shape[1]) // self.encoding.group
        integers = np.arange(256, dtype=np.float32)
        levels = {Codec.NF4: NF4_LEVELS, Codec.FP8: FP8_LEVELS}.get(codec, integers)
        values: Floats = (levels[self.codes] - self.zeros[:, group]) * self.scales[:, group]
        return values


class WeightSource(Protocol):
    def encoding(self, weight: Weight) -> Encoding:
        """How `row_chunks` will give this matrix."""

    def row_chunks(self, weight: Weight) -> Iterator[Array | Quantized]:
        """A matrix's rows, a few MB at a time. A dense slab has any float type, or BFLOAT16."""

    def order(self, weight: Weight) -> npt.NDArray[np.int32] | None:
        """If not None, column i of the slabs multiplies input order[i]."""

    def floats(self, weight: Weight) -> Floats:
        """Any weight, whole, dequantized, and with its inputs in their natural order."""

    def kv_scales(self, where: KvScales) -> Floats:
        """[KV head, key | value]. Ones, if the checkpoint has none."""


def norm_weight(source: WeightSource, norm: Norm, width: int) -> Floats:
    if norm.weight is None:
        return np.ones(width, np.float32)
    return source.floats(norm.weight) + np.float32(norm.offset)
