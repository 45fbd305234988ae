// Products with a packed matrix, [panel][word of inputs][kPanel outputs], with the bias, the
// residual and SwiGLU applied on the way out. A SwiGLU panel is 32 gate outputs, then their 32 up.
#pragma once
#include "rowwise.h"

template <class Format>
class Linear {
  using Operand = typename Format::Operand;
  static constexpr int kPack = Format::kPack;
  // A block of rows and a run of a panel's words stay in the L2 cache together.
  static constexpr int64_t kBlockRows = 132, kBlockWords = 1024;
  static constexpr int64_t kWordBytes = kPanel * 4;

 public:
  Linear(const Op& op, int64_t rows, Scratch& staging)
      : op_(op),
        rows_(rows),
        words_(ceil_div(op.in_width, kPack)),
        stride_(round_up(op.in_width, 64) + 32),  // padded so that rows fall in different cache sets
        operands_(staging.get<Operand>(rows * stride_)) {}

  void run(Team& team) const {
    for_rows(team, rows_, [&](int64_t row) { stage(row); });
    const int64_t panels = ceil_div(op_.out_width, op_.kind == kSwiGlu ? kPanel / 2 : kPanel);
    const int64_t blocks = ceil_div(rows_, kBlockRows);
    const int64_t shares = std::min<int64_t>(panels, team.size());
    team.run(blocks * shares, [&](int64_t task) {
      const int64_t block = task / shares, share = task % shares;
      const int64_t first = cut(rows_, blocks, block), rows = cut(rows_, blocks, block + 1) - first;
      alignas(64) float sums[kBlockRows * kPanel];
      for (int64_t p = cut(panels, shares, share); p < cut(panels, shares, share + 1); ++p) {
        multiply(p, first, rows, sums);
        for (int64_t r = 0; r < rows; ++r) finish(p, first + r, sums + r * kPanel);
      }
    });
  }

 private:
  void stage(int64_t row) const {
    const float* in = op_.in + row * op_.in_stride;
    for (int64_t i = 0; i < op_.in_width; i += kLanes) {
      Format::store_operands(operands_ + row * stride_ + i, load_first(in + i, op_.in_width - i));
    }
  }

  void multiply(int64_t panel, int64_t first, int64_t rows, float* sums) const {
    const int64_t tiles = ceil_div(rows, kTileRows), runs = ceil_div(words_, kBlockWords);
    for (int64_t run = 0; run < runs; ++run) {
      const int64_t word = cut(words_, runs, run), count = cut(words_, runs, run + 1) - word;
      const char* b = static_cast<const char*>(op_.weight) + (panel * words_ + word) * kWordBytes;
      // The tiles share the fetching of the next run, so that memory and arithmetic overlap.
      // A lone tile reads each word once, and only needs to stay a little ahead of itself.
      const int64_t pace = ceil_div(kWordBytes, tiles);
      const char* ahead = b + (tiles == 1 ? 16 : count) * kWordBytes;
      for (int64_t t = 0; t < tiles; ++t) {
        const int64_t row = cut(rows, tiles, t);
        with_rows(cut(rows, tiles, t + 1) - row, [&](auto height) {
          sweep<height()>(operands_ + (first + row) * stride_ + word * kPack, b, count, run > 0,
                          sums + row * kPanel, ahead + t * pace * count, pace);
        });
      }
    }
  }

  template <int Rows>
  void sweep(const Operand* a, const char* b, int64_t count, bool resume, float* sums,
             const char* ahead, int64_t pace) const {
    const int64_t stride = stride_;
    for_columns<Rows>(0, kPanel, [&](auto vecs, int64_t first) INLINED {
      constexpr int kLines = ceil_div(vecs() * kLanes, 16);
      Tile<Format, Rows, vecs()> tile;
      tile.each([&](Vec& s, int r, int column) INLINED {
        s = resume ? load(sums + r * kPanel + first + column) : Vec{};
      });
      const char* fetch = ahead + pace * first / kPanel;
      for (int64_t w = 0; w < count; ++w, fetch += pace) {
        __builtin_prefetch(fetch, 0, 2);
        if (pace > 64) {
          UNROLLED for (int line = 1; line < kLines; ++line) {
            __builtin_prefetch(fetch + line * (pace / 4), 0, 2);
          }
        }
        tile.step(a + w * kPack, stride,
                  [&](int column) INLINED { return b + w * kWordBytes + (first + column) * 4; });
      }
      tile.save(sums + first, kPanel);
    });
  }

  INLINE void finish(int64_t panel, int64_t row, const float* sums) const {
    const auto biased = [&](int64_t i) INLINED {
      return op_.bias ? load(sums + i) + load(op_.bias + panel * kPanel + i) : load(sums + i);
    };
    if (op_.kind == kSwiGlu) {
      float* out = op_.out + row * op_.out_stride + panel * kPanel / 2;
      for (int64_t i = 0; i < kPanel / 2; i += kLanes) {
        const Vec gate = biased(i);
        const Vec decay = pow2(-larger(splat(-126.0f), gate * kLog2E));
        store(out + i, gate / (decay + 1.0f) * biased(i + kPanel / 2));
      }
      return;
    }
    const int64_t at = row * op_.out_stride + panel * kPanel;
    for (int64_t i = 0; i < kPanel; i += kLanes) {
      store(op_.out + at + i, op_.residual ? biased(i) + load(op_.residual + at + i) : biased(i));
    }
  }

  const Op& op_;
  const int64_t rows_, words_, stride_;
  Operand* const operands_;
};
