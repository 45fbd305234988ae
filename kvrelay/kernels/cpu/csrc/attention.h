// Paged attention, with an online softmax as in FlashAttention.
//
// Prefill and decode are the same code. Key blocks are aligned to absolute positions and are always
// read back from the cache, and a masked key adds an exact zero. So a token's result does not
// depend on how it was batched.
#pragma once
#include <vector>

#include "kv.h"

template <class Format>
class Attention {
 protected:
  using Operand = typename Format::Operand;
  static constexpr int kPerWord = Format::kPerWord;
  static constexpr int64_t kBlockPages = 16;
  static constexpr int64_t kBlockKeys = kBlockPages * kPageTokens;
  static constexpr int64_t kMaxTaskQueries = 256;
  // Each task reads all of its KV head's pages, so heads are not divided further just to occupy
  // threads.
  static constexpr int64_t kMinTaskHeads = 8;
  // It is finite, so that subtracting it gives no NaN.
  static constexpr float kBelowAnyScore = -1e30f;

  // The running softmax of one query. Scores are in base 2.
  struct Softmax {
    Vec total;  // of 2^(score - max_score), still spread over the lanes
    float max_score;
    int32_t position;
  };

  // The part of a block of keys that a span can see. `begin` and `end` count from its first key.
  struct KeyBlock {
    int64_t first_position;
    int64_t begin;
    int64_t end;
    const char* k_tiles[kBlockPages];   // Each is followed by its V tile.
    const char* upcoming[kBlockPages];  // K tiles that will be read later, to prefetch
  };

  // One span's queries for some of the heads that share a KV head, and the pages that they see.
  struct Task {
    const Span* span;
    int64_t kv_head;
    int64_t first_head;
    int64_t num_heads;
    int64_t first_page;
    int64_t last_page;
  };

 public:
  Attention(const Op& op, const Step& step) : kv_(op, step), params_(kv_.params) {}

  void run(ThreadPool& threads) const {
    const Step& step = kv_.step;
    if (!params_.only_queries) {
      threads.run(step.num_page_spans, [&](int64_t i) { kv_.write(step.page_spans[i]); });
    }
    const std::vector<Task> tasks = make_tasks(threads.size());
    const int64_t num_tasks = tasks.size();
    threads.run(num_tasks,
                [&](int64_t i) { attend(tasks[i], tasks[std::min(i + 1, num_tasks - 1)]); });
  }

 protected:
  std::vector<Task> make_tasks(int64_t num_threads) const {
    const Step& step = kv_.step;
    const int64_t heads_per_kv = params_.heads / params_.kv_heads;
    const int64_t parts_for_threads =
        std::min(ceil_div(heads_per_kv, kMinTaskHeads),
                 ceil_div(num_threads, params_.kv_heads * step.num_page_spans));
    std::vector<Task> tasks;
    for (int64_t kv_head = 0; kv_head < params_.kv_heads; ++kv_head) {
      // Later spans see more keys. They go first, so that the tasks that are left to steal are
      // short.
      for (int64_t i = step.num_page_spans - 1; i >= 0; --i) {
        const Span& span = step.page_spans[i];
        if (params_.only_sampled_rows && !span.has_sampled_rows) continue;
        const int64_t parts =
            std::max(parts_for_threads, ceil_div(heads_per_kv * span.num_tokens, kMaxTaskQueries));
        for (int64_t part = 0; part < parts; ++part) {
          const int64_t first_head = part_start(heads_per_kv, parts, part);
          Task task;
          task.span = &span;
          task.kv_head = kv_head;
          task.first_head = kv_head * heads_per_kv + first_head;
          task.num_heads = part_start(heads_per_kv, parts, part + 1) - first_head;
          task.first_page = first_key(span.position) / kPageTokens;
          task.last_page = span.position / kPageTokens;
          tasks.push_back(task);
        }
      }
    }
    return tasks;
  }

  // Returns the earliest position that a query at this position attends to.
  int64_t first_key(int64_t position) const {
    if (params_.chunk) return position - position % params_.chunk;
    return params_.window ? std::max<int64_t>(0, position - params_.window + 1) : 0;
  }

  // Returns the task's page at this index of the page table, or the nearest one that it sees.
  const char* page_of(const Task& task, int64_t index) const {
    index = std::clamp(index, task.first_page, task.last_page);
    return kv_.step.page(params_.cache, *task.span, index, task.kv_head);
  }

  // Returns the block that starts at `first_page`. Its pages are expanded if they need to be.
  KeyBlock block_at(int64_t first_page, const Task& task, const Task& next_task) const {
    thread_local Scratch expanded;
    const int64_t prefetch_distance = std::min(kBlockPages, task.last_page - task.first_page + 1);
    KeyBlock block;
    block.first_position = first_page * kPageTokens;
    block.begin = std::max<int64_t>(0, task.first_page - first_page) * kPageTokens;
    block.end =
        std::min(kBlockKeys, task.span->position + task.span->num_tokens - block.first_position);
    for (int64_t i = block.begin / kPageTokens; i * kPageTokens < block.end; ++i) {
      // Past this task's last page, prefetching goes on with the next task's pages.
      const int64_t upcoming_page = first_page + i + prefetch_distance;
      const int64_t pages_past_end = upcoming_page - (task.last_page + 1);
      block.k_tiles[i] = page_of(task, first_page + i);
      block.upcoming[i] = pages_past_end < 0
                              ? page_of(task, upcoming_page)
                              : page_of(next_task, next_task.first_page + pages_past_end);
      if (kv_.is_readable_in_place()) continue;
      char* tiles = expanded.get<char>(kBlockPages * 2 * kv_.tile_bytes) + i * 2 * kv_.tile_bytes;
      kv_.expand(block.k_tiles[i], tiles);
      block.k_tiles[i] = tiles;
    }
    return block;
  }

  // The task's queries are numbered [token][head]. Each has a row of `queries` and of `outputs`.
  void attend(const Task& task, const Task& next_task) const {
    thread_local Scratch query_memory;
    thread_local Scratch output_memory;
    thread_local Scratch softmax_memory;
    const int64_t num_queries = task.span->num_tokens * task.num_heads;
    const int64_t stride = kv_.padded_dim;
    Operand* queries = query_memory.get<Operand>(num_queries * stride);
    float* outputs = output_memory.get<float>(num_queries * stride);
    Softmax* softmax = softmax_memory.get<Softmax>(num_queries);
    start_queries(task, queries, softmax, outputs);

    const int64_t aligned_first_page = task.first_page - task.first_page % kBlockPages;
    for (int64_t page = aligned_first_page; page <= task.last_page; page += kBlockPages) {
      const KeyBlock block = block_at(page, task, next_task);
      for_row_tiles(num_queries, [&](auto height, int64_t first, int64_t tile) {
        if (tile == 0 && kv_.is_readable_in_place()) {
          attend_to_block<height(), true>(block, queries, softmax, outputs);
        } else {
          attend_to_block<height(), false>(block, queries + first * stride, softmax + first,
                                           outputs + first * stride);
        }
      });
    }
    write_results(task, softmax, outputs);
  }

  // Fills `queries`, with every factor of their scores already applied, and clears their sums.
  INLINE void start_queries(const Task& task, Operand* queries, Softmax* softmax,
                            float* outputs) const {
    const Span& span = *task.span;
    const int64_t stride = kv_.padded_dim;
    const float key_scale = kv_.scale_of(task.kv_head).key;
    const int64_t num_queries = span.num_tokens * task.num_heads;
    for (int64_t query = 0; query < num_queries; ++query) {
      const int32_t token = query / task.num_heads;
      const int32_t position = span.position + token;
      const int64_t head = task.first_head + query % task.num_heads;
      float* row = outputs + query * stride;  // It holds the query in float32 until it is cleared.
      const float scale =
          kLog2E * kv_.prepare_query(span.first_row + token, position, head, row) * key_scale;
      for (int64_t dim = 0; dim < stride; dim += kLanes) {
        Format::store_operands(queries + query * stride + dim, load(row + dim) * scale);
        store(row + dim, Vec{});
      }
      softmax[query] = {Vec{}, kBelowAnyScore, position};
      if (params_.sinks) {
        // The sink is the softmax's first score. So it is the largest so far, and its term is 1.
        softmax[query].max_score = std::max(kLog2E * params_.sinks[head], kBelowAnyScore);
        softmax[query].total[0] = 1;
      }
    }
  }

  // Divides each query's sum of values by its softmax's total, into the op's result.
  INLINE void write_results(const Task& task, const Softmax* softmax, const float* outputs) const {
    const Span& span = *task.span;
    const float value_scale = kv_.scale_of(task.kv_head).value;
    const int64_t num_queries = span.num_tokens * task.num_heads;
    for (int64_t query = 0; query < num_queries; ++query) {
      const int64_t row = span.first_row + query / task.num_heads;
      const int64_t head = task.first_head + query % task.num_heads;
      const float* sums = outputs + query * kv_.padded_dim;
      float* out = kv_.op.out[row] + head * kv_.value_dim;
      const float factor = value_scale / lane_sum(softmax[query].total);
      for_elements(kv_.value_dim, [&](auto unit, int64_t dim) INLINED {
        store(out + dim, load<decltype(unit)>(sums + dim) * factor);
      });
    }
  }

  // Folds one block of keys into the outputs of Height queries. With Prefetch, the block is read
  // for the first time, straight from its pages. Then reading K prefetches V, and reading V
  // prefetches a later K.
  template <int Height, bool Prefetch>
  void attend_to_block(const KeyBlock& block, const Operand* queries, Softmax* softmax,
                       float* outputs) const {
    alignas(kCacheLineBytes) float scores[Height * kBlockKeys];
    alignas(kCacheLineBytes) Operand probabilities[Height * kBlockKeys];
    const int64_t padded_dim = kv_.padded_dim;
    const int64_t padded_value_dim = kv_.padded_value_dim;
    const int64_t tile_bytes = kv_.tile_bytes;
    const int64_t padded_end = round_up(block.end, kPageTokens);

    // scores = queries x keys
    for_column_tiles<Height>(block.begin, padded_end, [&](auto vecs, int64_t first_key) INLINED {
      Tile<Format, Height, vecs()> tile;
      tile.clear();
      const char* keys[vecs()];
      for (int64_t vec = 0, key = first_key; vec < vecs(); ++vec, key += kLanes) {
        keys[vec] = block.k_tiles[key / kPageTokens] + key % kPageTokens * kWordBytes;
      }
      for (int64_t dim = 0, offset = 0; dim < padded_dim;
           dim += kPerWord, offset += kPageTokens * kWordBytes) {
        if (Prefetch) {
          UNROLLED for (const char* key : keys) prefetch_to_l2(key + tile_bytes + offset);
        }
        tile.add_word(queries + dim, padded_dim,
                      [&](int column) INLINED { return keys[column / kLanes] + offset; });
      }
      tile.save(scores + first_key, kBlockKeys);
    });

    float rescale[Height];
    for (int row = 0; row < Height; ++row) {
      mask(block, padded_end, softmax[row].position, scores + row * kBlockKeys);
    }
    update_softmax<Height>(block.begin, padded_end, scores, softmax, probabilities, rescale);

    // outputs = outputs * rescale + probabilities x values
    for_column_tiles<Height>(0, padded_value_dim, [&](auto vecs, int64_t first_dim) INLINED {
      constexpr int kTileRowBytes = vecs() * kLanes * kWordBytes;
      Tile<Format, Height, vecs()> tile;
      tile.each([&](Vec& sum, int row, int column) INLINED {
        sum = load(outputs + row * padded_dim + first_dim + column) * rescale[row];
      });
      for (int64_t key = block.begin; key < block.end;) {
        const char* values = block.k_tiles[key / kPageTokens] + tile_bytes + first_dim * kWordBytes;
        const char* upcoming = block.upcoming[key / kPageTokens] + first_dim * kWordBytes;
        const int64_t page_end = std::min(block.end, key + kPageTokens);
        for (int64_t offset = 0; key < page_end;
             key += kPerWord, offset += padded_value_dim * kWordBytes) {
          if (Prefetch) {
            UNROLLED for (int i = 0; i < kTileRowBytes; i += kCacheLineBytes) {
              prefetch_to_l2(upcoming + offset + i);
            }
          }
          tile.add_word(probabilities + key, kBlockKeys,
                        [&](int column) INLINED { return values + offset + column * kWordBytes; });
        }
      }
      tile.save(outputs + first_dim, padded_dim);
    });
  }

  // Sets to -infinity the scores of the keys that a query at this position does not see. Those can
  // only be at the two ends of the block.
  INLINE void mask(const KeyBlock& block, int64_t end, int64_t position, float* scores) const {
    const int32_t first_seen = first_key(position) - block.first_position;
    const int32_t last_seen = position - block.first_position;
    const auto mask_vector = [&](int32_t key) INLINED {
      const Ints keys = lane_numbers() + key;
      const Ints is_seen = (keys >= first_seen) & (keys <= last_seen);
      store(scores + key, is_seen ? load(scores + key) : splat(-INFINITY));
    };
    for (int64_t key = block.begin; key < std::min<int64_t>(first_seen, end); key += kLanes) {
      mask_vector(key);
    }
    for (int64_t key = end - kLanes; key >= block.begin && key + kLanes > last_seen + 1;
         key -= kLanes) {
      mask_vector(key);
    }
  }

  // Turns scores into unnormalized probabilities, and sets `rescale` to the factor on what each
  // query has summed so far. The queries are interleaved, because each one's arithmetic is one
  // dependency chain.
  template <int Height>
  static INLINE void update_softmax(int64_t begin, int64_t end, const float* scores,
                                    Softmax* softmax, Operand* probabilities, float* rescale) {
    Vec max_score[Height];
    Vec total[Height];
    UNROLLED for (int row = 0; row < Height; ++row) max_score[row] = splat(softmax[row].max_score);
    for (int64_t key = begin; key < end; key += kLanes) {
      UNROLLED for (int row = 0; row < Height; ++row) {
        max_score[row] = maximum(max_score[row], load(scores + row * kBlockKeys + key));
      }
    }
    UNROLLED for (int row = 0; row < Height; ++row) {
      max_score[row] = splat(lane_max(max_score[row]));
      const Vec factor = pow2(softmax[row].max_score - max_score[row]);
      total[row] = softmax[row].total * factor;
      rescale[row] = factor[0];
      softmax[row].max_score = max_score[row][0];
    }
    for (int64_t key = begin; key < end; key += kLanes) {
      UNROLLED for (int row = 0; row < Height; ++row) {
        const Vec probability =
            Format::operand_pow2(load(scores + row * kBlockKeys + key) - max_score[row]);
        total[row] += probability;
        Format::store_operands(probabilities + row * kBlockKeys + key, probability);
      }
    }
    UNROLLED for (int row = 0; row < Height; ++row) softmax[row].total = total[row];
  }

  const KvTiles<Format> kv_;
  const AttentionParams& params_;
};
