// Latent attention in which a token sees only the positions that indexer.h has picked for it.
//
// The picked latents are gathered into K tiles and V tiles, and attention.h then takes them for a
// sequence of top_k tokens. So a token's cost does not grow with its context.
//
// Here a page is [token][dim], and not a K tile. A K tile spreads each token over all of its cache
// lines, so that reading one latent would cost as much as reading sixteen.
#pragma once
#include "attention.h"

template <class Format>
class SparseAttention : Attention<Format> {
  using Dense = Attention<Format>;
  using Dense::kBlockKeys;
  using Dense::kBlockPages;
  using Dense::kv_;
  using Dense::params_;
  using typename Dense::KeyBlock;
  using typename Dense::Operand;
  using typename Dense::Softmax;
  using typename Dense::Task;
  using Stored = typename Format::Stored;
  static constexpr int kPerWord = Format::kPerWord;

  // The latents that a span attends to, in rising order of their positions.
  struct Keys {
    const Span& span;
    const int32_t* positions;  // or null, if they are the sequence's first `count`
    int64_t count;
  };

 public:
  SparseAttention(const Op& op, const Step& step)
      : Dense(op, step),
        latent_bytes_(kv_.padded_dim * (params_.fp8_scales ? 1 : sizeof(Stored))) {}

  void run(ThreadPool& threads) const {
    const Step& step = kv_.step;
    threads.run(step.num_page_spans, [&](int64_t i) { write_latents(step.page_spans[i]); });
    const std::vector<Span> spans = spans_that_share_keys();
    const std::vector<Task> tasks = make_tasks(spans, threads.size());
    threads.run(tasks.size(), [&](int64_t i) { attend(tasks[i]); });
  }

 private:
  char* latent_at(const Span& span, int64_t position) const {
    char* page = kv_.step.page(params_.cache, span, position / kPageTokens, 0);
    return page + position % kPageTokens * latent_bytes_;
  }

  void write_latents(const Span& span) const {
    thread_local Scratch memory;
    float* latent = memory.get<float>(kv_.padded_dim);
    const float scale = kv_.scale_of(0).key;
    for (int64_t token = 0; token < span.num_tokens; ++token) {
      kv_.prepare_key(kv_.op.in[2][span.first_row + token], span.position + token, latent);
      char* stored = latent_at(span, span.position + token);
      if (params_.fp8_scales) {
        std::transform(latent, latent + kv_.padded_dim, reinterpret_cast<uint8_t*>(stored),
                       [scale](float x) { return Fp8::narrow(x / scale); });
      } else {
        std::transform(latent, latent + kv_.padded_dim, reinterpret_cast<Stored*>(stored),
                       [](float x) { return Format::narrow(x); });
      }
    }
  }

  // A page's tokens before position top_k stay together, since they see the sequence from its
  // start. Each later token has keys of its own.
  std::vector<Span> spans_that_share_keys() const {
    std::vector<Span> spans;
    for (int64_t i = 0; i < kv_.step.num_page_spans; ++i) {
      const Span& span = kv_.step.page_spans[i];
      int64_t token = std::clamp<int64_t>(params_.top_k - span.position, 0, span.num_tokens);
      if (token > 0) spans.push_back(span.slice(0, token));
      for (; token < span.num_tokens; ++token) spans.push_back(span.slice(token, token + 1));
    }
    return spans;
  }

  std::vector<Task> make_tasks(const std::vector<Span>& spans, int64_t num_threads) const {
    const int64_t heads = params_.heads;
    const int64_t parts_for_threads =
        std::min(ceil_div(heads, Dense::kMinTaskHeads), ceil_div(num_threads, spans.size()));
    std::vector<Task> tasks;
    for (const Span& span : spans) {
      const int64_t parts =
          std::max(parts_for_threads, ceil_div(heads * span.num_tokens, Dense::kMaxTaskQueries));
      for (int64_t part = 0; part < parts; ++part) {
        Task task{};
        task.span = &span;
        task.first_head = part_start(heads, parts, part);
        task.num_heads = part_start(heads, parts, part + 1) - task.first_head;
        tasks.push_back(task);
      }
    }
    return tasks;
  }

  Keys keys_of(const Span& span) const {
    if (span.position < params_.top_k) return {span, nullptr, span.position + span.num_tokens};
    return {span, reinterpret_cast<const int32_t*>(kv_.op.in[3][span.first_row]), params_.top_k};
  }

  void attend(const Task& task) const {
    thread_local Scratch query_memory;
    thread_local Scratch output_memory;
    thread_local Scratch softmax_memory;
    const int64_t num_queries = task.span->num_tokens * task.num_heads;
    const int64_t stride = kv_.padded_dim;
    Operand* queries = query_memory.get<Operand>(num_queries * stride);
    float* outputs = output_memory.get<float>(num_queries * stride);
    Softmax* softmax = softmax_memory.get<Softmax>(num_queries);
    this->start_queries(task, queries, softmax, outputs);

    // The causal mask counts gathered keys, and a token that has picks comes last among them.
    const Keys keys = keys_of(*task.span);
    for (int64_t query = 0; query < num_queries; ++query) {
      softmax[query].position = std::min<int64_t>(softmax[query].position, keys.count - 1);
    }
    for (int64_t first_key = 0; first_key < keys.count; first_key += kBlockKeys) {
      const KeyBlock block = gather_block(keys, first_key);
      for_row_tiles(num_queries, [&](auto height, int64_t first, int64_t) {
        this->template attend_to_block<height(), false>(block, queries + first * stride,
                                                         softmax + first, outputs + first * stride);
      });
    }
    this->write_results(task, softmax, outputs);
  }

  KeyBlock gather_block(const Keys& keys, int64_t first_key) const {
    thread_local Scratch tile_memory;
    thread_local Scratch latent_memory;
    char* tiles = tile_memory.get<char>(kBlockPages * 2 * kv_.tile_bytes);
    // The last latent is followed by padding, since latents are read in whole vectors.
    Stored* latents = latent_memory.get<Stored>(kPageTokens * kv_.padded_dim + kPerWord * kLanes);
    KeyBlock block{};
    block.first_position = first_key;
    block.end = std::min(kBlockKeys, keys.count - first_key);
    for (int64_t i = 0; i * kPageTokens < block.end; ++i, tiles += 2 * kv_.tile_bytes) {
      for (int64_t slot = 0; slot < kPageTokens; ++slot) {
        read_latent(keys, first_key + i * kPageTokens + slot, latents + slot * kv_.padded_dim);
      }
      make_k_tile(latents, tiles);
      make_v_tile(latents, reinterpret_cast<Stored*>(tiles + kv_.tile_bytes));
      block.k_tiles[i] = tiles;
    }
    return block;
  }

  // Copies one of the keys, or zeros if it lies past their end. Prefetches one of the next tile's.
  INLINE void read_latent(const Keys& keys, int64_t key, Stored* to) const {
    const auto address_of = [&](int64_t index) INLINED {
      return latent_at(keys.span, keys.positions ? keys.positions[index] : index);
    };
    if (key + kPageTokens < keys.count) {
      const char* upcoming = address_of(key + kPageTokens);
      for (int64_t i = 0; i < latent_bytes_; i += kCacheLineBytes) prefetch_to_l2(upcoming + i);
    }
    if (key >= keys.count) {
      std::fill_n(to, kv_.padded_dim, Stored{});
    } else if (params_.fp8_scales) {
      widen_fp8(address_of(key), kv_.padded_dim, to);
    } else {
      std::memcpy(to, address_of(key), latent_bytes_);
    }
  }

  // Turns [token][word of dims] into [word of dims][token].
  void make_k_tile(const Stored* latents, char* __restrict tile) const {
    const int64_t words = kv_.padded_dim / kPerWord;
    for (int64_t word = 0; word < words; word += kLanes) {
      for (int64_t token = 0; token < kPageTokens; token += kLanes) {
        Words square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          square[i] = load<Words>(latents + ((token + i) * words + word) * kPerWord);
        }
        transpose_square(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          if (word + i >= words) break;
          store(tile + ((word + i) * kPageTokens + token) * kWordBytes, square[i]);
        }
      }
    }
  }

  // Turns [token][dim] into [word of tokens][dim].
  void make_v_tile(const Stored* latents, Stored* __restrict tile) const {
    const int64_t padded_dim = kv_.padded_dim;
    const int64_t padded_value_dim = kv_.padded_value_dim;
    for (int64_t token = 0; token < kPageTokens; token += kPerWord) {
      const Stored* from = latents + token * padded_dim;
      Stored* to = tile + token * padded_value_dim;
      for (int64_t dim = 0; dim < padded_value_dim; ++dim) {
        for (int i = 0; i < kPerWord; ++i) to[dim * kPerWord + i] = from[i * padded_dim + dim];
      }
    }
  }

  const int64_t latent_bytes_;  // in a page
};
