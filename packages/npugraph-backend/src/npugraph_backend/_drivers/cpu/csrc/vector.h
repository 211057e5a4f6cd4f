// Vectors of floats, in the vector extension of GCC and Clang, which any CPU can run.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

namespace npugraph {

using Index = int64_t;
#if defined(__AVX512F__)
constexpr Index kLanes = 16;
#else
constexpr Index kLanes = 8;
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
using Mask = uint32_t;  // Bit i stands for lane i.
constexpr Mask kAllLanes = (1 << kLanes) - 1;
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

INLINE Index divide_up(Index size, Index part) { return (size + part - 1) / part; }

template <int... I>
INLINE Vec splat(float x, std::integer_sequence<int, I...>) { return Vec{((void)I, x)...}; }
INLINE Vec splat(float x) { return splat(x, kEachLane); }

template <int... I>
INLINE Ints lane_numbers(std::integer_sequence<int, I...>) { return Ints{I...}; }
INLINE Ints lane_numbers() { return lane_numbers(kEachLane); }

INLINE Vec load(const float* p) {
  Vec v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

// Otherwise the compiler may load it again for each use, and the loads become the limit.
INLINE Vec in_register(Vec v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#endif
  return v;
}

// These touch no memory for the lanes outside the mask, and load them as zeros.
#if defined(__AVX512F__)
INLINE Vec load_masked(const float* p, Mask mask) { return _mm512_maskz_loadu_ps(mask, p); }
INLINE void store_masked(float* p, Mask mask, Vec v) { _mm512_mask_storeu_ps(p, mask, v); }
#elif defined(__AVX2__)
INLINE __m256i as_signs(Mask mask) {
  return _mm256_sllv_epi32(_mm256_set1_epi32(mask), (__m256i)(31 - lane_numbers()));
}
INLINE Vec load_masked(const float* p, Mask mask) { return _mm256_maskload_ps(p, as_signs(mask)); }
INLINE void store_masked(float* p, Mask mask, Vec v) {
  // AMD's masked stores are slow.
  mask == kAllLanes ? store(p, v) : _mm256_maskstore_ps(p, as_signs(mask), v);
}
#else
__attribute__((noinline)) inline void copy_masked(float* to, const float* from, Mask mask) {
  for (mask &= kAllLanes; mask; mask &= mask - 1) {
    to[__builtin_ctz(mask)] = from[__builtin_ctz(mask)];
  }
}
INLINE Vec load_masked(const float* p, Mask mask) {
  if ((mask & kAllLanes) == kAllLanes) return load(p);
  float lanes[kLanes] = {};
  copy_masked(lanes, p, mask);
  return load(lanes);
}
INLINE void store_masked(float* p, Mask mask, Vec v) {
  if (mask == kAllLanes) return store(p, v);
  float lanes[kLanes];
  store(lanes, v);
  copy_masked(p, lanes, mask);
}
#endif

INLINE Mask mask_of_first(Index count) { return count >= kLanes ? kAllLanes : (1 << count) - 1; }

INLINE Vec first_lanes(Vec v, Index count, float padding = 0) {
  if (count >= kLanes) return v;
  return lane_numbers() < int32_t(count) ? v : splat(padding);
}

// Out of line, since they are rare and would be most of the code.
__attribute__((noinline)) inline Vec load_strided(const float* p, Index stride, Index count) {
  float lanes[kLanes] = {};
  for (Index i = 0; i < count && i < kLanes; ++i) lanes[i] = p[i * stride];
  return load(lanes);
}

__attribute__((noinline)) inline void store_strided(float* p, Index stride, Index count, Vec v) {
  for (Index i = 0; i < count && i < kLanes; ++i) p[i * stride] = v[i];
}

// At most `count` elements, `stride` apart. No memory beyond them is touched.
INLINE Vec load(const float* p, Index stride, Index count) {
  if (stride == 1) return count >= kLanes ? load(p) : load_masked(p, mask_of_first(count));
  return stride == 0 ? first_lanes(splat(*p), count) : load_strided(p, stride, count);
}

INLINE void store(float* p, Index stride, Index count, Vec v) {
  if (stride != 1) return store_strided(p, stride, count, v);
  count >= kLanes ? store(p, v) : store_masked(p, mask_of_first(count), v);
}

// Of the blocks of `Size` lanes, a gets the even ones of both vectors and b the odd ones.
template <int Size, int... I>
INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, I...>) {
  Vec even = SHUFFLE(a, b, (I & Size ? I - Size + int(kLanes) : I)...);
  b = SHUFFLE(a, b, (I & Size ? I + int(kLanes) : I + Size)...);
  a = even;
}

// Transposes the square of `kLanes` vectors.
template <int Size = kLanes / 2>
INLINE void transpose(Vec* v) {
  UNROLLED for (int i = 0; i < kLanes; ++i) {
    if (!(i & Size)) exchange<Size>(v[i], v[i + Size], kEachLane);
  }
  if constexpr (Size > 1) transpose<Size / 2>(v);
}

// Lane i is the total of v[i]. It overwrites v.
template <int Size = kLanes / 2>
INLINE Vec totals(Vec* v) {
  UNROLLED for (int i = 0; i < Size; ++i) {
    exchange<Size>(v[i], v[i + Size], kEachLane);
    v[i] += v[i + Size];
  }
  if constexpr (Size > 1) return totals<Size / 2>(v);
  return v[0];
}

template <int Size = kLanes / 2, typename Combine>
INLINE float reduce(Vec v, const Combine& combine) {
  Vec other = v;
  exchange<Size>(v, other, kEachLane);
  if constexpr (Size > 1) return reduce<Size / 2>(combine(v, other), combine);
  return combine(v, other)[0];
}

INLINE float total(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return a + b; });
}

// Every second lane of a, and then of b.
template <int... I>
INLINE Vec even_lanes(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return SHUFFLE(a, b, (2 * I)...);
}

INLINE Vec square_root(Vec x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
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

// For x between -87 and 88.
INLINE Vec expm1(Vec x) {
  Ints n;
  Vec r = reduced_expm1(x, n), scale = two_to(n);
  return r * scale + (scale - 1.f);
}

INLINE Vec tanh(Vec x) {
  Vec grown = expm1(at_most(magnitude(x), 10.f) * 2.f);
  return with_sign(grown / (grown + 2.f), x);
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
