// The updates of `npugraph::sgd` and `npugraph::adam`, for one parameter, in one pass.
#pragma once

#include <cmath>

#include "threads.h"

namespace npugraph {

// Calls `update(read, write)` for each vector of operands that have `size` elements.
template <int Operands, typename Update>
INLINE void update_each(char* const* p, Index size, const Update& shared) {
  in_parallel(divide_up(size, kLanes), size * 32 / kLanes, [&](Index begin, Index end) {
    // Copies, which stay in registers: a store might change the originals.
    const Update update = shared;
    float* at[Operands];
    UNROLLED for (int x = 0; x < Operands; ++x) at[x] = (float*)p[x];
    auto one = [&](Index j, Index left) __attribute__((always_inline)) {
      update([&](int x) { return load(at[x] + j, 1, left); },
             [&](int x, Vec v) { store(at[x] + j, 1, left, v); });
    };
    Index j = begin * kLanes;
    for (end = std::min(end * kLanes, size); j + kLanes <= end; j += kLanes) one(j, kLanes);
    if (j < end) one(j, end - j);
  });
}

// p: parameter, gradient, momentum, settings. n: elements, decays, nesterov, maximize.
inline void sgd(char* const* p, const Index* n, const float*) {
  const float* settings = (float*)p[3];
  const float lr = settings[0], decay = settings[1], momentum = settings[2], share = settings[3];
  const bool decays = n[1], nesterov = n[2], maximize = n[3], has_momentum = p[2];
  update_each<3>(p, n[0], [=](auto read, auto write) __attribute__((always_inline)) {
    Vec x = read(0), gradient = maximize ? -read(1) : read(1);
    if (decays) gradient += x * decay;
    if (has_momentum) {
      const Vec average = read(2) * momentum + gradient * share;
      write(2, average);
      gradient = nesterov ? gradient + average * momentum : average;
    }
    write(0, x - gradient * lr);
  });
}

// p: parameter, gradient, average, squares, their maximum, step, settings.
// n: elements, decays, shrinks, maximize.
inline void adam(char* const* p, const Index* n, const float*) {
  const float *settings = (float*)p[6], step = ++*(float*)p[5];
  const float lr = settings[0], decay = settings[1], beta1 = settings[2], beta2 = settings[3];
  const float share1 = settings[4], share2 = settings[5], eps = settings[8];
  const float length = lr / -std::expm1(step * settings[6]);
  const float correction = 1 / std::sqrt(-std::expm1(step * settings[7]));
  const float kept = n[2] ? 1 - lr * decay : 1;
  const bool decays = n[1], maximize = n[3], amsgrad = p[4];
  update_each<5>(p, n[0], [=](auto read, auto write) __attribute__((always_inline)) {
    Vec x = read(0), gradient = maximize ? -read(1) : read(1);
    if (decays) gradient += x * decay;
    Vec average = read(2) * beta1 + gradient * share1;
    Vec squares = read(3) * beta2 + gradient * share2 * gradient;
    write(2, average), write(3, squares);
    if (amsgrad) {
      const Vec largest = read(4);
      write(4, squares = (largest > squares) | (largest != largest) ? largest : squares);
    }
    write(0, x * kept - average * length / (square_root(squares) * correction + eps));
  });
}

}  // namespace npugraph
