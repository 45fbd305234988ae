// What Python hands to the library. abi.py declares the same structures, field for field.
#pragma once
#include <cstdint>

constexpr int64_t kPageTokens = 16;
constexpr int64_t kPanel = 64;  // outputs in one panel of a packed matrix

enum Kind : int64_t { kEmbed, kRmsNorm, kLinear, kSwiGlu, kAttention, kSampledRows };

// One recorded operation. Activations are float32 rows; their strides count floats and leave
// room for a whole panel.
struct Op {
  int64_t kind;
  int64_t sampled;  // runs on the sampled rows only, not on every token
  const float* in;
  int64_t in_width, in_stride;
  float* out;
  int64_t out_width, out_stride;
  const float* residual;  // shaped like out, or null
  const void* weight;     // a packed matrix, or a norm's float32 gains
  const float* bias;      // in the packed matrix's column order, or null
  double eps;

  // Attention only.
  int64_t heads, kv_heads, head_dim;
  int64_t window;  // 0: the whole context
  int64_t group;   // which page table to use
  const float* q_norm;
  const float* k_norm;
  const float* rope;  // [position][cos | sin][head_dim / 2]
  char* cache;        // this layer's K tile for head 0 in page 0; its V tile follows
  int64_t page_stride_bytes, head_stride_bytes;
};

// The new tokens of one sequence that fall in one page.
struct Span {
  int32_t row, position, count;
  int32_t table;  // where the sequence's page table starts
};

struct Step {
  int64_t tokens, sampled, spans;
  const int32_t* token_ids;
  const int32_t* sampled_rows;
  const Span* span;
  const int32_t* tables;  // [group][table_stride]
  int64_t table_stride;
};
