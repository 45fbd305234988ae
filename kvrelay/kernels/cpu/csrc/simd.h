// Vectors and number formats. Only this file and codecs.h know the instruction set.
//
// The build forbids the compiler to fuse or reorder float arithmetic, so every instantiation of a
// template rounds alike.
#pragma once
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))  // before a function
#define INLINED __attribute__((always_inline))        // after a lambda's parameters
#define NOT_INLINED __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

// kLanes is the number of floats in a vector. kAccumulators is how many vector registers a matmul
// may fill with running sums, which leaves the rest for its operands.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
#else
constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
#endif

constexpr int kWordBytes = 4;  // Weights and KV are laid out in 32-bit words, one for each lane.
constexpr int kWordBits = 32;
constexpr int kCacheLineBytes = 64;
constexpr int kCacheLineWords = kCacheLineBytes / kWordBytes;

using Vec = float __attribute__((vector_size(kLanes * kWordBytes)));
using Ints = int32_t __attribute__((vector_size(kLanes * kWordBytes)));
using Words = uint32_t __attribute__((vector_size(kLanes * kWordBytes)));

// How to prefetch weights that a step reads only once. The best way depends on the processor.
enum class PrefetchPolicy {
  // Fetch every cache line into L2. A Skylake Xeon gets only 60% of its bandwidth with
  // kNonTemporal.
  kEveryLine,
  // Fetch past the caches. That is as fast on Zen 5, and leaves the caches to the other services.
  kNonTemporal,
  // Fetch the first line of each word row. Zen 4 fetches the rest itself, and is a fifth slower if
  // it is told to.
  kFirstLine,
};

inline const PrefetchPolicy kPrefetchPolicy = [] {
#if defined(__x86_64__)
  constexpr unsigned kZen5Family = 0x1a;
  __builtin_cpu_init();
  unsigned signature = 0;
  unsigned unused;
  if (__builtin_cpu_is("amd") && __get_cpuid(1, &signature, &unused, &unused, &unused)) {
    const unsigned base_family = signature >> 8 & 0xf;
    const unsigned extended_family = signature >> 20 & 0xff;
    const bool is_zen5_or_later = base_family + extended_family >= kZen5Family;
    return is_zen5_or_later ? PrefetchPolicy::kNonTemporal : PrefetchPolicy::kFirstLine;
  }
#endif
  return PrefetchPolicy::kEveryLine;
}();

INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }
INLINE void prefetch_non_temporal(const void* address) { __builtin_prefetch(address, 0, 0); }

constexpr int64_t ceil_div(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

// Loads and stores need no alignment, and may reinterpret the bytes.
template <class T = Vec>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Keeps a value in a register. Without this, the compiler may load it again for each use.
INLINE Words in_register(Words words) {
#if defined(__AVX2__)
  asm("" : "+v"(words));
#endif
  return words;
}

// Loads kLanes bytes, one into each lane.
INLINE Words load_bytes(const void* from) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu8_epi32(load<__m128i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
#else
  const auto* bytes = static_cast<const uint8_t*>(from);
  return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

// Returns x in every lane.
INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Reads a whole vector, and zeroes the lanes from `valid` on.
INLINE Vec load_first(const float* from, int64_t valid) {
  if (valid >= kLanes) return load(from);
  return lane_numbers() < int32_t(valid) ? load(from) : Vec{};
}

// Writes only the lanes before `valid`.
INLINE void store_first(float* to, Vec values, int64_t valid) {
  if (valid >= kLanes) {
    store(to, values);
  } else {
    for (int64_t i = 0; i < valid; ++i) to[i] = values[i];
  }
}

// Calls visit(unit, i) for `count` elements. The type of `unit` is Vec while a whole vector is
// left, and then float. In a plain loop, the compiler takes one float at a time if the arrays might
// overlap.
template <class Visit>
INLINE void for_elements(int64_t count, const Visit& visit) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) visit(Vec{}, i);
  for (; i < count; ++i) visit(0.0f, i);
}

// Returns the lanes of a and b in turn, from the lane `First` of each on.
template <int First, int... Lanes>
INLINE Words interleave(Words a, Words b, std::integer_sequence<int, Lanes...>) {
  return Words{(Lanes % 2 ? b : a)[First + Lanes / 2]...};
}

// Transposes kLanes by kLanes words. Each round moves one bit of a word's row to its column.
INLINE void transpose_square(Words (&rows)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  UNROLLED for (int bit = 1; bit < kLanes; bit *= 2) {
    Words mixed[kLanes];
    UNROLLED for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = interleave<0>(rows[i], rows[kHalf + i], lanes);
      mixed[2 * i + 1] = interleave<kHalf>(rows[i], rows[kHalf + i], lanes);
    }
    UNROLLED for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// Returns a * b + c, which is fused wherever the instruction set can do that.
INLINE Vec mul_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// These return b in a lane where either is NaN.
INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec minimum(Vec a, Vec b) { return a < b ? a : b; }

INLINE float lane_sum(Vec values) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(values);
#else
  float sum = values[0];
  for (int i = 1; i < kLanes; ++i) sum += values[i];
  return sum;
#endif
}

INLINE float lane_max(Vec values) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(values);
#else
  float largest = values[0];
  for (int i = 1; i < kLanes; ++i) largest = values[i] > largest ? values[i] : largest;
  return largest;
#endif
}

constexpr int kFloatMantissaBits = 23;
constexpr int kFloatExponentBias = 127;
constexpr float kLog2E = 1.44269504f;

// Returns 2^x for x <= 127, to float32 precision. It is exactly 1 at 0 and exactly 0 at -infinity,
// which is what makes a masked key the same as an absent one.
INLINE Vec pow2(Vec x) {
  x = maximum(splat(-kFloatExponentBias), x);
  // Adding this rounds x to an integer, and leaves that integer's biased exponent in the low bits.
  const Vec rounder = splat(0x1.8p23f + kFloatExponentBias);
  const Vec shifted = x + rounder;
  const Vec fraction = x - (shifted - rounder);
  Vec series = splat(1.5403530e-4f);  // the Taylor series of e^(fraction * ln 2)
  series = mul_add(series, fraction, splat(1.3333558e-3f));
  series = mul_add(series, fraction, splat(9.6181291e-3f));
  series = mul_add(series, fraction, splat(5.5504109e-2f));
  series = mul_add(series, fraction, splat(2.4022651e-1f));
  series = mul_add(series, fraction, splat(6.9314718e-1f));
  series = mul_add(series, fraction, splat(1.0f));
  return series * (Vec)((Words)shifted << kFloatMantissaBits);
}

// Returns x * sigmoid(gate). The gate is bounded from below so that pow2 stays within its range.
INLINE Vec times_sigmoid(Vec x, Vec gate) {
  return x / (pow2(-maximum(splat(-126.0f), gate * kLog2E)) + 1.0f);
}

INLINE Vec sigmoid(Vec x) { return times_sigmoid(splat(1.0f), x); }
INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }

// A format says how dense weights and KV are stored, and how a matmul multiplies by them.
//
//   Stored        One number in memory. narrow and widen convert from and to float.
//   kPerWord      How many numbers a word holds. They are neighbours in the summed dimension.
//   Operand       One number of the other factor: an activation, a query or a probability.
//   kParts        How many multiply-adds a word takes. part(words, i) is the input of the i-th.
//   accumulate    Adds one part of the words, times its operands, to a running sum.
//   operand_pow2  2^x, to the precision that an operand needs.
struct Float32 {
  using Stored = float;
  using Operand = float;
  static constexpr int kPerWord = 1;
  static constexpr int kParts = 1;

  static INLINE Stored narrow(float x) { return x; }
  static INLINE float widen(Stored x) { return x; }
  static INLINE void store_operands(Operand* to, Vec values) { store(to, values); }
  static INLINE Vec operand_pow2(Vec x) { return pow2(x); }
  static INLINE Words part(Words words, int) { return words; }
  static INLINE Vec accumulate(Vec sum, const Operand* operand, Words words) {
    return mul_add(splat(*operand), (Vec)words, sum);
  }
};

struct BFloat16 {
  using Stored = uint16_t;
  static constexpr int kPerWord = 2;
  static constexpr Stored kNan = 0x7fc0;

  // Rounds to nearest, with ties to even.
  static INLINE Stored narrow(float x) {
    const uint32_t bits = load<uint32_t>(&x);
    const bool is_nan = x != x;
    return is_nan ? kNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }

  static INLINE float widen(Stored x) {
    const uint32_t bits = uint32_t(x) << 16;
    return load<float>(&bits);
  }

#if defined(__AVX512BF16__)
  // One instruction multiplies both halves of a word, by operands that are bfloat16 too.
  using Operand = uint16_t;
  static constexpr int kParts = 1;

  static INLINE void store_operands(Operand* to, Vec values) {
    store(to, _mm512_cvtneps_pbh(values));
  }

  // This is good to only 1e-4, which is enough because an operand is then rounded to 4e-3.
  static INLINE Vec operand_pow2(Vec x) {
    const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Vec polynomial = mul_add(splat(0.07706704f), fraction, splat(0.22764499f));
    polynomial = mul_add(polynomial, fraction, splat(0.69511679f));
    polynomial = mul_add(polynomial, fraction, splat(1.0f));
    return _mm512_scalef_ps(polynomial, x);
  }

  static INLINE Words part(Words words, int) { return words; }
  static INLINE Vec accumulate(Vec sum, const Operand* operands, Words words) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(load<int32_t>(operands)),
                            (__m512bh)words);
  }
#else
  // Each half of a word is widened to float32, and multiplied by a float32 operand.
  using Operand = float;
  static constexpr int kParts = 2;

  static INLINE void store_operands(Operand* to, Vec values) { store(to, values); }
  static INLINE Vec operand_pow2(Vec x) { return pow2(x); }
  static INLINE Words part(Words words, int half) {
    return half ? words & 0xffff0000u : words << 16;
  }
  static INLINE Vec accumulate(Vec sum, const Operand* operand, Words words) {
    return Float32::accumulate(sum, operand, words);
  }
#endif
};
