// The register tile under every product: weights, query x key, and probability x value.
// Each output is one running sum in index order, whatever the tile's shape. That is why a row's
// result does not depend on the rows beside it.
#pragma once
#include <algorithm>
#include <cstdlib>
#include <new>

#include "simd.h"

constexpr int kTileRows = 6;

template <class Format, int Height, int Vecs>
struct Tile {
  Vec sum[Height][Vecs];

  template <class Each>
  INLINE void each(const Each& visit) {
    UNROLLED for (int r = 0; r < Height; ++r) {
      UNROLLED for (int v = 0; v < Vecs; ++v) visit(sum[r][v], r, v * kLanes);
    }
  }

  INLINE void clear() {
    each([](Vec& s, int, int) INLINED { s = Vec{}; });
  }

  INLINE void save(float* to, int64_t stride) {
    each([&](Vec& s, int r, int column) INLINED { store(to + r * stride + column, s); });
  }

  // One word of the summed dimension. `words(column)` is where that column's word lies.
  template <class Locate>
  INLINE void step(const typename Format::Operand* a, int64_t stride, const Locate& words) {
    UNROLLED for (int part = 0; part < Format::kParts; ++part) {
      Words b[Vecs];
      UNROLLED for (int v = 0; v < Vecs; ++v) b[v] = in_register(Format::part(load<Words>(words(v * kLanes)), part));
      each([&](Vec& s, int r, int column) INLINED {
        s = Format::accumulate(s, a + r * stride, b[column / kLanes]);
      });
      ++a;
      // Or the compiler keeps words and addresses for the next part, and runs out of registers.
      if (Format::kParts > 1 && Height > 2) asm volatile("" : "+r"(a)::"memory");
    }
  }
};

template <int N>
using Constant = std::integral_constant<int, N>;

// Calls visit(Constant<rows>), for 1 <= rows <= kTileRows.
template <int Height = kTileRows, class Visit>
INLINE void with_rows(int64_t rows, const Visit& visit) {
  if (rows == Height) visit(Constant<Height>{});
  else if constexpr (Height > 1) with_rows<Height - 1>(rows, visit);
}

// Covers [begin, end), a whole number of vectors, with the widest tiles that fit the registers:
// visit(Constant<vectors>, first column).
template <int Height, int Vecs = 64 / kLanes, class Visit>
INLINE void for_columns(int64_t begin, int64_t end, const Visit& visit) {
  if constexpr (Height * Vecs <= kAccumulators && Vecs <= 8) {
    for (; begin + Vecs * kLanes <= end; begin += Vecs * kLanes) visit(Constant<Vecs>{}, begin);
  }
  if constexpr (Vecs > 1) for_columns<Height, Vecs / 2>(begin, end, visit);
}

// Where part `i` begins when `total` items are cut into `parts` nearly equal runs.
INLINE int64_t cut(int64_t total, int64_t parts, int64_t i) { return total * i / parts; }

// Calls visit(Constant<height>, first row, tile number) for tiles of nearly equal height.
template <class Visit>
INLINE void for_tiles(int64_t rows, const Visit& visit) {
  const int64_t tiles = ceil_div(rows, kTileRows);
  for (int64_t t = 0; t < tiles; ++t) {
    const int64_t row = cut(rows, tiles, t);
    with_rows(cut(rows, tiles, t + 1) - row, [&](auto height) { visit(height, row, t); });
  }
}

// Working memory that grows on demand. What it held is lost when it grows.
class Scratch {
 public:
  ~Scratch() { std::free(memory_); }

  template <class T>
  T* get(int64_t count) {
    const int64_t bytes = round_up(count * sizeof(T), 64);
    if (bytes > size_bytes_) {
      std::free(memory_);
      memory_ = std::aligned_alloc(64, size_bytes_ = bytes);
      if (!memory_) throw std::bad_alloc();
    }
    return static_cast<T*>(memory_);
  }

 private:
  void* memory_ = nullptr;
  int64_t size_bytes_ = 0;
};
