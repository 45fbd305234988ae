// What Python hands to the library. abi.py declares the same structures, field for field.
#pragma once
#include <cstdint>

constexpr int64_t kPageTokens = 16;
constexpr int64_t kPanel = 64;  // outputs in one panel of a packed matrix

enum Codec : int64_t { kDense, kInt8, kInt4, kFp8, kNf4 };

// Each kind with its inputs, and what its `details` point to.
enum Kind : int64_t {
  kEmbed,        // -; one Matrix, whose in_offset is its first token
  kRmsNorm,      // x; Norm
  kLinear,       // x, residual; `count` of Matrix
  kSwiGlu,       // x; two of Matrix
  kGate,         // x, gate
  kExperts,      // x, residual, logits; Mixture
  kAttention,    // [queries | keys | values], or absorbed queries, queries and latents; Heads
  kDeltaNet,     // x; Recurrence
  kSampledRows,  // x
  kAdd,          // x, y
  kMultiply,     // x, y
  kScale,        // x; ScaleParams
  kSilu,         // x
  kGelu,         // x
  kGeluTanh,     // x
  kTanh,         // x
  kSigmoid,      // x
};

// Activations. A stride counts floats, and leaves room to read a vector past the width.
struct Rows {
  float* at;
  int64_t width, stride;
  float* operator[](int64_t row) const { return at + row * stride; }
};

struct Op {
  int64_t kind;
  int64_t sampled;  // runs on the sampled rows only, not on every token
  Rows in[3], out;
  const void* details;
  int64_t count;
};

// Dense: [panel][word of inputs][kPanel outputs]. Quantized: codecs.h.
struct Matrix {
  const char* data;
  const float* bias;     // padded to whole panels, or null
  const int32_t* order;  // the input that each column multiplies, or null
  const float* levels;   // of NF4
  int64_t outputs, inputs, codec, group;
  int64_t in_offset, out_offset;  // of its part of a row
};

struct Norm {
  const float* gains;  // null: no norm
  double eps;
};

struct ScaleParams {
  double factor;
};

struct Mixture {
  const Matrix* matrices;  // gate, up and down for each expert held
  const float* bias;
  int64_t first, held, top_k, softmax, groups, top_groups, group_rank, normalize, weigh_input;
  double scale;
};

struct Cache {
  char* at;  // this layer's part of head 0 in page 0
  int64_t group, page_stride_bytes, head_stride_bytes;
};

// An FP8 cache holds keys and values divided by these. A latent has one scale, given twice.
struct KvScale {
  float key, value;
};

struct Heads {
  Cache cache;
  Norm q_norm, k_norm;
  const float* rope;  // [position][cos | sin][frequencies]
  int64_t frequencies, heads, kv_heads, head_dim;
  int64_t latent_dim;     // 0 unless the cache holds latents
  int64_t window, chunk;  // 0: none
  const KvScale* fp8;     // one for each KV head, or null if the cache is not FP8
  int64_t sampled_only;  // nothing reads the other rows
  int64_t temperature_step;
  double temperature_gain, scale;
};

struct Recurrence {
  Cache cache;
  Norm norm;
  const float* convolution;  // [key head][tap][channel]
  const float* rate;
  const float* decay_bias;
  int64_t key_heads, fan, key_dim, value_dim, taps;
};

// New tokens of one sequence: all of them, or those that fall in one page.
struct Span {
  int32_t row, position, count;
  int32_t tables;   // where in Step::tables the sequence's list of tables is
  int32_t sampled;  // whether any of its rows is
};

struct Step {
  int64_t tokens, sampled, spans, sequences;
  const int32_t* token_ids;
  const int32_t* sampled_rows;
  const Span* span;
  const Span* sequence;
  const int32_t* tables;  // for each sequence: where each group's table starts, then the tables

  char* page(const Cache& cache, const Span& of, int64_t index, int64_t head) const {
    const int64_t number = tables[tables[of.tables + cache.group] + index];
    return cache.at + number * cache.page_stride_bytes + head * cache.head_stride_bytes;
  }
};

// Until when this worker and its neighbour are busy, in shared memory, and the neighbour's CPUs.
struct Lending {
  int64_t *own, *neighbour;
  const int32_t* cpus;
  int64_t count;
};
