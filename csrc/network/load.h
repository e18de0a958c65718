// Copies incoming images of any strides to channels last, inside a border of zeros.
#pragma once

#include "network/block.h"

namespace gcdm::network {
namespace {

GCDM_INLINE void load_float_row(const Step& step, const int64_t* strides, const float* source,
                                char* target) {
  const int64_t stride = step.output.pixel_stride, across = strides[2];
  if (strides[0] == 1 && 4 * across == stride && across == step.in_channels) {
    memcpy(target, source, step.width * stride);
    return;
  }
  for (int64_t channel = 0, width = step.width; channel < step.in_channels; ++channel) {
    const float* const values = source + channel * strides[0];
    for (int64_t x = 0; x < width; ++x) {
      memcpy(target + x * stride + 4 * channel, values + x * across, 4);
    }
  }
}

GCDM_INLINE Floats load_spaced(const float* source, int64_t stride, int count) {
  if (stride == 1) return load_up_to(source, count);
  Floats values{};
#ifdef __AVX512F__
  if (stride == 3 && count == kWidth) {
    // A channels-last colour image. The third load ends at the last value that is wanted.
    const Mask first{0, 3, 6, 9, 12, 15, 18, 21, 24, 27, 30, 0, 0, 0, 0, 0};
    const Mask second{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 19, 22, 25, 28, 31};
    values =
        _mm512_permutex2var_ps(read<Floats>(source), __m512i(first), read<Floats>(source + 16));
    return _mm512_permutex2var_ps(values, __m512i(second), read<Floats>(source + 30));
  }
#endif
  for (int lane = 0; lane < count; ++lane) values[lane] = source[lane * stride];
  return values;
}

// Up to four channels, as one word for each pixel. Tells whether all were finite.
GCDM_INLINE bool load_byte_row(const Step& step, const int64_t* strides, const float* source,
                               char* target) {
  const float scale = step.constants[kOutputScale * step.constants_stride];
  const float zero = step.constants[kOutputZero * step.constants_stride];
  Mask is_spoiled{};
  for (int x = 0; x < step.width; x += kWidth) {
    const int count = step.width - x < kWidth ? step.width - x : kWidth;
    Bits words{};
    for (int channel = 0; channel < step.in_channels; ++channel) {
      const Floats values =
          load_spaced(source + channel * strides[0] + x * strides[2], strides[2], count);
      is_spoiled |= Mask(magnitude(values)) >= 0x7f800000;
      words |= Bits(rounded(clamp(values * scale + zero, 0, 255))) << 8 * channel;
    }
    store<Element::kFloat32>(target + 4 * x, count, {Floats(words)});
  }
  const Mask none{};
  return !memcmp(&is_spoiled, &none, sizeof none);
}

void load_images(const Step& __restrict step, Share share) {
  const bool is_bytes = step.output.element == Element::kByte;
  const int padding = is_bytes ? step.constants[kOutputZero * step.constants_stride] : 0;
  const int64_t rows = step.height + 2 * step.border_rows, stride = step.output.pixel_stride;
  const int64_t columns = step.width + 2 * step.border_columns;
  const int64_t border_bytes = step.border_columns * stride;
  const auto [begin, end] = Span(share.count * rows, share);
  for (int64_t index = begin; index < end; ++index) {
    const Sample& sample = share.samples[index / rows];
    const int64_t y = index % rows - step.border_rows;
    char* const target = address(sample, step.output, index % rows * columns);
    if (y < 0 || y >= step.height) {
      memset(target, padding, columns * stride);
      continue;
    }
    memset(target, padding, border_bytes);
    memset(target + columns * stride - border_bytes, padding, border_bytes);
    const float* const source =
        reinterpret_cast<const float*>(sample.memory[kIncoming]) + y * share.strides[1];
    if (!is_bytes) {
      load_float_row(step, share.strides, source, target + border_bytes);
    } else if (!load_byte_row(step, share.strides, source, target + border_bytes)) {
      __atomic_store_n(sample.is_spoiled, 1, __ATOMIC_RELAXED);
    }
  }
}

}  // namespace
}  // namespace gcdm::network
