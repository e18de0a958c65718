// Puts a convolution's weights in the order and the precision in which its kernel reads them.
#pragma once

#include "training/operands.h"

namespace gcdm::training {
namespace {

// Up to a vector of floats from `first` on, and zeros from `end` on.
GCDM_INLINE Floats load_span(const float* row, int64_t first, int64_t end) {
  return first < end ? load_up_to(row + first, end - first) : Floats{};
}

// One tap of one panel, whose outputs are rows `stride` apart.
GCDM_INLINE void pack_rows(const float* rows, int64_t stride, int outputs, int inputs, int width,
                           uint32_t* packed) {
  const int steps = (inputs + kDepth - 1) / kDepth;
  for (int output = 0; output < width; ++output) {
    const bool exists = output < outputs;
    for (int first = 0; first < steps; first += kWidth) {
      Floats weights[kDepth];
      for (int i = 0; i < kDepth; ++i) {
        weights[i] = exists ? load_span(rows + output * stride, first * kDepth + i * kWidth, inputs)
                            : Floats{};
      }
      const Bits operands = joined(weights);
      for (int i = 0; i < kWidth && first + i < steps; ++i) {
        packed[(first + i) * width + output] = operands[i];
      }
    }
  }
}

// Likewise, where it is the inputs that are rows.
GCDM_INLINE void pack_columns(const float* rows, int64_t stride, int outputs, int inputs, int width,
                              uint32_t* packed) {
  for (int input = 0; input < inputs; input += kDepth, packed += width) {
    for (int first = 0; first < width; first += kWidth) {
      Floats weights[kDepth];
      for (int i = 0; i < kDepth; ++i) {
        weights[i] =
            input + i < inputs ? load_span(rows + (input + i) * stride, first, outputs) : Floats{};
      }
      const int count = width - first < kWidth ? width - first : kWidth;
      store_first(reinterpret_cast<char*>(packed + first), count,
                  Floats(by_sample(joined(weights))));
    }
  }
}

void pack(const Convolution& job, const float* weight, bool transposed, int part, int parts) {
  const int64_t inputs = job.source.channels, outputs = job.target.channels, taps = job.taps.count;
  const int width = job.panel_width;
  const int64_t tap_size = (inputs + kDepth - 1) / kDepth * width;
  const Range own = Range::part((outputs + width - 1) / width, part, parts);
  for (int64_t tap = 0; tap < taps; ++tap) {
    for (int64_t panel = own.begin; panel < own.end; ++panel) {
      const int64_t first = panel * width;
      const int count = outputs - first < width ? outputs - first : width;
      uint32_t* const packed = job.weights + (panel * taps + tap) * tap_size;
      if (transposed) {
        pack_columns(weight + tap * outputs + first, taps * outputs, count, inputs, width, packed);
      } else {
        pack_rows(weight + (first * taps + tap) * inputs, taps * inputs, count, inputs, width,
                  packed);
      }
    }
  }
}

}  // namespace
}  // namespace gcdm::training
