// The register tile under every matmul: activations x weights, queries x keys, probabilities x
// values.
//
// Each output is one running sum in index order, whatever the tile's shape. That is why a row's
// result does not depend on the rows beside it.
#pragma once
#include <algorithm>
#include <cstdlib>
#include <new>

#include "simd.h"

constexpr int kMaxTileRows = 6;
constexpr int kMaxTileColumns = 64;
constexpr int kMaxTileVecs = 8;

// The running sums for Height rows and Vecs vectors of columns. They are meant to stay in
// registers.
template <class Format, int Height, int Vecs>
struct Tile {
  Vec sums[Height][Vecs];

  // Calls visit(sum, row, first column) for each vector of sums.
  template <class Visit>
  INLINE void each(const Visit& visit) {
    UNROLLED for (int row = 0; row < Height; ++row) {
      UNROLLED for (int vec = 0; vec < Vecs; ++vec) visit(sums[row][vec], row, vec * kLanes);
    }
  }

  INLINE void clear() {
    each([](Vec& sum, int, int) INLINED { sum = Vec{}; });
  }

  INLINE void save(float* to, int64_t stride) {
    each([&](Vec& sum, int row, int column) INLINED { store(to + row * stride + column, sum); });
  }

  // Adds one word of the summed dimension. `operands` points to the first row's, and the other
  // rows' follow at `stride`. word_at(column) returns the address of that column's word.
  template <class WordAt>
  INLINE void add_word(const typename Format::Operand* operands, int64_t stride,
                       const WordAt& word_at) {
    UNROLLED for (int part = 0; part < Format::kParts; ++part) {
      Words words[Vecs];
      UNROLLED for (int vec = 0; vec < Vecs; ++vec) {
        words[vec] = in_register(Format::part(load<Words>(word_at(vec * kLanes)), part));
      }
      each([&](Vec& sum, int row, int column) INLINED {
        sum = Format::accumulate(sum, operands + row * stride, words[column / kLanes]);
      });
      ++operands;
      // Without this barrier, the compiler keeps words and addresses for the next part, and runs
      // out of registers.
      if (Format::kParts > 1 && Height > 2) asm volatile("" : "+r"(operands)::"memory");
    }
  }
};

// Passes a compile-time number to a generic lambda, which reads it by calling it: `height()`.
template <int N>
using Constant = std::integral_constant<int, N>;

// Calls visit(Constant<rows>), for 1 <= rows <= Height.
template <int Height = kMaxTileRows, class Visit>
INLINE void with_constant_height(int64_t rows, const Visit& visit) {
  if (rows == Height) {
    visit(Constant<Height>{});
  } else if constexpr (Height > 1) {
    with_constant_height<Height - 1>(rows, visit);
  }
}

// Covers the columns [begin, end), which are whole vectors, with the widest tiles that fit in the
// registers. Calls visit(Constant<vectors>, first column) for each.
template <int Height, int Vecs = kMaxTileColumns / kLanes, class Visit>
INLINE void for_column_tiles(int64_t begin, int64_t end, const Visit& visit) {
  if constexpr (Height * Vecs <= kAccumulators && Vecs <= kMaxTileVecs) {
    for (; begin + Vecs * kLanes <= end; begin += Vecs * kLanes) visit(Constant<Vecs>{}, begin);
  }
  if constexpr (Vecs > 1) for_column_tiles<Height, Vecs / 2>(begin, end, visit);
}

// Returns where a part begins, when `total` items are cut into `parts` nearly equal parts.
INLINE int64_t part_start(int64_t total, int64_t parts, int64_t part) {
  return total * part / parts;
}

// Covers the rows with tiles of nearly equal height. Calls visit(Constant<height>, first row, index
// of the tile) for each.
template <class Visit>
INLINE void for_row_tiles(int64_t rows, const Visit& visit) {
  const int64_t tiles = ceil_div(rows, kMaxTileRows);
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const int64_t first_row = part_start(rows, tiles, tile);
    const int64_t end_row = part_start(rows, tiles, tile + 1);
    with_constant_height(end_row - first_row, [&](auto height) { visit(height, first_row, tile); });
  }
}

// Working memory that grows on demand. What it held is lost when it grows.
class Scratch {
 public:
  ~Scratch() { std::free(memory_); }

  template <class T>
  T* get(int64_t count) {
    const int64_t bytes = round_up(count * sizeof(T), kCacheLineBytes);
    if (bytes > size_bytes_) {
      std::free(memory_);
      size_bytes_ = bytes;
      memory_ = std::aligned_alloc(kCacheLineBytes, bytes);
      if (!memory_) throw std::bad_alloc();
    }
    return static_cast<T*>(memory_);
  }

 private:
  void* memory_ = nullptr;
  int64_t size_bytes_ = 0;
};
