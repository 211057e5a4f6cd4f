// Eight floats at a time, in the vector extension of GCC and Clang, which any CPU can run.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#define INLINE inline __attribute__((always_inline))
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

namespace npugraph {

using Index = int64_t;
typedef float Vec __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
constexpr Index kLanes = 8;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

INLINE Vec splat(float x) { return Vec{x, x, x, x, x, x, x, x}; }

INLINE Vec load(const float* p) {
  Vec v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

// At most `count` elements, `stride` apart. No memory beyond them is touched.
INLINE Vec load(const float* p, Index stride, Index count, float padding = 0) {
  if (count >= kLanes && stride == 1) return load(p);
  if (count >= kLanes && stride == 0) return splat(*p);
  Vec v = splat(padding);
  for (Index i = 0; i < count && i < kLanes; ++i) v[i] = p[i * stride];
  return v;
}

INLINE void store(float* p, Index stride, Index count, Vec v) {
  if (count >= kLanes && stride == 1) return store(p, v);
  for (Index i = 0; i < count && i < kLanes; ++i) p[i * stride] = v[i];
}

INLINE Vec first_lanes(Vec v, Index count) {
  if (count >= kLanes) return v;
  return Vec{0, 1, 2, 3, 4, 5, 6, 7} < float(count) ? v : Vec{};
}

INLINE float total(Vec v) {
  return ((v[0] + v[4]) + (v[1] + v[5])) + ((v[2] + v[6]) + (v[3] + v[7]));
}

INLINE Vec add_pairs(Vec a, Vec b) {
  return SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

// Lane i is the total of v[i].
INLINE Vec totals(const Vec* v) {
  Vec a = add_pairs(add_pairs(v[0], v[1]), add_pairs(v[2], v[3]));
  Vec b = add_pairs(add_pairs(v[4], v[5]), add_pairs(v[6], v[7]));
  return SHUFFLE(a, b, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
}

INLINE Vec magnitude(Vec x) { return (Vec)((Ints)x & INT32_MAX); }
INLINE Vec with_sign(Vec x, Vec of) { return (Vec)((Ints)x | ((Ints)of & INT32_MIN)); }
// These two keep a NaN.
INLINE Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }
INLINE Vec at_least(Vec x, float limit) { return x < limit ? splat(limit) : x; }
INLINE Vec two_to(Ints n) { return (Vec)((n + 127) << 23); }

// Writes x as n ln 2 + r, and returns exp(r) - 1 from its Taylor series.
INLINE Vec reduced_expm1(Vec x, Ints& n) {
  const Vec rounder = splat(12582912.f);  // 1.5 * 2^23: adding it leaves no fraction.
  Vec shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
  n = (Ints)shifted - (Ints)rounder;
  Vec r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;
  Vec high = ((r * (1.f / 5040) + 1.f / 720) * r + 1.f / 120) * r + 1.f / 24;
  return ((high * r + 1.f / 6) * r + 0.5f) * (r * r) + r;
}

INLINE Vec exp(Vec x) {
  Ints n, vanishes = x < -104.f;
  // Masked scores are kept out of the arithmetic, since underflow is slow on some CPUs.
  Vec y = reduced_expm1(vanishes ? Vec{} : at_most(x, 89.f), n) + 1.f;
  // In two factors, so that the results near overflow and the subnormal ones are right.
  return vanishes ? Vec{} : y * two_to(n >> 1) * two_to(n - (n >> 1));
}

INLINE Vec tanh(Vec x) {
  Ints n;
  Vec r = reduced_expm1(at_most(magnitude(x), 10.f) * 2.f, n), scale = two_to(n);
  Vec expm1 = r * scale + (scale - 1.f);
  return with_sign(expm1 / (expm1 + 2.f), x);
}

INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// The standard normal distribution, by formula 7.1.26 of Abramowitz and Stegun.
INLINE Vec normal_cdf(Vec x) {
  Vec t = 1.f / (magnitude(x) * (0.3275911f * 0.70710678f) + 1.f);
  Vec series = (((t * 1.061405429f - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t;
  Vec tail = (series + 0.254829592f) * t * 0.5f * exp(x * x * -0.5f);
  return x < 0.f ? tail : 1.f - tail;
}

}  // namespace npugraph
