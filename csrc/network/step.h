// One operation of a compiled network, on channels-last features.
// gcdm_fast/inference/runtimes/cpu/steps.py makes these records.
#pragma once

#include <cstdint>

namespace gcdm::network {

// Each sample has scratch memory for the stage that is running, and kept memory across stages.
// The next two are the caller's, and the last is the same for all.
enum Memory : int { kScratch, kKept, kIncoming, kOutgoing, kConstant, kNowhere };

// A byte stands for a multiple of its channel's scale, counted from the channel's zero.
enum class Element : int { kFloat32, kBfloat16, kByte };

constexpr int size_of(Element element) {
  return element == Element::kFloat32 ? 4 : element == Element::kBfloat16 ? 2 : 1;
}

struct Sample {
  char* memory[kNowhere];
  // Set for an image that is not finite, since bytes cannot carry that on.
  int32_t* is_spoiled;
};

// Some adjacent channels of a feature, in bytes. Concatenation is free: its parts are written side
// by side. A step may read up to a vector past the last channel.
struct Place {
  Memory memory;
  Element element;
  int64_t offset;
  int64_t pixel_stride;
};

enum class Kind : int {
  kConvolution,
  kDepthwise,
  kWeightedSum,
  kMaximum,
  kGate,
  kAverage,
  kLayerNorm,
  kLoad,
  kAttention,
  kIntoTiles,
  kOutOfTiles
};

enum class Activation : int {
  kIdentity,
  kRelu,
  kRelu6,
  kHardswish,
  kHardsigmoid,
  kSigmoid,
  kSilu,
  kGelu,
  kGeluTanh
};

// The rows of a step's constants. Every step ends with
//     activation(sum * multiplier + bias + other * other_scale) * output_scale + output_zero,
// or for a gate, multiplies by `other`. The last two apply if it `rescales`, to bytes.
enum Constant : int { kMultiplier, kBias, kOtherScale, kOutputScale, kOutputZero, kConstants };

// Every output pixel is made from `taps` input pixels.
struct Step {
  Kind kind;
  Activation activation;
  bool rescales;
  Place input, output, other;
  // Of attention, whose input is the queries, whose groups are heads, and whose taps are tokens.
  Place keys, values;
  // Of one group.
  int in_channels, out_channels, groups;
  int pixels, taps;
  // [taps, pixels]: the input pixels, or -1 for padding.
  const int32_t* sources;
  // A convolution's are, for each group, panels of [taps * words, panel_vectors * lanes] 32-bit
  // words, each with one, two or four channels' weights; the last panel may be narrower.
  // Depthwise, they are panels of [taps, panel_vectors * lanes] floats. A weighted sum's are
  // [taps, pixels]. Attention's are its bias, [windows, heads, tokens, padded tokens], or null.
  const char* weights;
  // Or 0 for at most half a vector of channels, each of which then takes two words at a time.
  int panel_vectors;
  // [kConstants, constants_stride]
  const float* constants;
  int64_t constants_stride;
  // One input pixel of padding.
  const char* zeros;
  // A layer norm's epsilon, or attention's scale.
  float scalar;
  // Of a load, or of leaving tiles: the height and width, and the rows and columns of padding on
  // each side.
  int height, width, border_rows, border_columns;
};

// Some samples, and which of several threads' equal parts of their work to do.
struct Share {
  const Sample* samples;
  int count;
  int part, parts;
  // Of the incoming images' channels, rows and columns, in floats.
  const int64_t* strides;
};

using StepRunner = void (*)(const Step&, Share);

struct StepKernels {
  // Any step but a convolution of bytes or bfloat16.
  StepRunner run;
  int lanes;
  int max_panel_vectors;
};

struct ByteKernel {
  StepRunner convolve;
  // 7 where two products must add up within 16 bits.
  int weight_bits;
  // What the kernel subtracts from each input byte, where the processor wants them signed.
  int input_offset;
};

// steps.cpp is compiled once for each of the first, and dots.cpp for each of the others.
extern const StepKernels steps_baseline, steps_avx2, steps_avx512;
extern const ByteKernel dots_baseline, dots_avx2, dots_avx2_vnni, dots_avx512, dots_avx512_vnni,
    dots_neon_dot;
void dots_avx512_bf16(const Step&, Share);

}  // namespace gcdm::network
