// Operations on one row at a time.
#pragma once
#include <cmath>

#include "abi.h"
#include "threads.h"
#include "tile.h"

template <class Visit>
void for_rows(Team& team, int64_t rows, const Visit& visit) {
  constexpr int64_t kRowsPerTask = 32;  // fewer are not worth waking a thread for
  team.run(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
    const int64_t end = std::min(rows, (task + 1) * kRowsPerTask);
    for (int64_t row = task * kRowsPerTask; row < end; ++row) visit(row);
  });
}

INLINE float sum_of_squares(const float* in, int64_t width) {
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec x = load_first(in + i, width - i);
    squares = mul_add(x, x, squares);
  }
  return lane_sum(squares);
}

INLINE void rms_norm(const float* in, const Norm& norm, int64_t width, float* out) {
  if (!norm.gains) return void(std::copy_n(in, width, out));
  const float scale = 1.0f / std::sqrt(sum_of_squares(in, width) / width + float(norm.eps));
  for_numbers(width, [&, gains = norm.gains](auto like, int64_t i) INLINED {
    store(out + i, load<decltype(like)>(in + i) * scale * load<decltype(like)>(gains + i));
  });
}

inline void gate_row(const Op& op, int64_t row) {
  const float *x = op.in[0][row], *gate = op.in[1][row];
  for (int64_t i = 0; i < op.out.width; i += kLanes) {
    store(op.out[row] + i, gated(load(x + i), op.in[1].width == 1 ? splat(*gate) : load(gate + i)));
  }
}

// The table is a packed matrix, so that a tied output layer shares it.
template <class Format>
void embed(const Matrix& table, int64_t token, float* out) {
  constexpr int kPack = Format::kPack;
  token -= table.in_offset;
  if (token < 0 || token >= table.outputs) return void(std::fill_n(out, table.inputs, 0.0f));
  const int64_t words = ceil_div(table.inputs, kPack);
  const auto* column = reinterpret_cast<const typename Format::Stored*>(table.data) +
                       (token / kPanel * words * kPanel + token % kPanel) * kPack;
  for (int64_t i = 0; i < table.inputs; ++i) {
    out[i] = Format::widen(column[i / kPack * kPanel * kPack + i % kPack]);
  }
}
