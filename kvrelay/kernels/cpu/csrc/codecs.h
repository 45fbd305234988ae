// Quantized weights: [panel][group][header, then words of codes][kPanel outputs]. A header is the
// group's scale with its zero point in the low byte. A word's low half holds its even inputs.
//
// A code is decoded without its scale, so an integer or FP8 one is exact even in bfloat16.
// `value` gives one input as floats. `pair` gives two as a word of bfloat16.
#pragma once
#include <algorithm>
#include <cmath>

#include "abi.h"
#include "simd.h"

template <int Bits>
INLINE Words from_input(Words codes, int i) { return codes >> (i % 2 * 16 + i / 2 * Bits); }

INLINE Vec lane_floats() { return __builtin_convertvector(lane_numbers(), Vec); }

template <int Bits>
struct Integers {
  static constexpr int kBits = Bits;
  static constexpr uint32_t kTwoTo23 = 0x4b000000;  // a float whose last bit is worth 1
  explicit Integers(const Matrix&) {}

  INLINE Vec value(Words codes, int i, Words header) const {
    const Words code = from_input<Bits>(codes, i) & ((1u << Bits) - 1);
    return (Vec)(code | kTwoTo23) - (Vec)((header & 0xff) | kTwoTo23);
  }

#if defined(__AVX512BF16__)
  const __m512i table = (__m512i)_mm512_cvtne2ps_pbh(lane_floats(), lane_floats() - 16.0f);

  INLINE Words pair(Words codes, int j, Words header) const {
    if constexpr (Bits == 8) {
      // Each byte is worth 1 where it lies, in a float of the right exponent.
      const uint32_t mask = 0xff << 8 * j, exponent = kTwoTo23 - (8 * j << 23);
      const Vec zero = (Vec)((header & 0xff) << 8 * j | exponent);
      const Vec even = (Vec)((codes & mask) | exponent) - zero;
      const Vec odd = (Vec)((codes >> 16 & mask) | exponent) - zero;
      return (Words)even >> 16 | (Words)odd;
    } else {
      const Words lift = 16 - (header & 0xff), code = codes >> 4 * j & 0x000f000f;
      return (Words)_mm512_permutexvar_epi16((__m512i)(code + (lift | lift << 16)), table);
    }
  }
#endif
};

struct Fp8 {
  static constexpr int kBits = 8;
  explicit Fp8(const Matrix&) {}

  // Of the low byte. No step is a subnormal float, which some processors are slow at.
  static INLINE Vec widen(Words code) {
    const Vec normal = (Vec)(((code & 0x7f) << 20) + (120 << 23));
    const Vec subnormal = mul_add(normal, splat(2.0f), splat(-0x1p-6f));
    return (Vec)((Words)(subnormal < normal ? subnormal : normal) | (code << 24 & 0x80000000u));
  }

  // To nearest, ties to even, and no further than the largest finite number.
  static INLINE uint8_t narrow(float x) {
    const float size = std::min(448.0f, std::fabs(x)), small = size * 512 + 0x1p23f;
    const uint32_t bits = load<uint32_t>(&size), sign = load<uint32_t>(&x) >> 24 & 0x80;
    if (size < 0x1p-6f) return sign | (load<uint32_t>(&small) & 0x7f);
    return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3));
  }

  INLINE Vec value(Words codes, int i, Words) const { return widen(from_input<8>(codes, i)); }

#if defined(__AVX512BF16__)
  const __m512i subnormals = (__m512i)_mm512_cvtne2ps_pbh(Vec{}, lane_floats() * 0x1p-9f);

  INLINE Words pair(Words codes, int j, Words) const {
    const Words size = codes >> 8 * j & 0x007f007f, sign = codes << (8 - 8 * j) & 0x80008000u;
    const __mmask32 small = _mm512_cmplt_epu16_mask((__m512i)size, _mm512_set1_epi16(8));
    const auto normal = (__m512i)((size << 4) + 0x3c003c00);
    return (Words)_mm512_mask_permutexvar_epi16(normal, small, (__m512i)size, subnormals) | sign;
  }
#endif
};

struct Nf4 {
  static constexpr int kBits = 4;
  explicit Nf4(const Matrix& matrix) : levels(matrix.levels) {}
  const float* const levels;

  INLINE Vec value(Words codes, int i, Words) const {
    const Words code = from_input<4>(codes, i);
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)code, load(levels));
#elif defined(__AVX2__)
    const Vec low = _mm256_permutevar8x32_ps(load(levels), (__m256i)code);
    const Vec high = _mm256_permutevar8x32_ps(load(levels + 8), (__m256i)code);
    return _mm256_blendv_ps(low, high, (Vec)(code << 28));
#else
    return Vec{levels[code[0] & 15], levels[code[1] & 15], levels[code[2] & 15], levels[code[3] & 15]};
#endif
  }

#if defined(__AVX512BF16__)
  const __m512i twice = (__m512i)_mm512_cvtne2ps_pbh(load(levels), load(levels));

  INLINE Words pair(Words codes, int j, Words) const {
    return (Words)_mm512_permutexvar_epi16((__m512i)(codes >> 4 * j), twice);
  }
#endif
};
