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

// Fetches the weights that come next, a little in each turn of the innermost loop, so that the
// first tile to use them does not wait for memory. A program's weights lie end to end.
struct Lookahead {
  const char *next, *end;
  int64_t stride;

  // Spreads `bytes` from `start` over the tiles of `pixels`, each of which takes `turns`.
  GCDM_INLINE Lookahead(const char* start, int64_t bytes, int64_t pixels, int64_t turns)
      : next(start),
        end(start + bytes),
        stride(bytes / (turns * (pixels / 6 + (pixels < 24))) + 1) {
    stride = stride < 128 ? stride : 128;
  }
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
GCDM_INLINE void convolve_tile(const Step& step, const Panel& panel, const Block& block, int first,
                               Lookahead& ahead) {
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
  const char* coming = ahead.next;
  const int64_t half_stride = coming < ahead.end ? (ahead.stride + 1) / 2 : 0;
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
      // A narrow tile has neither the registers nor the loads to spare.
      if constexpr (kPixels <= 8 && kVectors > 1) {
        __builtin_prefetch(coming, 0, 2);
        __builtin_prefetch(coming + half_stride, 0, 2);
        coming += 2 * half_stride;
      }
    } while ((offset += 4 * kWords) < end);
  }
  ahead.next = coming;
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
                                              const Block& __restrict block,
                                              Lookahead& __restrict ahead) {
  constexpr int kFitting = Dot::kSums / kVectors;
  constexpr int kPixels = kFitting < kMaxPixels ? kFitting : kMaxPixels;
  int row = 0;
  for (; row + kPixels <= block.count; row += kPixels) {
    convolve_tile<Dot, kPixels, kVectors, kWords>(step, panel, block, row, ahead);
  }
  for (; row < block.count; row += kFewPixels) {
    const int last = block.capacity - kFewPixels;
    convolve_tile<Dot, kFewPixels, kVectors, kWords>(step, panel, block, row < last ? row : last,
                                                     ahead);
  }
}

template <class Dot>
void convolve(const Step& step, Share share) {
  [[maybe_unused]] const SubnormalsFlushed flushed;
  const int64_t pixels = int64_t{share.count} * step.pixels;
  if (!step.panel_vectors) {
    Lookahead none(step.weights, 0, 1, 1);
    return for_blocks(step, share, {pixels, share}, [&](const Block& block) {
      convolve_panel<Dot, 1, 2>(step, {step.weights, 0, 0, step.out_channels}, block, none);
    });
  }
  const int width = step.panel_vectors * kWidth;
  const int per_group = (step.out_channels + width - 1) / width;
  const int64_t panels = int64_t{per_group} * step.groups;
  const int64_t column_bytes = 4 * step.taps * words_of<Dot>(step);
  const int64_t group_bytes = column_bytes * ((step.out_channels + kWidth - 1) / kWidth * kWidth);
  const auto run = [&](int group, int first, const Block& block, Lookahead& ahead) {
    const Panel panel{step.weights + group * group_bytes + first * column_bytes,
                      int64_t{group} * step.in_channels * size_of(Dot::kElement),
                      group * step.out_channels + first,
                      step.out_channels - first < width ? step.out_channels - first : width};
    with_vectors(panel.channels,
                 [&]<int kVectors>() { convolve_panel<Dot, kVectors>(step, panel, block, ahead); });
  };

  if (group_bytes * step.groups <= kCachedWeightBytes && pixels >= kFewPixels * share.parts) {
    const int64_t bytes = group_bytes * step.groups;
    Lookahead ahead(step.weights + bytes, bytes, pixels / share.parts, panels * column_bytes / 4);
    return for_blocks(step, share, {pixels, share}, [&](const Block& block) {
      for (int group = 0; group < step.groups; ++group) {
        for (int first = 0; first < step.out_channels; first += width)
          run(group, first, block, ahead);
      }
    });
  }
  // Threads share out (panel, pixel) pairs panel by panel, so that each reads few of the weights.
  for (auto [begin, end] = Span(panels * pixels, share); begin < end;) {
    const int64_t panel = begin / pixels, first = begin % pixels;
    const int64_t count = pixels - first < end - begin ? pixels - first : end - begin;
    const int group = panel / per_group, channel = panel % per_group * width;
    const int64_t after = (channel + width) * column_bytes;
    Lookahead ahead(
        step.weights + group * group_bytes + (after < group_bytes ? after : group_bytes),
        width * column_bytes, count, column_bytes / 4);
    for_blocks(step, share, {first, first + count},
               [&](const Block& block) { run(group, channel, block, ahead); });
    begin += count;
  }
}

}  // namespace
}  // namespace gcdm::network
