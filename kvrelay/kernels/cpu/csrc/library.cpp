// The C entry points. setup.py builds this file once for each instruction set.
#include "attention.h"
#include "delta.h"
#include "elementwise.h"
#include "experts.h"
#include "indexer.h"
#include "sparse_attention.h"

namespace {

// Runs one op. A matmul looks at the ops that follow, up to `ops_end`, to prefetch their weights.
template <class Format>
void execute(ThreadPool& threads, const Op& op, const Op* ops_end, const Step& step) {
  const int64_t rows = op.on_sampled_rows ? step.num_sampled : step.num_tokens;
  if (rows == 0) return;
  threads.update_size();
  switch (op.kind) {
    case kEmbed:
      return embed<Format>(threads, op, step);
    case kRmsNorm:
      return rms_norm_rows(threads, op, rows);
    case kLinear:
    case kSwiGlu:
      return linear<Format>(threads, op, ops_end, rows);
    case kGate:
      return gate(threads, op, rows);
    case kExperts:
      return Experts<Format>(op, rows).run(threads);
    case kAttention:
      if (op.params_as<AttentionParams>().top_k) {
        return SparseAttention<Format>(op, step).run(threads);
      }
      return Attention<Format>(op, step).run(threads);
    case kIndexer:
      return Indexer<Format>(op, step).run(threads);
    case kDeltaNet:
      return DeltaNet(op, step).run(threads);
    case kSampledRows:
      return copy_sampled_rows(threads, op, step);
    case kAdd:
      return map_two_inputs(threads, op, rows, [](Vec x, Vec y) { return x + y; });
    case kMultiply:
      return map_two_inputs(threads, op, rows, [](Vec x, Vec y) { return x * y; });
    case kScale:
      return scale_rows(threads, op, rows);
    case kSilu:
      return map_input(threads, op, rows, [](Vec x) { return silu(x); });
    case kGelu:
      return map_input(threads, op, rows, [](Vec x) { return gelu(x); });
    case kGeluTanh:
      return map_input(threads, op, rows, [](Vec x) { return gelu_tanh(x); });
    case kTanh:
      return map_input(threads, op, rows, [](Vec x) { return tanh_of(x); });
    case kSigmoid:
      return map_input(threads, op, rows, [](Vec x) { return sigmoid(x); });
    case kSoftCap:
      return soft_cap(threads, op, rows);
    case kConcat:
      return concat(threads, op, rows);
    case kSumSquares:
      return sum_squares_of_sections(threads, op, rows);
    case kSectionNorm:
      return norm_sections(threads, op, rows);
  }
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// Returns a number that changes with most changes to abi.h, so that Python notices a stale build.
EXPORT int64_t kvrelay_op_size() {
  return sizeof(Op) + sizeof(Matrix) + sizeof(ExpertsParams) + sizeof(AttentionParams) +
         sizeof(IndexerParams) + sizeof(DeltaNetParams) + sizeof(Step) + kNumKinds;
}

// Starts a thread pool. `sharing` may be null.
EXPORT void* kvrelay_open(int64_t num_threads, const CoreSharing* sharing) {
  return new ThreadPool(num_threads, sharing);
}

EXPORT void kvrelay_close(ThreadPool* threads) { delete threads; }

// Runs the ops in order. `bfloat16` is the format of their dense weights and KV, or else float32
// is.
EXPORT void kvrelay_run(ThreadPool* threads, int64_t bfloat16, const Op* ops, int64_t num_ops,
                        const Step* step) {
  const auto run = bfloat16 ? execute<BFloat16> : execute<Float32>;
  threads->begin_step();
  for (int64_t i = 0; i < num_ops; ++i) run(*threads, ops[i], ops + num_ops, *step);
  threads->end_step();
}
