// Compiled once per instruction set, with GCDM_STEPS naming the result.
#include "network/attention.h"
#include "network/convolution.h"
#include "network/load.h"
#include "network/winograd.h"

namespace gcdm::network {
namespace {

struct FloatDot {
  using Sum = Floats;
  static constexpr Element kElement = Element::kFloat32;
  static constexpr int kSums = kAccumulators;

  static GCDM_INLINE Sum add(Sum sum, Mask inputs, Sum weights) {
    return sum + weights * Floats(inputs);
  }
};

// A step that takes each channel on its own, for the channels of one panel.
template <Kind kKind, Element kElement, int kPixels, int kVectors>
__attribute__((noinline)) void combine_taps(const Step& __restrict step,
                                            const Block& __restrict block, int channel,
                                            int channels) {
  constexpr int64_t kVectorBytes = kWidth * size_of(kElement);
  const int64_t offset = int64_t{channel} * size_of(kElement);
  const float* const all_weights = reinterpret_cast<const float*>(step.weights);
  for (int first = 0; first < block.count; first += kPixels) {
    Floats sums[kPixels][kVectors];
    [[maybe_unused]] int pixels[kPixels];
    GCDM_UNROLL
    for (int row = 0; row < kPixels; ++row) {
      if (kKind == Kind::kWeightedSum && all_weights) {
        const int last = block.count - 1;
        pixels[row] = (block.first_pixel + (first + row < last ? first + row : last)) % step.pixels;
      }
      GCDM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = Floats{} + (kKind == Kind::kMaximum ? -__builtin_inff() : 0.0f);
      }
    }
    for (int64_t tap = 0; tap < step.taps; ++tap) {
      [[maybe_unused]] Floats weights[kVectors];
      if constexpr (kKind == Kind::kDepthwise) {
        const float* const panel = all_weights + int64_t{channel} * step.taps;
        GCDM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          weights[v] = reinterpret_cast<const Floats*>(panel)[tap * kVectors + v];
        }
      }
      GCDM_UNROLL
      for (int row = 0; row < kPixels; ++row) {
        const char* const input = block.inputs[tap * block.capacity + first + row] + offset;
        GCDM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats x = load<kElement>(input + v * kVectorBytes);
          Floats& sum = sums[row][v];
          if constexpr (kKind == Kind::kDepthwise) {
            sum += x * weights[v];
          } else if constexpr (kKind == Kind::kMaximum) {
            sum = kElement == Element::kByte ? maximum(x, sum) : select(x != x, x, maximum(x, sum));
          } else if (kKind == Kind::kWeightedSum && all_weights) {
            sum += x * all_weights[tap * step.pixels + pixels[row]];
          } else {
            sum += x;
          }
        }
      }
    }
    finish<kKind == Kind::kGate ? Ending::kGated : Ending::kScaled>(
        step, block.target(first, channel, channels), sums);
  }
}

template <Kind kKind, Element kElement>
void channelwise(const Step& step, Share share) {
  const Span span(int64_t{share.count} * step.pixels, share);
  const int widest = (kKind == Kind::kDepthwise ? step.panel_vectors : kMaxVectors) * kWidth;
  for_blocks(step, share, span, [&](const Block& block) {
    for (int channel = 0, count; channel < step.out_channels; channel += count) {
      count = step.out_channels - channel < widest ? step.out_channels - channel : widest;
      if constexpr (kKind == Kind::kDepthwise) {
        with_vectors(count, [&]<int kVectors>() {
          constexpr int kPixels = kTilePixels<kVectors> < 8 ? kTilePixels<kVectors> : 8;
          combine_taps<kKind, kElement, kPixels, kVectors>(step, block, channel, count);
        });
      } else if (count > widest - kWidth) {
        combine_taps<kKind, kElement, 4, kMaxVectors>(step, block, channel, count);
      } else {
        count = count < kWidth ? count : kWidth;
        combine_taps<kKind, kElement, 8, 1>(step, block, channel, count);
      }
    }
  });
}

// `value(channel)` is the vector of one output pixel that starts there.
template <class Value>
GCDM_INLINE void finish_pixel(const Step& step, char* output, Span vectors, const Value& value) {
  for (int channel = vectors.begin * kWidth; channel < vectors.end * kWidth; channel += kWidth) {
    Floats values[1][1] = {{value(channel)}};
    const int count = step.out_channels - channel < kWidth ? step.out_channels - channel : kWidth;
    finish<Ending::kScaled>(step, {channel, count, &output, &output}, values);
  }
}

// Over all `taps` pixels.
template <Element kElement>
void average(const Step& step, Share share) {
  const Span vectors((step.out_channels + kWidth - 1) / kWidth, share);
  const int64_t stride = step.input.pixel_stride;
  for (const Sample* sample = share.samples; sample < share.samples + share.count; ++sample) {
    finish_pixel(step, address(*sample, step.output), vectors, [&](int channel) {
      const char* const input = address(*sample, step.input) + channel * size_of(kElement);
      Floats sums[4]{};
      int64_t pixel = 0;
      for (; pixel + 4 <= step.taps; pixel += 4) {
        GCDM_UNROLL
        for (int i = 0; i < 4; ++i) sums[i] += load<kElement>(input + (pixel + i) * stride);
      }
      for (; pixel < step.taps; ++pixel) sums[0] += load<kElement>(input + pixel * stride);
      return (sums[0] + sums[1] + (sums[2] + sums[3])) / static_cast<float>(step.taps);
    });
  }
}

// Over each pixel's channels, which are float32.
void normalise(const Step& step, Share share) {
  const int channels = step.out_channels;
  const auto [begin, end] = Span(int64_t{share.count} * step.pixels, share);
  for (int64_t index = begin; index < end; ++index) {
    const Sample& sample = share.samples[index / step.pixels];
    const char* const input = address(sample, step.input, index % step.pixels);
    const auto at = [&](int channel) { return load<Element::kFloat32>(input + 4 * channel); };
    const auto mean_of = [&](auto term) {
      Floats sum{};
      int c = 0;
      for (; c + kWidth <= channels; c += kWidth) sum += term(at(c));
      if (c < channels) sum += select(lane_indices() < float(channels - c), term(at(c)), Floats{});
      return across_lanes<Sum>(sum) / channels;
    };
    const float mean = mean_of([](Floats x) { return x; });
    const float variance = mean_of([&](Floats x) { return (x - mean) * (x - mean); });
    const float scale = 1 / __builtin_sqrtf(variance + step.scalar);
    finish_pixel(step, address(sample, step.output, index % step.pixels),
                 {0, (channels + kWidth - 1) / kWidth},
                 [&](int channel) { return (at(channel) - mean) * scale; });
  }
}

void run(const Step& step, Share share) {
  if (step.kind == Kind::kConvolution) return convolve<FloatDot>(step, share);
  [[maybe_unused]] const SubnormalsFlushed flushed;
  if (step.kind == Kind::kLayerNorm) return normalise(step, share);
  if (step.kind == Kind::kAttention) return attend(step, share);
  if (step.kind == Kind::kIntoTiles) return into_tiles(step, share);
  if (step.kind == Kind::kOutOfTiles) return out_of_tiles(step, share);
  if (step.kind == Kind::kLoad) return load_images(step, share);
  with_element(step.input.element, [&]<Element kElement>() {
    switch (step.kind) {
      case Kind::kDepthwise:
        return channelwise<Kind::kDepthwise, kElement>(step, share);
      case Kind::kWeightedSum:
        return channelwise<Kind::kWeightedSum, kElement>(step, share);
      case Kind::kMaximum:
        return channelwise<Kind::kMaximum, kElement>(step, share);
      case Kind::kGate:
        return channelwise<Kind::kGate, kElement>(step, share);
      default:
        return average<kElement>(step, share);
    }
  });
}

}  // namespace

const StepKernels GCDM_STEPS{run, kWidth, kMaxVectors};

}  // namespace gcdm::network
