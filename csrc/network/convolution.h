// A convolution, for any way of multiplying 32-bit words of inputs and weights.
//
// A `Dot` has a vector type `Sum`, the input `kElement`, and `add(sum, inputs, weights)`.
#pragma once

#include "network/block.h"

namespace gcdm::network {
namespace {

constexpr int kFewPixels = 4;
// With no more weights than this, they stay in the cache while the pixels go by.
constexpr int64_t kCachedWeightBytes = 192 << 10;

struct Panel {
  const char* weights;
  int64_t input_offset;
  int channel, channels;
};

// Of one tap, rounded up to a multiple of `kWords`.
template <class Dot, int kWords = 1>
GCDM_INLINE int64_t words_of(const Step& step) {
  const int64_t bytes = int64_t{step.in_channels} * size_of(Dot::kElement);
  return (bytes + 4 * kWords - 1) / (4 * kWords) * kWords;
}

template <int kWords>
GCDM_INLINE Mask spread(const char* words) {
  using Pairs = int64_t __attribute__((vector_size(sizeof(Mask))));
  if constexpr (kWords == 1) return Mask{} + read<int32_t>(words);
  return Mask(Pairs{} + read<int64_t>(words));
}

// The first half of the result has the sums of adjacent lanes.
template <class Sum, int... kLanes>
GCDM_INLINE Sum add_pairs(Sum sum, std::integer_sequence<int, kLanes...>) {
  const Sum both = sum + __builtin_shufflevector(sum, sum, (kLanes ^ 1)...);
  return __builtin_shufflevector(both, both, (2 * kLanes % kWidth)...);
}

// Summed in registers, in an order that the tiling does not affect.
template <class Dot, int kPixels, int kVectors, int kWords>
GCDM_INLINE void convolve_tile(const Step& step, const Panel& panel, const Block& block,
                               int first) {
  using Sum = typename Dot::Sum;
  constexpr bool kIsScaled = Dot::kElement == Element::kByte || kWords > 1;
  Sum sums[kPixels][kVectors];
  GCDM_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const float* const bias = step.constants + kBias * step.constants_stride + panel.channel;
    GCDM_UNROLL
    for (int row = 0; row < kPixels; ++row) {
      sums[row][v] = kIsScaled ? Sum{} : read<Sum>(bias + v * kWidth);
    }
  }
  const Sum* weights = reinterpret_cast<const Sum*>(panel.weights);
  const int64_t end = panel.input_offset + 4 * words_of<Dot, kWords>(step);
  const char* const* addresses = block.inputs + first;
  for (int taps = step.taps; taps > 0; --taps, addresses += block.capacity) {
    const char* inputs[kPixels];
    GCDM_UNROLL
    for (int row = 0; row < kPixels; ++row) inputs[row] = addresses[row];
    int64_t offset = panel.input_offset;
    do {
      Sum loaded[kVectors];
      GCDM_UNROLL
      for (int v = 0; v < kVectors; ++v) loaded[v] = weights[v];
      GCDM_UNROLL
      for (int row = 0; row < kPixels; ++row) {
        const Mask word = spread<kWords>(inputs[row] + offset);
        GCDM_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[row][v] = Dot::add(sums[row][v], word, loaded[v]);
      }
      weights += kVectors;
    } while ((offset += 4 * kWords) < end);
  }
  Floats values[kPixels][kVectors];
  GCDM_UNROLL
  for (int row = 0; row < kPixels; ++row) {
    GCDM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (kWords > 1) {
        sums[row][v] = add_pairs(sums[row][v], std::make_integer_sequence<int, kWidth>());
      }
      values[row][v] = __builtin_convertvector(sums[row][v], Floats);
    }
  }
  finish<kIsScaled ? Ending::kScaled : Ending::kPlain>(
      step, block.target(first, panel.channel, panel.channels), values);
}

template <class Dot, int kVectors, int kWords = 1>
__attribute__((noinline)) void convolve_panel(const Step& __restrict step,
                                              const Panel& __restrict panel,
                                              const Block& __restrict block) {
  constexpr int kFitting = Dot::kSums / kVectors;
  constexpr int kPixels = kFitting < kMaxPixels ? kFitting : kMaxPixels;
  int row = 0;
  for (; row + kPixels <= block.count; row += kPixels) {
    convolve_tile<Dot, kPixels, kVectors, kWords>(step, panel, block, row);
  }
  for (; row < block.count; row += kFewPixels) {
    const int last = block.capacity - kFewPixels;
    convolve_tile<Dot, kFewPixels, kVectors, kWords>(step, panel, block, row < last ? row : last);
  }
}

template <class Dot>
void convolve(const Step& step, Share share) {
  [[maybe_unused]] const SubnormalsFlushed flushed;
  const int64_t pixels = int64_t{share.count} * step.pixels;
  if (!step.panel_vectors) {
    return for_blocks(step, share, {pixels, share}, [&](const Block& block) {
      convolve_panel<Dot, 1, 2>(step, {step.weights, 0, 0, step.out_channels}, block);
    });
  }
  const int width = step.panel_vectors * kWidth;
  const int per_group = (step.out_channels + width - 1) / width;
  const int64_t panels = int64_t{per_group} * step.groups;
  const int64_t column_bytes = 4 * step.taps * words_of<Dot>(step);
  const int64_t group_bytes = column_bytes * ((step.out_channels + kWidth - 1) / kWidth * kWidth);
  const auto run = [&](int group, int first, const Block& block) {
    const Panel panel{step.weights + group * group_bytes + first * column_bytes,
                      int64_t{group} * step.in_channels * size_of(Dot::kElement),
                      group * step.out_channels + first,
                      step.out_channels - first < width ? step.out_channels - first : width};
    with_vectors(panel.channels,
                 [&]<int kVectors>() { convolve_panel<Dot, kVectors>(step, panel, block); });
  };

  if (group_bytes * step.groups <= kCachedWeightBytes && pixels >= kFewPixels * share.parts) {
    return for_blocks(step, share, {pixels, share}, [&](const Block& block) {
      for (int group = 0; group < step.groups; ++group) {
        for (int first = 0; first < step.out_channels; first += width) run(group, first, block);
      }
    });
  }
  // Threads share out (panel, pixel) pairs panel by panel, so that each reads few of the weights.
  for (auto [begin, end] = Span(panels * pixels, share); begin < end;) {
    const int64_t panel = begin / pixels, first = begin % pixels;
    const int64_t count = pixels - first < end - begin ? pixels - first : end - begin;
    for_blocks(step, share, {first, first + count}, [&](const Block& block) {
      run(panel / per_group, panel % per_group * width, block);
    });
    begin += count;
  }
}

}  // namespace
}  // namespace gcdm::network
