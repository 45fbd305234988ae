// Ops that work on one row at a time: the embedding, RMS norms, and copies of rows and columns.
#pragma once
#include <cmath>

#include "abi.h"
#include "threads.h"
#include "tile.h"

// Calls visit(row) for every row, on all the threads.
template <class Visit>
void for_rows(ThreadPool& threads, int64_t rows, const Visit& visit) {
  constexpr int64_t kRowsPerTask = 32;  // Fewer are not worth waking a thread for.
  threads.run(ceil_div(rows, kRowsPerTask), [&](int64_t task) {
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

// Applies a norm that has a weight, given the mean square of the vector that `in` belongs to.
INLINE void apply_norm(const float* in, const Norm& norm, float mean_square, int64_t width,
                       float* out) {
  const float scale = 1.0f / std::sqrt(mean_square + float(norm.eps));
  for_elements(width, [&, weight = norm.weight](auto unit, int64_t i) INLINED {
    using Unit = decltype(unit);
    store(out + i, load<Unit>(in + i) * scale * load<Unit>(weight + i));
  });
}

// Copies the row unchanged if there is no norm.
INLINE void rms_norm(const float* in, const Norm& norm, int64_t width, float* out) {
  if (!norm.weight) {
    std::copy_n(in, width, out);
    return;
  }
  apply_norm(in, norm, sum_of_squares(in, width) / width, width, out);
}

inline void rms_norm_rows(ThreadPool& threads, const Op& op, int64_t rows) {
  for_rows(threads, rows, [&](int64_t row) {
    rms_norm(op.in[0][row], op.params_as<Norm>(), op.out.width, op.out[row]);
  });
}

inline void sum_squares_of_sections(ThreadPool& threads, const Op& op, int64_t rows) {
  const auto* sections = static_cast<const Section*>(op.params);
  for_rows(threads, rows, [&](int64_t row) {
    const float* in = op.in[0][row];
    for (int64_t i = 0; i < op.num_params; ++i) {
      op.out[row][i] = sum_of_squares(in, sections[i].width);
      in += sections[i].width;
    }
  });
}

inline void norm_sections(ThreadPool& threads, const Op& op, int64_t rows) {
  const auto* sections = static_cast<const Section*>(op.params);
  for_rows(threads, rows, [&](int64_t row) {
    const float* in = op.in[0][row];
    float* out = op.out[row];
    int64_t column = 0;
    for (int64_t i = 0; i < op.num_params; ++i) {
      const Section& section = sections[i];
      const float mean_square = op.in[1][row][i] / section.whole_width;
      apply_norm(in + column, section.norm, mean_square, section.width, out + column);
      column += section.width;
    }
    std::copy(in + column, in + op.out.width, out + column);
  });
}

inline void concat(ThreadPool& threads, const Op& op, int64_t rows) {
  const auto* runs = static_cast<const Rows*>(op.params);
  for_rows(threads, rows, [&](int64_t row) {
    float* out = op.out[row];
    for (int64_t i = 0; i < op.num_params; ++i) out = std::copy_n(runs[i][row], runs[i].width, out);
  });
}

inline void copy_sampled_rows(ThreadPool& threads, const Op& op, const Step& step) {
  for_rows(threads, step.num_sampled, [&](int64_t row) {
    std::copy_n(op.in[0][step.sampled_rows[row]], op.out.width, op.out[row]);
  });
}

// The table is a packed matrix, so that a tied lm_head can share it. A token is one of its outputs.
template <class Format>
void embed_token(const Matrix& table, int64_t token, float* out) {
  constexpr int kPerWord = Format::kPerWord;
  const int64_t output = token - table.in_offset;
  if (output < 0 || output >= table.outputs) {  // The token is in another rank's shard.
    std::fill_n(out, table.inputs, 0.0f);
    return;
  }
  const int64_t panel_words = ceil_div(table.inputs, kPerWord) * kPanelOutputs;
  const int64_t first_word = output / kPanelOutputs * panel_words + output % kPanelOutputs;
  const auto* column =
      reinterpret_cast<const typename Format::Stored*>(table.data) + first_word * kPerWord;
  for (int64_t i = 0; i < table.inputs; ++i) {
    out[i] = Format::widen(column[i / kPerWord * kPanelOutputs * kPerWord + i % kPerWord]);
  }
}

template <class Format>
void embed(ThreadPool& threads, const Op& op, const Step& step) {
  for_rows(threads, step.num_tokens, [&](int64_t row) {
    embed_token<Format>(op.params_as<Matrix>(), step.token_ids[row], op.out[row]);
  });
}
