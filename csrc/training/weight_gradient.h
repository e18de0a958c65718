// The gradient of a convolution's weights. Products are summed lane by lane over some rows, and
// only then across the lanes.
#pragma once

#include "rows/skeleton.h"
#include "training/operands.h"

namespace gcdm::training {
namespace {

constexpr int kTileOutputs = kAccumulators == 24 ? 6 : 4;
constexpr int kTileOperands = kAccumulators / kTileOutputs;
constexpr int kTileInputs = kTileOperands * kDepth;
constexpr int kTileSize = (kTileOutputs * kTileInputs + kWidth - 1) / kWidth * kWidth;
// Enough to outweigh the sum across the lanes, and few enough to stay in the cache.
constexpr int kRowsAtOnce = 32;

// The rows that one tap joins.
struct Pairs {
  const Element* grads[kRowsAtOnce];
  const Element* sources[kRowsAtOnce];
  int count;
};

template <int kOutputs, int kOperands>
__attribute__((noinline)) void add_tile(const Pairs& pairs, Range outputs, Range inputs,
                                        float* tile) {
  const int left_for_last = inputs.end - inputs.begin - (kOperands - 1) * kDepth;
  Floats sums[kOutputs][kOperands] = {};
  int pair = 0;
  do {
    const Element* const grad = pairs.grads[pair] + outputs.begin * kWidth;
    const Element* const source = pairs.sources[pair] + inputs.begin * kWidth;
    Bits operands[kOperands];
    GCDM_UNROLL
    for (int i = 0; i < kOperands; ++i) {
      const int left = i + 1 < kOperands ? kDepth : left_for_last;
      operands[i] = load_operand(source + i * kDepth * kWidth, left);
      __builtin_prefetch(source + (kOperands + i) * kDepth * kWidth, 0, 2);
    }
    GCDM_UNROLL
    for (int output = 0; output < kOutputs; ++output) {
      const Bits repeated = load_repeated(grad + output * kWidth);
      GCDM_UNROLL
      for (int i = 0; i < kOperands; ++i) {
        sums[output][i] = add_products(sums[output][i], operands[i], repeated);
      }
    }
  } while (++pair < pairs.count);

  GCDM_UNROLL
  for (int first = 0; first < kOutputs * kTileInputs; first += kWidth) {
    Floats by_weight[kWidth];
    GCDM_UNROLL
    for (int lane = 0; lane < kWidth; lane += kDepth) {
      const int output = (first + lane) / kTileInputs, i = (first + lane) % kTileInputs / kDepth;
      by_weight[lane] = output < kOutputs && i < kOperands ? by_channel(sums[output][i]) : Floats{};
    }
    *reinterpret_cast<LooseFloats*>(tile + first) += across_lanes_of_each<Sum, kDepth>(by_weight);
  }
}

template <int kOutputs = kTileOutputs, int kOperands = kTileOperands>
GCDM_INLINE void add_tile_of_size(const Pairs& pairs, Range outputs, Range inputs, float* tile) {
  if constexpr (kOutputs > 1 && kOperands == kTileOperands) {
    if (outputs.end - outputs.begin < kOutputs) {
      return add_tile_of_size<kOutputs - 1, kOperands>(pairs, outputs, inputs, tile);
    }
  }
  if constexpr (kOperands > 1) {
    if (inputs.end - inputs.begin <= (kOperands - 1) * kDepth) {
      return add_tile_of_size<kOutputs, kOperands - 1>(pairs, outputs, inputs, tile);
    }
  }
  add_tile<kOutputs, kOperands>(pairs, outputs, inputs, tile);
}

GCDM_INLINE void find_pairs(const WeightGradient& job, Range rows, int tap, Pairs& pairs) {
  pairs.count = 0;
  int64_t group = rows.begin / job.grad.pixels, place = rows.begin % job.grad.pixels;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int32_t* const entry = job.taps.table + place * (1 + job.taps.count);
    if (const int32_t source = entry[1 + tap]; source >= 0) {
      pairs.grads[pairs.count] = row_of(job.grad, group * job.grad.pixels + entry[0]);
      pairs.sources[pairs.count++] = row_of(job.source, group * job.source.pixels + source);
    }
    if (++place == job.grad.pixels) ++group, place = 0;
  }
}

void add_weight_gradient(const WeightGradient& job, Range rows, Range strips, float* sums) {
  [[maybe_unused]] const SubnormalsFlushed flushed;
  Pairs pairs;
  for (int64_t first = rows.begin; first < rows.end; first += kRowsAtOnce) {
    const Range some{first, first + kRowsAtOnce < rows.end ? first + kRowsAtOnce : rows.end};
    for (int64_t strip = strips.begin; strip < strips.end; ++strip) {
      const int input_tile = strip % job.input_tiles;
      if (input_tile == 0 || strip == strips.begin)
        find_pairs(job, some, strip / job.input_tiles, pairs);
      const Range inputs = Range::part(job.source.channels, input_tile, job.input_tiles);
      for (int i = 0; i < job.output_tiles && pairs.count; ++i) {
        const Range outputs = Range::part(job.grad.channels, i, job.output_tiles);
        add_tile_of_size(pairs, outputs, inputs, sums + (strip * job.output_tiles + i) * kTileSize);
      }
    }
  }
}

}  // namespace
}  // namespace gcdm::training
