// One thread's work in training a convolution, BatchNorm and ReLU on the CPU.
//
// A feature is [groups, pixels, channels, lanes], and each lane holds a different sample. So every
// vector is full however few the channels are, and padding and strides only choose addresses.
#pragma once

#include "rows/views.h"

namespace gcdm::training {

// Some adjacent channels of a feature. A row is one pixel of one group.
struct Map {
  void* data;
  int64_t groups, pixels;
  int channels;
  int64_t row_stride;  // in elements
};

struct Range {
  int64_t begin, end;

  static GCDM_INLINE Range part(int64_t total, int64_t i, int64_t parts) {
    return {total * i / parts, total * (i + 1) / parts};
  }
};

// For each pixel of one map, the pixels of another that it is made from.
struct Taps {
  // [pixels, 1 + count]: the pixel, and then its sources, with -1 for none.
  const int32_t* table;
  int count;
};

struct Convolution {
  Map source, target;
  // In runs of pixels that lack the same sources.
  Taps taps;
  const int32_t* run_ends;
  int runs;
  // Panels of [taps, source channels / depth, panel_width] operands.
  uint32_t* weights;
  int panel_width;
  bool adds;
};

// Summed over the rows in tiles, which share out the outputs and the inputs evenly.
struct WeightGradient {
  Map source, grad;
  Taps taps;
  int output_tiles, input_tiles;
};

// Each array has a float for each channel. Centred is convolved - mean, and the result is
// relu(centred * scale + shift). Lanes from `live` on hold no sample.
struct Activation {
  Map convolved;
  const float *mean, *scale, *shift;
  int live;
};

// The gradient of `convolved` is scale * (the gradient that passes the ReLU - offset - centred *
// slope).
struct ActivationGradient {
  Map grad;
  const float *offset, *slope;
};

struct Kernels {
  int lanes;
  // The channels in one 32-bit operand: two of bfloat16, or one of float32.
  int depth;
  // The most outputs and inputs in a tile of a weight gradient, and the floats that hold one.
  int tile_outputs, tile_inputs, tile_size;

  // Fills the job's weights from [outputs, taps, inputs], or if `transposed` from the reverse.
  void (*pack)(const Convolution&, const float* weight, bool transposed, int part, int parts);
  void (*convolve)(const Convolution&, int part, int parts);
  // Adds to [taps, input_tiles, output_tiles, tile_size], for some strips: places in the first two.
  void (*add_weight_gradient)(const WeightGradient&, Range rows, Range strips, float* sums);
  // These two add to [channels, 2, lanes]: centred and its square; or the gradient that passes
  // the ReLU, and its product with centred.
  void (*add_moments)(const Activation&, Range rows, float* sums);
  void (*add_gradient_moments)(const Activation&, const Map& grad, Range rows, float* sums);
  void (*activate)(const Activation&, const Map& target, Range rows);
  // Overwrites `convolved` with its gradient.
  void (*activate_backward)(const Activation&, const ActivationGradient&, Range rows);

  GCDM_INLINE Dtype dtype() const { return depth == 1 ? Dtype::kFloat32 : Dtype::kBfloat16; }
};

inline constexpr int kWidePanel = 6, kNarrowPanel = 4;

// kernels.cpp is compiled once for each of these. Only the last is for bfloat16 features.
extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512, kernels_avx512_bf16;

}  // namespace gcdm::training
