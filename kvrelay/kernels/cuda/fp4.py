"""Recodes NVFP4 and MXFP4 into one form, from which few instructions make 16-bit weights.

The codes. A code's sign goes to a 16-bit float's sign, and its other bits to where the exponent
meets the mantissa. That float is the code's level times a fixed power of two. The bits of a word's
eight codes are shuffled, so that one or two rotations and masks put a pair of codes in place.

The scales. Neither format's own suit float16: MXFP4's reach from 2^-127 to 2^127, and NVFP4's
tensor scale can be of any size. So each row gets an output scale in float32, which multiplies its
sums. It is the tensor scale times the power of two that puts the row's largest scale at the top of
float16's range. What is left of each scale is a byte, with 5 bits of exponent and 3 of mantissa:

    weight = level * (1 + mantissa / 8) * 2^(exponent - 29) * output scale

All but the last factor is a number below 23 with at most 6 significant bits. Both 16-bit types hold
it exactly for every scale of NVFP4, and for MXFP4's down to 2^-24 of the row's largest. A smaller
scale gives an error of less than 2^-25 of the largest weight that the row's scales allow.
"""

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

SCALE_MANTISSA_BITS = 3
SCALE_EXPONENT_BIAS = 29
_TOP_EXPONENT = 30  # float16's largest
_FLOAT32_MANTISSA_BITS = 23
_WORD_BITS = 32


@dataclass(frozen=True)
class CodeLayout:
    """Where a word has the bits of its four pairs of codes, for one 16-bit type."""

    places: tuple[int, ...]  # in a 16-bit float, of a code's bits from the lowest up
    # For each pair and each bit of a code, the left rotation of the word that puts it in its place.
    rotations: tuple[tuple[int, ...], ...]

    @functools.cached_property
    def moves(self) -> tuple[tuple[int, int], ...]:
        """Lists how the bits of a word that is packed as INT4's get to this layout.

        A move is a left shift, which may be negative, and the int32 mask of the bits that it fills.
        """
        masks: dict[int, int] = defaultdict(int)
        for pair, half, bit in itertools.product(range(4), range(2), range(4)):
            source = 16 * half + 4 * pair + bit
            target = (16 * half + self.places[bit] - self.rotations[pair][bit]) % _WORD_BITS
            is_sign_bit = target == _WORD_BITS - 1
            masks[target - source] |= -(1 << target) if is_sign_bit else 1 << target
        return tuple(masks.items())


# In each, the rotations use every bit of the word once. A search found no cheaper ones.
BFLOAT16_CODES = CodeLayout(
    places=(6, 7, 8, 15),
    rotations=((6, 6, 6, 6), (12, 12, 12, 12), (2, 2, 2, 2), (8, 0, 0, 0)),
)
FLOAT16_CODES = CodeLayout(
    places=(9, 10, 11, 15),
    rotations=((9, 9, 9, 9), (6, 6, 6, 6), (2, 0, 0, 0), (13, 2, 13, 2)),
)


def shuffle_codes(words: Tensor, model_dtype: torch.dtype) -> Tensor:
    """Turns int32 words that are packed as INT4's into this type's layout, or float16's."""
    layout = BFLOAT16_CODES if model_dtype is torch.bfloat16 else FLOAT16_CODES
    shuffled = torch.zeros_like(words)
    for shift, mask in layout.moves:
        shuffled |= (words << shift if shift >= 0 else words >> -shift) & mask
    return shuffled


def recode_scales(scales: Tensor, tensor_scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a byte for each scale, and the output scales as [matrix, row].

    `scales` is [matrix, row, group] and `tensor_scales` is [matrix], both in float32. Neither
    format has negative scales.
    """
    bits = scales.abs().view(torch.int32) >> (_FLOAT32_MANTISSA_BITS - SCALE_MANTISSA_BITS)
    # The lower limit keeps float32's zero and its subnormal numbers below every byte's exponent.
    top_exponents = (bits.amax(2) >> SCALE_MANTISSA_BITS).clamp(min=_TOP_EXPONENT + 1)
    shifts = (top_exponents - _TOP_EXPONENT) << SCALE_MANTISSA_BITS
    scale_bytes = (bits - shifts[:, :, None]).clamp(min=0).to(torch.uint8)
    top_powers = (top_exponents << _FLOAT32_MANTISSA_BITS).view(torch.float32)
    row_factors = top_powers * 2.0 ** (SCALE_EXPONENT_BIAS - _TOP_EXPONENT)
    return scale_bytes, row_factors * tensor_scales[:, None]
