"""Turns a block of packed codes into the 16-bit weights that the tensor cores multiply.

`stacked` describes the packing. INT4, FP4 and FP8 have a fast form in PTX, which works on two
weights with each instruction. The interpreter cannot run PTX, and computes the same values without.
`plain` serves all other codecs and group sizes.

Triton keeps the weights in registers only if they are computed from loads and constants alone. A
`tl.arange` among their operands would cost them a trip through shared memory, so there is none.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections import defaultdict
from dataclasses import dataclass

import triton
import triton.language as tl

from kvrelay.kernels.cuda import fp4, sizes
from kvrelay.kernels.cuda.fp8 import from_fp8

_BLOCK = tl.constexpr(sizes.CODE_BLOCK)
_DENSELY_PACKED_GROUP = tl.constexpr(sizes.WORD_INPUTS)
_FLOAT16_FP4_MOVES = tl.constexpr(fp4.FLOAT16_CODES.moves)
_BFLOAT16_FP4_MOVES = tl.constexpr(fp4.BFLOAT16_CODES.moves)


@dataclass(frozen=True)
class _HalfFormat:
    """A 16-bit float type, as PTX names it and lays it out."""

    pair_type: str
    mantissa_bits: int
    bias: int

    def pair_of_powers(self, exponent: int) -> int:
        """Returns a word whose halves are both 2^exponent."""
        return ((exponent + self.bias) << self.mantissa_bits) * _BOTH_HALVES


_BOTH_HALVES = 0x00010001
_SIGNS = 0x80008000  # As a pair it is -0, and adding that changes no number.
_FLOAT16 = _HalfFormat("f16x2", mantissa_bits=10, bias=15)
_BFLOAT16 = _HalfFormat("bf16x2", mantissa_bits=7, bias=127)


def _int4_ptx(half: _HalfFormat) -> str:
    """Returns PTX for (code - zero point) * scale, for the 8 codes of a word.

    The low bits of 2^mantissa_bits count in ones, so setting a code in them adds it. The same
    trick makes the zero point, the difference is exact, and only the product is rounded. All
    arithmetic is fma, because sm_80 has no other for bfloat16.

    $0 to $7: the weights. $8: the codes.
    $9, $10: a word that holds the scale, and the prmt selector that copies it to both halves.
    $11, $12: the same for the zero point, whose selector puts the byte `exponent` above it.
    """
    base = half.pair_of_powers(half.mantissa_bits)
    lines = [
        ".reg .b32 pair, scale, offset, exponent, one, nothing;",
        f"mov.b32 exponent, {(base | _SIGNS) >> 24:#x};",
        f"mov.b32 one, {half.pair_of_powers(0):#x};",
        f"mov.b32 nothing, {_SIGNS:#x};",
        "prmt.b32 scale, $9, $9, $10;",
        "prmt.b32 offset, exponent, $11, $12;",  # -(2^mantissa_bits + zero point)
    ]
    for pair in range(4):
        lines += [
            f"shr.u32 pair, $8, {4 * pair};",
            f"lop3.b32 pair, pair, 0x000f000f, {base:#x}, 0xea;",  # 0xea is (a & b) | c.
            f"fma.rn.{half.pair_type} pair, pair, one, offset;",
            f"fma.rn.{half.pair_type} pair, pair, scale, nothing;",
            f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, pair;",
        ]
    return "\n".join(["{", *lines, "}"])


def _fp8_ptx(half: _HalfFormat) -> str:
    """Returns PTX for the exact values of the 4 E4M3 codes of a word.

    Each code is sign-extended to 16 bits, and shifted until its mantissa lies at the top of the
    wider one. A power of two then makes up for the exponent's bias, also for subnormal codes.

    $0 to $3: the weights. $4: the codes.
    """
    shift = half.mantissa_bits - 3
    kept_bits = (0x7F << shift) * _BOTH_HALVES | _SIGNS
    lines = [
        ".reg .b32 pair, factor, nothing;",
        f"mov.b32 factor, {half.pair_of_powers(half.bias - 7):#x};",
        f"mov.b32 nothing, {_SIGNS:#x};",
    ]
    # A selector's digit 8 + i stands for a byte that is filled with the sign of byte i.
    for pair, selector in enumerate((0x9180, 0xB3A2)):
        lines += [
            f"prmt.b32 pair, $4, $4, {selector:#x};",
            f"shl.b32 pair, pair, {shift};",
            f"and.b32 pair, pair, {kept_bits:#x};",
            f"fma.rn.{half.pair_type} pair, pair, factor, nothing;",
            f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, pair;",
        ]
    return "\n".join(["{", *lines, "}"])


def _fp4_ptx(half: _HalfFormat, layout: fp4.CodeLayout) -> str:
    """Returns PTX for level * scale, for the 8 E2M1 codes of a word. `fp4` describes their form.

    With its bits in their places, a code is its level times 2^(1 - bias), also if it is subnormal.
    The scale's exponent makes up for that factor.

    $0 to $7: the weights. $8: the codes.
    $9, $10: a word of scale bytes, and the prmt selector that widens two of them to 16 bits. The
        first is the scale of the first four codes, and the second that of the others.
    """
    scale_factor = 1 << (half.mantissa_bits - fp4.SCALE_MANTISSA_BITS)
    scale_addend = half.pair_of_powers(half.bias - 1 - fp4.SCALE_EXPONENT_BIAS)
    lines = [
        ".reg .b32 rotated, pair, scales, scale, nothing;",
        ".reg .b16 first, second;",
        f"mov.b32 nothing, {_SIGNS:#x};",
        "prmt.b32 scales, $9, 0, $10;",
        f"mad.lo.u32 scales, scales, {scale_factor}, {scale_addend:#x};",
        "mov.b32 {first, second}, scales;",
    ]
    for pair, rotations in enumerate(layout.rotations):
        masks: dict[int, int] = defaultdict(int)
        for place, rotation in zip(layout.places, rotations, strict=True):
            masks[rotation] |= _BOTH_HALVES << place
        lines.append("mov.b32 pair, 0;")
        for rotation, mask in masks.items():
            lines += [
                f"shf.l.wrap.b32 rotated, $8, $8, {rotation};"
                if rotation
                else "mov.b32 rotated, $8;",
                f"lop3.b32 pair, rotated, {mask:#x}, pair, 0xea;",
            ]
        scale = "first" if pair < 2 else "second"
        lines += [
            f"mov.b32 scale, {{{scale}, {scale}}};",
            f"fma.rn.{half.pair_type} pair, pair, scale, nothing;",
            f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, pair;",
        ]
    return "\n".join(["{", *lines, "}"])


INT4_TO_FLOAT16 = tl.constexpr(_int4_ptx(_FLOAT16))
INT4_TO_BFLOAT16 = tl.constexpr(_int4_ptx(_BFLOAT16))
FP4_TO_FLOAT16 = tl.constexpr(_fp4_ptx(_FLOAT16, fp4.FLOAT16_CODES))
FP4_TO_BFLOAT16 = tl.constexpr(_fp4_ptx(_BFLOAT16, fp4.BFLOAT16_CODES))
FP8_TO_FLOAT16 = tl.constexpr(_fp8_ptx(_FLOAT16))
FP8_TO_BFLOAT16 = tl.constexpr(_fp8_ptx(_BFLOAT16))


@triton.jit
def _in_input_order(by_word, BITS: tl.constexpr, SPAN: tl.constexpr):
    """Turns [output, word, pair, half] into [output, input], within each thread's registers."""
    OUTPUT_BLOCK: tl.constexpr = by_word.shape[0]
    # The axes become [output, run, thread, word, span, input of the span].
    by_thread = tl.reshape(by_word, (OUTPUT_BLOCK, BITS // 4, 4, 4, 32 // BITS // SPAN, SPAN))
    return tl.reshape(tl.permute(by_thread, (0, 1, 3, 4, 2, 5)), (OUTPUT_BLOCK, _BLOCK))


@triton.jit
def _join_eight(w0, w1, w2, w3, w4, w5, w6, w7, SPAN: tl.constexpr):
    """Turns the weights of each word's eight codes, each [output, word], into [output, input]."""
    low_halves = tl.join(tl.join(w0, w4), tl.join(w2, w6))
    high_halves = tl.join(tl.join(w1, w5), tl.join(w3, w7))
    return _in_input_order(tl.join(low_halves, high_halves), 4, SPAN)


@triton.jit
def _unpack(words, BITS: tl.constexpr, SPAN: tl.constexpr):
    """Returns the codes as [output, input]."""
    if BITS == 4:
        pairs = tl.join(words, words >> 8)
        pairs = tl.join(pairs, pairs >> 4)
        codes = tl.join(pairs, pairs >> 16)
    else:
        pairs = tl.join(words, words >> 16)
        codes = tl.join(pairs, pairs >> 8)
    return _in_input_order(codes & ((1 << BITS) - 1), BITS, SPAN)


@triton.jit
def _by_input(by_run):
    """Repeats [output, run of inputs] to [output, input], in float32."""
    OUTPUT_BLOCK: tl.constexpr = by_run.shape[0]
    RUNS: tl.constexpr = by_run.shape[1]
    wide = by_run.to(tl.float32)[:, :, None]
    repeated = tl.broadcast_to(wide, (OUTPUT_BLOCK, RUNS, _BLOCK // RUNS))
    return tl.reshape(repeated, (OUTPUT_BLOCK, _BLOCK))


@triton.jit
def _by_word(by_run):
    """Repeats [output, run of inputs] to [output, word of 4-bit codes]."""
    OUTPUT_BLOCK: tl.constexpr = by_run.shape[0]
    RUNS: tl.constexpr = by_run.shape[1]
    repeated = tl.broadcast_to(by_run[:, None, :, None], (OUTPUT_BLOCK, 4, RUNS, 4 // RUNS))
    return tl.reshape(repeated, (OUTPUT_BLOCK, 16))


@triton.jit
def _side_by_side(first, second, third, fourth):
    """Turns four of [output, 1] into [output, 4]."""
    joined = tl.join(tl.join(first, third), tl.join(second, fourth))
    return tl.reshape(joined, (first.shape[0], 4))


@triton.jit
def _load_group_words(pointers, block, groups, outputs, GROUP_SIZE: tl.constexpr):
    """Returns four of [output, run]: the word that holds each scale, the scale's first byte in that
    word, and the same for the zero points. `pointers` lead to each output's first group word.
    """
    if GROUP_SIZE == _DENSELY_PACKED_GROUP:
        pointers += block * 3 * outputs
        first = tl.load(pointers)
        second = tl.load(pointers + outputs)
        third = tl.load(pointers + 2 * outputs)
        one = tl.full(first.shape, 1, tl.int32)
        scales = _side_by_side(first, first, second, second)
        scale_bytes = _side_by_side(0 * one, 2 * one, 0 * one, 2 * one)
        zeros = _side_by_side(third, third, third, third)
        zero_bytes = _side_by_side(0 * one, one, 2 * one, 3 * one)
    else:
        scales = tl.load(pointers + groups * outputs)
        scale_bytes = tl.full(scales.shape, 0, tl.int32)
        zeros = scales
        zero_bytes = tl.full(scales.shape, 2, tl.int32)
    return scales, scale_bytes, zeros, zero_bytes


@triton.jit
def fast_int4(
    words,
    group_words,
    block,
    groups,
    outputs,
    GROUP_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
):
    """Dequantizes INT4 that has group words.

    words: [output, 16]
    group_words: [output, 1]: they lead to each output's first one
    groups: [1, run]: the group of each run of the block's inputs
    """
    scales, scale_bytes, zeros, zero_bytes = _load_group_words(
        group_words, block, groups, outputs, GROUP_SIZE
    )
    if PTX:
        w0, w1, w2, w3, w4, w5, w6, w7 = tl.inline_asm_elementwise(
            INT4_TO_BFLOAT16 if DTYPE.is_bf16() else INT4_TO_FLOAT16,
            "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r,r,r",
            [
                words,
                _by_word(scales),
                _by_word(0x1010 + 0x1111 * scale_bytes),
                _by_word(zeros),
                _by_word(0x0404 + 0x0101 * zero_bytes),
            ],
            dtype=(tl.constexpr(DTYPE).value,) * 8,
            is_pure=True,
            pack=1,
        )
        weights = _join_eight(w0, w1, w2, w3, w4, w5, w6, w7, SPAN)
    else:
        zeros = (zeros >> 8 * zero_bytes) & 0xFF
        scales = (scales >> 8 * scale_bytes).to(tl.int16).to(DTYPE, bitcast=True)
        weights = ((_unpack(words, 4, SPAN) - _by_input(zeros)) * _by_input(scales)).to(DTYPE)
    return weights


@triton.jit
def _unshuffle(words, DTYPE: tl.constexpr):
    """Undoes `fp4.shuffle_codes`."""
    MOVES: tl.constexpr = (_BFLOAT16_FP4_MOVES if DTYPE.is_bf16() else _FLOAT16_FP4_MOVES).value
    unshuffled = tl.zeros_like(words).to(tl.uint32)
    for move in tl.static_range(len(MOVES)):
        bits = (words & MOVES[move][1]).to(tl.uint32, bitcast=True)
        unshuffled |= bits >> MOVES[move][0] if MOVES[move][0] >= 0 else bits << -MOVES[move][0]
    return unshuffled


@triton.jit
def any_fp4(
    words,
    scale_words,
    block,
    outputs,
    GROUP_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
):
    """Dequantizes NVFP4 or MXFP4, but for their output scales. The PTX serves groups of 16 or 32.

    words: [output, 16]
    scale_words: [output, 1]: they lead to each output's first word of four scale bytes
    """
    BLOCK_WORDS: tl.constexpr = _BLOCK // GROUP_SIZE // 4
    scale_words += block * BLOCK_WORDS * outputs
    if PTX:
        first = tl.load(scale_words)
        one = tl.full(first.shape, 1, tl.int32)
        # A selector's digit 4 stands for a byte of zeros.
        if GROUP_SIZE == 16:
            second = tl.load(scale_words + outputs)
            scales = _side_by_side(first, first, second, second)
            selectors = _side_by_side(0x4140 * one, 0x4342 * one, 0x4140 * one, 0x4342 * one)
        else:
            tl.static_assert(GROUP_SIZE == 32)
            scales = first
            selectors = _side_by_side(0x4040 * one, 0x4141 * one, 0x4242 * one, 0x4343 * one)
        w0, w1, w2, w3, w4, w5, w6, w7 = tl.inline_asm_elementwise(
            FP4_TO_BFLOAT16 if DTYPE.is_bf16() else FP4_TO_FLOAT16,
            "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r",
            [words, _by_word(scales), _by_word(selectors)],
            dtype=(tl.constexpr(DTYPE).value,) * 8,
            is_pure=True,
            pack=1,
        )
        weights = _join_eight(w0, w1, w2, w3, w4, w5, w6, w7, SPAN)
    else:
        scales = tl.load(scale_words + tl.arange(0, BLOCK_WORDS)[None, :] * outputs)
        scales = tl.join(scales, scales >> 16)
        scales = tl.reshape(tl.join(scales, scales >> 8) & 0xFF, (words.shape[0], 4 * BLOCK_WORDS))
        codes = _unpack(_unshuffle(words, DTYPE), 4, SPAN)
        # These are the bits that the PTX makes for float16.
        levels = ((codes & 0x8) << 12 | (codes & 0x7) << 9).to(tl.uint16)
        scales = (scales << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        weights = (levels.to(tl.float16, bitcast=True).to(tl.float32) * _by_input(scales)).to(DTYPE)
    return weights


@triton.jit
def fast_fp8(words, SPAN: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr):
    """Returns the values of FP8 codes, without their scales. `words` is [output, 32]."""
    if PTX:
        w0, w1, w2, w3 = tl.inline_asm_elementwise(
            FP8_TO_BFLOAT16 if DTYPE.is_bf16() else FP8_TO_FLOAT16,
            "=h,=h,=h,=h,r",
            [words],
            dtype=(tl.constexpr(DTYPE).value,) * 4,
            is_pure=True,
            pack=1,
        )
        weights = _in_input_order(tl.join(tl.join(w0, w2), tl.join(w1, w3)), 8, SPAN)
    else:
        weights = from_fp8(_unpack(words, 8, SPAN), NATIVE_FP8=False).to(DTYPE)
    return weights


@triton.jit
def plain(
    words,
    scales,
    zeros,
    levels,
    offsets,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
    APPLY_SCALES: tl.constexpr,
):
    """Dequantizes any but FP4 to float32. NF4 has levels, INT4 and INT8 zeros, and FP8 neither.

    words: [output, 4 * BITS]
    offsets: [output, run]: the place in `scales` and `zeros` for each run of the block's inputs
    """
    # The low bits of the float 2^23 count in ones. So setting a code in them gives 2^23 + code,
    # several times faster than a conversion would.
    TWO_POW_23: tl.constexpr = 8388608.0
    TWO_POW_23_BITS: tl.constexpr = 0x4B000000

    codes = _unpack(words, BITS, SPAN)
    if levels is not None:
        # Triton would pipeline a load for each code, in more shared memory than some cards have.
        flat_codes = tl.reshape(codes, (codes.shape[0] * _BLOCK,))
        values = tl.reshape(
            tl.gather(tl.load(levels + tl.arange(0, 16)), flat_codes, 0), codes.shape
        )
    elif zeros is not None:
        shifted_codes = (codes | TWO_POW_23_BITS).to(tl.float32, bitcast=True)
        values = shifted_codes - (_by_input(tl.load(zeros + offsets)) + TWO_POW_23)
    else:
        values = from_fp8(codes, NATIVE_FP8=False).to(tl.float32)
    if APPLY_SCALES:
        values *= _by_input(tl.load(scales + offsets))
    return values
