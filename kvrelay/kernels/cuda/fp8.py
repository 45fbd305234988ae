"""Converts E4M3 numbers, which are held as bytes because Triton has no such type before sm_89."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def from_fp8(codes, NATIVE_FP8: tl.constexpr):
    """Converts codes to float16, which is exact."""
    if NATIVE_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        sign = (wide & 0x80) << 8
        exponent_and_mantissa = (wide & 0x7F) << 7
        bits = (sign | exponent_and_mantissa).to(tl.uint16)
        # The exponent's bias is 15 in float16 and 7 in E4M3, so the bits are 2^8 times too small.
        values = (bits.to(tl.float16, bitcast=True) * 256.0).to(tl.float16)
    return values


@triton.jit
def to_fp8(values):
    """Rounds float32 to the nearest code, with ties to even. What is too large becomes 448."""
    LARGEST: tl.constexpr = 448.0
    SMALLEST_NORMAL: tl.constexpr = 0.015625  # 2^-6
    DROPPED_BITS: tl.constexpr = 20  # of float32's 23 mantissa bits
    BIAS_DIFFERENCE: tl.constexpr = 127 - 7

    magnitude = tl.minimum(tl.abs(values), LARGEST)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Adding just under half a step, and the lowest bit that is kept, sends ties to the even code.
    rounded = (bits + 0x7FFFF + ((bits >> DROPPED_BITS) & 1)) >> DROPPED_BITS
    normal = rounded - (BIAS_DIFFERENCE << 3)
    # Beside 2^14, a float32 counts in steps of 2^-9, as the subnormal codes do.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(magnitude < SMALLEST_NORMAL, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def store_kv(pointers, values, mask):
    """Stores float32 values in the cache's type. A cache of bytes is an FP8 cache."""
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, to_fp8(values), mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def load_kv(pointers, mask, DTYPE: tl.constexpr, NATIVE_FP8: tl.constexpr):
    """Loads from the cache, with zeros where the mask is off: an unwritten slot may hold NaN."""
    if pointers.dtype.element_ty == tl.uint8:
        values = from_fp8(tl.load(pointers, mask, 0), NATIVE_FP8).to(DTYPE)
    else:
        values = tl.load(pointers, mask, 0.0).to(DTYPE)
    return values
