"""bfloat16 and FP8, which NumPy lacks. ml_dtypes has them, but takes half a second to import."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Floats = npt.NDArray[np.float32]

BFLOAT16 = np.dtype("V2")  # opaque, so that a forgotten `widen` raises
FP8_MAX = 448.0
_EXPONENTS, _FRACTIONS = np.divmod(np.arange(128), 8)
_SIZES = np.ldexp(_FRACTIONS + 8.0 * (_EXPONENTS > 0), np.maximum(_EXPONENTS, 1) - 10)
_SIZES[-1] = np.nan
FP8_LEVELS: Floats = np.concatenate([_SIZES, -_SIZES]).astype(np.float32)  # of E4M3, by code


def widen(values: Array) -> Floats:
    if values.dtype == BFLOAT16:
        return np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def to_bfloat16(values: Array) -> Array:
    """To nearest, ties to even."""
    if values.dtype == BFLOAT16:
        return values
    wide = widen(values)
    bits = wide.view(np.uint32)
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    rounded[np.isnan(wide)] = 0x7FC0
    return np.asarray(rounded.view(BFLOAT16))


def to_fp8(values: Floats) -> npt.NDArray[np.uint8]:
    """The codes. To nearest, ties to even, and no further than the largest finite number."""
    size = np.fmin(np.abs(values), np.float32(FP8_MAX))
    bits = size.view(np.uint32)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    codes = np.where(size < 2**-6, np.rint(size * 512).astype(np.uint32), normal)
    return np.asarray(codes | values.view(np.uint32) >> 24 & 0x80, np.uint8)
