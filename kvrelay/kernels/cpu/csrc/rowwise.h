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

INLINE void rms_norm(const float* in, const float* gains, int64_t width, float eps, float* out) {
  Vec squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec x = load_first(in + i, width - i);
    squares = mul_add(x, x, squares);
  }
  const float scale = 1.0f / std::sqrt(lane_sum(squares) / width + eps);
  for (int64_t i = 0; i < width; ++i) out[i] = in[i] * scale * gains[i];
}

// The table is a packed matrix, so that a tied output layer shares it.
template <class Format>
void embed(const Op& op, int64_t token, float* out) {
  constexpr int kPack = Format::kPack;
  const int64_t words = ceil_div(op.out_width, kPack);
  const auto* column = static_cast<const typename Format::Stored*>(op.weight) +
                       (token / kPanel * words * kPanel + token % kPanel) * kPack;
  for (int64_t i = 0; i < op.out_width; ++i) {
    out[i] = Format::widen(column[i / kPack * kPanel * kPack + i % kPack]);
  }
}
