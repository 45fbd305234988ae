// What Python hands to the library. abi.py declares the same structures, field for field.
// kvrelay/graph/ops.py says what each op computes.
#pragma once
#include <cstdint>

constexpr int64_t kPageTokens = 16;
constexpr int64_t kPanelOutputs = 64;  // in one panel of a packed matrix
// Rows and heads are padded to the widest vector of any build.
constexpr int64_t kPaddingFloats = 16;
constexpr int kMaxOpInputs = 4;

enum Codec : int64_t { kDense, kInt8, kInt4, kFp8, kNf4, kNvFp4, kMxFp4 };

enum GluKind : int64_t { kSiluGlu, kGeluTanhGlu, kClampedGlu };

enum Kind : int64_t {
  //                Op::in                     Op::params
  kEmbed,        // none                       a Matrix, whose in_offset is its first token
  kRmsNorm,      // x                          a Norm
  kLinear,       // x, residual                any number of Matrix
  kSwiGlu,       // x                          a SwiGluParams
  kGate,         // x, gate
  kExperts,      // x, residual, logits        an ExpertsParams
  kAttention,    // [queries | keys | values]  an AttentionParams
                 // or, over latents: absorbed queries, queries, latents, and picks if it is sparse
  kDeltaNet,     // x                          a DeltaNetParams
  kSampledRows,  // x
  kAdd,          // x, y
  kMultiply,     // x, y
  kScale,        // x                          a ScaleParams
  kSilu,         // x
  kGelu,         // x
  kGeluTanh,     // x
  kTanh,         // x
  kSigmoid,      // x
  kSoftCap,      // x                          a SoftCapParams
  kConcat,       // none                       a Rows for each run of columns
  kSumSquares,   // x                          any number of Section, which need no norm
  kSectionNorm,  // x, sums                    any number of Section
  kIndexer,      // queries, key, head weights an IndexerParams
  kNumKinds,
};

// A matrix of activations. Each row is followed by at least one vector of padding, which holds
// arbitrary values. So a kernel may read and write whole vectors at the end of a row.
struct Rows {
  float* data;  // null for an input that is left out
  int64_t width;
  int64_t stride;  // in floats

  float* operator[](int64_t row) const { return data + row * stride; }
};

struct Op {
  int64_t kind;
  int64_t on_sampled_rows;  // whether the result has only the sampled rows, and not every token's
  Rows in[kMaxOpInputs];
  Rows out;
  const void* params;
  int64_t num_params;

  template <class Params>
  const Params& params_as() const {
    return *static_cast<const Params*>(params);
  }
};

// A weight matrix, cut into panels of kPanelOutputs outputs. A panel is a series of "word rows",
// each of which has one 32-bit word for every output. In a dense matrix, a word holds one float32
// input or two neighbouring bfloat16 inputs. codecs.h describes the quantized layouts.
struct Matrix {
  const char* data;
  const float* bias;           // padded to whole vectors, or null
  const int32_t* input_order;  // the input that each column multiplies, or null
  const float* levels;         // what each code stands for, if the codec is NF4 or an FP4
  int64_t outputs;
  int64_t inputs;
  int64_t codec;
  int64_t group_size;  // how many inputs share a scale, or 0 if the matrix is dense
  int64_t in_offset;   // the first column of the input that it reads
  int64_t out_offset;  // the first column of the result that it writes
  double tensor_scale;  // NVFP4's factor on the whole matrix
};

struct Norm {
  const float* weight;  // null if there is no norm
  double eps;
};

struct ScaleParams {
  double factor;
  const float* weight;  // one more factor, or null
};

struct SoftCapParams {
  double cap;
};

// The next columns of a row. They are this rank's shard of a vector that is normed as a whole.
struct Section {
  Norm norm;
  int64_t width;
  int64_t whole_width;  // of the vector, over all ranks
};

// The fields are those of ops.Glu.
struct Glu {
  int64_t kind;
  double alpha;
  double limit;
};

struct SwiGluParams {
  Matrix gate;
  Matrix up;
  Glu glu;
};

// The fields from top_k on are those of ops.Routing.
struct ExpertsParams {
  const Matrix* matrices;  // gate, up and down for each local expert
  const float* bias;       // on the scores by which experts are picked, or null
  Glu glu;
  int64_t first_expert;
  int64_t local_experts;  // how many this rank holds
  int64_t top_k;
  int64_t softmax;  // or else sigmoid
  int64_t groups;
  int64_t top_groups;
  int64_t group_rank;
  int64_t normalize;
  int64_t weigh_input;
  double scale;
  const float* expert_scales;  // one for every expert of the layer, or null
};

// Where one layer lies in the pages of its cache group.
struct Cache {
  char* data;  // this layer's part of head 0 in page 0
  int64_t group;
  int64_t page_stride_bytes;
  int64_t head_stride_bytes;
};

// An FP8 cache holds keys and values divided by these. A latent has one scale, given twice.
struct KvScale {
  float key;
  float value;
};

struct AttentionParams {
  Cache cache;
  Norm q_norm;
  Norm k_norm;
  Norm v_norm;
  const float* sinks;        // one for each head, or null
  const float* rope_table;   // [position][cos | sin][frequency]
  int64_t rope_frequencies;  // 0 if there is no rotary embedding
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  int64_t latent_dim;         // 0 unless the cache holds latents
  int64_t top_k;              // how many picks a token has, or 0 if attention is not sparse
  int64_t window;             // 0 if there is none
  int64_t chunk;              // 0 if there is none
  const KvScale* fp8_scales;  // one for each KV head, or null if the cache is not FP8
  int64_t only_sampled_rows;  // whether the other rows of the result go unread
  int64_t only_queries;       // whether an earlier op has cached this step's keys and values
  int64_t temperature_step;   // 0 if there is no temperature
  int64_t temperature_shift;
  double temperature_gain;
  double scale;  // of the scores
};

struct IndexerParams {
  Cache cache;
  Norm key_norm;  // It is applied once the key's mean has been subtracted.
  const float* key_bias;
  const float* rope_table;  // as in AttentionParams
  int64_t rope_frequencies;
  int64_t heads;
  int64_t head_dim;
  int64_t top_k;
  int64_t is_fp8;  // whether the cache is FP8
};

struct DeltaNetParams {
  Cache cache;
  Norm norm;
  const float* convolution;  // [key head][position in the kernel][channel]
  const float* decay_rate;   // [value head]
  const float* decay_bias;   // [value head]
  int64_t key_heads;
  int64_t value_heads_per_key;
  int64_t key_dim;
  int64_t value_dim;
  int64_t conv_kernel_size;
};

// Consecutive new tokens of one sequence.
struct Span {
  int32_t first_row;
  int32_t position;  // of the first token
  int32_t num_tokens;
  int32_t tables_at;  // where the sequence's part of Step::tables starts
  int32_t has_sampled_rows;

  // Returns the span of the tokens from `begin` up to `end`.
  Span slice(int32_t begin, int32_t end) const {
    return {first_row + begin, position + begin, end - begin, tables_at, has_sampled_rows};
  }
};

// The batch of one step.
struct Step {
  int64_t num_tokens;
  int64_t num_sampled;
  int64_t num_page_spans;
  int64_t num_sequences;
  const int32_t* token_ids;
  const int32_t* sampled_rows;
  const Span* page_spans;  // the sequences' new tokens, cut at every page boundary
  const Span* sequences;   // each sequence's new tokens, whole
  // For each sequence: the index at which each cache group's page table starts, then those tables.
  const int32_t* tables;

  // Returns one head's part of the page at this index of the sequence's page table.
  char* page(const Cache& cache, const Span& span, int64_t index, int64_t head) const {
    const int32_t table_start = tables[span.tables_at + cache.group];
    const int64_t page_number = tables[table_start + index];
    return cache.data + page_number * cache.page_stride_bytes + head * cache.head_stride_bytes;
  }
};

// Lets a worker borrow its neighbour's cores. The two times are in memory that both have mapped.
struct CoreSharing {
  int64_t* own_busy_until_ns;
  int64_t* neighbour_busy_until_ns;
  const int32_t* neighbour_cpus;
  int64_t num_neighbour_cpus;
};
