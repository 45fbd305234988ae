// What attention reads and writes: its queries, and the keys and values in the pages.
//
// For each KV head and layer, a page holds two tiles. Each is laid out as a matmul reads it, with
// the summed dimension outermost, and with that dimension's neighbours sharing a word in bfloat16:
//
//   K tile: [word of dims][token]        V tile: [word of tokens][dim]
//
// A latent is both key and value, and is stored once, as a K tile. An FP8 cache keeps the same
// order, with a byte for each number. Both are expanded to a plain K tile and V tile before they
// are read. Sparse attention keeps its latents in another order, which sparse_attention.h gives.
#pragma once
#include "codecs.h"
#include "rowwise.h"

// Applies a rotary embedding with `half` frequencies to the first 2 * half numbers of x.
INLINE void rotate(const float* rope_table, int64_t half, int64_t position, float* x) {
  const float* cosines = rope_table + position * 2 * half;
  const float* sines = cosines + half;
  for_elements(half, [&](auto unit, int64_t i) INLINED {
    using Unit = decltype(unit);
    const Unit low = load<Unit>(x + i);
    const Unit high = load<Unit>(x + half + i);
    const Unit cos = load<Unit>(cosines + i);
    const Unit sin = load<Unit>(sines + i);
    store(x + i, low * cos - high * sin);
    store(x + half + i, high * cos + low * sin);
  });
}

// Decodes whole vectors of FP8 codes to float32 or bfloat16, either of which holds them exactly.
template <class Stored>
void widen_fp8(const char* codes, int64_t count, Stored* __restrict to) {
  using HalfWords = uint16_t __attribute__((vector_size(kLanes * sizeof(uint16_t))));
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec values = Fp8::widen(load_bytes(codes + i));
    if constexpr (std::is_same_v<Stored, float>) {
      store(to + i, values);
    } else {
      store(to + i, __builtin_convertvector((Words)values >> 16, HalfWords));
    }
  }
}

template <class Format>
class KvTiles {
  using Stored = typename Format::Stored;
  static constexpr int kPerWord = Format::kPerWord;

 public:
  KvTiles(const Op& op, const Step& step)
      : op(op),
        step(step),
        params(op.params_as<AttentionParams>()),
        padded_dim(round_up(params.head_dim, kPaddingFloats)),
        value_dim(params.latent_dim ? params.latent_dim : params.head_dim),
        padded_value_dim(round_up(value_dim, kPaddingFloats)),
        tile_bytes(padded_dim * kPageTokens * sizeof(Stored)) {}

  const Op& op;
  const Step& step;
  const AttentionParams& params;
  const int64_t padded_dim;  // of a query or a key
  const int64_t value_dim;
  const int64_t padded_value_dim;
  const int64_t tile_bytes;  // of a plain K tile, after which its V tile starts

  bool is_readable_in_place() const { return !params.fp8_scales && !params.latent_dim; }

  KvScale scale_of(int64_t kv_head) const {
    return params.fp8_scales ? params.fp8_scales[kv_head] : KvScale{1, 1};
  }

  // Writes one query to `out`: normed, rotated, and padded with zeros. Returns its scores' factor.
  float prepare_query(int64_t row, int64_t position, int64_t head, float* out) const {
    const int64_t latent_dim = params.latent_dim;
    if (latent_dim) {
      // The absorbed query comes first, and then the rotary end of the query that it was made from.
      const int64_t rotary_dim = params.head_dim - latent_dim;
      const int64_t query_dim = op.in[1].width / params.heads;
      std::copy_n(op.in[0][row] + head * latent_dim, latent_dim, out);
      std::copy_n(op.in[1][row] + (head + 1) * query_dim - rotary_dim, rotary_dim,
                  out + latent_dim);
    } else {
      rms_norm(op.in[0][row] + head * params.head_dim, params.q_norm, params.head_dim, out);
    }
    rotate_and_pad(position, out);
    if (!params.temperature_step) return params.scale;
    const double whole_steps = (position + params.temperature_shift) / params.temperature_step;
    return params.scale * (1 + params.temperature_gain * std::log1p(whole_steps));
  }

  // Writes one key or latent to `out`: normed, rotated, and padded with zeros.
  INLINE void prepare_key(const float* raw_key, int64_t position, float* out) const {
    // The norm covers a whole key, but not the rotary end of a latent.
    rms_norm(raw_key, params.k_norm, value_dim, out);
    std::copy(raw_key + value_dim, raw_key + params.head_dim, out + value_dim);
    rotate_and_pad(position, out);
  }

  // Caches the keys and values of a span that lies within one page.
  void write(const Span& span) const {
    if (params.fp8_scales) {
      write_as<uint8_t>(span, [](float x, float scale) { return Fp8::narrow(x / scale); });
    } else {
      write_as<Stored>(span, [](float x, float) { return Format::narrow(x); });
    }
  }

  // Makes a plain K tile and V tile from a page that is not readable in place.
  void expand(const char* page, char* tiles) const {
    if (params.fp8_scales) {
      const int64_t stored_tiles = params.latent_dim ? 1 : 2;
      widen_fp8(page, padded_dim * kPageTokens * stored_tiles, reinterpret_cast<Stored*>(tiles));
    } else {
      std::memcpy(tiles, page, tile_bytes);
    }
    if (params.latent_dim) transpose(tiles, tiles + tile_bytes);
  }

 private:
  // Applies the rotary embedding to a query or a key, and zeroes its padding.
  void rotate_and_pad(int64_t position, float* x) const {
    rotate(params.rope_table, params.rope_frequencies, position, x + params.latent_dim);
    std::fill(x + params.head_dim, x + padded_dim, 0.0f);
  }

  // narrow(x, scale) returns the Item that the cache holds for x.
  //
  // In bfloat16, two tokens share each word of a V tile, and a word is read whole. So writing the
  // first token also zeroes the second, which could otherwise be a NaN that the page's last user
  // left there.
  template <class Item, class Narrow>
  void write_as(const Span& span, const Narrow& narrow) const {
    thread_local Scratch key_memory;
    float* key = key_memory.get<float>(2 * padded_dim);
    float* normed_value = key + padded_dim;
    const int64_t head_dim = params.head_dim;
    const bool is_latent = params.latent_dim != 0;
    for (int64_t head = 0; head < params.kv_heads; ++head) {
      const KvScale scale = scale_of(head);
      auto* k_tile =
          reinterpret_cast<Item*>(step.page(params.cache, span, span.position / kPageTokens, head));
      for (int64_t token = 0; token < span.num_tokens; ++token) {
        const int64_t slot = (span.position + token) % kPageTokens;
        const int64_t row = span.first_row + token;
        const bool starts_word = slot % kPerWord == 0;

        const float* raw_key =
            is_latent ? op.in[2][row] : op.in[0][row] + (params.heads + head) * head_dim;
        prepare_key(raw_key, span.position + token, key);
        for (int64_t dim = 0; dim < padded_dim; dim += kPerWord) {
          Item* word = k_tile + dim * kPageTokens + slot * kPerWord;
          if (is_latent && starts_word) std::fill_n(word, kPerWord * kPerWord, Item{});
          for (int i = 0; i < kPerWord; ++i) word[i] = narrow(key[dim + i], scale.key);
        }
        if (is_latent) continue;

        Item* v_tile = k_tile + padded_dim * kPageTokens;
        Item* words = v_tile + slot / kPerWord * kPerWord * padded_dim;
        if (starts_word) std::fill_n(words, padded_dim * kPerWord, Item{});
        const float* value = raw_key + params.kv_heads * head_dim;
        if (params.v_norm.weight) {
          rms_norm(value, params.v_norm, head_dim, normed_value);
          value = normed_value;
        }
        for (int64_t dim = 0; dim < head_dim; ++dim) {
          words[dim * kPerWord + slot % kPerWord] = narrow(value[dim], scale.value);
        }
      }
    }
  }

  // Makes a V tile from a K tile, in blocks of kPerWord dims by kPerWord tokens.
  void transpose(const char* k_tile, char* __restrict v_tile) const {
    using Block = std::conditional_t<kPerWord == 1, uint32_t, uint64_t>;
    const int64_t dim_blocks = padded_value_dim / kPerWord;
    const int64_t token_blocks = kPageTokens / kPerWord;
    for (int64_t dim = 0; dim < dim_blocks; ++dim) {
      UNROLLED for (int64_t token = 0; token < token_blocks; ++token) {
        Block block = load<Block>(k_tile + (dim * token_blocks + token) * sizeof(Block));
        if constexpr (kPerWord == 2) {  // Transposing two by two swaps the middle two numbers.
          const Block differing_bits = (block ^ block >> 16) & 0xffff0000u;
          block ^= differing_bits | differing_bits << 16;
        }
        store(v_tile + (token * dim_blocks + dim) * sizeof(Block), block);
      }
    }
  }
};
