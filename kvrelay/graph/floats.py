"""bfloat16, FP8 (E4M3) and E8M0, which NumPy lacks. ml_dtypes has them, but is slow to import."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Floats = npt.NDArray[np.float32]

BFLOAT16 = np.dtype("V2")  # It is opaque, so that arithmetic raises if `widen` was forgotten.
_BFLOAT16_DROPPED_BITS = 16  # of a float32
_BFLOAT16_NAN = 0x7FC0

FP8_MAX = 448.0
_FP8_MIN_NORMAL = 2**-6
_FP8_MIN_SUBNORMAL = 2**-9
_FP8_MANTISSA_BITS = 3
_FP8_DROPPED_BITS = 23 - _FP8_MANTISSA_BITS  # of a float32's mantissa
_FP8_EXPONENT_BIAS = 7
_FLOAT32_EXPONENT_BIAS = 127
_FP8_SIGN = 0x80


def _fp8_levels() -> Floats:
    exponents, mantissas = np.divmod(np.arange(_FP8_SIGN), 1 << _FP8_MANTISSA_BITS)
    fractions = mantissas / (1 << _FP8_MANTISSA_BITS)
    normal = np.ldexp(1 + fractions, exponents - _FP8_EXPONENT_BIAS)
    magnitudes = np.where(exponents > 0, normal, fractions * _FP8_MIN_NORMAL)
    magnitudes[-1] = np.nan  # E4M3 has no infinity, and only this NaN.
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


FP8_LEVELS = _fp8_levels()  # the value of each of the 256 codes
# E8M0, the type of MXFP4's scales, is only a float32's exponent. Its last code is NaN.
E8M0_LEVELS = np.append(2.0 ** (np.arange(255) - _FLOAT32_EXPONENT_BIAS), np.nan).astype(np.float32)


def widen(values: Array) -> Floats:
    """Returns float32, from BFLOAT16 or any of NumPy's own types."""
    if values.dtype == BFLOAT16:
        bits = np.left_shift(values.view(np.uint16), _BFLOAT16_DROPPED_BITS, dtype=np.uint32)
        return bits.view(np.float32)
    return values.astype(np.float32, copy=False)


def to_bfloat16(values: Array) -> Array:
    """Rounds to nearest, with ties to even."""
    if values.dtype == BFLOAT16:
        return values
    floats = widen(values)
    codes = _drop_bits(floats, _BFLOAT16_DROPPED_BITS).astype(np.uint16)
    codes[np.isnan(floats)] = _BFLOAT16_NAN
    return np.asarray(codes.view(BFLOAT16))


def to_fp8(values: Floats) -> npt.NDArray[np.uint8]:
    """Returns the codes. Rounds to nearest, with ties to even, and saturates at FP8_MAX."""
    magnitudes = np.fmin(np.abs(values), np.float32(FP8_MAX))
    bias_difference = (_FLOAT32_EXPONENT_BIAS - _FP8_EXPONENT_BIAS) << _FP8_MANTISSA_BITS
    normal = _drop_bits(magnitudes, _FP8_DROPPED_BITS) - bias_difference
    subnormal = np.rint(magnitudes * (1 / _FP8_MIN_SUBNORMAL)).astype(np.uint32)
    codes = np.where(magnitudes < _FP8_MIN_NORMAL, subnormal, normal)
    signs = (values.view(np.uint32) >> 24) & _FP8_SIGN
    return np.asarray(codes | signs, np.uint8)


def _drop_bits(values: Floats, count: int) -> Array:
    """Returns the floats' bits without the lowest `count`, rounded to nearest with ties to even."""
    bits = values.view(np.uint32)
    just_under_half = (1 << (count - 1)) - 1
    return np.asarray((bits + just_under_half + ((bits >> count) & 1)) >> count)
