"""NVFP4 and MXFP4, as compressed-tensors and ModelOpt store them.

Both have two E2M1 codes in a byte, the first in its low bits, and a scale of one byte for each
group. gpt-oss's experts are MXFP4 too, and fused_experts.py gives them ModelOpt's names.
"""

import math
from functools import cached_property
from typing import ClassVar

import numpy as np

from kvrelay.graph.floats import widen
from kvrelay.graph.packing import Packing
from kvrelay.models.loader.matrix_format import (
    ExpectedTensor,
    Table,
    Tables,
    TabularFormat,
    ceil_div,
)
from kvrelay.models.loader.tensors import FLOAT_DTYPES

_TWO_IN_A_BYTE = Packing(words_span="columns", bits=4, word_bits=8)


class _Fp4(TabularFormat):
    SCALE_DTYPES: ClassVar[tuple[str, ...]]

    @property
    def _is_compressed_tensors(self) -> bool:
        return self.scheme.method == "compressed-tensors"

    @property
    def _codes_suffix(self) -> str:
        return "weight_packed" if self._is_compressed_tensors else "weight"

    def expected(self) -> dict[str, ExpectedTensor]:
        return {
            self._codes_suffix: ExpectedTensor((self.outputs, ceil_div(self.inputs, 2)), ("U8",)),
            "weight_scale": ExpectedTensor((self.outputs, self._groups), self.SCALE_DTYPES),
        }

    def _tables(self) -> Tables:
        codes = Table(self._codes_suffix, _TWO_IN_A_BYTE)
        return Tables(codes, Table("weight_scale", Packing()), zeros=0)


class Mxfp4(_Fp4):
    """Each scale is a power of two."""

    SCALE_DTYPES = ("U8", "F8_E8M0")


class Nvfp4(_Fp4):
    """Each scale is an FP8 value, and the whole matrix has one more."""

    SCALE_DTYPES = ("F8_E4M3",)

    @property
    def _tensor_scale_suffix(self) -> str:
        return "weight_global_scale" if self._is_compressed_tensors else "weight_scale_2"

    def expected(self) -> dict[str, ExpectedTensor]:
        return super().expected() | {self._tensor_scale_suffix: ExpectedTensor((1,), FLOAT_DTYPES)}

    @cached_property
    def tensor_scale(self) -> float:  # type: ignore[override]
        suffix = self._tensor_scale_suffix
        stored = widen(self._open(suffix).reshape(1))
        # ModelOpt multiplies by its scale, and compressed-tensors divides by its own.
        with np.errstate(divide="ignore", over="ignore"):
            factor = float((1 / stored if self._is_compressed_tensors else stored)[0])
        if not (math.isfinite(factor) and factor > 0):
            raise self._damaged(suffix, f"is {stored[0]}, not a positive number")
        return factor
