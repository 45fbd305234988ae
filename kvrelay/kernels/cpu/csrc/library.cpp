// The C entry points. setup.py builds this file once for each instruction set.
#include "attention.h"
#include "linear.h"

namespace {

struct Context {
  explicit Context(int threads) : team(threads) {}
  Team team;
  Scratch staging;
};

template <class Format>
void execute(Context& context, const Op& op, const Step& step) {
  const int64_t rows = op.sampled ? step.sampled : step.tokens;
  if (rows == 0) return;
  const auto in = [&](int64_t row) { return op.in + row * op.in_stride; };
  const auto out = [&](int64_t row) { return op.out + row * op.out_stride; };
  switch (op.kind) {
    case kEmbed:
      return for_rows(context.team, rows,
                      [&](int64_t row) { embed<Format>(op, step.token_ids[row], out(row)); });
    case kRmsNorm:
      return for_rows(context.team, rows, [&](int64_t row) {
        rms_norm(in(row), static_cast<const float*>(op.weight), op.in_width, op.eps, out(row));
      });
    case kSampledRows:
      return for_rows(context.team, rows, [&](int64_t row) {
        std::copy_n(in(step.sampled_rows[row]), op.in_width, out(row));
      });
    case kLinear:
    case kSwiGlu:
      return Linear<Format>(op, rows, context.staging).run(context.team);
    case kAttention:
      return Attention<Format>(op, step).run(context.team);
  }
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int64_t kvrelay_op_size() { return sizeof(Op); }

EXPORT void* kvrelay_open(int64_t threads) { return new Context(threads); }

EXPORT void kvrelay_close(void* context) { delete static_cast<Context*>(context); }

EXPORT void kvrelay_run(void* context, int64_t bfloat16, const Op* ops, int64_t count,
                        const Step* step) {
  const auto run = bfloat16 ? execute<BFloat16> : execute<Float32>;
  for (int64_t i = 0; i < count; ++i) run(*static_cast<Context*>(context), ops[i], *step);
}
