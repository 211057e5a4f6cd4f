// Convolutions of contiguous images, with vectors along the pixels. Padding is a mask on the loads.
#pragma once

#include "matmul.h"

namespace npugraph {

struct Axis {
  Index input, output, taps, stride, padding, dilation;

  Index shift(Index tap) const { return tap * dilation - padding; }
  bool is_pointwise() const { return taps == 1 && stride == 1 && padding == 0; }
};

// The bits from `begin` to `end`, as far as a mask has them.
INLINE Mask mask_between(Index begin, Index end) {
  auto below = [](Index bit) { return Mask((uint64_t(1) << std::clamp<Index>(bit, 0, 32)) - 1); };
  return below(end) & ~below(begin);
}

// A plane of the output, cut into runs of at most one vector, and what each tap reads for each.
// The stride along a row is 1 or 2.
class Taps {
 public:
  struct Run {
    Index input, output, count;
  };
  Index taps, run_count;
  Run* runs;
  Index* offsets;  // Of each tap, from a run's input.
  Mask* masks;  // For each run and tap, which elements from there on are not padding.

  Taps(const Axis& y, const Axis& x) : taps(y.taps * x.taps) {
    // Where input and output rows are equally long, a run may go on in the next row.
    const bool flat = y.stride == 1 && x.stride == 1 && x.input == x.output;
    const Index length = flat ? y.output * x.output : x.output, rows = flat ? 1 : y.output;
    run_count = rows * divide_up(length, kLanes);
    offsets = scratch<Scratch::kTaps, Index>(taps + run_count * (3 + divide_up(taps, 2)));
    runs = reinterpret_cast<Run*>(offsets + taps);
    masks = reinterpret_cast<Mask*>(runs + run_count);
    for (Index i = 0, *offset = offsets; i < y.taps; ++i) {
      for (Index j = 0; j < x.taps; ++j) *offset++ = y.shift(i) * x.input + x.shift(j);
    }
    Run* run = runs;
    Mask* mask = masks;
    for (Index row = 0; row < rows; ++row) {
      for (Index at = 0; at < length; at += kLanes, mask += taps) {
        const Index count = std::min(kLanes, length - at), column = flat ? at % x.input : at * x.stride;
        const Index input = row * y.stride * x.input + at * x.stride, span = count * x.stride;
        *run++ = {input, row * length + at, count};
        for (Index j = 0; j < x.taps; ++j) {
          Mask columns = 0;
          for (Index start = -column; start < (flat ? span : 1 - column); start += x.input) {
            const Index first = start - x.shift(j), end = first + x.input;
            columns |= flat ? mask_between(std::max(first, start), std::min(end, start + x.input))
                            : mask_between(first, end);
          }
          mask[j] = columns & mask_between(0, span);
        }
        for (Index i = y.taps - 1; i >= 0; --i) {
          const Index top = row * y.stride + y.shift(i), first = -at - top * x.input;
          const Mask inside = flat ? mask_between(first, first + y.input * x.input)
                                   : -Mask(0 <= top && top < y.input);
          for (Index j = 0; j < x.taps; ++j) mask[i * x.taps + j] = mask[j] & inside;
        }
      }
    }
  }
};

template <int Stride>
INLINE Vec load_tap(const float* p, Mask mask) {
  if constexpr (Stride == 1) return load_masked(p, mask);
  return even_lanes(load_masked(p, mask), load_masked(p + kLanes, mask >> kLanes), kEachLane);
}

// Several channels at once, which share the masks and do not wait for each other's sums.
template <int Stride, int Channels>
void depthwise(const Taps taps, const Matrix image, const float* weight, const Result c) {
  for (Index r = 0; r < taps.run_count; ++r) {
    const Taps::Run run = taps.runs[r];
    Vec sums[Channels];
    UNROLLED for (int i = 0; i < Channels; ++i) sums[i] = Vec{};
    for (Index t = 0; t < taps.taps; ++t) {
      const float* from = image.data + run.input + taps.offsets[t];
      const Mask mask = taps.masks[r * taps.taps + t];
      UNROLLED for (int i = 0; i < Channels; ++i) {
        sums[i] += weight[i * taps.taps + t] * load_tap<Stride>(from + i * image.row, mask);
      }
    }
    UNROLLED for (int i = 0; i < Channels; ++i) {
      store_masked(c.out.data + i * c.out.row + run.output, mask_of_first(run.count),
                   c.clamped(sums[i] * c.scale[i] + c.bias.data[i]));
    }
  }
}

template <int Stride>
void by_channels(Index channels, const Taps& taps, const Matrix& image, const float* weight,
                 const Result& c) {
  constexpr Index kAtOnce = 4;
  const Index work = channels * taps.run_count * taps.taps * 3 * Stride;
  in_parallel(divide_up(channels, kAtOnce), work, [&](Index begin, Index end) {
    for (Index i = begin * kAtOnce; i < std::min(end * kAtOnce, channels);) {
      const bool many = i + kAtOnce <= channels;
      (many ? depthwise<Stride, kAtOnce> : depthwise<Stride, 1>)(
          taps, image.from(i, 0), weight + i * taps.taps, c.from(i, 0));
      i += many ? kAtOnce : 1;
    }
  });
}

// Copies what a few runs read into a matrix, with a row for each channel and tap, and multiplies.
template <int Stride>
void by_patches(Index outputs, Index inputs, const Taps& taps, const Matrix& image, float* weight,
                const Result& c) {
  constexpr Index kRuns = kPanelVectors, kPitch = kRuns * kLanes;
  const Index depth = inputs * taps.taps, work = taps.run_count * depth * (outputs + 4);
  in_parallel(divide_up(taps.run_count, kRuns), work, [&, taps](Index begin, Index end) {
    float* patches = scratch<Scratch::kPatches>(depth * kPitch);
    for (Index first = begin * kRuns; first < end * kRuns; first += kRuns) {
      Index width = 0;
      for (Index r = first; r < std::min(first + kRuns, taps.run_count); ++r) {
        const Taps::Run run = taps.runs[r];
        for (Index t = 0; t < taps.taps; ++t) {
          const float* from = image.data + run.input + taps.offsets[t];
          const Mask mask = taps.masks[r * taps.taps + t];
          float* to = patches + t * kPitch + width;
          for (Index i = 0; i < inputs; ++i, from += image.row, to += taps.taps * kPitch) {
            store(to, load_tap<Stride>(from, mask));
          }
        }
        width += run.count;
      }
      matmul(outputs, width, depth, {weight, depth, 1}, {patches, kPitch, 1},
             c.from(0, taps.runs[first].output));
    }
  });
}

// What a batch norm in evaluation does to each channel, from its statistics as they are now.
struct Normalization {
  const float *weight, *bias, *mean, *variance;  // Any may be absent.
  float epsilon;

  // It comes after the addition of `before`, if there is that.
  Result applied_to(Matrix out, Index channels, const float* before) const {
    const Index padded = divide_up(channels, kLanes) * kLanes;
    float *scales = scratch<Scratch::kScales>(2 * padded), *shifts = scales + padded;
    for (Index i = 0; i < channels; i += kLanes) {
      auto read = [&](const float* p, float otherwise) {
        return p ? load(p + i, 1, channels - i) : splat(otherwise);
      };
      Vec scale = read(weight, 1);
      if (variance) scale *= 1.f / square_root(read(variance, 1) + epsilon);
      store(scales + i, scale);
      store(shifts + i, (read(before, 0) - read(mean, 0)) * scale + read(bias, 0));
    }
    return {out, {shifts, 1, 0}, scales};
  }
};

struct Convolution {
  Index batch, groups, inputs, outputs;  // The channels are those of one group.
  Axis y, x;

  // c has a row for each channel of the first image.
  void run(float* images, float* weight, const Result& c) const {
    const Index plane = y.input * x.input, pixels = y.output * x.output;
    const Index depth = inputs * y.taps * x.taps;
    const bool is_depthwise = inputs == 1 && outputs == 1;
    const bool is_product = y.is_pointwise() && x.is_pointwise() && !is_depthwise;
    const Taps taps = is_product ? Taps({1, 0, 1, 1, 0, 1}, {1, 1, 1, 1, 0, 1}) : Taps(y, x);
    const Index work = batch * groups * outputs * depth * divide_up(pixels, kLanes);
    in_parallel(batch, work, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Matrix image{images + i * groups * inputs * plane, plane, 1};
        Result all = c;
        all.out.data += i * groups * outputs * pixels;
        if (is_depthwise) {
          (x.stride == 1 ? by_channels<1> : by_channels<2>)(groups, taps, image, weight, all);
          continue;
        }
        for (Index g = 0; g < groups; ++g) {
          float* filters = weight + g * outputs * depth;
          const Matrix from = image.from(g * inputs, 0);
          const Result to = all.from(g * outputs, 0);
          if (is_product) matmul(outputs, pixels, depth, {filters, depth, 1}, from, to);
          else (x.stride == 1 ? by_patches<1> : by_patches<2>)(outputs, inputs, taps, from, filters, to);
        }
      }
    });
  }
};

}  // namespace npugraph
