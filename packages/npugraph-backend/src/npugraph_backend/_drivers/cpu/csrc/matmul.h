// Products of small matrices. Weights are read where they lie, so no packed copy can go stale.
#pragma once

#include <algorithm>
#include <vector>

#include "vector.h"

namespace npugraph {

struct Matrix {
  float* data;
  Index row, column;  // Strides.

  float* at(Index i, Index j) const { return data + i * row + j * column; }
  Matrix from(Index i, Index j) const { return {data ? at(i, j) : nullptr, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

INLINE void finish(Matrix c, Matrix bias, Index i, Index j, Index count, Vec sum) {
  if (bias.data) sum += load(bias.at(i, j), bias.column, count);
  store(c.at(i, j), c.column, count, sum);
}

// A block of the result that stays in registers. The rows of b are contiguous and wide enough.
template <int Rows, int Vectors>
void tile(Index width, Index depth, Matrix a, Matrix b, Matrix bias, Matrix c) {
  Vec sums[Rows][Vectors] = {};
  const float *left = a.data, *right = b.data;
  for (Index k = 0; k < depth; ++k, left += a.column, right += b.row) {
    __builtin_prefetch(right + 2 * Vectors * kLanes, 0, 2);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      Vec x = splat(left[i * a.row]);
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) sums[i][j] += x * load(right + j * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      if (j * kLanes < width) finish(c, bias, i, j * kLanes, width - j * kLanes, sums[i][j]);
    }
  }
}

inline void by_panels(Index m, Index n, Index depth, Matrix a, Matrix b, Matrix bias, Matrix c) {
  constexpr Index kWidth = 2 * kLanes, kHeight = 6;
  static constexpr decltype(&tile<1, 2>) tiles[] = {tile<1, 2>, tile<2, 2>, tile<3, 2>,
                                                    tile<4, 2>, tile<5, 2>, tile<6, 2>};
  static thread_local std::vector<float> packed;
  Index j = 0;
  if (m == 1 && b.column == 1) {
    for (; j + 8 * kLanes <= n; j += 8 * kLanes) {
      tile<1, 8>(8 * kLanes, depth, a, b.from(0, j), bias.from(0, j), c.from(0, j));
    }
  }
  for (; j < n; j += kWidth) {
    Index width = std::min(kWidth, n - j);
    Matrix panel = b.from(0, j);
    if (b.column != 1 || width < kWidth) {
      if (Index(packed.size()) < depth * kWidth) packed.resize(depth * kWidth);
      float* to = packed.data();
      if (width < kWidth) std::fill_n(to, depth * kWidth, 0.f);
      for (Index x = 0; x < width; ++x) {
        for (Index k = 0; k < depth; ++k) to[k * kWidth + x] = *panel.at(k, x);
      }
      panel = {to, kWidth, 1};
    }
    for (Index i = 0; i < m; i += kHeight) {
      tiles[std::min(kHeight, m - i) - 1](width, depth, a.from(i, 0), panel, bias.from(i, j),
                                          c.from(i, j));
    }
  }
}

// For a few rows, where both operands are contiguous along the sum: a linear layer at batch 1.
inline void by_dots(Index m, Index n, Index depth, Matrix a, Matrix b, Matrix bias, Matrix c) {
  for (Index j = 0; j < n; j += kLanes) {
    const float* columns[kLanes];
    for (Index x = 0; x < kLanes; ++x) columns[x] = b.at(0, std::min(j + x, n - 1));
    for (Index i = 0; i < m; ++i) {
      const float* row = a.at(i, 0);
      Vec sums[kLanes] = {};
      Index k = 0;
      for (; k + kLanes <= depth; k += kLanes) {
        Vec v = load(row + k);
#pragma GCC unroll 8
        for (int x = 0; x < kLanes; ++x) sums[x] += v * load(columns[x] + k);
      }
      Vec sum = totals(sums);
      for (; k < depth; ++k) sum += row[k] * load(b.at(k, j), b.column, n - j);
      finish(c, bias, i, j, n - j, sum);
    }
  }
}

// c = a b + bias, for any strides. The bias may be absent.
inline void matmul(Index m, Index n, Index depth, Matrix a, Matrix b, Matrix bias, Matrix c) {
  if (b.column != 1 && b.row == 1 && a.column == 1 && m < kLanes) {
    by_dots(m, n, depth, a, b, bias, c);
  } else if (b.column != 1 && m < n) {
    // The transposed product packs the smaller operand.
    by_panels(n, m, depth, b.transposed(), a.transposed(), bias.transposed(), c.transposed());
  } else {
    by_panels(m, n, depth, a, b, bias, c);
  }
}

}  // namespace npugraph
