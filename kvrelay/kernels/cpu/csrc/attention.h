// Paged attention, with the QK norm, RoPE and the cache write. Prefill and decode are the same
// code: key blocks are aligned to absolute positions and always read back from the cache, and a
// masked key adds an exact zero, so a token's result does not depend on how it was batched.
//
// For each KV head and layer a page holds two tiles, laid out as the products read them:
//   K [word of dims][kPageTokens]     V [word of tokens][dims]
#pragma once
#include "rowwise.h"

template <class Format>
class Attention {
  using Operand = typename Format::Operand;
  using Stored = typename Format::Stored;
  static constexpr int kPack = Format::kPack;
  static constexpr int64_t kBlockPages = 16, kBlockKeys = kBlockPages * kPageTokens;

  // The running softmax of one query.
  struct Softmax {
    Vec total;
    float peak;
    int32_t position;
  };

  // The part of a key block that a span can see, counted from the block's first key.
  struct Block {
    int64_t base, begin, end;
    const char* keys[kBlockPages];   // K tiles
    const char* ahead[kBlockPages];  // K tiles that will be read later, to prefetch
  };

  // The queries of one span that share one KV head, and the pages that they see.
  struct Task {
    const Span& span;
    int64_t kv_head, first_page, last_page;
  };

 public:
  Attention(const Op& op, const Step& step)
      : op_(op),
        step_(step),
        dims_(round_up(op.head_dim, 16)),
        tile_bytes_(dims_ * kPageTokens * sizeof(Stored)),
        sharing_(op.heads / op.kv_heads) {}

  void run(Team& team) const {
    team.run(step_.spans, [&](int64_t span) { write(step_.span[span]); });
    const int64_t tasks = op_.kv_heads * step_.spans;
    // Threads claim tasks in turn, so this one's next is likely a team's size further on.
    team.run(tasks, [&](int64_t i) { attend(task(i), task(std::min(i + team.size(), tasks - 1))); });
  }

 private:
  Task task(int64_t index) const {
    const Span& span = step_.span[step_.spans - 1 - index % step_.spans];  // longest first
    return {span, index / step_.spans, first_key(span.position) / kPageTokens,
            span.position / kPageTokens};
  }

  const char* key_tile(const Task& task, int64_t page_index) const {
    return key_tile(task.span, std::clamp(page_index, task.first_page, task.last_page), task.kv_head);
  }

  char* key_tile(const Span& span, int64_t page_index, int64_t kv_head) const {
    const int64_t page = step_.tables[op_.group * step_.table_stride + span.table + page_index];
    return op_.cache + page * op_.page_stride_bytes + kv_head * op_.head_stride_bytes;
  }

  // Input rows are [queries | keys | values], each by head.
  const float* input(int64_t row, int64_t head) const {
    return op_.in + row * op_.in_stride + head * op_.head_dim;
  }

  int64_t first_key(int64_t position) const {
    return op_.window ? std::max<int64_t>(0, position - op_.window + 1) : 0;
  }

  void rotate(const float* in, const float* gains, int64_t position, float* out) const {
    const int64_t half = op_.head_dim / 2;
    if (gains) rms_norm(in, gains, op_.head_dim, op_.eps, out);
    else std::copy_n(in, op_.head_dim, out);
    const float *cos = op_.rope + position * op_.head_dim, *sin = cos + half;
    for (int64_t i = 0; i < half; ++i) {
      const float x = out[i], y = out[half + i];
      out[i] = x * cos[i] - y * sin[i];
      out[half + i] = y * cos[i] + x * sin[i];
    }
    std::fill(out + op_.head_dim, out + dims_, 0.0f);
  }

  void write(const Span& span) const {
    thread_local Scratch scratch;
    float* key = scratch.get<float>(dims_);
    const int64_t head_dim = op_.head_dim;
    for (int64_t head = 0; head < op_.kv_heads; ++head) {
      auto* keys = reinterpret_cast<Stored*>(key_tile(span, span.position / kPageTokens, head));
      for (int64_t t = 0; t < span.count; ++t) {
        const int64_t slot = (span.position + t) % kPageTokens;
        rotate(input(span.row + t, op_.heads + head), op_.k_norm, span.position + t, key);
        for (int64_t d = 0; d < dims_; d += kPack) {
          for (int i = 0; i < kPack; ++i) {
            keys[d * kPageTokens + slot * kPack + i] = Format::narrow(key[d + i]);
          }
        }
        Stored* values = keys + dims_ * kPageTokens + slot / kPack * kPack * dims_;
        // A word is read whole. Its later token must not be a NaN left by the page's last user.
        if (slot % kPack == 0) std::fill_n(values, dims_ * kPack, Stored{});
        const float* value = input(span.row + t, op_.heads + op_.kv_heads + head);
        for (int64_t d = 0; d < head_dim; ++d) {
          values[d * kPack + slot % kPack] = Format::narrow(value[d]);
        }
      }
    }
  }

  // The task's queries are rows of [token][head].
  void attend(const Task& task, const Task& next) const {
    const auto& [span, kv_head, first_page, last_page] = task;
    thread_local Scratch query_memory, output_memory, softmax_memory;
    const int64_t rows = span.count * sharing_;
    Operand* queries = query_memory.get<Operand>(rows * dims_);
    float* outputs = output_memory.get<float>(rows * dims_);
    Softmax* softmax = softmax_memory.get<Softmax>(rows);
    const float scale = kLog2E / std::sqrt(float(op_.head_dim));
    for (int64_t r = 0; r < rows; ++r) {
      const int32_t token = r / sharing_;
      float* row = outputs + r * dims_;
      rotate(input(span.row + token, kv_head * sharing_ + r % sharing_), op_.q_norm,
             span.position + token, row);
      for (int64_t d = 0; d < dims_; d += kLanes) {
        Format::store_operands(queries + r * dims_ + d, load(row + d) * scale);
        store(row + d, Vec{});
      }
      softmax[r] = {Vec{}, -1e30f, span.position + token};
    }

    const int64_t tiles = ceil_div(rows, kTileRows);
    const int64_t lead = std::min(kBlockPages, last_page - first_page + 1);
    for (int64_t page = first_page - first_page % kBlockPages; page <= last_page;
         page += kBlockPages) {
      Block block;
      block.base = page * kPageTokens;
      block.begin = std::max<int64_t>(0, first_page - page) * kPageTokens;
      block.end = std::min(kBlockKeys, span.position + span.count - block.base);
      for (int64_t i = 0; i < kBlockPages; ++i) {
        const int64_t beyond = page + i + lead - (last_page + 1);
        block.keys[i] = key_tile(task, page + i);
        block.ahead[i] = beyond < 0 ? key_tile(task, page + i + lead)
                                    : key_tile(next, next.first_page + beyond);
      }
      for (int64_t t = 0; t < tiles; ++t) {
        const int64_t r = cut(rows, tiles, t);
        with_rows(cut(rows, tiles, t + 1) - r, [&](auto height) {
          absorb<height()>(block, queries + r * dims_, softmax + r, outputs + r * dims_, t == 0);
        });
      }
    }

    for (int64_t r = 0; r < rows; ++r) {
      float* out = op_.out + (span.row + r / sharing_) * op_.out_stride +
                   (kv_head * sharing_ + r % sharing_) * op_.head_dim;
      const float share = 1.0f / lane_sum(softmax[r].total);
      for (int64_t d = 0; d < op_.head_dim; ++d) out[d] = outputs[r * dims_ + d] * share;
    }
  }

  // Folds one key block into the outputs of a few queries. `cold`: nothing has read it yet.
  template <int Rows>
  void absorb(const Block& block, const Operand* queries, Softmax* softmax, float* outputs,
              bool cold) const {
    alignas(64) float scores[Rows * kBlockKeys];
    alignas(64) Operand weights[Rows * kBlockKeys];
    const int64_t dims = dims_, tile_bytes = tile_bytes_;
    const int64_t end = round_up(block.end, kPageTokens);

    for_columns<Rows>(block.begin, end, [&](auto vecs, int64_t first) INLINED {
      Tile<Format, Rows, vecs()> tile;
      tile.clear();
      const char* keys[vecs()];
      for (int64_t v = 0, key = first; v < vecs(); ++v, key += kLanes) {
        keys[v] = block.keys[key / kPageTokens] + key % kPageTokens * 4;
      }
      for (int64_t d = 0, at = 0; d < dims; d += kPack, at += kPageTokens * 4) {
        if (cold) {
          UNROLLED for (const char* key : keys) __builtin_prefetch(key + tile_bytes + at, 0, 2);
        }
        tile.step(queries + d, dims, [&](int column) INLINED { return keys[column / kLanes] + at; });
      }
      tile.save(scores + first, kBlockKeys);
    });

    float fade[Rows];
    UNROLLED for (int r = 0; r < Rows; ++r) {
      fade[r] = weigh(block, end, scores + r * kBlockKeys, softmax[r], weights + r * kBlockKeys);
    }

    for_columns<Rows>(0, dims, [&](auto vecs, int64_t first) INLINED {
      constexpr int kBytes = vecs() * kLanes * 4;
      Tile<Format, Rows, vecs()> tile;
      tile.each([&](Vec& s, int r, int column) INLINED {
        s = load(outputs + r * dims + first + column) * fade[r];
      });
      for (int64_t key = block.begin; key < block.end;) {
        const char* values = block.keys[key / kPageTokens] + tile_bytes + first * 4;
        const char* next = block.ahead[key / kPageTokens] + first * 4;
        const int64_t stop = std::min(block.end, key + kPageTokens);
        for (int64_t at = 0; key < stop; key += kPack, at += dims * 4) {
          if (cold) {
            UNROLLED for (int i = 0; i < kBytes; i += 64) {
              __builtin_prefetch(next + at + i, 0, 2);
            }
          }
          tile.step(weights + key, kBlockKeys,
                    [&](int column) INLINED { return values + at + column * 4; });
        }
      }
      tile.save(outputs + first, dims);
    });
  }

  // Turns one query's scores into weights. Returns the factor for what it had summed before.
  INLINE float weigh(const Block& block, int64_t end, float* scores, Softmax& softmax,
                     Operand* weights) const {
    const int32_t first = first_key(softmax.position) - block.base;
    const int32_t last = softmax.position - block.base;
    const auto mask = [&](int32_t key) INLINED {
      const Ints keys = lane_numbers() + key, seen = (keys >= first) & (keys <= last);
      store(scores + key, seen ? load(scores + key) : splat(-INFINITY));
    };
    for (int64_t key = block.begin; key < std::min<int64_t>(first, end); key += kLanes) mask(key);
    for (int64_t key = end - kLanes; key >= block.begin && key + kLanes > last + 1; key -= kLanes) {
      mask(key);
    }

    Vec peaks = splat(softmax.peak);
    for (int64_t key = block.begin; key < end; key += kLanes) {
      peaks = larger(peaks, load(scores + key));
    }
    const float peak = lane_max(peaks);
    const Vec fade = pow2(splat(softmax.peak - peak));
    Vec total = softmax.total * fade;
    for (int64_t key = block.begin; key < end; key += kLanes) {
      const Vec weight = pow2(load(scores + key) - peak);
      total += weight;
      Format::store_operands(weights + key, weight);
    }
    softmax.total = total;
    softmax.peak = peak;
    return fade[0];
  }

  const Op& op_;
  const Step& step_;
  const int64_t dims_, tile_bytes_, sharing_;
};
