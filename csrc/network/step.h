// One operation of a compiled network, on channels-last float32 features.
#pragma once

#include <cstdint>

namespace gcdm::network {

// Each sample has scratch memory for the stage that is running, and kept memory across stages.
enum Memory : int { kScratch, kKept, kNowhere };

struct Sample {
  float* memory[2];
};

// Some adjacent channels of a feature. Concatenation is free: its parts are written side by side.
struct Place {
  Memory memory;
  int64_t offset;
  int64_t pixel_stride;
};

enum class Kind : int { kConvolution, kWeightedSum, kMaximum, kLayerNorm };

// Every output pixel is made from `taps` input pixels.
struct Step {
  Kind kind;
  Place input, output, residual;
  int in_channels, out_channels;
  int pixels, taps;
  // [pixels, taps]: the input pixels. -1, for a convolution only, is zero padding.
  const int32_t* sources;
  // A convolution's are panels of [1 + taps * in_channels, panel_vectors * lanes], the bias first;
  // the last panel may be narrower. A weighted sum's are [pixels, taps]. A layer norm's are the
  // scales, the shifts and epsilon.
  const float* weights;
  int panel_vectors;
  bool relu;
  const float* zeros;  // in_channels of them
};

// Some samples, and which of several threads' equal parts of their work to do.
struct Share {
  const Sample* samples;
  int count;
  int part, parts;
};

struct StepKernels {
  void (*run)(const Step&, Share);
  int lanes;
  int max_panel_vectors;
};

// steps.cpp is compiled once for each of these.
extern const StepKernels steps_baseline, steps_avx2, steps_avx512;

}  // namespace gcdm::network
