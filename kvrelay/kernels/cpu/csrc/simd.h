// Vectors and number formats. Only this file and codecs.h know the instruction set.
// The build forbids the compiler to fuse or reorder float arithmetic, so every instantiation of a
// template rounds alike.
#pragma once
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define NOT_INLINED __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 12;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

// How to prefetch weights that a step reads only once. Processors disagree:
enum class Streaming {
  kEveryLine,   // a Skylake Xeon gets 60% of its bandwidth with kPastCaches
  kPastCaches,  // as fast on Zen 5, and leaves the caches to the services
  kFirstLine,   // of each word. Zen 4 fetches the rest itself, and is a fifth slower if it is told to
};

inline const Streaming kStreaming = [] {
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned signature = 0, unused;
  if (__builtin_cpu_is("amd") && __get_cpuid(1, &signature, &unused, &unused, &unused)) {
    const unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    return family >= 0x1a ? Streaming::kPastCaches : Streaming::kFirstLine;
  }
#endif
  return Streaming::kEveryLine;
}();

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));

constexpr int64_t ceil_div(int64_t n, int64_t d) { return (n + d - 1) / d; }
constexpr int64_t round_up(int64_t n, int64_t d) { return ceil_div(n, d) * d; }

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

// Or the compiler may load it again for each use.
INLINE Words in_register(Words words) {
#if defined(__AVX2__)
  asm("" : "+v"(words));
#endif
  return words;
}

// A byte in each lane.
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

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Ints lane_numbers() {
  static constexpr int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// Reads a whole vector, and zeroes the lanes from `valid` on.
INLINE Vec load_first(const float* from, int64_t valid) {
  return valid >= kLanes ? load(from) : (lane_numbers() < int32_t(valid) ? load(from) : Vec{});
}

INLINE void store_first(float* to, Vec v, int64_t valid) {
  if (valid >= kLanes) store(to, v);
  else for (int64_t i = 0; i < valid; ++i) to[i] = v[i];
}

// Calls visit(T{}, i) with T a vector while a whole one is left, and then a float. Left to itself, the
// compiler takes one number at a time wherever the arrays might overlap.
template <class Visit>
INLINE void for_numbers(int64_t count, const Visit& visit) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) visit(Vec{}, i);
  for (; i < count; ++i) visit(0.0f, i);
}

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

INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }  // b where either is NaN

INLINE float lane_sum(Vec v) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(v);
#else
  float sum = v[0];
  for (int i = 1; i < kLanes; ++i) sum += v[i];
  return sum;
#endif
}

INLINE float lane_max(Vec v) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(v);
#else
  float most = v[0];
  for (int i = 1; i < kLanes; ++i) most = v[i] > most ? v[i] : most;
  return most;
#endif
}

// 2^x for x <= 127, to float32 precision. Exactly 1 at 0 and exactly 0 at -infinity, which is what
// makes a masked key the same as an absent one.
INLINE Vec pow2(Vec x) {
  x = larger(splat(-127.0f), x);
  const Vec magic = splat(12582912.0f + 127.0f);  // adding it leaves round(x) + 127 in the low bits
  const Vec shifted = x + magic;
  const Vec f = x - (shifted - magic);
  Vec p = splat(1.5403530e-4f);  // the Taylor series of e^(f ln 2)
  p = mul_add(p, f, splat(1.3333558e-3f));
  p = mul_add(p, f, splat(9.6181291e-3f));
  p = mul_add(p, f, splat(5.5504109e-2f));
  p = mul_add(p, f, splat(2.4022651e-1f));
  p = mul_add(p, f, splat(6.9314718e-1f));
  p = mul_add(p, f, splat(1.0f));
  return p * (Vec)((Words)shifted << 23);
}

constexpr float kLog2E = 1.44269504f;

// x * sigmoid(gate)
INLINE Vec gated(Vec x, Vec gate) {
  return x / (pow2(-larger(splat(-126.0f), gate * kLog2E)) + 1.0f);
}

// A format says how weights and KV are stored: in 32-bit words that hold kPack neighbours along
// the summed dimension. `Operand` is the type of the other factor of a product. A word takes kParts
// instructions, each on one `part` of it.
struct Float32 {
  static constexpr int kPack = 1, kParts = 1;
  using Stored = float;
  using Operand = float;
  static INLINE Stored narrow(float x) { return x; }
  static INLINE float widen(Stored x) { return x; }
  static INLINE void store_operands(Operand* to, Vec v) { store(to, v); }
  static INLINE Vec operand_pow2(Vec x) { return pow2(x); }
  static INLINE Words part(Words b, int) { return b; }
  static INLINE Vec accumulate(Vec sum, const Operand* a, Words b) {
    return mul_add(splat(*a), (Vec)b, sum);
  }
};

struct BFloat16 {
  static constexpr int kPack = 2;
  using Stored = uint16_t;
  static INLINE Stored narrow(float x) {
    const uint32_t bits = load<uint32_t>(&x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
  static INLINE float widen(Stored x) {
    const uint32_t bits = uint32_t(x) << 16;
    return load<float>(&bits);
  }
#if defined(__AVX512BF16__)
  using Operand = uint16_t;
  static constexpr int kParts = 1;
  static INLINE Words part(Words b, int) { return b; }
  static INLINE void store_operands(Operand* to, Vec v) { store(to, _mm512_cvtneps_pbh(v)); }
  // As pow2, but good to 1e-4, since an operand is rounded to 4e-3.
  static INLINE Vec operand_pow2(Vec x) {
    const Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    const Vec p = mul_add(mul_add(splat(0.07706704f), f, splat(0.22764499f)), f, splat(0.69511679f));
    return _mm512_scalef_ps(mul_add(p, f, splat(1.0f)), x);
  }
  static INLINE Vec accumulate(Vec sum, const Operand* a, Words b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(load<int32_t>(a)), (__m512bh)b);
  }
#else
  using Operand = float;
  static constexpr int kParts = 2;
  static INLINE Words part(Words b, int i) { return i ? b & 0xffff0000u : b << 16; }
  static INLINE void store_operands(Operand* to, Vec v) { store(to, v); }
  static INLINE Vec operand_pow2(Vec x) { return pow2(x); }
  static INLINE Vec accumulate(Vec sum, const Operand* a, Words b) {
    return Float32::accumulate(sum, a, b);
  }
#endif
};
