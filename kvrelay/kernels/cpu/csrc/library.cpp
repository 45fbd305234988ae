// The C entry points. setup.py builds this file once for each instruction set.
#include "attention.h"
#include "delta.h"
#include "elementwise.h"
#include "experts.h"

namespace {

template <class Format>
void execute(Team& team, const Op& op, const Op* end, const Step& step) {
  const int64_t rows = op.sampled ? step.sampled : step.tokens;
  if (rows == 0) return;
  team.muster();
  switch (op.kind) {
    case kEmbed:
      return for_rows(team, rows, [&](int64_t row) {
        embed<Format>(*static_cast<const Matrix*>(op.details), step.token_ids[row], op.out[row]);
      });
    case kRmsNorm:
      return for_rows(team, rows, [&](int64_t row) {
        rms_norm(op.in[0][row], *static_cast<const Norm*>(op.details), op.out.width, op.out[row]);
      });
    case kSampledRows:
      return for_rows(team, rows, [&](int64_t row) {
        std::copy_n(op.in[0][step.sampled_rows[row]], op.out.width, op.out[row]);
      });
    case kGate:
      return for_rows(team, rows, [&](int64_t row) { gate_row(op, row); });
    case kAdd:
      return map_two_inputs(team, op, rows, [](Vec x, Vec y) { return x + y; });
    case kMultiply:
      return map_two_inputs(team, op, rows, [](Vec x, Vec y) { return x * y; });
    case kScale:
      return scale(team, op, rows);
    case kSilu:
      return map_input(team, op, rows, [](Vec x) { return gated(x, x); });
    case kGelu:
      return map_input(team, op, rows, [](Vec x) { return gelu(x); });
    case kGeluTanh:
      return map_input(team, op, rows, [](Vec x) { return gelu_tanh(x); });
    case kTanh:
      return map_input(team, op, rows, [](Vec x) { return tanh_of(x); });
    case kSigmoid:
      return map_input(team, op, rows, [](Vec x) { return gated(splat(1.0f), x); });
    case kLinear:
    case kSwiGlu:
      return linear<Format>(team, op, end, rows);
    case kExperts:
      return mix_experts<Format>(team, op, rows);
    case kAttention:
      return Attention<Format>(op, step).run(team);
    case kDeltaNet:
      return DeltaNet(op, step).run(team);
  }
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// Changes with almost any change to abi.h, so that a stale build is noticed.
EXPORT int64_t kvrelay_op_size() {
  return sizeof(Op) + sizeof(Matrix) + sizeof(Mixture) + sizeof(Heads) + sizeof(Recurrence) + sizeof(Step);
}

EXPORT void* kvrelay_open(int64_t threads, const Lending* lending) { return new Team(threads, lending); }

EXPORT void kvrelay_close(Team* team) { delete team; }

EXPORT void kvrelay_run(Team* team, int64_t bfloat16, const Op* ops, int64_t count, const Step* step) {
  const auto run = bfloat16 ? execute<BFloat16> : execute<Float32>;
  team->begin_step();
  for (int64_t i = 0; i < count; ++i) run(*team, ops[i], ops + count, *step);
  team->end_step();
}
