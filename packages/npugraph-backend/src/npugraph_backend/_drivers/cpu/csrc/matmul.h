// Products of matrices. Weights are read where they lie, so no packed copy can go stale.
#pragma once

#include "threads.h"
#include "vector.h"

namespace npugraph {

struct Matrix {
  float* data;
  Index row, column;  // Strides.

  float* at(Index i, Index j) const { return data + i * row + j * column; }
  Matrix from(Index i, Index j) const { return {data ? at(i, j) : nullptr, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

// Where sums go: each is multiplied by its row's scale, is added to the bias, and is clamped.
struct Result {
  Matrix out, bias = {};
  const float* scale = nullptr;
  float low = -kInfinity, high = kInfinity;

  Result from(Index i, Index j) const {
    return {out.from(i, j), bias.from(i, j), scale ? scale + i : nullptr, low, high};
  }
  bool clamps() const { return low != -kInfinity || high != kInfinity; }
  INLINE Vec clamped(Vec x) const { return at_most(at_least(x, low), high); }

  INLINE void write(Index i, Index j, Index count, Vec sum) const {
    if (scale) sum *= scale[i];
    if (bias.data) sum += load(bias.at(i, j), bias.column, count);
    store(out.at(i, j), out.column, count, clamped(sum));
  }
};

// A pointer that runs ahead of a loop, and brings the weights that come next into the cache.
struct Prefetch {
  const char* next;
  Index step;

  INLINE void advance() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

// A block of the result that stays in registers. The rows of b are contiguous, and whole vectors.
// Those of the result are contiguous, and those of its bias too, unless they are one number.
template <int Rows, int Vectors>
void tile(Index width, Index depth, const Matrix& a, const Matrix& b, const Result& result,
          Index first, Prefetch ahead) {
#define EACH_SUM \
  UNROLLED for (int i = 0; i < Rows; ++i) UNROLLED for (int j = 0; j < Vectors; ++j)
  Vec sums[Rows][Vectors];
  EACH_SUM sums[i][j] = Vec{};
  const float *left = a.at(first, 0), *right = b.data;
  const Index down = a.row, along = a.column, next = b.row;
  for (Index k = depth; k > 0; --k, left += along, right += next) {
    ahead.advance();
    if constexpr (Rows <= 4) {  // With few rows, it is b that holds the weights.
      UNROLLED for (int j = 0; j < Vectors * kLanes; j += 16) {
        __builtin_prefetch(right + Vectors * kLanes + j, 0, 2);
      }
    }
    EACH_SUM sums[i][j] += left[i * down] * load(right + j * kLanes);
  }
  const Result c = result.from(first, 0);
  const Mask last = mask_of_first(width - (Vectors - 1) * kLanes);
  if (c.scale) EACH_SUM sums[i][j] *= c.scale[i];
  if (c.bias.data && c.bias.column == 0) {
    EACH_SUM sums[i][j] += c.bias.data[i * c.bias.row];
  } else if (c.bias.data) {
    EACH_SUM {
      const float* bias = c.bias.data + i * c.bias.row + j * kLanes;
      sums[i][j] += j < Vectors - 1 ? load(bias) : load_masked(bias, last);
    }
  }
  if (c.clamps()) EACH_SUM sums[i][j] = c.clamped(sums[i][j]);
  EACH_SUM {
    float* out = c.out.data + i * c.out.row + j * kLanes;
    j < Vectors - 1 ? store(out, sums[i][j]) : store_masked(out, last, sums[i][j]);
  }
#undef EACH_SUM
}

// AVX-512 has 32 registers, and the others have room for 16 vectors.
constexpr int kMostSums = kLanes == 16 ? 24 : 12, kPanelVectors = kLanes == 16 ? 4 : 2;
constexpr Index kPanelWidth = kPanelVectors * kLanes;
constexpr Index kStripHeight = 48;  // Whole tiles of any height, and whole vectors.

// Rows `first` to `end` of a, times a panel of b: in the tallest tiles, and then in lower ones.
template <int Vectors, int Rows = std::min(kMostSums / Vectors, 8)>
void tiles(Index first, Index end, Index width, Index depth, const Matrix& a, const Matrix& b,
           const Result& c) {
  for (; first + Rows <= end; first += Rows) {
    const Prefetch ahead{(const char*)a.at(first + Rows, 0), 4 * (a.column == 1 ? Rows : a.column)};
    tile<Rows, Vectors>(width, depth, a, b, c, first, ahead);
  }
  if constexpr (Rows > 1) {
    if (first < end) tiles<Vectors, (Rows > 4 ? 4 : Rows / 2)>(first, end, width, depth, a, b, c);
  }
}

template <int Vectors = kPanelVectors>
INLINE void strip(Index height, Index width, Index depth, const Matrix& a, const Matrix& b,
                  const Result& c) {
  if (width > (Vectors - 1) * kLanes) return tiles<Vectors>(0, height, width, depth, a, b, c);
  if constexpr (Vectors > 1) strip<Vectors - 1>(height, width, depth, a, b, c);
}

// Copies b into rows of whole vectors.
inline Matrix packed(Index width, Index depth, const Matrix b) {
  const Index pitch = divide_up(width, kLanes) * kLanes;
  float* to = scratch<Scratch::kPanel>((depth + kLanes) * pitch);
  if (b.column <= 1 || b.row != 1) {
    for (Index k = 0; k < depth; ++k) {
      for (Index j = 0; j < width; j += kLanes) {
        store(to + k * pitch + j, load(b.at(k, j), b.column, width - j));
      }
    }
    return {to, pitch, 1};
  }
  for (Index j = 0; j < width; j += kLanes) {
    for (Index k = 0; k < depth; k += kLanes) {
      const Mask mask = mask_of_first(depth - k);
      Vec square[kLanes];
      UNROLLED for (int x = 0; x < kLanes; ++x) {
        square[x] = j + x < width ? load_masked(b.data + (j + x) * b.column + k, mask) : Vec{};
      }
      transpose(square);
      UNROLLED for (int x = 0; x < kLanes; ++x) store(to + (k + x) * pitch + j, square[x]);
    }
  }
  return {to, pitch, 1};
}

// Column j of a strip of sums becomes row j of c.
inline void write_transposed(Index height, Index width, const float* sums, const Result c) {
  for (Index j = 0; j < width; j += kLanes) {
    for (Index i = 0; i < height; i += kLanes) {
      Vec square[kLanes];
      UNROLLED for (int x = 0; x < kLanes; ++x) {
        square[x] = i + x < height ? load(sums + (i + x) * kPanelWidth + j) : Vec{};
      }
      transpose(square);
      for (Index x = 0; x < std::min(kLanes, width - j); ++x) c.write(j + x, i, height - i, square[x]);
    }
  }
}

// Broadcasts the elements of a, and multiplies them by vectors from panels of b's columns. If
// `transposing`, c is n by m: then a linear layer's weights are a, and only its input is packed.
inline void by_panels(Index m, Index n, Index depth, const Matrix& a, const Matrix& b,
                      const Result& c, bool transposing, Index work) {
  const Index vectors = divide_up(n, kLanes), panels = divide_up(vectors, kPanelVectors);
  const Index strips = divide_up(m, kStripHeight);
  const Index pitch = panels == 1 ? kPanelWidth : divide_up(vectors, panels) * kLanes;
  in_parallel(panels * strips, work, [&](Index task, Index end) {
    Index j = task ? task / strips * pitch : 0, i = task ? task % strips * kStripHeight : 0;
    for (; task < end; j += pitch, i = 0) {
      const Index width = std::min(pitch, n - j);
      // Rows that are far apart push each other out of the cache.
      const bool scattered = m >= 32 && b.row * depth > 1 << 13 && b.row > 4 * kPanelWidth;
      Matrix panel = b.from(0, j);
      if (b.column != 1 || width % kLanes || scattered) panel = packed(width, depth, panel);
      for (; i < m && task < end; i += kStripHeight, ++task) {
        const Index height = std::min(kStripHeight, m - i);
        alignas(Vec) float sums[kStripHeight * kPanelWidth];
        const Result to = transposing ? Result{{sums, kPanelWidth, 1}} : c.from(i, j);
        strip(height, transposing ? divide_up(width, kLanes) * kLanes : width, depth, a.from(i, 0),
              panel, to);
        if (transposing) write_transposed(height, width, sums, c.from(j, i));
      }
    }
  });
}

// One row, times rows of b that are contiguous. Narrower tiles would wait for their own sums.
inline void by_wide_tiles(Index n, Index depth, const Matrix& a, const Matrix& b, const Result& c) {
  constexpr Index kWidth = 8 * kLanes;
  in_parallel(n / kWidth, n * depth / 2, [&](Index begin, Index end) {
    for (Index j = begin * kWidth; j < end * kWidth; j += kWidth) {
      tile<1, 8>(kWidth, depth, a, b.from(0, j), c.from(0, j), 0, {(const char*)a.data, 0});
    }
  });
}

constexpr Index kMostDotRows = 64;

// For a few rows, where both operands are contiguous along the sum: a linear layer on a small
// batch. Nothing is packed, and no lane is idle.
template <int Rows>
void by_dots(Index m, Index n, Index depth, const Matrix a, const Matrix b, const Result c,
             Index work) {
  constexpr int kColumns = kLanes / Rows;
  const Index step = sizeof(Vec) / divide_up(m, Rows);
  const Mask tail = mask_of_first(depth % kLanes);
  in_parallel(divide_up(n, kLanes), work, [=](Index begin, Index end) {
    for (Index j = begin * kLanes; j < end * kLanes; j += kLanes) {
      alignas(Vec) float block[kMostDotRows][kLanes];
      for (Index part = 0; part < kLanes && j + part < n; part += kColumns) {
        const float *rows[Rows], *columns[kColumns];
        UNROLLED for (int x = 0; x < kColumns; ++x) {
          columns[x] = b.data + std::min(j + part + x, n - 1) * b.column;
        }
        Prefetch ahead{(const char*)(columns[0] + kLanes * b.column), step};
        for (Index i = 0; i < m; i += Rows) {
          UNROLLED for (int y = 0; y < Rows; ++y) rows[y] = a.data + std::min(i + y, m - 1) * a.row;
          Vec sums[kLanes];
          UNROLLED for (int x = 0; x < kLanes; ++x) sums[x] = Vec{};
          auto add = [&](const auto& read) __attribute__((always_inline)) {
            Vec left[Rows];
            UNROLLED for (int y = 0; y < Rows; ++y) left[y] = in_register(read(rows[y]));
            UNROLLED for (int x = 0; x < kColumns; ++x) {
              ahead.advance();
              Vec right = Rows > 1 ? in_register(read(columns[x])) : read(columns[x]);
              UNROLLED for (int y = 0; y < Rows; ++y) sums[y * kColumns + x] += left[y] * right;
            }
          };
          Index k = 0;
          for (; k + kLanes <= depth; k += kLanes) add([&](const float* p) { return load(p + k); });
          if (tail) add([&](const float* p) { return load_masked(p + k, tail); });
          float dots[Rows][kColumns];
          store(dots[0], totals(sums));
          UNROLLED for (int y = 0; y < Rows; ++y) {
            std::memcpy(&block[i + y][part], dots[y], sizeof dots[y]);
          }
        }
      }
      for (Index i = 0; i < m; ++i) c.write(i, j, n - j, first_lanes(load(block[i]), n - j));
    }
  });
}

// The operations on vectors that `by_panels` takes, roughly.
inline Index panel_work(Index m, Index n, Index depth, const Matrix& b, bool transposing) {
  constexpr Index kTranspose = 12;
  const Index packing = b.column <= 1 ? 0 : b.row == 1 ? kTranspose : 4 * kLanes;
  const Index vectors = divide_up(n, kLanes), writing = transposing ? 4 + kTranspose : 4;
  return vectors * (m * (depth + writing) + depth * packing) + (vectors == 1 ? m * depth / 3 : 0);
}

// c = a b, for any strides, in whichever way is the least work.
inline void matmul(Index m, Index n, Index depth, Matrix a, Matrix b, Result c) {
  constexpr Index kNever = std::numeric_limits<Index>::max();
  // A dimension of size 1 may as well be contiguous.
  if (m == 1) a.row = 1;
  if (n == 1) b.column = c.out.column = 1, c.bias.column = 0;
  if (depth == 1) a.column = b.row = 1;
  const bool in_rows = c.out.column == 1 && c.bias.column <= 1;
  const Index direct = in_rows ? panel_work(m, n, depth, b, false) : kNever;
  const Index transposed = panel_work(n, m, depth, a.transposed(), true);
  if (a.column == 1 && b.row == 1 && m <= kMostDotRows) {
    const Index rows = m <= 2 ? m : divide_up(m, 4) * 4;
    const Index dots = rows * n * (divide_up(depth, kLanes) * 5 + 16) / 4;
    if (dots < std::min(direct, transposed)) {
      // With few rows, the time goes to reading the weights.
      const Index work = std::max(dots, n * depth / 2);
      return (m == 1 ? by_dots<1> : m == 2 ? by_dots<2> : by_dots<4>)(m, n, depth, a, b, c, work);
    }
  }
  if (transposed < direct) {
    return by_panels(n, m, depth, b.transposed(), a.transposed(), c, true, transposed);
  }
  const Index wide = m == 1 && b.column == 1 ? n - n % (8 * kLanes) : 0;
  if (wide) by_wide_tiles(wide, depth, a, b, c);
  if (wide < n) by_panels(m, n - wide, depth, a, b.from(0, wide), c.from(0, wide), false, direct);
}

}  // namespace npugraph
