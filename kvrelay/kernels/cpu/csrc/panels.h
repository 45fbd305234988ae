// A block of staged rows times one panel of a matrix, into sums[row][kPanel].
#pragma once
#include <initializer_list>

#include "codecs.h"
#include "tile.h"

constexpr int64_t kLineBytes = kPanel * 4;  // one word for each output of a panel
constexpr int64_t kLinesAhead = 32;        // how far a lone tile prefetches

// A tile under three rows high is alone, and reads each weight once.
template <int Height>
INLINE void prefetch_weights(const char* first, int lines, int64_t spacing) {
  const Streaming how = Height < 3 ? kStreaming : Streaming::kEveryLine;
  UNROLLED for (int line = 0; line < lines; ++line) {
    if (how == Streaming::kPastCaches) __builtin_prefetch(first + line * spacing, 0, 0);
    else if (how == Streaming::kEveryLine || !line) __builtin_prefetch(first + line * spacing, 0, 2);
  }
}

template <class Format>
const char* panel_at(const Matrix& matrix, int64_t panel) {
  const int64_t bits = matrix.codec == kInt8 || matrix.codec == kFp8 ? 8 : 4;
  const int64_t lines = matrix.codec == kDense
                            ? ceil_div(matrix.inputs, Format::kPack)
                            : ceil_div(matrix.inputs, matrix.group) * (1 + matrix.group * bits / 32);
  return matrix.data + panel * lines * kLineBytes;
}

template <class Operand>
struct Staged {
  const Operand* at;
  int64_t stride, rows;
};

// What the caller touches after a panel, for prefetching. The rows may be unset.
struct Upcoming {
  const char* weights;
  Rows out, residual;  // from the block's first row and the panel's first output

  INLINE void prefetch_rows(int64_t begin, int64_t end) const {
    for (const Rows& rows : {out, residual}) {
      for (int64_t r = begin; rows.at && r < end; ++r) {
        UNROLLED for (int i = 0; i < kPanel; i += 16) __builtin_prefetch(rows[r] + i, 0, 2);
      }
    }
  }
};

template <class Format>
class DensePanel {
  using Operand = typename Format::Operand;
  static constexpr int kPack = Format::kPack;

 public:
  // The tiles take a run of words at a time, and share the fetching of the next run, so that memory
  // and arithmetic overlap. After the last comes `then`.
  static void multiply(const Matrix& matrix, int64_t panel, Staged<Operand> a, float* sums,
                       const Upcoming& then) {
    const int64_t words = ceil_div(matrix.inputs, kPack), tiles = ceil_div(a.rows, kTileRows);
    // Few rows wait for memory, and keep a run in the L1 cache. Many keep it in the L2 cache.
    const int64_t lone = kStreaming == Streaming::kPastCaches ? 32 : 64;
    const int64_t most = tiles == 1 ? lone : tiles <= 4 ? 96 : 1024;
    const int64_t length = ceil_div(words, ceil_div(words, most)), pace = ceil_div(kLineBytes, tiles);
    const char* b = panel_at<Format>(matrix, panel);
    for (int64_t word = 0; word < words; word += length, b += length * kLineBytes) {
      const int64_t count = std::min(length, words - word);
      const char* ahead = word + count < words ? b + count * kLineBytes : then.weights;
      for_tiles(a.rows, [&](auto height, int64_t row, int64_t t) {
        if (word == 0 && tiles > 4) then.prefetch_rows(row, row + height());
        sweep<height()>(a.at + row * a.stride + word * kPack, a.stride, b, count, word > 0,
                        sums + row * kPanel, ahead + t * pace * count, pace);
      });
    }
  }

 private:
  template <int Height>
  static NOT_INLINED void sweep(const Operand* a, int64_t stride, const char* b, int64_t count, bool resume,
                                float* sums, const char* ahead, int64_t pace) {
    for_columns<Height>(0, kPanel, [&](auto vecs, int64_t first) INLINED {
      constexpr int kLines = ceil_div(vecs() * kLanes, 16);
      Tile<Format, Height, vecs()> tile;
      tile.each([&](Vec& s, int r, int column) INLINED {
        s = resume ? load(sums + r * kPanel + first + column) : Vec{};
      });
      const char* fetch = ahead + pace * first / kPanel;
      for (int64_t w = 0; w < count; ++w, fetch += pace) {
        if (pace > 64) prefetch_weights<Height>(fetch, kLines, pace / 4);
        else prefetch_weights<Height>(fetch, 1, 0);
        tile.step(a + w * kPack, stride,
                  [&](int column) INLINED { return b + w * kLineBytes + (first + column) * 4; });
      }
      tile.save(sums + first, kPanel);
    });
  }
};

// Each group is summed on its own, and then added with its scale. A few rows decode in
// registers, and more rows share one decoding through memory. The arithmetic is the same.
template <class Math>
class QuantizedPanel {
  using Operand = typename Math::Operand;
  static constexpr int kPack = Math::kPack;
  static constexpr int64_t kDecodedWords = 128;  // about as many as stay in the L1 cache
  static constexpr int kDirectRows = kPack == 2 ? kTileRows : 2;

 public:
  template <class Decoder>
  static void multiply(const Matrix& matrix, int64_t panel, Staged<Operand> a, float* sums) {
    const Decoder decoder(matrix);
    const int64_t groups = ceil_div(matrix.inputs, matrix.group);
    const int64_t lines = matrix.group * Decoder::kBits / 32, bytes = (1 + lines) * kLineBytes;
    const char* b = matrix.data + panel * groups * bytes;
    std::fill_n(sums, a.rows * kPanel, 0.0f);
    if (a.rows <= kDirectRows) {
      return with_rows<kDirectRows>(
          a.rows, [&](auto height) { direct<height()>(decoder, a, b, groups, lines, sums); });
    }

    thread_local Scratch scratch;
    const int64_t words = matrix.group / kPack, most = std::max<int64_t>(1, kDecodedWords / words);
    char* decoded = scratch.get<char>(most * words * kLineBytes);
    for (int64_t g = 0; g < groups; g += most) {
      const int64_t count = std::min(most, groups - g);
      for (int64_t i = 0; i < count; ++i) {
        decode(decoder, b + (g + i) * bytes, lines, decoded + i * words * kLineBytes);
      }
      absorb({a.at + g * matrix.group, a.stride, a.rows}, decoded, words, b + g * bytes, bytes,
             count, sums);
    }
  }

 private:
  template <class Decoder>
  static INLINE Words word(const Decoder& decoder, Words codes, int j, Words header) {
    if constexpr (kPack == 2) return decoder.pair(codes, j, header);
    else return (Words)decoder.value(codes, j, header);
  }

  template <class Sums>
  static INLINE void add_scaled(Sums& tile, const char* headers, float* sums) {
    tile.each([&](Vec& s, int r, int column) INLINED {
      const Vec scale = (Vec)(load<Words>(headers + column * 4) & ~0xffu);
      store(sums + r * kPanel + column, mul_add(s, scale, load(sums + r * kPanel + column)));
    });
  }

  template <int Height, class Decoder>
  static void direct(const Decoder decoder, Staged<Operand> a, const char* panel, int64_t groups,
                     int64_t lines, float* __restrict sums) {
    constexpr int kCodes = 32 / Decoder::kBits;
    for_columns<Height>(0, kPanel, [&](auto vecs, int64_t first) INLINED {
      constexpr int kVecs = vecs();
      const auto prefetch = [](const char* line) INLINED {
        prefetch_weights<Height>(line + kLinesAhead * kLineBytes, ceil_div(kVecs * kLanes, 16), 64);
      };
      const Operand* x = a.at;
      const char* b = panel + first * 4;
      for (int64_t g = 0; g < groups; ++g) {
        const char* headers = b;
        Tile<Math, Height, vecs()> tile;
        tile.clear();
        prefetch(b);
        b += kLineBytes;
        for (int64_t line = 0; line < lines; ++line, b += kLineBytes, x += kCodes) {
          prefetch(b);
          UNROLLED for (int v = 0; v < kVecs; ++v) {
            const Words codes = load<Words>(b + v * kLanes * 4);
            const Words header = load<Words>(headers + v * kLanes * 4);
            UNROLLED for (int j = 0; j < kCodes / kPack; ++j) {
              const Words weights = word(decoder, codes, j, header);
              UNROLLED for (int r = 0; r < Height; ++r) {
                tile.sum[r][v] = Math::accumulate(tile.sum[r][v], x + r * a.stride + j * kPack, weights);
              }
            }
          }
        }
        add_scaled(tile, headers, sums + first);
      }
    });
  }

  template <class Decoder>
  static void decode(const Decoder decoder, const char* group, int64_t lines, char* __restrict to) {
    constexpr int kWords = 32 / Decoder::kBits / kPack;
    for (int64_t at = 0; at < kLineBytes; at += kLanes * 4) {
      const Words header = load<Words>(group + at);
      for (int64_t line = 0; line < lines; ++line) {
        const Words codes = load<Words>(group + (1 + line) * kLineBytes + at);
        UNROLLED for (int j = 0; j < kWords; ++j) {
          store(to + (line * kWords + j) * kLineBytes + at, word(decoder, codes, j, header));
        }
      }
    }
  }

  // `count` decoded groups, whose packed forms take `bytes` each. The next ones are prefetched.
  static void absorb(Staged<Operand> a, const char* decoded, int64_t words, const char* packed,
                     int64_t bytes, int64_t count, float* sums) {
    const int64_t pace = ceil_div(bytes, words * ceil_div(a.rows, kTileRows));
    for_tiles(a.rows, [&](auto height, int64_t row, int64_t t) {
      for_columns<height()>(0, kPanel, [&](auto vecs, int64_t first) INLINED {
        const char* fetch = packed + count * (bytes + t * words * pace);
        const Operand* x = a.at + row * a.stride;
        const char* b = decoded + first * 4;
        for (int64_t g = 0; g < count; ++g) {
          Tile<Math, decltype(height)::value, vecs()> tile;
          tile.clear();
          for (int64_t w = 0; w < words; ++w, fetch += pace, x += kPack, b += kLineBytes) {
            __builtin_prefetch(fetch, 0, 2);
            if (pace > 64) __builtin_prefetch(fetch + pace / 2, 0, 2);
            tile.step(x, a.stride, [&](int column) INLINED { return b + column * 4; });
          }
          add_scaled(tile, packed + g * bytes + first * 4, sums + row * kPanel + first);
        }
      });
    });
  }
};

template <class Format>
void multiply_panel(const Matrix& matrix, int64_t panel, Staged<typename Format::Operand> a,
                    float* sums, const Upcoming& then) {
  using Quantized = QuantizedPanel<
      std::conditional_t<std::is_same_v<typename Format::Operand, float>, Float32, Format>>;
  switch (matrix.codec) {
    case kDense: return DensePanel<Format>::multiply(matrix, panel, a, sums, then);
    case kInt8: return Quantized::template multiply<Integers<8>>(matrix, panel, a, sums);
    case kInt4: return Quantized::template multiply<Integers<4>>(matrix, panel, a, sums);
    case kFp8: return Quantized::template multiply<Fp8>(matrix, panel, a, sums);
    case kNf4: return Quantized::template multiply<Nf4>(matrix, panel, a, sums);
  }
}
