// The addresses that a run of output pixels reads and writes. Worked out a vector at a time and
// shared by all the channels, they leave a tile nothing to do but arithmetic.
#pragma once

#include "network/finish.h"

namespace gcdm::network {
namespace {

// A multiple of every tile's pixels.
constexpr int kBlockUnit = 24;
constexpr int kLargestBlock = 4 * kBlockUnit;
// The most that a last tile reaches past a block's end.
constexpr int kOverhang = 7;

GCDM_INLINE char* address(const Sample& sample, const Place& place, int64_t pixel = 0) {
  return sample.memory[place.memory] + place.offset + pixel * place.pixel_stride;
}

// This thread's part of `total` pieces of work.
struct Span {
  int64_t begin, end;

  GCDM_INLINE Span(int64_t begin, int64_t end) : begin(begin), end(end) {}
  GCDM_INLINE Span(int64_t total, Share share)
      : Span(total * share.part / share.parts, total * (share.part + 1) / share.parts) {}
};

// Pixels past `count` repeat the last one, so that a tile may always be whole.
struct Block {
  int count, capacity;
  int first_pixel;
  const char** inputs;  // [taps, capacity]
  char* outputs[kLargestBlock];
  const char* others[kLargestBlock];

  GCDM_INLINE Target target(int row, int channel, int channels) const {
    return {channel, channels, outputs + row, others + row};
  }
};

// Fills the block from `first`, counted over the pixels of consecutive samples.
__attribute__((noinline)) void locate(const Step& step, const Sample* samples, int64_t first,
                                      Block& block) {
  const Sample* sample = samples + first / step.pixels;
  int pixel = block.first_pixel = first % step.pixels;
  const int64_t in_stride = step.input.pixel_stride, out_stride = step.output.pixel_stride;
  const int64_t other_stride = step.other.pixel_stride, capacity = block.capacity;
  const int64_t pixels = step.pixels, taps = step.taps, total = block.count;
  const char* const zeros = step.zeros;
  for (int64_t row = 0, run; row < total; row += run, pixel = 0, ++sample) {
    run = total - row < pixels - pixel ? total - row : pixels - pixel;
    const char* const image = address(*sample, step.input);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int32_t* __restrict sources = step.sources + tap * pixels + pixel;
      const char** __restrict inputs = block.inputs + tap * capacity + row;
#ifdef __AVX512F__
      for (int64_t i = 0; i < run; i += 8) {
        const __mmask8 wanted = run - i < 8 ? (1u << (run - i)) - 1 : 0xff;
        const __m256i narrow = _mm256_maskz_loadu_epi32(wanted, sources + i);
        const __m512i offsets = _mm512_maskz_mul_epi32(
            0xff, _mm512_maskz_cvtepi32_epi64(0xff, narrow), _mm512_set1_epi64(in_stride));
        const __m512i found = _mm512_mask_add_epi64(_mm512_set1_epi64(intptr_t(zeros)),
                                                    _mm256_cmpge_epi32_mask(narrow, __m256i{}),
                                                    offsets, _mm512_set1_epi64(intptr_t(image)));
        _mm512_mask_storeu_epi64(inputs + i, wanted, found);
      }
#else
      for (int64_t i = 0; i < run; ++i) {
        const char* const found = image + (sources[i] < 0 ? 0 : sources[i]) * in_stride;
        inputs[i] = sources[i] < 0 ? zeros : found;
      }
#endif
    }
    char* const output = address(*sample, step.output, pixel);
    for (int64_t i = 0; i < run; ++i) block.outputs[row + i] = output + i * out_stride;
    if (step.other.memory == kNowhere) continue;
    const char* const other = address(*sample, step.other, pixel);
    for (int64_t i = 0; i < run; ++i) block.others[row + i] = other + i * other_stride;
  }
  const int64_t end = total + kOverhang < capacity ? total + kOverhang : capacity;
  for (int64_t row = total; row < end; ++row) {
    block.outputs[row] = block.outputs[total - 1];
    if (step.other.memory != kNowhere) block.others[row] = block.others[total - 1];
    for (int64_t tap = 0; tap < taps; ++tap) {
      block.inputs[tap * capacity + row] = block.inputs[tap * capacity + total - 1];
    }
  }
}

// Calls `body(block)` until the span of pixels is done.
template <class Body>
GCDM_INLINE void for_blocks(const Step& step, Share share, Span span, const Body& body) {
  Block block;
  block.capacity = step.taps <= 9 ? kLargestBlock : kBlockUnit;
  block.inputs = static_cast<const char**>(
      __builtin_alloca_with_align(sizeof(char*) * step.taps * block.capacity, 512));
  for (int64_t first = span.begin; first < span.end; first += block.capacity) {
    block.count = span.end - first < block.capacity ? span.end - first : block.capacity;
    locate(step, share.samples, first, block);
    body(block);
  }
}

// Three quarters of the registers hold a tile's sums.
constexpr int kMaxVectors = kAccumulators / 6;
// Each pixel of a tile needs a register for its address.
constexpr int kMaxPixels = 12;

template <int kVectors>
constexpr int kTilePixels =
    kAccumulators / kVectors < kMaxPixels ? kAccumulators / kVectors : kMaxPixels;

// Calls `body` with the vectors that these channels take as a template argument.
template <int kVectors = kMaxVectors, class Body>
GCDM_INLINE void with_vectors(int channels, const Body& body) {
  if constexpr (kVectors > 1) {
    if (channels <= (kVectors - 1) * kWidth) return with_vectors<kVectors - 1>(channels, body);
  }
  body.template operator()<kVectors>();
}

}  // namespace
}  // namespace gcdm::network
