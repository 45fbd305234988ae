// The gated delta rule. It takes one token after another, so any chunking gives the same state.
//
// A key head's part of a page is its recurrent state, [value head][key dim][padded value dim], and
// then its convolution state, [earlier token][channel]. ops.DeltaNet describes the input's columns.
#pragma once
#include "rowwise.h"

class DeltaNet {
 public:
  DeltaNet(const Op& op, const Step& step)
      : op_(op),
        step_(step),
        params_(op.params_as<DeltaNetParams>()),
        value_floats_(params_.value_heads_per_key * params_.value_dim),
        channels_(2 * params_.key_dim + value_floats_),
        padded_value_dim_(round_up(params_.value_dim, kPaddingFloats)),
        qkv_stride_(round_up(channels_, kPaddingFloats) + 2 * kPaddingFloats) {}

  void run(ThreadPool& threads) const {
    threads.run(step_.num_sequences * params_.key_heads, [&](int64_t task) {
      advance(step_.sequences[task / params_.key_heads], task % params_.key_heads);
    });
  }

 private:
  static constexpr int64_t kPageToRead = 0;  // in a state group's page table
  static constexpr int64_t kPageToWrite = 1;
  static constexpr float kL2NormEps = 1e-6f;
  static constexpr float kSoftplusThreshold = 20;  // Above it, softplus(x) is x, as in torch.

  // How one token changes one value head's state.
  struct Gates {
    float beta;   // how strongly the token is written
    float decay;  // the factor on the state before that
  };

  // These return where the parts of one row of the input start.
  const float* qkv_input(int64_t row, int64_t key_head) const {
    return op_.in[0][row] + key_head * channels_;
  }
  const float* output_gates(int64_t row) const { return qkv_input(row, params_.key_heads); }
  const float* beta_inputs(int64_t row) const {
    return output_gates(row) + params_.key_heads * value_floats_;
  }
  const float* decay_inputs(int64_t row) const {
    return beta_inputs(row) + params_.key_heads * params_.value_heads_per_key;
  }

  // Runs one sequence's new tokens through one key head, and the value heads that it serves.
  void advance(const Span& span, int64_t key_head) const {
    thread_local Scratch qkv_memory;
    thread_local Scratch output_memory;
    thread_local Scratch gate_memory;
    float* qkv = qkv_memory.get<float>(span.num_tokens * qkv_stride_);
    float* outputs = output_memory.get<float>(span.num_tokens * padded_value_dim_);
    Gates* gates = gate_memory.get<Gates>(span.num_tokens);

    const int64_t state_floats = params_.key_dim * padded_value_dim_;  // of one value head
    float* page = load_page(span, key_head);
    float* conv_state = page + params_.value_heads_per_key * state_floats;
    convolve(span, key_head, conv_state, qkv);
    for (int64_t head = 0; head < params_.value_heads_per_key; ++head) {
      compute_gates(span, key_head, head, gates);
      // A state's columns are independent, so a few of them at a time go through all the tokens. An
      // update has two tiles of one row, which take the registers of one tile of two rows.
      for_column_tiles<2>(0, padded_value_dim_, [&](auto vecs, int64_t first_dim) {
        for (int64_t token = 0; token < span.num_tokens; ++token) {
          update<vecs()>(page + head * state_floats + first_dim, qkv + token * qkv_stride_,
                         head * params_.value_dim + first_dim, gates[token],
                         outputs + token * padded_value_dim_ + first_dim);
        }
      });
      write_results(span, key_head, head, outputs);
    }
  }

  // Returns the key head's part of the page to write, holding the state from before these tokens.
  float* load_page(const Span& span, int64_t key_head) const {
    const int64_t recurrent_floats =
        params_.value_heads_per_key * params_.key_dim * padded_value_dim_;
    const int64_t conv_floats = (params_.conv_kernel_size - 1) * channels_;
    auto* page = reinterpret_cast<float*>(step_.page(params_.cache, span, kPageToWrite, key_head));
    const auto* source =
        reinterpret_cast<float*>(step_.page(params_.cache, span, kPageToRead, key_head));
    if (span.position == 0) {
      std::fill_n(page, recurrent_floats + conv_floats, 0.0f);
    } else if (source != page) {
      std::copy_n(source, recurrent_floats + conv_floats, page);
    }
    return page;
  }

  // Fills `qkv` with each token's [q | k | values], after the convolution, SiLU and the norms of q
  // and k. Leaves the last inputs in `conv_state`.
  void convolve(const Span& span, int64_t key_head, float* conv_state, float* qkv) const {
    const int64_t kept_tokens = params_.conv_kernel_size - 1;
    const auto input_at = [&](int64_t token) {  // A negative token is one of an earlier step.
      return token < 0 ? conv_state + (kept_tokens + token) * channels_
                       : qkv_input(span.first_row + token, key_head);
    };
    for (int64_t token = 0; token < span.num_tokens; ++token) {
      float* row = qkv + token * qkv_stride_;
      std::fill_n(row, qkv_stride_, 0.0f);
      for (int64_t i = 0; i < params_.conv_kernel_size; ++i) {
        const float* x = input_at(token - kept_tokens + i);
        const float* weight =
            params_.convolution + (key_head * params_.conv_kernel_size + i) * channels_;
        for (int64_t channel = 0; channel < channels_; ++channel) {
          row[channel] += x[channel] * weight[channel];
        }
      }
      for (int64_t channel = 0; channel < channels_; channel += kLanes) {
        store(row + channel, silu(load(row + channel)));
      }
      normalize(row, /*squared_divisor=*/params_.key_dim);
      normalize(row + params_.key_dim, /*squared_divisor=*/1);
    }
    for (int64_t i = 0; i < kept_tokens; ++i) {
      std::copy_n(input_at(span.num_tokens - kept_tokens + i), channels_,
                  conv_state + i * channels_);
    }
  }

  // Scales a query or a key to the length 1 / sqrt(squared_divisor).
  INLINE void normalize(float* x, float squared_divisor) const {
    const float squares = sum_of_squares(x, params_.key_dim) + kL2NormEps;
    const float scale = 1.0f / std::sqrt(squares * squared_divisor);
    for (int64_t dim = 0; dim < params_.key_dim; ++dim) x[dim] *= scale;
  }

  // `head` counts the value heads of this key head, here and in write_results.
  void compute_gates(const Span& span, int64_t key_head, int64_t head, Gates* gates) const {
    const int64_t value_head = key_head * params_.value_heads_per_key + head;
    for (int64_t token = 0; token < span.num_tokens; ++token) {
      const int64_t row = span.first_row + token;
      const float x = decay_inputs(row)[value_head] + params_.decay_bias[value_head];
      // The C library's float functions round differently in its releases, so these take doubles.
      const float softplus = x > kSoftplusThreshold ? x : std::log1p(std::exp(double{x}));
      gates[token].beta = sigmoid(splat(beta_inputs(row)[value_head]))[0];
      gates[token].decay = std::exp(double{-params_.decay_rate[value_head] * softplus});
    }
  }

  // Applies one token to Vecs vectors of a state's columns, whose values start at `first_value`:
  //
  //   delta = (value - decay * (k x state)) * beta
  //   state = decay * state + outer(k, delta)
  //   output = q x state
  template <int Vecs>
  INLINE void update(float* state, const float* qkv, int64_t first_value, const Gates& gates,
                     float* output) const {
    const int64_t key_dim = params_.key_dim;
    const int64_t stride = padded_value_dim_;
    const float* q = qkv;
    const float* k = q + key_dim;
    const float* value = k + key_dim + first_value;
    const Vec decay = splat(gates.decay);
    Tile<Float32, 1, Vecs> delta;
    Tile<Float32, 1, Vecs> result;
    delta.clear();
    result.clear();
    for (int64_t dim = 0; dim < key_dim; ++dim) {
      delta.add_word(k + dim, 0, [&](int column) INLINED { return state + dim * stride + column; });
    }
    delta.each([&](Vec& sum, int, int column) INLINED {
      sum = (load(value + column) - sum * decay) * gates.beta;
    });
    for (int64_t dim = 0; dim < key_dim; ++dim) {
      const Vec key = splat(k[dim]);
      const Vec query = splat(q[dim]);
      result.each([&](Vec& sum, int, int column) INLINED {
        float* cells = state + dim * stride + column;
        const Vec updated = mul_add(key, delta.sums[0][column / kLanes], load(cells) * decay);
        store(cells, updated);
        sum = mul_add(query, updated, sum);
      });
    }
    result.save(output, 0);
  }

  // Norms one value head's outputs, and multiplies them by the SiLU of their gates, into the op's
  // result.
  void write_results(const Span& span, int64_t key_head, int64_t head, float* outputs) const {
    const int64_t value_dim = params_.value_dim;
    const int64_t value_head = key_head * params_.value_heads_per_key + head;
    for (int64_t token = 0; token < span.num_tokens; ++token) {
      float* output = outputs + token * padded_value_dim_;
      float* out = op_.out[span.first_row + token] + value_head * value_dim;
      const float* output_gate = output_gates(span.first_row + token) + value_head * value_dim;
      rms_norm(output, params_.norm, value_dim, output);
      for (int64_t dim = 0; dim < value_dim; dim += kLanes) {
        store_first(out + dim, load(output + dim) * silu(load(output_gate + dim)), value_dim - dim);
      }
    }
  }

  const Op& op_;
  const Step& step_;
  const DeltaNetParams& params_;
  const int64_t value_floats_;  // of all the value heads of one key head
  const int64_t channels_;      // one key head's inputs that are convolved
  const int64_t padded_value_dim_;
  const int64_t qkv_stride_;  // with room to read the last value head's padding
};
