// The inner loops of a matmul: a chunk of rows times one panel of a matrix, into
// sums[row][kPanelOutputs].
//
// abi.h and codecs.h describe a panel, which is a series of word rows.
#pragma once
#include <initializer_list>

#include "codecs.h"
#include "tile.h"

constexpr int64_t kWordRowBytes = kPanelOutputs * kWordBytes;
constexpr int kLinesPerWordRow = kWordRowBytes / kCacheLineBytes;

// Prefetches some cache lines of weights, `spacing` bytes apart. A tile under three rows high is
// the only tile of its task, so it reads each weight just once, and the processor's policy for that
// applies.
template <int Height>
INLINE void prefetch_weights(const char* first, int lines, int64_t spacing) {
  const PrefetchPolicy policy = Height < 3 ? kPrefetchPolicy : PrefetchPolicy::kEveryLine;
  UNROLLED for (int line = 0; line < lines; ++line) {
    if (policy == PrefetchPolicy::kNonTemporal) {
      prefetch_non_temporal(first + line * spacing);
    } else if (policy == PrefetchPolicy::kEveryLine || line == 0) {
      prefetch_to_l2(first + line * spacing);
    }
  }
}

// Returns the size of one group of a quantized panel.
INLINE int64_t packed_group_bytes(int64_t group_size, int64_t code_bits, int64_t header_bytes) {
  return header_bytes * kPanelOutputs + group_size * code_bits / kWordBits * kWordRowBytes;
}

template <class Format>
const char* panel_at(const Matrix& matrix, int64_t panel) {
  if (matrix.codec == kDense) {
    return matrix.data + panel * ceil_div(matrix.inputs, Format::kPerWord) * kWordRowBytes;
  }
  const int64_t code_bits = matrix.codec == kInt8 || matrix.codec == kFp8 ? 8 : 4;
  const int64_t header_bytes = matrix.codec == kNvFp4 || matrix.codec == kMxFp4 ? 1 : kWordBytes;
  const int64_t group_bytes = packed_group_bytes(matrix.group_size, code_bits, header_bytes);
  return matrix.data + panel * ceil_div(matrix.inputs, matrix.group_size) * group_bytes;
}

// Input rows, in the type and the order in which a matrix multiplies them.
template <class Operand>
struct Operands {
  const Operand* data;
  int64_t stride;
  int64_t rows;
};

// What the caller will touch after this panel, so that it can be prefetched.
struct Upcoming {
  const char* weights;
  // These start at the chunk's first row and the panel's first output. Either may be unset.
  Rows out;
  Rows residual;

  INLINE void prefetch_rows(int64_t begin, int64_t end) const {
    for (const Rows& rows : {out, residual}) {
      for (int64_t row = begin; rows.data && row < end; ++row) {
        UNROLLED for (int i = 0; i < kPanelOutputs; i += kCacheLineWords) {
          prefetch_to_l2(rows[row] + i);
        }
      }
    }
  }
};

// A dense panel is taken in blocks of word rows. Every tile of rows passes over one block before
// any starts on the next. Meanwhile each tile prefetches its share of the next block, so that
// reading memory and arithmetic overlap.
template <class Format>
class DensePanel {
  using Operand = typename Format::Operand;
  static constexpr int kPerWord = Format::kPerWord;
  // With up to this many tiles, a matmul waits for memory. With more, it waits for arithmetic.
  static constexpr int64_t kMemoryBoundTiles = 4;

 public:
  static void multiply(const Matrix& matrix, int64_t panel, Operands<Operand> in, float* sums,
                       const Upcoming& upcoming) {
    const int64_t words = ceil_div(matrix.inputs, kPerWord);
    const int64_t tiles = ceil_div(in.rows, kMaxTileRows);
    const int64_t block_words = ceil_div(words, ceil_div(words, max_block_words(tiles)));
    // the bytes for each tile and word row
    const int64_t prefetch_step = ceil_div(kWordRowBytes, tiles);
    const char* block = panel_at<Format>(matrix, panel);
    for (int64_t word = 0; word < words;
         word += block_words, block += block_words * kWordRowBytes) {
      const int64_t count = std::min(block_words, words - word);
      const char* next_block =
          word + count < words ? block + count * kWordRowBytes : upcoming.weights;
      for_row_tiles(in.rows, [&](auto height, int64_t row, int64_t tile) {
        if (word == 0 && tiles > kMemoryBoundTiles) upcoming.prefetch_rows(row, row + height());
        multiply_block<height()>(
            in.data + row * in.stride + word * kPerWord, in.stride, block, count,
            /*resume=*/word > 0, sums + row * kPanelOutputs,
            /*prefetch_from=*/next_block + tile * prefetch_step * count, prefetch_step);
      });
    }
  }

 private:
  // A few tiles keep their block in the L1 cache, and many keep it in the L2 cache.
  static INLINE int64_t max_block_words(int64_t tiles) {
    if (tiles == 1) return kPrefetchPolicy == PrefetchPolicy::kNonTemporal ? 32 : 64;
    return tiles <= kMemoryBoundTiles ? 96 : 1024;
  }

  // Multiplies Height rows by a block of `words` word rows. With `resume`, it goes on from `sums`.
  template <int Height>
  static NOT_INLINED void multiply_block(const Operand* operands, int64_t stride, const char* block,
                                         int64_t words, bool resume, float* sums,
                                         const char* prefetch_from, int64_t prefetch_step) {
    for_column_tiles<Height>(0, kPanelOutputs, [&](auto vecs, int64_t first_output) INLINED {
      constexpr int kTileLines = ceil_div(vecs() * kLanes, kCacheLineWords);
      Tile<Format, Height, vecs()> tile;
      tile.each([&](Vec& sum, int row, int column) INLINED {
        sum = resume ? load(sums + row * kPanelOutputs + first_output + column) : Vec{};
      });
      const char* prefetch_at = prefetch_from + prefetch_step * first_output / kPanelOutputs;
      for (int64_t word = 0; word < words; ++word, prefetch_at += prefetch_step) {
        if (prefetch_step > kCacheLineBytes) {
          prefetch_weights<Height>(prefetch_at, kTileLines, prefetch_step / kLinesPerWordRow);
        } else {
          prefetch_weights<Height>(prefetch_at, 1, 0);
        }
        tile.add_word(operands + word * kPerWord, stride, [&](int column) INLINED {
          return block + word * kWordRowBytes + (first_output + column) * kWordBytes;
        });
      }
      tile.save(sums + first_output, kPanelOutputs);
    });
  }
};

// Each group of a quantized panel is summed on its own, and then added to the sums with its scale.
// A few rows decode the weights in registers. More rows share one decoding through memory. The
// arithmetic is the same either way. `Format` is the one that the codes are decoded to.
template <class Format>
class QuantizedPanel {
  using Operand = typename Format::Operand;
  static constexpr int kPerWord = Format::kPerWord;
  static constexpr int kMaxRowsInRegisters = kPerWord == 2 ? kMaxTileRows : 2;
  // about as many word rows as stay in the L1 cache
  static constexpr int64_t kMaxDecodedWords = 128;
  static constexpr int64_t kPrefetchDistanceBytes = 32 * kWordRowBytes;

 public:
  template <class Decoder>
  static void multiply(const Matrix& matrix, int64_t panel, Operands<Operand> in, float* sums) {
    const Decoder decoder(matrix);
    const int64_t groups = ceil_div(matrix.inputs, matrix.group_size);
    // of one group and output
    const int64_t code_words = matrix.group_size * Decoder::kBits / kWordBits;
    const int64_t group_bytes =
        packed_group_bytes(matrix.group_size, Decoder::kBits, Decoder::kHeaderBytes);
    const char* packed = matrix.data + panel * groups * group_bytes;
    std::fill_n(sums, in.rows * kPanelOutputs, 0.0f);
    if (in.rows <= kMaxRowsInRegisters) {
      return with_constant_height<kMaxRowsInRegisters>(in.rows, [&](auto height) {
        multiply_in_registers<height()>(decoder, in, packed, groups, code_words, sums);
      });
    }

    thread_local Scratch decoded_memory;
    const int64_t decoded_words = matrix.group_size / kPerWord;  // of one group and output
    const int64_t groups_at_once = std::max<int64_t>(1, kMaxDecodedWords / decoded_words);
    const int64_t decoded_bytes = groups_at_once * decoded_words * kWordRowBytes;
    char* decoded = decoded_memory.get<char>(decoded_bytes + groups_at_once * kWordRowBytes);
    for (int64_t group = 0; group < groups; group += groups_at_once) {
      const int64_t count = std::min(groups_at_once, groups - group);
      const Strided packed_groups{packed + group * group_bytes, group_bytes};
      for (int64_t i = 0; i < count; ++i) {
        decode_group(decoder, packed_groups[i], code_words,
                     decoded + i * decoded_words * kWordRowBytes);
      }
      const Strided headers = word_headers<Decoder>(packed_groups, count, decoded + decoded_bytes);
      const Operands<Operand> columns{in.data + group * matrix.group_size, in.stride, in.rows};
      multiply_decoded(columns, decoded, decoded_words, headers, packed_groups, count, sums);
    }
  }

 private:
  // Where something lies for each of some consecutive groups.
  struct Strided {
    const char* first;
    int64_t stride_bytes;

    const char* operator[](int64_t group) const { return first + group * stride_bytes; }
  };

  // Returns the groups' headers as word rows. Narrower ones are widened into `memory`.
  template <class Decoder>
  static INLINE Strided word_headers(Strided packed, int64_t groups, char* __restrict memory) {
    if constexpr (Decoder::kHeaderBytes == kWordBytes) return packed;
    for (int64_t group = 0; group < groups; ++group) {
      for (int output = 0; output < kPanelOutputs; output += kLanes) {
        store(memory + group * kWordRowBytes + output * kWordBytes,
              Decoder::headers(packed[group] + output * Decoder::kHeaderBytes));
      }
    }
    return {memory, kWordRowBytes};
  }

  // Returns the word at `index`, of those that a word of codes decodes to.
  template <class Decoder>
  static INLINE Words decode_word(const Decoder& decoder, Words codes, int index, Words header) {
    if constexpr (kPerWord == 2) {
      return decoder.pair(codes, index, header);
    } else {
      return (Words)decoder.value(codes, index, header);
    }
  }

  // Adds one group's tile to the sums, with the scales in its headers.
  template <class Headers, class GroupTile>
  static INLINE void add_scaled(GroupTile& tile, const char* headers, float* sums) {
    tile.each([&](Vec& group_sum, int row, int column) INLINED {
      const Words header = Headers::headers(headers + column * Headers::kHeaderBytes);
      const Vec scale = (Vec)(header & ~kZeroPointMask);
      float* sum = sums + row * kPanelOutputs + column;
      store(sum, mul_add(group_sum, scale, load(sum)));
    });
  }

  template <int Height, class Decoder>
  static void multiply_in_registers(const Decoder decoder, Operands<Operand> in, const char* panel,
                                    int64_t groups, int64_t code_words, float* __restrict sums) {
    constexpr int kCodesPerWord = kWordBits / Decoder::kBits;
    constexpr int kHeaderBytes = Decoder::kHeaderBytes;
    for_column_tiles<Height>(0, kPanelOutputs, [&](auto vecs, int64_t first_output) INLINED {
      constexpr int kVecs = vecs();
      const auto prefetch_beyond = [](const char* row, int bytes_per_output) INLINED {
        const int lines = ceil_div(kVecs * kLanes * bytes_per_output, kCacheLineBytes);
        prefetch_weights<Height>(row + kPrefetchDistanceBytes, lines, kCacheLineBytes);
      };
      const Operand* operands = in.data;
      const char* word_row = panel + first_output * kWordBytes;
      for (int64_t group = 0; group < groups; ++group) {
        const char* headers = word_row - first_output * (kWordBytes - kHeaderBytes);
        Tile<Format, Height, vecs()> tile;
        tile.clear();
        prefetch_beyond(headers, kHeaderBytes);
        word_row += kPanelOutputs * kHeaderBytes;
        for (int64_t word = 0; word < code_words;
             ++word, word_row += kWordRowBytes, operands += kCodesPerWord) {
          prefetch_beyond(word_row, kWordBytes);
          UNROLLED for (int vec = 0; vec < kVecs; ++vec) {
            const Words codes = load<Words>(word_row + vec * kLanes * kWordBytes);
            const Words header = Decoder::headers(headers + vec * kLanes * kHeaderBytes);
            UNROLLED for (int index = 0; index < kCodesPerWord / kPerWord; ++index) {
              const Words weights = decode_word(decoder, codes, index, header);
              UNROLLED for (int row = 0; row < Height; ++row) {
                tile.sums[row][vec] = Format::accumulate(
                    tile.sums[row][vec], operands + row * in.stride + index * kPerWord, weights);
              }
            }
          }
        }
        add_scaled<Decoder>(tile, headers, sums + first_output);
      }
    });
  }

  // Writes one group's weights as the word rows of a dense panel, still without their scales.
  template <class Decoder>
  static void decode_group(const Decoder decoder, const char* group, int64_t code_words,
                           char* __restrict to) {
    constexpr int kDecodedPerWord = kWordBits / Decoder::kBits / kPerWord;
    const char* word_rows = group + kPanelOutputs * Decoder::kHeaderBytes;
    for (int64_t output = 0; output < kPanelOutputs; output += kLanes) {
      const int64_t offset = output * kWordBytes;
      const Words header = Decoder::headers(group + output * Decoder::kHeaderBytes);
      for (int64_t word = 0; word < code_words; ++word) {
        const Words codes = load<Words>(word_rows + word * kWordRowBytes + offset);
        UNROLLED for (int index = 0; index < kDecodedPerWord; ++index) {
          store(to + (word * kDecodedPerWord + index) * kWordRowBytes + offset,
                decode_word(decoder, codes, index, header));
        }
      }
    }
  }

  // Multiplies by some decoded groups of `words` word rows each. The packed groups that follow
  // them are prefetched.
  static void multiply_decoded(Operands<Operand> in, const char* decoded, int64_t words,
                               Strided headers, Strided packed, int64_t groups, float* sums) {
    const int64_t prefetch_step =
        ceil_div(packed.stride_bytes, words * ceil_div(in.rows, kMaxTileRows));
    for_row_tiles(in.rows, [&](auto height, int64_t row, int64_t tile_index) {
      for_column_tiles<height()>(0, kPanelOutputs, [&](auto vecs, int64_t first_output) INLINED {
        const char* prefetch_at = packed[groups] + groups * tile_index * words * prefetch_step;
        const Operand* operands = in.data + row * in.stride;
        const char* word_row = decoded + first_output * kWordBytes;
        for (int64_t group = 0; group < groups; ++group) {
          Tile<Format, decltype(height)::value, vecs()> tile;
          tile.clear();
          for (int64_t word = 0; word < words; ++word) {
            prefetch_to_l2(prefetch_at);
            if (prefetch_step > kCacheLineBytes) prefetch_to_l2(prefetch_at + prefetch_step / 2);
            tile.add_word(operands, in.stride,
                          [&](int column) INLINED { return word_row + column * kWordBytes; });
            prefetch_at += prefetch_step;
            operands += kPerWord;
            word_row += kWordRowBytes;
          }
          add_scaled<WordHeaders>(tile, headers[group] + first_output * kWordBytes,
                                  sums + row * kPanelOutputs + first_output);
        }
      });
    });
  }
};

INLINE void scale_sums(float* sums, int64_t rows, float factor) {
  for (int64_t i = 0; i < rows * kPanelOutputs; i += kLanes) {
    store(sums + i, load(sums + i) * factor);
  }
}

template <class Format>
void multiply_panel(const Matrix& matrix, int64_t panel, Operands<typename Format::Operand> in,
                    float* sums, const Upcoming& upcoming) {
  // Codes are decoded to the operands' type, which is bfloat16 only where the processor multiplies
  // that.
  constexpr bool kHasFloatOperands = std::is_same_v<typename Format::Operand, float>;
  using Quantized = QuantizedPanel<std::conditional_t<kHasFloatOperands, Float32, Format>>;
  switch (matrix.codec) {
    case kDense:
      return DensePanel<Format>::multiply(matrix, panel, in, sums, upcoming);
    case kInt8:
      return Quantized::template multiply<Integers<8>>(matrix, panel, in, sums);
    case kInt4:
      return Quantized::template multiply<Integers<4>>(matrix, panel, in, sums);
    case kFp8:
      return Quantized::template multiply<Fp8>(matrix, panel, in, sums);
    case kNf4:
      return Quantized::template multiply<Nf4>(matrix, panel, in, sums);
    case kNvFp4:
      Quantized::template multiply<NvFp4>(matrix, panel, in, sums);
      return scale_sums(sums, in.rows, matrix.tensor_scale);
    case kMxFp4:
      return Quantized::template multiply<MxFp4>(matrix, panel, in, sums);
  }
}
