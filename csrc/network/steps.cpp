// Compiled once per instruction set, with GCDM_STEPS naming the result.
#include "cpu/simd.h"
#include "network/step.h"

namespace gcdm::network {
namespace {

constexpr int kMaxVectors = kAccumulators / 6;
// Each pixel of a tile needs a register for its address.
constexpr int kMaxPixels = 12;
constexpr int kFewPixels = 4;

GCDM_INLINE float* address(const Sample& sample, const Place& place, int64_t pixel) {
  return sample.memory[place.memory] + place.offset + pixel * place.pixel_stride;
}

GCDM_INLINE void store(float* destination, int count, Floats values) {
  if (count < kWidth) return store_first(reinterpret_cast<char*>(destination), count, values);
  *reinterpret_cast<LooseFloats*>(destination) = values;
}

// Walks over the output pixels of consecutive samples.
struct Cursor {
  const Sample* sample;
  int pixel;

  GCDM_INLINE void advance(int pixels) {
    if (++pixel == pixels) ++sample, pixel = 0;
  }
};

// kPixels by kVectors outputs, summed in registers in an order that the tiling does not affect.
// Pixels past `count` repeat the last one.
template <int kPixels, int kVectors>
GCDM_INLINE void convolve_tile(const Step& step, const float* panel, int channel, Cursor& cursor,
                               int count) {
  Cursor rows[kPixels];
  const float* images[kPixels];
  const int32_t* sources[kPixels];
  Floats sums[kPixels][kVectors];
  const Floats* weights = reinterpret_cast<const Floats*>(panel);
  GCDM_UNROLL
  for (int row = 0; row < kPixels; ++row) {
    rows[row] = cursor;
    images[row] = address(*cursor.sample, step.input, 0);
    sources[row] = step.sources + int64_t{cursor.pixel} * step.taps;
    if (row + 1 < count) cursor.advance(step.pixels);
    GCDM_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[row][v] = weights[v];
  }
  cursor.advance(step.pixels);
  weights += kVectors;

  const int64_t depth = step.in_channels;
  for (int tap = 0; tap < step.taps; ++tap) {
    const float* inputs[kPixels];
    GCDM_UNROLL
    for (int row = 0; row < kPixels; ++row) {
      const int64_t source = sources[row][tap];
      inputs[row] = source < 0 ? step.zeros : images[row] + source * step.input.pixel_stride;
    }
    int64_t k = 0;
    do {
      GCDM_UNROLL
      for (int row = 0; row < kPixels; ++row) {
        GCDM_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[row][v] += weights[v] * inputs[row][k];
      }
      weights += kVectors;
    } while (++k < depth);
  }

  const int in_last_vector = step.out_channels - channel - (kVectors - 1) * kWidth;
  const Floats floor = Floats{} + (step.relu ? 0.0f : -__builtin_inff());
  GCDM_UNROLL
  for (int row = 0; row < kPixels; ++row) {
    const auto [sample, pixel] = rows[row];
    float* const output = address(*sample, step.output, pixel) + channel;
    GCDM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int lanes = v + 1 < kVectors ? kWidth : in_last_vector;
      Floats values = sums[row][v];
      if (step.residual.memory != kNowhere) {
        values += load_up_to(address(*sample, step.residual, pixel) + channel + v * kWidth, lanes);
      }
      store(output + v * kWidth, lanes, maximum(floor, values));
    }
  }
}

template <int kVectors>
__attribute__((noinline)) void convolve_panel(const Step& shared_step, const float* panel,
                                              int channel, Cursor cursor, int64_t pixels) {
  constexpr int kFitting = kAccumulators / kVectors;
  constexpr int kPixels = kFitting < kMaxPixels ? kFitting : kMaxPixels;
  // A copy cannot be aliased by the stores.
  const Step step = shared_step;
  for (; pixels >= kPixels; pixels -= kPixels) {
    convolve_tile<kPixels, kVectors>(step, panel, channel, cursor, kPixels);
  }
  for (; pixels > 0; pixels -= kFewPixels) {
    const int count = pixels < kFewPixels ? pixels : kFewPixels;
    convolve_tile<kFewPixels, kVectors>(step, panel, channel, cursor, count);
  }
}

template <int kVectors = kMaxVectors, class... Arguments>
GCDM_INLINE void convolve_panel_of(int vectors, const Arguments&... arguments) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return convolve_panel_of<kVectors - 1>(vectors, arguments...);
  }
  convolve_panel<kVectors>(arguments...);
}

// Threads share out (panel, pixel) pairs panel by panel, so that each reads few of the weights.
void convolve(const Step& step, Share share) {
  const int width = step.panel_vectors * kWidth;
  const int64_t panels = (step.out_channels + width - 1) / width;
  const int64_t pixels = int64_t{share.count} * step.pixels;
  const int64_t panel_size = (1 + int64_t{step.taps} * step.in_channels) * width;
  const int64_t end = panels * pixels * (share.part + 1) / share.parts;
  for (int64_t begin = panels * pixels * share.part / share.parts; begin < end;) {
    const int64_t panel = begin / pixels, first = begin % pixels;
    const int64_t count = pixels - first < end - begin ? pixels - first : end - begin;
    const int channel = panel * width;
    const int left = (step.out_channels - channel + kWidth - 1) / kWidth;
    const Cursor cursor{share.samples + first / step.pixels, static_cast<int>(first % step.pixels)};
    convolve_panel_of(left < step.panel_vectors ? left : step.panel_vectors, step,
                      step.weights + panel * panel_size, channel, cursor, count);
    begin += count;
  }
}

// Pooling, resizing and copying: each channel on its own.
template <Kind kKind>
void combine_taps(const Step& shared_step, Share share) {
  const Step step = shared_step;
  const int64_t pixels = int64_t{share.count} * step.pixels;
  const int64_t begin = pixels * share.part / share.parts;
  Cursor cursor{share.samples + begin / step.pixels, static_cast<int>(begin % step.pixels)};
  for (int64_t done = begin; done < pixels * (share.part + 1) / share.parts; ++done) {
    const int64_t first_tap = int64_t{cursor.pixel} * step.taps;
    const float* const image = address(*cursor.sample, step.input, 0);
    float* const output = address(*cursor.sample, step.output, cursor.pixel);
    for (int channel = 0; channel < step.out_channels; channel += kWidth) {
      const int lanes = step.out_channels - channel;
      Floats result = Floats{} + (kKind == Kind::kMaximum ? -__builtin_inff() : 0.0f);
      for (int64_t tap = first_tap; tap < first_tap + step.taps; ++tap) {
        const Floats values =
            load_up_to(image + step.sources[tap] * step.input.pixel_stride + channel, lanes);
        if constexpr (kKind == Kind::kMaximum) {
          result = select(values != values, values, maximum(values, result));
        } else {
          result += values * step.weights[tap];
        }
      }
      store(output + channel, lanes, result);
    }
    cursor.advance(step.pixels);
  }
}

// Of one vector for each sample.
void normalise(const Step& step, Share share) {
  const int channels = step.out_channels;
  for (int i = share.part; i < share.count; i += share.parts) {
    const float* const input = address(share.samples[i], step.input, 0);
    float* const output = address(share.samples[i], step.output, 0);
    double sum = 0, squares = 0;
    for (int c = 0; c < channels; ++c) sum += input[c], squares += double{input[c]} * input[c];
    const double mean = sum / channels;
    const double variance = __builtin_fabs(squares / channels - mean * mean);
    const double scale = 1 / __builtin_sqrt(variance + step.weights[2 * channels]);
    for (int c = 0; c < channels; ++c) {
      output[c] = (input[c] - mean) * scale * step.weights[c] + step.weights[channels + c];
    }
  }
}

void run(const Step& step, Share share) {
  [[maybe_unused]] const SubnormalsFlushed flushed;
  switch (step.kind) {
    case Kind::kConvolution:
      return convolve(step, share);
    case Kind::kWeightedSum:
      return combine_taps<Kind::kWeightedSum>(step, share);
    case Kind::kLayerNorm:
      return normalise(step, share);
    case Kind::kMaximum:
      return combine_taps<Kind::kMaximum>(step, share);
  }
}

}  // namespace

const StepKernels GCDM_STEPS{run, kWidth, kMaxVectors};

}  // namespace gcdm::network
