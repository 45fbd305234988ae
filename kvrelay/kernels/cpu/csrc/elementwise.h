// Ops that compute each element of their result from the same element of their inputs.
//
// They work on whole vectors, up to and into a row's padding. So every element takes the same
// instructions, wherever it lies.
#pragma once
#include "rowwise.h"

INLINE Vec absolute(Vec x) { return maximum(-x, x); }

INLINE Vec tanh_of(Vec x) {
  // Near zero, 2 * sigmoid(2x) - 1 loses its digits to cancellation, so the Taylor series takes
  // over.
  constexpr float kSeriesBelow = 0.25f;
  const Vec square = x * x;
  Vec series = splat(62.0f / 2835);
  series = mul_add(series, square, splat(-17.0f / 315));
  series = mul_add(series, square, splat(2.0f / 15));
  series = mul_add(series, square, splat(-1.0f / 3));
  series = mul_add(series, square, splat(1.0f));
  return absolute(x) < kSeriesBelow ? x * series : times_sigmoid(splat(2.0f), x + x) - 1.0f;
}

// Returns x * P(a standard normal variable < x). The tail of the distribution comes from formula
// 7.1.26 of Abramowitz and Stegun, which gives erfc to within 1.5e-7.
INLINE Vec gelu(Vec x) {
  constexpr float kSqrtHalf = 0.70710678f;
  const Vec z = absolute(x) * kSqrtHalf;
  const Vec t = 1.0f / mul_add(z, splat(0.3275911f), splat(1.0f));
  Vec polynomial = splat(1.061405429f);
  polynomial = mul_add(polynomial, t, splat(-1.453152027f));
  polynomial = mul_add(polynomial, t, splat(1.421413741f));
  polynomial = mul_add(polynomial, t, splat(-0.284496736f));
  polynomial = mul_add(polynomial, t, splat(0.254829592f));
  const Vec tail = 0.5f * polynomial * t * pow2(-z * z * kLog2E);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// With u = sqrt(2 / pi) * (x + 0.044715 x^3), returns x * (1 + tanh(u)) / 2, or x * sigmoid(2u).
INLINE Vec gelu_tanh(Vec x) {
  constexpr float kSqrtTwoOverPi = 0.79788456f;
  const Vec u = kSqrtTwoOverPi * x * mul_add(x * x, splat(0.044715f), splat(1.0f));
  return times_sigmoid(x, u + u);
}

// Calls visit(function), where function(gate, up) gives the gated linear unit's result. So a loop
// in `visit` is compiled once for each kind, and does not ask for the kind again.
template <class Visit>
INLINE void with_glu_function(const Glu& glu, const Visit& visit) {
  switch (glu.kind) {
    case kSiluGlu:
      return visit([](Vec gate, Vec up) INLINED { return silu(gate) * up; });
    case kGeluTanhGlu:
      return visit([](Vec gate, Vec up) INLINED { return gelu_tanh(gate) * up; });
    case kClampedGlu:
      return visit([alpha = splat(glu.alpha), limit = splat(glu.limit)](Vec gate, Vec up) INLINED {
        gate = minimum(limit, gate);
        up = maximum(-limit, minimum(limit, up));
        return times_sigmoid(gate, alpha * gate) * (up + 1.0f);
      });
  }
}

// Computes out = function(in[0]).
template <class Function>
void map_input(ThreadPool& threads, const Op& op, int64_t rows, const Function& function) {
  for_rows(threads, rows, [&](int64_t row) {
    const float* x = op.in[0][row];
    float* out = op.out[row];
    const int64_t width = op.out.width;
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, function(load(x + i)));
  });
}

// Computes out = function(in[0], in[1]).
template <class Function>
void map_two_inputs(ThreadPool& threads, const Op& op, int64_t rows, const Function& function) {
  for_rows(threads, rows, [&](int64_t row) {
    const float* x = op.in[0][row];
    const float* y = op.in[1][row];
    float* out = op.out[row];
    const int64_t width = op.out.width;
    for (int64_t i = 0; i < width; i += kLanes) store(out + i, function(load(x + i), load(y + i)));
  });
}

inline void scale_rows(ThreadPool& threads, const Op& op, int64_t rows) {
  const auto& params = op.params_as<ScaleParams>();
  const float factor = params.weight ? params.factor * *params.weight : params.factor;
  map_input(threads, op, rows, [factor](Vec x) { return x * factor; });
}

inline void soft_cap(ThreadPool& threads, const Op& op, int64_t rows) {
  const float cap = op.params_as<SoftCapParams>().cap;
  map_input(threads, op, rows, [cap](Vec x) { return tanh_of(x / cap) * cap; });
}

// Computes out = in[0] * sigmoid(in[1]). A gate of one column applies to the whole row.
inline void gate(ThreadPool& threads, const Op& op, int64_t rows) {
  for_rows(threads, rows, [&](int64_t row) {
    const float* x = op.in[0][row];
    const float* gates = op.in[1][row];
    const bool has_one_column = op.in[1].width == 1;
    for (int64_t i = 0; i < op.out.width; i += kLanes) {
      store(op.out[row] + i,
            times_sigmoid(load(x + i), has_one_column ? splat(*gates) : load(gates + i)));
    }
  });
}
