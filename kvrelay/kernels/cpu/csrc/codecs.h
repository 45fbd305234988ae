// Decoders for quantized weights, and FP8 for the KV cache.
//
// A quantized panel is [group][one header, then words of codes][kPanelOutputs]. A header is the
// group's float32 scale, with the zero point in place of its lowest byte. The FP4 codecs store it
// in a single byte instead. A word's low half holds the codes of its even inputs, and its high half
// those of its odd inputs.
//
// A code is decoded without its scale, so any code but NF4's is exact even in bfloat16. Every
// decoder has these members:
//
//   kBits                         The size of one code.
//   kHeaderBytes                  The size of one stored header.
//   headers(address)              A vector of stored headers, as whole words.
//   value(codes, input, header)   One input of each word, as a float.
//   pair(codes, index, header)    Inputs 2 * index and 2 * index + 1, as two bfloat16.
//                                 It exists only where the processor multiplies such pairs.
#pragma once
#include <algorithm>
#include <cmath>

#include "abi.h"
#include "simd.h"

constexpr uint32_t kZeroPointMask = 0xff;  // of a header

// Shifts one input's code to the lowest bits of each word. The bits above it are not cleared.
template <int Bits>
INLINE Words shift_to_input(Words codes, int input) {
  return codes >> (input % 2 * 16 + input / 2 * Bits);
}

INLINE Vec lane_floats() { return __builtin_convertvector(lane_numbers(), Vec); }

struct WordHeaders {
  static constexpr int kHeaderBytes = kWordBytes;
  static INLINE Words headers(const char* stored) { return load<Words>(stored); }
};

// An unsigned code, minus the zero point.
template <int Bits>
struct Integers : WordHeaders {
  static constexpr int kBits = Bits;
  // The bits of the float 2^23, whose last bit is worth 1. An integer that is ORed in is added to
  // it.
  static constexpr uint32_t kTwoTo23 = 0x4b000000;

  explicit Integers(const Matrix&) {}

  INLINE Vec value(Words codes, int input, Words header) const {
    const Words code = shift_to_input<Bits>(codes, input) & ((1u << Bits) - 1);
    return (Vec)(code | kTwoTo23) - (Vec)((header & kZeroPointMask) | kTwoTo23);
  }

#if defined(__AVX512BF16__)
  // The integers from -16 to 15 in bfloat16, which is every difference of two 4-bit numbers.
  const __m512i differences = (__m512i)_mm512_cvtne2ps_pbh(lane_floats(), lane_floats() - 16.0f);

  INLINE Words pair(Words codes, int index, Words header) const {
    if constexpr (Bits == 8) {
      // The byte is not shifted down. The exponent is lowered instead, until its last bit is
      // worth 1.
      const int shift = 8 * index;
      const uint32_t mask = 0xff << shift;
      const uint32_t exponent = kTwoTo23 - (shift << kFloatMantissaBits);
      const Vec zero_point = (Vec)((header & kZeroPointMask) << shift | exponent);
      const Vec even = (Vec)((codes & mask) | exponent) - zero_point;
      const Vec odd = (Vec)((codes >> 16 & mask) | exponent) - zero_point;
      return (Words)even >> 16 | (Words)odd;
    } else {
      const Words table_offset = 16 - (header & kZeroPointMask);
      const Words two_codes = codes >> 4 * index & 0x000f000f;
      const Words entries = two_codes + (table_offset | table_offset << 16);
      return (Words)_mm512_permutexvar_epi16((__m512i)entries, differences);
    }
  }
#endif
};

// E4M3: a sign, four bits of exponent with a bias of 7, and three bits of mantissa.
struct Fp8 : WordHeaders {
  static constexpr int kBits = 8;
  static constexpr float kMax = 448.0f;
  static constexpr float kMinNormal = 0x1p-6f;
  static constexpr float kMinSubnormal = 0x1p-9f;
  static constexpr int kMantissaBits = 3;
  static constexpr int kDroppedBits = kFloatMantissaBits - kMantissaBits;
  static constexpr int kBiasDifference = kFloatExponentBias - 7;

  explicit Fp8(const Matrix&) {}

  // Decodes the low byte of each word. No intermediate is a subnormal float, since some processors
  // are slow at those.
  static INLINE Vec widen(Words code) {
    const Vec as_normal =
        (Vec)(((code & 0x7f) << kDroppedBits) + (kBiasDifference << kFloatMantissaBits));
    const Vec as_subnormal = mul_add(as_normal, splat(2.0f), splat(-kMinNormal));
    // The subnormal reading is the smaller one exactly when the exponent is zero.
    const Vec magnitude = as_subnormal < as_normal ? as_subnormal : as_normal;
    return (Vec)((Words)magnitude | (code << 24 & 0x80000000u));
  }

  // Rounds to nearest, with ties to even, and saturates at kMax.
  static INLINE uint8_t narrow(float x) {
    const float magnitude = std::min(kMax, std::fabs(x));
    // Adding 2^23 rounds to an integer, and leaves that in the low bits.
    const float subnormal_steps = magnitude * (1 / kMinSubnormal) + 0x1p23f;
    const uint32_t bits = load<uint32_t>(&magnitude);
    const uint32_t sign = load<uint32_t>(&x) >> 24 & 0x80;
    if (magnitude < kMinNormal) return sign | (load<uint32_t>(&subnormal_steps) & 0x7f);
    constexpr uint32_t kJustUnderHalf = (1 << (kDroppedBits - 1)) - 1;
    const uint32_t rounded = (bits + kJustUnderHalf + (bits >> kDroppedBits & 1)) >> kDroppedBits;
    return sign | (rounded - (kBiasDifference << kMantissaBits));
  }

  INLINE Vec value(Words codes, int input, Words) const {
    return widen(shift_to_input<8>(codes, input));
  }

#if defined(__AVX512BF16__)
  const __m512i subnormals = (__m512i)_mm512_cvtne2ps_pbh(Vec{}, lane_floats() * kMinSubnormal);

  INLINE Words pair(Words codes, int index, Words) const {
    constexpr uint32_t kBothBiasDifferences = 0x3c003c00;  // in the exponents of two bfloat16
    const Words magnitudes = codes >> 8 * index & 0x007f007f;
    const Words signs = codes << (8 - 8 * index) & 0x80008000u;
    const __mmask32 is_subnormal =
        _mm512_cmplt_epu16_mask((__m512i)magnitudes, _mm512_set1_epi16(1 << kMantissaBits));
    const auto as_normal = (__m512i)((magnitudes << 4) + kBothBiasDifferences);
    const __m512i decoded =
        _mm512_mask_permutexvar_epi16(as_normal, is_subnormal, (__m512i)magnitudes, subnormals);
    return (Words)decoded | signs;
  }
#endif
};

// An index into a table of 16 levels.
struct Levels {
  static constexpr int kBits = 4;
  const float* const levels;

  explicit Levels(const Matrix& matrix) : levels(matrix.levels) {}

  INLINE Vec value(Words codes, int input, Words) const {
    const Words code = shift_to_input<4>(codes, input);
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)code, load(levels));
#elif defined(__AVX2__)
    // A vector holds only half of the table. The code's top bit, moved to the sign, picks the half.
    const Vec low = _mm256_permutevar8x32_ps(load(levels), (__m256i)code);
    const Vec high = _mm256_permutevar8x32_ps(load(levels + 8), (__m256i)code);
    return _mm256_blendv_ps(low, high, (Vec)(code << 28));
#else
    return Vec{levels[code[0] & 15], levels[code[1] & 15], levels[code[2] & 15],
               levels[code[3] & 15]};
#endif
  }

#if defined(__AVX512BF16__)
  // The lookup reads five bits of each index. With the table repeated, the fifth does not matter.
  const __m512i levels_twice = (__m512i)_mm512_cvtne2ps_pbh(load(levels), load(levels));

  INLINE Words pair(Words codes, int index, Words) const {
    return (Words)_mm512_permutexvar_epi16((__m512i)(codes >> 4 * index), levels_twice);
  }
#endif
};

struct Nf4 : Levels, WordHeaders {
  using Levels::Levels;
};

// A header is a byte with the scale's exponent, less ExponentOffset, above MantissaBits bits of its
// mantissa. So it has no sign and no subnormals, and moving it into place makes it a float.
template <int MantissaBits, int ExponentOffset>
struct Fp4 : Levels {
  using Levels::Levels;
  static constexpr int kHeaderBytes = 1;

  static INLINE Words headers(const char* stored) {
    const Words in_place = load_bytes(stored) << (kFloatMantissaBits - MantissaBits);
    return in_place + (ExponentOffset << kFloatMantissaBits);
  }
};

using NvFp4 = Fp4<3, 112>;  // With five bits of exponent, every positive FP8 value is normal.
using MxFp4 = Fp4<0, 0>;    // This is E8M0, except that its lowest value, 2^-127, is read as zero.
