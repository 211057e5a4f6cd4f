#include "kernels.h"

#include <array>
#include <cmath>
#include <unordered_map>

#include "convolution.h"
#include "matmul.h"
#include "optimizers.h"

namespace npugraph {
namespace {

#define KERNEL(name) void name(char* const* p, const Index* n, [[maybe_unused]] const float* f)

INLINE float* floats(char* p) { return reinterpret_cast<float*>(p); }

// Calls `row(addresses, strides, length)` along the last dimension.
// n: the rank, then for each dimension its size and the stride of each operand.
template <typename T, size_t N, typename Row>
void walk(std::array<T*, N> at, Index rank, const Index* dimension, const Row& row) {
  if (rank == 1) return row(at, dimension + 1, dimension[0]);
  for (Index i = 0; i < dimension[0]; ++i) {
    walk(at, rank - 1, dimension + N + 1, row);
    for (size_t x = 0; x < N; ++x) at[x] += dimension[1 + x];
  }
}

// As `walk`, with the first dimension shared among threads. `cost` is the work for each vector.
template <typename T, size_t N, typename Row>
INLINE void walk_in_parallel(std::array<T*, N> start, const Index* n, Index cost, const Row& row) {
  const Index rank = n[0], *dimension = n + 1, block = rank == 1 ? 1024 : 1;
  Index count = 1;
  for (Index i = 0; i < rank; ++i) count *= dimension[i * (N + 1)];
  in_parallel(divide_up(dimension[0], block), count / kLanes * cost, [&](Index begin, Index end) {
    begin *= block, end = std::min(end * block, dimension[0]);
    for (Index i = begin; i < (rank == 1 ? begin + 1 : end); ++i) {
      auto at = start;
      for (size_t x = 0; x < N; ++x) at[x] += i * dimension[1 + x];
      rank == 1 ? row(at, dimension + 1, end - begin) : walk(at, rank - 1, dimension + N + 1, row);
    }
  });
}

template <typename T>
KERNEL(copy) {
  std::array<T*, 2> start{reinterpret_cast<T*>(p[0]), reinterpret_cast<T*>(p[1])};
  walk(start, n[0], n + 1, [](std::array<T*, 2> at, const Index* strides, Index length) {
    const Index to = strides[0], from = strides[1];
    if (to == 1 && from == 1) {
      std::memmove(at[0], at[1], length * sizeof(T));
    } else {
      for (Index i = 0; i < length; ++i) at[0][i * to] = at[1][i * from];
    }
  });
}

// Unary operators are given their operand twice.
template <Vec (*Op)(Vec, Vec, float, float)>
KERNEL(map) {
  std::array<float*, 3> start{floats(p[0]), floats(p[1]), floats(p[2])};
  auto row = [f](std::array<float*, 3> at, const Index* strides, Index size) __attribute__((noinline)) {
    auto [out, a, b] = at;
    const float s = f[0], t = f[1];
    const Index so = strides[0], sa = strides[1], sb = strides[2];
    Index i = 0;
    if (so == 1 && sa == 1 && sb == 1) {
      for (; i + kLanes <= size; i += kLanes) store(out + i, Op(load(a + i), load(b + i), s, t));
    } else if (so == 1 && sa == 1 && sb == 0) {
      const Vec y = splat(*b);
      for (; i + kLanes <= size; i += kLanes) store(out + i, Op(load(a + i), y, s, t));
    }
    for (; i < size; i += kLanes) {
      Index left = size - i;
      Vec y = Op(load(a + i * sa, sa, left), load(b + i * sb, sb, left), s, t);
      store(out + i * so, so, left, y);
    }
  };
  walk_in_parallel(start, n, 24, row);
}

INLINE Vec gelu_argument(Vec x) { return (x * x * x * 0.044715f + x) * 0.79788456f; }

#define POINTWISE(X)                                                               \
  X(add, a + b * s)                                                                \
  X(mul, a * b)                                                                    \
  X(div, a / b)                                                                    \
  X(neg, -a)                                                                       \
  X(cube, a * a * a)                                                               \
  X(clamp, at_most(at_least(a, s), t))                                             \
  X(rsqrt, 1.f / square_root(a))                                                   \
  X(elu, a > 0.f ? a : expm1(at_least(at_most(a, 0.f), -20.f)) * s)                \
  X(exp, exp(a))                                                                   \
  X(tanh, tanh(a))                                                                 \
  X(sigmoid, sigmoid(a))                                                           \
  X(silu, a / (1.f + exp(-a)))                                                     \
  X(gelu, a * normal_cdf(a))                                                       \
  X(gelu_tanh, a * 0.5f * (1.f + tanh(gelu_argument(a))))                          \
  X(threshold_backward, b <= s ? Vec{} : a)                                        \
  X(elu_backward, b <= 0.f ? a * s * exp(b) : a)                                   \
  X(sigmoid_backward, a * (1.f - b) * b)                                           \
  X(tanh_backward, a * (1.f - b * b))                                              \
  X(gelu_backward, a * (normal_cdf(b) + b * 0.39894228f * exp(b * b * -0.5f)))

#define DEFINE(name, formula) \
  INLINE Vec op_##name(Vec a, Vec b, float s, float t) { return formula; }
POINTWISE(DEFINE)

// p: result, a, b, bias. n: batch, m, n, depth, then three strides for each.
KERNEL(batched_matmul) {
  in_parallel(n[0], n[0] * n[1] * n[2] * n[3] / kLanes, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      auto operand = [&](int x) {
        const Index* s = n + 4 + 3 * x;
        return Matrix{p[x] ? floats(p[x]) + i * s[0] : nullptr, s[1], s[2]};
      };
      matmul(n[1], n[2], n[3], operand(1), operand(2), {operand(0), operand(3)});
    }
  });
}

INLINE Normalization normalization(char* const* p, float epsilon) {
  return {floats(p[0]), floats(p[1]), floats(p[2]), floats(p[3]), epsilon};
}

// p: result, x, weight, bias, then a batch norm's weight, bias, mean and variance.
// n: a `Convolution`. f: the batch norm's epsilon, and the limits of a clamp.
KERNEL(convolution) {
  Convolution shape;
  std::memcpy(&shape, n, sizeof shape);
  const Matrix out{floats(p[0]), shape.y.output * shape.x.output, 1};
  Result c = normalization(p + 4, f[0]).applied_to(out, shape.groups * shape.outputs, floats(p[3]));
  c.low = f[1], c.high = f[2];
  shape.run(floats(p[1]), floats(p[2]), c);
}

// p: result, x. n: rows, columns. Here and below, what has no strides is contiguous.
KERNEL(sum_rows) {
  for (Index j = 0; j < n[1]; j += kLanes) {
    Vec sum{};
    for (Index i = 0; i < n[0]; ++i) sum += load(floats(p[1]) + i * n[1] + j, 1, n[1] - j);
    store(floats(p[0]) + j, 1, n[1] - j, sum);
  }
}

template <typename Term>
INLINE float sum_of(Index size, const Term& term) {
  Vec sum{};
  for (Index j = 0; j < size; j += kLanes) sum += first_lanes(term(j, size - j), size - j);
  return total(sum);
}

template <typename Term>
INLINE void fill(float* out, Index size, const Term& term) {
  for (Index j = 0; j < size; j += kLanes) store(out + j, 1, size - j, term(j, size - j));
}

#define LANES(formula) [&](Index j, Index left) { return formula; }
#define AT(row) load((row) + j, 1, left)
#define AT_OR(row, otherwise) ((row) ? AT(row) : splat(otherwise))

// In halves, so that the error of a long sum grows with the logarithm of its length.
template <typename Term>
float long_sum(Index begin, Index end, const Term& term) {
  if (end - begin <= 32 * kLanes) return sum_of(end - begin, LANES(term(begin + j, left)));
  const Index middle = begin + (end - begin) / (2 * kLanes) * kLanes;
  return long_sum(begin, middle, term) + long_sum(middle, end, term);
}

// p: result, x. n: rows, columns. f: what to divide each row's sum by.
KERNEL(sum_columns) {
  for (Index i = 0; i < n[0]; ++i) {
    const float* x = floats(p[1]) + i * n[1];
    floats(p[0])[i] = long_sum(0, n[1], LANES(AT(x))) / f[0];
  }
}

// p: result, x. n: rows, columns.
KERNEL(norm) {
  for (Index i = 0; i < n[0]; ++i) {
    const float* x = floats(p[1]) + i * n[1];
    floats(p[0])[i] = std::sqrt(long_sum(0, n[1], LANES(AT(x) * AT(x))));
  }
}

// p: result, x, target. n: 1, elements. f: what to divide the sum by.
KERNEL(mse_loss) {
  const float *x = floats(p[1]), *y = floats(p[2]);
  *floats(p[0]) = long_sum(0, n[1], LANES((AT(x) - AT(y)) * (AT(x) - AT(y)))) / f[0];
}

// p: result, x, target, the gradient of the loss. n: 1, elements. f: a factor.
KERNEL(mse_loss_backward) {
  const float *x = floats(p[1]), *y = floats(p[2]), gradient = *floats(p[3]), factor = f[0];
  fill(floats(p[0]), n[1], LANES((AT(x) - AT(y)) * factor * gradient));
}

// p: result, x, weight, bias, mean, variance. n: batch, channels, pixels.
// f: epsilon, and the limits of a clamp.
KERNEL(batch_norm) {
  const Index channels = n[1], pixels = n[2];
  Result c = normalization(p + 2, f[0]).applied_to({}, channels, nullptr);
  c.low = f[1], c.high = f[2];
  const float *x = floats(p[1]), *scale = c.scale, *shift = c.bias.data;
  float* out = floats(p[0]);
  for (Index image = 0; image < n[0]; ++image) {
    if (pixels == 1) {
      fill(out, channels, LANES(c.clamped(AT(x) * AT(scale) + AT(shift))));
      x += channels, out += channels;
      continue;
    }
    for (Index i = 0; i < channels; ++i, x += pixels, out += pixels) {
      fill(out, pixels, LANES(c.clamped(AT(x) * scale[i] + shift[i])));
    }
  }
}

// p: result, mean, 1 / deviation, x, weight, bias. n: rows, columns. f: epsilon.
KERNEL(layer_norm) {
  const Index size = n[1];
  const float *weight = floats(p[4]), *bias = floats(p[5]);
  for (Index i = 0; i < n[0]; ++i) {
    const float* x = floats(p[3]) + i * size;
    // Summing differences from one element keeps the precision where the mean is large.
    float mean = x[0] + sum_of(size, LANES(AT(x) - x[0])) / size;
    float variance = sum_of(size, LANES((AT(x) - mean) * (AT(x) - mean))) / size;
    // Where squares overflow, the scale would be 0 and hide that. Torch mostly gives NaN too.
    float scale = std::isinf(variance + mean * mean) ? NAN : 1 / std::sqrt(variance + f[0]);
    fill(floats(p[0]) + i * size, size,
         LANES((AT(x) - mean) * scale * AT_OR(weight, 1) + AT_OR(bias, 0)));
    floats(p[1])[i] = mean;
    floats(p[2])[i] = scale;
  }
}

// p: the gradients of x, weight and bias; gradient, x, mean, 1 / deviation, weight. n: as above.
KERNEL(layer_norm_backward) {
  const Index size = n[1];
  float *dweight = floats(p[1]), *dbias = floats(p[2]), *weight = floats(p[7]);
  if (dweight) std::fill_n(dweight, size, 0.f);
  if (dbias) std::fill_n(dbias, size, 0.f);
  for (Index i = 0; i < n[0]; ++i) {
    const float *dy = floats(p[3]) + i * size, *x = floats(p[4]) + i * size;
    const float mean = floats(p[5])[i], scale = floats(p[6])[i];
    auto normal = LANES((AT(x) - mean) * scale);
    auto weighted = LANES(AT(dy) * AT_OR(weight, 1));
    if (dweight) fill(dweight, size, LANES(AT(dweight) + AT(dy) * normal(j, left)));
    if (dbias) fill(dbias, size, LANES(AT(dbias) + AT(dy)));
    if (!p[0]) continue;
    float shift = sum_of(size, weighted) / size;
    float slope = sum_of(size, LANES(weighted(j, left) * normal(j, left))) / size;
    fill(floats(p[0]) + i * size, size,
         LANES((weighted(j, left) - shift - normal(j, left) * slope) * scale));
  }
}

// Returns the logarithm of the sum of exponentials. Where all is masked, attention gives zeros.
INLINE float softmax_row(float* out, const float* x, Index size, bool attention) {
  Vec tops = splat(-kInfinity);
  for (Index j = 0; j < size; j += kLanes) {
    Vec v = first_lanes(load(x + j, 1, size - j), size - j, -kInfinity);
    tops = v > tops ? v : tops;
  }
  float top = reduce(tops, [](Vec a, Vec b) { return a > b ? a : b; });
  if (attention && top == -kInfinity) top = 0;
  fill(out, size, LANES(exp(AT(x) - top)));
  float sum = sum_of(size, LANES(AT(out)));
  if (attention && sum == 0) sum = 1;
  fill(out, size, LANES(AT(out) * (1 / sum)));
  return attention ? top + std::log(sum) : 0;
}

// p: result, x. n: rows, columns.
KERNEL(softmax) {
  for (Index i = 0; i < n[0]; ++i) {
    softmax_row(floats(p[0]) + i * n[1], floats(p[1]) + i * n[1], n[1], false);
  }
}

// One head. n: batch, heads, queries, keys, features, is causal, then for each operand four
// strides and the number of heads that share one of its own.
struct Head {
  char* const* p;
  const Index* n;
  Index batch, head;

  Matrix operator[](int x) const {
    const Index* s = n + 6 + 5 * x;
    return {p[x] ? floats(p[x]) + batch * s[0] + head / s[4] * s[1] : nullptr, s[2], s[3]};
  }

  // Operands `first` and on are query, key, value and mask.
  void scores(int first, float scale, Matrix out) const {
    const Index queries = n[2], keys = n[3];
    Matrix mask = (*this)[first + 3];
    matmul(queries, keys, n[4], (*this)[first], (*this)[first + 1].transposed(), {out});
    for (Index i = 0; i < queries; ++i) {
      float* row = out.at(i, 0);
      fill(row, keys,
           LANES(AT(row) * scale + (mask.data ? load(mask.at(i, j), mask.column, left) : Vec{})));
      if (n[5] && i + 1 < keys) std::fill(row + i + 1, row + keys, -kInfinity);
    }
  }
};

// p: result, logsumexp, query, key, value, mask. f: scale.
KERNEL(attention) {
  const Index heads = n[0] * n[1], scores = n[2] * n[3];
  in_parallel(heads, heads * scores * (2 * n[4] + 64) / kLanes, [&](Index begin, Index end) {
    Matrix weights{scratch<Scratch::kScores>(scores), n[3], 1};
    for (Index i = begin; i < end; ++i) {
      Head head{p, n, i / n[1], i % n[1]};
      head.scores(2, f[0], weights);
      for (Index row = 0; row < n[2]; ++row) {
        float log_sum = softmax_row(weights.at(row, 0), weights.at(row, 0), n[3], true);
        if (p[1]) *head[1].at(row, 0) = log_sum;
      }
      matmul(n[2], n[4], n[3], weights, head[4], {head[0]});
    }
  });
}

// p: the gradients of query, key and value; gradient, result, logsumexp, query, key, value, mask.
// f: scale. In chunked attention the result and logsumexp are over more keys than these.
KERNEL(attention_backward) {
  const Index queries = n[2], keys = n[3], features = n[4];
  Matrix weights{scratch<Scratch::kScores>(2 * queries * keys), keys, 1};
  Matrix scores = weights.from(queries, 0);
  for (Index x = 0; x < n[0] * n[1]; ++x) {
    Head head{p, n, x / n[1], x % n[1]};
    Matrix gradient = head[3], result = head[4], logsumexp = head[5];
    head.scores(6, f[0], weights);
    for (Index i = 0; i < queries; ++i) {
      float *weight = weights.at(i, 0), log_sum = *logsumexp.at(i, 0);
      fill(weight, keys, LANES(exp(AT(weight) - log_sum)));
    }
    matmul(keys, features, queries, weights.transposed(), gradient, {head[2]});
    matmul(queries, keys, features, gradient, head[8].transposed(), {scores});
    for (Index i = 0; i < queries; ++i) {
      float *weight = weights.at(i, 0), *score = scores.at(i, 0);
      float mean = sum_of(features, LANES(load(gradient.at(i, j), gradient.column, left) *
                                          load(result.at(i, j), result.column, left)));
      fill(score, keys, LANES(AT(weight) * (AT(score) - mean) * f[0]));
    }
    matmul(queries, features, keys, scores, head[7], {head[0]});
    matmul(keys, features, queries, scores.transposed(), head[6], {head[1]});
  }
}

}  // namespace

Kernel find_kernel(const std::string& name) {
#define ENTRY(name, formula) {#name, map<op_##name>},
  static const std::unordered_map<std::string, Kernel> kernels = {
      POINTWISE(ENTRY)
      {"copy1", copy<uint8_t>},
      {"copy2", copy<uint16_t>},
      {"copy4", copy<uint32_t>},
      {"copy8", copy<uint64_t>},
      {"matmul", batched_matmul},
      {"convolution", convolution},
      {"batch_norm", batch_norm},
      {"sum_rows", sum_rows},
      {"sum_columns", sum_columns},
      {"norm", norm},
      {"mse_loss", mse_loss},
      {"mse_loss_backward", mse_loss_backward},
      {"layer_norm", layer_norm},
      {"layer_norm_backward", layer_norm_backward},
      {"softmax", softmax},
      {"sgd", sgd},
      {"adam", adam},
      {"attention", attention},
      {"attention_backward", attention_backward},
  };
  auto found = kernels.find(name);
  return found == kernels.end() ? nullptr : found->second;
}

}  // namespace npugraph
