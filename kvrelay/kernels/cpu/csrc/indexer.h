// Picks the positions that each token attends to in sparse attention, as ops.Indexer describes.
//
// A token's row of the result has top_k positions as int32, in rising order. A token before
// position top_k sees all that came before it, so it is not scored and its row is not written.
//
// A score is summed in a fixed order, and no two positions rank alike. So the picks do not depend
// on how the keys are divided among tasks. Scores are ranked as they are computed, so the working
// memory does not grow with the context. sizes.py counts that memory.
#pragma once
#include <cfloat>
#include <functional>
#include <vector>

#include "kv.h"

struct Candidate {
  float score;  // never NaN
  int32_t position;
};

// Keeps the top_k best of the candidates that it is offered, in the order of the offers. Among
// equal scores, the earlier offer wins. A score of -infinity is never kept.
class BestCandidates {
 public:
  static int64_t capacity(int64_t top_k) { return 2 * top_k; }

  BestCandidates() = default;
  BestCandidates(Candidate* memory, int64_t top_k) : kept_(memory), top_k_(top_k) {}

  INLINE void offer(Candidate candidate) {
    if (candidate.score <= score_to_beat_) return;
    kept_[count_++] = candidate;
    if (count_ == capacity(top_k_)) drop_losers();
  }

  // Returns top_k candidates. If too few were offered, the last ones have a score of -infinity.
  const Candidate* finish() {
    if (count_ > top_k_) drop_losers();
    std::fill(kept_ + count_, kept_ + top_k_, Candidate{-INFINITY, 0});
    return kept_;
  }

 private:
  NOT_INLINED void drop_losers() {
    thread_local Scratch memory;
    float* scores = memory.get<float>(capacity(top_k_));
    for (int64_t i = 0; i < count_; ++i) scores[i] = kept_[i].score;
    std::nth_element(scores, scores + top_k_ - 1, scores + count_, std::greater<float>());
    const float lowest_score = scores[top_k_ - 1];
    int64_t places_for_lowest = std::count(scores, scores + top_k_, lowest_score);

    int64_t winners = 0;
    for (int64_t i = 0; i < count_; ++i) {
      const float score = kept_[i].score;
      const bool wins_tie = score == lowest_score && places_for_lowest > 0;
      if (wins_tie) --places_for_lowest;
      if (wins_tie || score > lowest_score) kept_[winners++] = kept_[i];
    }
    count_ = winners;
    score_to_beat_ = lowest_score;
  }

  Candidate* kept_ = nullptr;
  int64_t top_k_ = 0;
  int64_t count_ = 0;
  float score_to_beat_ = -INFINITY;
};

// One run of the op. A page holds the keys as one K tile, which kv.h describes.
template <class Format>
class Indexer {
  using Operand = typename Format::Operand;
  using Stored = typename Format::Stored;
  static constexpr int kPerWord = Format::kPerWord;
  // A block of keys stays in the L1 cache while all the queries of a task pass over it.
  static constexpr int64_t kBlockPages = 4;
  static constexpr int64_t kBlockKeys = kBlockPages * kPageTokens;
  static constexpr int64_t kTasksPerThread = 4;  // as in sizes.py

  // The tokens of one page that have to pick. If they are a large share of the step's work, their
  // keys are cut into several parts. Each part then has finalists, among which the tokens pick.
  struct Pickers {
    Span span;
    int64_t parts;
    int64_t first_finalist;  // Finalists are [token][part][top_k].

    int64_t num_keys() const { return span.position + span.num_tokens; }
    int64_t work() const { return span.num_tokens * num_keys(); }
  };

  struct Task {
    const Pickers* pickers;
    int64_t part;
  };

  struct KeyBlock {
    const char* k_tiles[kBlockPages];
    const char* upcoming[kBlockPages];  // the next block's pages, to prefetch
  };

 public:
  Indexer(const Op& op, const Step& step)
      : op_(op),
        step_(step),
        params_(op.params_as<IndexerParams>()),
        padded_dim_(round_up(params_.head_dim, kPaddingFloats)),
        tile_items_(padded_dim_ * kPageTokens) {}

  void run(ThreadPool& threads) {
    threads.run(step_.num_page_spans, [&](int64_t i) { write_keys(step_.page_spans[i]); });

    std::vector<Pickers> all_pickers = find_pickers();
    thread_local Scratch finalist_memory;
    finalists_ = finalist_memory.get<Candidate>(cut_into_parts(all_pickers, threads.size()));
    std::vector<Task> tasks;
    std::vector<const Pickers*> with_finalists;
    for (const Pickers& pickers : all_pickers) {
      for (int64_t part = 0; part < pickers.parts; ++part) tasks.push_back({&pickers, part});
      if (pickers.parts > 1) with_finalists.push_back(&pickers);
    }
    threads.run(tasks.size(), [&](int64_t i) { rank_keys(*tasks[i].pickers, tasks[i].part); });
    threads.run(with_finalists.size(), [&](int64_t i) { rank_finalists(*with_finalists[i]); });
  }

 private:
  void write_keys(const Span& span) const {
    thread_local Scratch memory;
    float* key = memory.get<float>(padded_dim_);
    char* page = step_.page(params_.cache, span, span.position / kPageTokens, 0);
    for (int64_t token = 0; token < span.num_tokens; ++token) {
      const int64_t position = span.position + token;
      layer_norm(op_.in[1][span.first_row + token], key);
      rotate_and_pad(position, key);
      const int64_t slot = position % kPageTokens;
      for (int64_t dim = 0; dim < padded_dim_; ++dim) {
        const int64_t item = (dim / kPerWord * kPageTokens + slot) * kPerWord + dim % kPerWord;
        if (params_.is_fp8) {
          reinterpret_cast<uint8_t*>(page)[item] = Fp8::narrow(key[dim]);
        } else {
          reinterpret_cast<Stored*>(page)[item] = Format::narrow(key[dim]);
        }
      }
    }
  }

  void layer_norm(const float* in, float* out) const {
    const int64_t width = params_.head_dim;
    Vec total{};
    for (int64_t dim = 0; dim < width; dim += kLanes) total += load_first(in + dim, width - dim);
    const float mean = lane_sum(total) / width;
    for (int64_t dim = 0; dim < width; ++dim) out[dim] = in[dim] - mean;
    rms_norm(out, params_.key_norm, width, out);
    for (int64_t dim = 0; dim < width; ++dim) out[dim] += params_.key_bias[dim];
  }

  void rotate_and_pad(int64_t position, float* x) const {
    rotate(params_.rope_table, params_.rope_frequencies, position, x);
    std::fill(x + params_.head_dim, x + padded_dim_, 0.0f);
  }

  std::vector<Pickers> find_pickers() const {
    std::vector<Pickers> all_pickers;
    for (int64_t i = 0; i < step_.num_page_spans; ++i) {
      const Span& span = step_.page_spans[i];
      const int64_t first_token = std::max<int64_t>(0, params_.top_k - span.position);
      if (first_token >= span.num_tokens) continue;
      all_pickers.push_back({span.slice(first_token, span.num_tokens), 1, 0});
    }
    return all_pickers;
  }

  // Returns how many finalists there will be. At most kTasksPerThread parts for each thread have
  // any, however large the step is.
  int64_t cut_into_parts(std::vector<Pickers>& all_pickers, int64_t num_threads) const {
    if (num_threads == 1) return 0;
    int64_t total_work = 0;
    for (const Pickers& pickers : all_pickers) total_work += pickers.work();
    const int64_t task_work = ceil_div(total_work, kTasksPerThread * num_threads);
    const int64_t min_part_keys = std::max(params_.top_k, kBlockKeys);
    int64_t num_finalists = 0;
    for (Pickers& pickers : all_pickers) {
      const int64_t parts =
          std::min(pickers.work() / task_work, pickers.num_keys() / min_part_keys);
      if (parts <= 1) continue;
      pickers.parts = parts;
      pickers.first_finalist = num_finalists;
      num_finalists += pickers.span.num_tokens * parts * params_.top_k;
    }
    return num_finalists;
  }

  Candidate* finalists_of(const Pickers& pickers, int64_t token, int64_t part) const {
    return finalists_ + pickers.first_finalist + (token * pickers.parts + part) * params_.top_k;
  }

  // Returns this thread's memory for the candidates of a page's tokens.
  Candidate* candidate_memory() const {
    thread_local Scratch memory;
    return memory.get<Candidate>(kPageTokens * BestCandidates::capacity(params_.top_k));
  }

  // Scores one part of the keys, and writes the tokens' picks or their finalists.
  void rank_keys(const Pickers& pickers, int64_t part) const {
    const Span& span = pickers.span;
    const int64_t top_k = params_.top_k;
    const Operand* queries = prepare_queries(span);
    BestCandidates best[kPageTokens];
    for (int64_t token = 0; token < span.num_tokens; ++token) {
      best[token] = {candidate_memory() + token * BestCandidates::capacity(top_k), top_k};
    }

    const int64_t num_blocks = ceil_div(pickers.num_keys(), kBlockKeys);
    const int64_t end_block = part_start(num_blocks, pickers.parts, part + 1);
    for (int64_t index = part_start(num_blocks, pickers.parts, part); index < end_block; ++index) {
      const KeyBlock block = block_at(span, index);
      const int64_t first_key = index * kBlockKeys;
      for (int64_t token = 0; token < span.num_tokens; ++token) {
        alignas(kCacheLineBytes) float scores[kBlockKeys];
        score_block(block, queries + token * params_.heads * padded_dim_,
                    op_.in[2][span.first_row + token], /*prefetch=*/token == 0, scores);
        const int64_t seen_keys = std::min(kBlockKeys, span.position + token + 1 - first_key);
        for (int64_t key = 0; key < seen_keys; ++key) {
          best[token].offer({scores[key], int32_t(first_key + key)});
        }
      }
    }

    for (int64_t token = 0; token < span.num_tokens; ++token) {
      if (pickers.parts == 1) {
        write_picks(span.first_row + token, best[token].finish());
      } else {
        std::copy_n(best[token].finish(), top_k, finalists_of(pickers, token, part));
      }
    }
  }

  void rank_finalists(const Pickers& pickers) const {
    for (int64_t token = 0; token < pickers.span.num_tokens; ++token) {
      BestCandidates best(candidate_memory(), params_.top_k);
      const Candidate* finalists = finalists_of(pickers, token, 0);
      for (int64_t i = 0; i < pickers.parts * params_.top_k; ++i) best.offer(finalists[i]);
      write_picks(pickers.span.first_row + token, best.finish());
    }
  }

  void write_picks(int64_t row, const Candidate* picks) const {
    for (int64_t i = 0; i < params_.top_k; ++i) store(op_.out[row] + i, picks[i].position);
  }

  // Returns the span's rotated queries, as [token][head][padded dim].
  const Operand* prepare_queries(const Span& span) const {
    thread_local Scratch row_memory;
    thread_local Scratch query_memory;
    float* row = row_memory.get<float>(padded_dim_);
    Operand* queries = query_memory.get<Operand>(span.num_tokens * params_.heads * padded_dim_);
    Operand* query = queries;
    for (int64_t token = 0; token < span.num_tokens; ++token) {
      const float* in = op_.in[0][span.first_row + token];
      for (int64_t head = 0; head < params_.heads; ++head, query += padded_dim_) {
        std::copy_n(in + head * params_.head_dim, params_.head_dim, row);
        rotate_and_pad(span.position + token, row);
        for (int64_t dim = 0; dim < padded_dim_; dim += kLanes) {
          Format::store_operands(query + dim, load(row + dim));
        }
      }
    }
    return queries;
  }

  // The span's last page stands in for any page after it. Those keys' scores are not used.
  KeyBlock block_at(const Span& span, int64_t index) const {
    thread_local Scratch widened_memory;
    const auto page_at = [&](int64_t page) {
      return step_.page(params_.cache, span, std::min(page, span.position / kPageTokens), 0);
    };
    KeyBlock block;
    for (int64_t i = 0; i < kBlockPages; ++i) {
      block.k_tiles[i] = page_at(index * kBlockPages + i);
      block.upcoming[i] = page_at((index + 1) * kBlockPages + i);
      if (!params_.is_fp8) continue;
      Stored* widened = widened_memory.get<Stored>(kBlockPages * tile_items_) + i * tile_items_;
      widen_fp8(block.k_tiles[i], tile_items_, widened);
      block.k_tiles[i] = reinterpret_cast<const char*>(widened);
    }
    return block;
  }

  // Writes one token's scores for a block of keys.
  void score_block(const KeyBlock& block, const Operand* queries, const float* head_weights,
                   bool prefetch, float* scores) const {
    std::fill_n(scores, kBlockKeys, 0.0f);
    for_row_tiles(params_.heads, [&](auto height, int64_t head, int64_t) {
      if (prefetch) prefetch_share(block, head, head + height());
      add_heads<height()>(block, queries + head * padded_dim_, head_weights + head, scores);
    });
    // Every key must be able to win, or else a token might have too few picks. So NaN ranks first,
    // as it does in torch, and no score is left at -infinity.
    for (int64_t key = 0; key < kBlockKeys; key += kLanes) {
      store(scores + key, maximum(minimum(load(scores + key), splat(INFINITY)), splat(-FLT_MAX)));
    }
  }

  // Prefetches these heads' share of the next block, so that reading overlaps with arithmetic.
  INLINE void prefetch_share(const KeyBlock& block, int64_t first_head, int64_t end_head) const {
    const int64_t lines = tile_items_ * (params_.is_fp8 ? 1 : sizeof(Stored)) / kCacheLineBytes;
    const int64_t end_line = part_start(lines, params_.heads, end_head);
    for (int64_t line = part_start(lines, params_.heads, first_head); line < end_line; ++line) {
      UNROLLED for (const char* page : block.upcoming) {
        prefetch_to_l2(page + line * kCacheLineBytes);
      }
    }
  }

  // Adds head_weight * relu(query x key) to the scores, for Height heads in their order.
  template <int Height>
  NOT_INLINED void add_heads(const KeyBlock& block, const Operand* queries,
                             const float* head_weights, float* __restrict scores) const {
    const int64_t padded_dim = padded_dim_;
    for_column_tiles<Height>(0, kBlockKeys, [&](auto vecs, int64_t first_key) INLINED {
      Tile<Format, Height, vecs()> tile;
      tile.clear();
      const char* keys[vecs()];
      for (int64_t vec = 0, key = first_key; vec < vecs(); ++vec, key += kLanes) {
        keys[vec] = block.k_tiles[key / kPageTokens] + key % kPageTokens * kWordBytes;
      }
      for (int64_t dim = 0, offset = 0; dim < padded_dim;
           dim += kPerWord, offset += kPageTokens * kWordBytes) {
        tile.add_word(queries + dim, padded_dim,
                      [&](int column) INLINED { return keys[column / kLanes] + offset; });
      }
      tile.each([&](Vec& product, int head, int column) INLINED {
        float* sum = scores + first_key + column;
        store(sum, mul_add(maximum(Vec{}, product), splat(head_weights[head]), load(sum)));
      });
    });
  }

  const Op& op_;
  const Step& step_;
  const IndexerParams& params_;
  const int64_t padded_dim_;  // of a query or a key
  const int64_t tile_items_;  // how many numbers a page holds
  Candidate* finalists_ = nullptr;
};
