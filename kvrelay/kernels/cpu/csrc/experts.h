// A mixture of experts.
//
// A "pick" is one row's choice of one expert, and is numbered row * top_k + k. Only the experts
// that some row picks are read, each once for all its rows. A row's results are summed in the order
// of its own picks, so they do not depend on the other rows.
#pragma once
#include "linear.h"

// Picks one row's experts, as ops.Routing describes.
class Router {
 public:
  Router(const ExpertsParams& params, int64_t num_experts)
      : params_(params), num_experts_(num_experts) {}

  void route(const float* logits, int32_t* topk_ids, float* topk_weights) const {
    thread_local Scratch memory;
    const int64_t stride = round_up(num_experts_, kLanes);
    float* scores = memory.get<float>(3 * stride);
    float* selection_scores = scores + stride;
    float* group_scores = selection_scores + stride;
    compute_scores(logits, scores);

    // Logits are in the same order as scores, but lack the ties of a saturated sigmoid.
    const bool selects_by_logit = !params_.softmax && !params_.bias && params_.groups == 1;
    for (int64_t expert = 0; expert < num_experts_; ++expert) {
      const float bias = params_.bias ? params_.bias[expert] : 0;
      const float score = selects_by_logit ? logits[expert] : scores[expert] + bias;
      selection_scores[expert] = std::isnan(score) ? kMasked : score;
    }
    if (params_.groups > 1) mask_losing_groups(selection_scores, group_scores);

    float total = 0;
    for (int64_t k = 0; k < params_.top_k; ++k) {
      topk_ids[k] = take_best(selection_scores, num_experts_);
      topk_weights[k] = scores[topk_ids[k]];
      total += topk_weights[k];
    }
    const float factor = float(params_.scale) / (params_.normalize ? total + kNormalizeEps : 1.0f);
    for (int64_t k = 0; k < params_.top_k; ++k) topk_weights[k] *= factor;
    if (const float* scales = params_.expert_scales) {
      for (int64_t k = 0; k < params_.top_k; ++k) topk_weights[k] *= scales[topk_ids[k]];
    }
  }

 private:
  // A masked expert still ranks above a taken one, so that no expert is ever picked twice.
  static constexpr float kMasked = -3e38f;
  static constexpr float kTaken = -INFINITY;
  static constexpr float kNormalizeEps = 1e-20f;

  // Returns the index of the first largest value, and marks that value as taken.
  static int32_t take_best(float* values, int64_t count) {
    const int32_t best = std::max_element(values, values + count) - values;
    values[best] = kTaken;
    return best;
  }

  void compute_scores(const float* logits, float* scores) const {
    const float max_logit = *std::max_element(logits, logits + num_experts_);
    for (int64_t expert = 0; expert < num_experts_; expert += kLanes) {
      const Vec x = load(logits + expert);
      store(scores + expert, params_.softmax ? pow2((x - max_logit) * kLog2E) : sigmoid(x));
    }
    if (!params_.softmax) return;
    float total = 0;
    for (int64_t expert = 0; expert < num_experts_; ++expert) total += scores[expert];
    for (int64_t expert = 0; expert < num_experts_; ++expert) scores[expert] /= total;
  }

  // Masks every expert outside the best groups. A group's score is that of its best one or two
  // experts.
  void mask_losing_groups(float* scores, float* group_scores) const {
    const int64_t group_size = num_experts_ / params_.groups;
    for (int64_t group = 0; group < params_.groups; ++group) {
      const float* members = scores + group * group_size;
      float best[2] = {0, 0};
      std::partial_sort_copy(members, members + group_size, best, best + params_.group_rank,
                             std::greater<float>());
      group_scores[group] = std::max(kMasked, best[0] + best[1]);
    }
    for (int64_t k = 0; k < params_.top_groups; ++k) take_best(group_scores, params_.groups);
    for (int64_t group = 0; group < params_.groups; ++group) {
      if (group_scores[group] != kTaken) {
        std::fill_n(scores + group * group_size, group_size, kMasked);
      }
    }
  }

  const ExpertsParams& params_;
  const int64_t num_experts_;
};

// One run of the op. The picks of local experts are sorted by expert, and each gets a "slot": a row
// of the intermediate results. So an expert's slots are consecutive, and it takes one matmul for
// them all.
template <class Format>
class Experts {
 public:
  Experts(const Op& op, int64_t rows)
      : op_(op),
        params_(op.params_as<ExpertsParams>()),
        rows_(rows),
        num_picks_(rows * params_.top_k) {
    thread_local Scratch index_memory;
    expert_of_pick_ = index_memory.get<int32_t>(4 * num_picks_);
    slot_of_pick_ = expert_of_pick_ + num_picks_;
    pick_of_slot_ = slot_of_pick_ + num_picks_;
    row_of_slot_ = pick_of_slot_ + num_picks_;

    thread_local Scratch float_memory;
    const int64_t hidden_width = params_.matrices[kGateMatrix].outputs;
    const int64_t hidden_stride = round_up(hidden_width, kPaddingFloats) + kPaddingFloats;
    float* floats = float_memory.get<float>(num_picks_ * (hidden_stride + op.out.stride + 2));
    hidden_ = {floats, hidden_width, hidden_stride};
    results_ = {hidden_[num_picks_], op.out.width, op.out.stride};
    weight_of_pick_ = results_[num_picks_];
    weight_of_slot_ = weight_of_pick_ + num_picks_;
  }

  void run(ThreadPool& threads) {
    const Rows& logits = op_.in[2];
    const Router router(params_, logits.width);
    for_rows(threads, rows_, [&](int64_t row) {
      router.route(logits[row], expert_of_pick_ + row * params_.top_k,
                   weight_of_pick_ + row * params_.top_k);
    });
    multiply(threads, assign_slots());
    for_rows(threads, rows_, [&](int64_t row) { combine(row); });
  }

 private:
  enum { kGateMatrix, kUpMatrix, kDownMatrix, kMatricesPerExpert };
  static constexpr int32_t kNoSlot = -1;  // for a pick of another rank's expert

  // Returns the number of slots. From here on, experts are numbered from this rank's first.
  int64_t assign_slots() {
    int64_t num_slots = 0;
    for (int64_t pick = 0; pick < num_picks_; ++pick) {
      slot_of_pick_[pick] = kNoSlot;
      expert_of_pick_[pick] -= params_.first_expert;
      const bool is_local =
          expert_of_pick_[pick] >= 0 && expert_of_pick_[pick] < params_.local_experts;
      if (is_local) pick_of_slot_[num_slots++] = pick;
    }
    std::sort(pick_of_slot_, pick_of_slot_ + num_slots,
              [&](int32_t a, int32_t b) { return expert_of_pick_[a] < expert_of_pick_[b]; });
    for (int64_t slot = 0; slot < num_slots; ++slot) {
      const int32_t pick = pick_of_slot_[slot];
      slot_of_pick_[pick] = slot;
      row_of_slot_[slot] = pick / params_.top_k;
      weight_of_slot_[slot] = weight_of_pick_[pick];
    }
    return num_slots;
  }

  // Runs each picked expert on its slots, into `results_`.
  void multiply(ThreadPool& threads, int64_t num_slots) const {
    std::vector<Matmul> gate_ups;
    std::vector<Matmul> downs;
    for (int64_t slot = 0; slot < num_slots; ++slot) {
      const Matrix* matrices =
          params_.matrices + kMatricesPerExpert * expert_of_pick_[pick_of_slot_[slot]];
      const bool is_new_expert =
          gate_ups.empty() || gate_ups.back().matrix != matrices + kGateMatrix;
      if (is_new_expert) {
        const Rows hidden{hidden_[slot], hidden_.width, hidden_.stride};
        const Rows results{results_[slot], results_.width, results_.stride};
        Matmul gate_up{matrices + kGateMatrix, op_.in[0], hidden};
        gate_up.up = matrices + kUpMatrix;
        gate_up.glu = &params_.glu;
        gate_up.input_rows = row_of_slot_ + slot;
        if (params_.weigh_input) gate_up.input_factors = weight_of_slot_ + slot;
        gate_ups.push_back(gate_up);
        downs.push_back(Matmul{matrices + kDownMatrix, hidden, results});
      }
      ++gate_ups.back().rows;
      ++downs.back().rows;
    }
    Matmuls<Format>::run(threads, gate_ups);
    Matmuls<Format>::run(threads, downs);
  }

  // Writes the weighted sum of a row's results, plus its residual.
  void combine(int64_t row) const {
    // The compiler would read members again after every store, which might have changed them.
    const int64_t top_k = params_.top_k;
    const bool is_weighed_already = params_.weigh_input;
    const int32_t* slots = slot_of_pick_ + row * top_k;
    const float* weights = weight_of_pick_ + row * top_k;
    const Rows results = results_;
    const float* residual = op_.in[1].data ? op_.in[1][row] : nullptr;
    float* out = op_.out[row];
    for (int64_t column = 0; column < results.width; column += kLanes) {
      Vec sum{};
      for (int64_t k = 0; k < top_k; ++k) {
        if (slots[k] == kNoSlot) continue;
        const float weight = is_weighed_already ? 1 : weights[k];
        sum = mul_add(load(results[slots[k]] + column), splat(weight), sum);
      }
      store(out + column, residual ? sum + load(residual + column) : sum);
    }
  }

  const Op& op_;
  const ExpertsParams& params_;
  const int64_t rows_;
  const int64_t num_picks_;
  int32_t* expert_of_pick_;
  int32_t* slot_of_pick_;
  int32_t* pick_of_slot_;
  int32_t* row_of_slot_;
  float* weight_of_pick_;
  float* weight_of_slot_;
  Rows hidden_;   // glu(gate(x), up(x)), for each slot
  Rows results_;  // down(hidden), for each slot
};
