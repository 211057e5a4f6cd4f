#include "kernels.h"

#include <array>
#include <cmath>
#include <unordered_map>

#include "matmul.h"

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
template <Vec (*Op)(Vec, Vec, float)>
KERNEL(map) {
  std::array<float*, 3> start{floats(p[0]), floats(p[1]), floats(p[2])};
  walk(start, n[0], n + 1, [s = f[0]](std::array<float*, 3> at, const Index* strides, Index size) {
    auto [out, a, b] = at;
    const Index so = strides[0], sa = strides[1], sb = strides[2];
    Index i = 0;
    if (so == 1 && sa == 1 && sb == 1) {
      for (; i + kLanes <= size; i += kLanes) store(out + i, Op(load(a + i), load(b + i), s));
    } else if (so == 1 && sa == 1 && sb == 0) {
      for (Vec y = splat(*b); i + kLanes <= size; i += kLanes) store(out + i, Op(load(a + i), y, s));
    }
    for (; i < size; i += kLanes) {
      Index left = size - i;
      store(out + i * so, so, left, Op(load(a + i * sa, sa, left), load(b + i * sb, sb, left), s));
    }
  });
}

INLINE Vec gelu_argument(Vec x) { return (x * x * x * 0.044715f + x) * 0.79788456f; }

#define POINTWISE(X)                                                               \
  X(add, a + b * s)                                                                \
  X(mul, a * b)                                                                    \
  X(div, a / b)                                                                    \
  X(neg, -a)                                                                       \
  X(cube, a * a * a)                                                               \
  X(relu, at_least(a, 0.f))                                                        \
  X(exp, exp(a))                                                                   \
  X(tanh, tanh(a))                                                                 \
  X(sigmoid, sigmoid(a))                                                           \
  X(silu, a / (1.f + exp(-a)))                                                     \
  X(gelu, a * normal_cdf(a))                                                       \
  X(gelu_tanh, a * 0.5f * (1.f + tanh(gelu_argument(a))))                          \
  X(threshold_backward, b <= s ? Vec{} : a)                                        \
  X(sigmoid_backward, a * (1.f - b) * b)                                           \
  X(tanh_backward, a * (1.f - b * b))                                              \
  X(gelu_backward, a * (normal_cdf(b) + b * 0.39894228f * exp(b * b * -0.5f)))

#define DEFINE(name, formula) \
  INLINE Vec op_##name(Vec a, [[maybe_unused]] Vec b, [[maybe_unused]] float s) { return formula; }
POINTWISE(DEFINE)

// p: result, a, b, bias. n: batch, m, n, depth, then three strides for each.
KERNEL(batched_matmul) {
  for (Index i = 0; i < n[0]; ++i) {
    auto operand = [&](int x) {
      const Index* s = n + 4 + 3 * x;
      return Matrix{p[x] ? floats(p[x]) + i * s[0] : nullptr, s[1], s[2]};
    };
    matmul(n[1], n[2], n[3], operand(1), operand(2), operand(3), operand(0));
  }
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
    Vec v = load(x + j, 1, size - j, -kInfinity);
    tops = v > tops ? v : tops;
  }
  float top = tops[0];
  for (int i = 1; i < kLanes; ++i) top = std::max(top, tops[i]);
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

// One head. n: batch, heads, queries, keys, features, is causal, then four strides an operand.
struct Head {
  char* const* p;
  const Index* n;
  Index batch, head;

  Matrix operator[](int x) const {
    const Index* s = n + 6 + 4 * x;
    return {p[x] ? floats(p[x]) + batch * s[0] + head * s[1] : nullptr, s[2], s[3]};
  }

  // Operands `first` and on are query, key, value and mask.
  void weights(int first, float scale, Matrix out, Matrix logsumexp) const {
    const Index queries = n[2], keys = n[3];
    Matrix mask = (*this)[first + 3];
    matmul(queries, keys, n[4], (*this)[first], (*this)[first + 1].transposed(), {}, out);
    for (Index i = 0; i < queries; ++i) {
      float* row = out.at(i, 0);
      fill(row, keys,
           LANES(AT(row) * scale + (mask.data ? load(mask.at(i, j), mask.column, left) : Vec{})));
      if (n[5] && i + 1 < keys) std::fill(row + i + 1, row + keys, -kInfinity);
      float log_sum = softmax_row(row, row, keys, true);
      if (logsumexp.data) *logsumexp.at(i, 0) = log_sum;
    }
  }
};

// p: result, logsumexp, query, key, value, mask. f: scale.
KERNEL(attention) {
  std::vector<float> scratch(n[2] * n[3]);
  Matrix weights{scratch.data(), n[3], 1};
  for (Index i = 0; i < n[0] * n[1]; ++i) {
    Head head{p, n, i / n[1], i % n[1]};
    head.weights(2, f[0], weights, head[1]);
    matmul(n[2], n[4], n[3], weights, head[4], {}, head[0]);
  }
}

// p: the gradients of query, key and value; gradient, query, key, value, mask. f: scale.
KERNEL(attention_backward) {
  const Index queries = n[2], keys = n[3], features = n[4];
  std::vector<float> scratch(2 * queries * keys);
  Matrix weights{scratch.data(), keys, 1}, scores = weights.from(queries, 0);
  for (Index x = 0; x < n[0] * n[1]; ++x) {
    Head head{p, n, x / n[1], x % n[1]};
    head.weights(4, f[0], weights, {});
    matmul(keys, features, queries, weights.transposed(), head[3], {}, head[2]);
    matmul(queries, keys, features, head[3], head[6].transposed(), {}, scores);
    for (Index i = 0; i < queries; ++i) {
      float *weight = weights.at(i, 0), *score = scores.at(i, 0);
      float mean = sum_of(keys, LANES(AT(weight) * AT(score)));
      fill(score, keys, LANES(AT(weight) * (AT(score) - mean) * f[0]));
    }
    matmul(queries, features, keys, scores, head[5], {}, head[0]);
    matmul(keys, features, queries, scores.transposed(), head[4], {}, head[1]);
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
      {"sum_rows", sum_rows},
      {"layer_norm", layer_norm},
      {"layer_norm_backward", layer_norm_backward},
      {"softmax", softmax},
      {"attention", attention},
      {"attention_backward", attention_backward},
  };
  auto found = kernels.find(name);
  return found == kernels.end() ? nullptr : found->second;
}

}  // namespace npugraph
