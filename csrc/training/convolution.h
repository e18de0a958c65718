// A convolution, which with other taps and weights is also the gradient of its input.
#pragma once

#include "training/operands.h"

namespace gcdm::training {
namespace {

// Rows that lack the same sources. Those past `count` repeat the last one.
template <int kRows>
struct Tile {
  const Element* images[kRows];
  const int32_t* sources[kRows];
  Element* targets[kRows];
  int count;
};

template <int kRows, int kColumns>
GCDM_INLINE void convolve_tile(const Convolution& job, const Tile<kRows>& tile, int panel) {
  const int inputs = job.source.channels, steps = (inputs + kDepth - 1) / kDepth;
  Floats sums[kRows][kColumns] = {};
  constexpr int kLineElements = 64 / sizeof(Element);
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kColumns * kWidth; column += kLineElements) {
      __builtin_prefetch(tile.targets[row] + panel * kColumns * kWidth + column, 1);
    }
  }
  for (int tap = 0; tap < job.taps.count; ++tap) {
    if (tile.sources[0][tap] < 0) continue;
    const uint32_t* weights =
        job.weights + (int64_t{panel} * job.taps.count + tap) * steps * kColumns;
    const Element* rows[kRows];
    GCDM_UNROLL
    for (int row = 0; row < kRows; ++row) {
      rows[row] = tile.images[row] + tile.sources[row][tap] * job.source.row_stride;
    }
    // Each panel prefetches another row of the next tile.
    const Element* const upcoming = rows[kRows - 1] + (1 + panel % kRows) * job.source.row_stride;
    int64_t input = 0;
    do {
      __builtin_prefetch(upcoming + input * kWidth, 0, 2);
      Bits operands[kRows];
      GCDM_UNROLL
      for (int row = 0; row < kRows; ++row) {
        operands[row] = by_sample(load_operand(rows[row] + input * kWidth, inputs - input));
      }
      GCDM_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        const Bits weight = Bits{} + *weights++;
        GCDM_UNROLL
        for (int row = 0; row < kRows; ++row) {
          sums[row][column] = add_products(sums[row][column], operands[row], weight);
        }
      }
    } while ((input += kDepth) < inputs);
  }

  const int columns = job.target.channels - panel * kColumns;
  GCDM_UNROLL
  for (int row = 0; row < kRows; ++row) {
    if (row >= tile.count) break;
    Element* const target = tile.targets[row] + panel * kColumns * kWidth;
    GCDM_UNROLL
    for (int column = 0; column < kColumns; ++column) {
      if (column >= columns) break;
      Element* const place = target + column * kWidth;
      store(place, job.adds ? sums[row][column] + load(place) : sums[row][column]);
    }
  }
}

// `first` counts the pixels of a run in one group, and then in the next.
template <int kRows>
GCDM_INLINE Tile<kRows> tile_at(const Convolution& job, Range run, int64_t first) {
  const int64_t length = run.end - run.begin, left = length * job.target.groups - first;
  Tile<kRows> tile;
  tile.count = left < kRows ? left : kRows;
  int64_t group = first / length, place = first % length;
  for (int row = 0; row < kRows; ++row) {
    const int32_t* const entry = job.taps.table + (run.begin + place) * (1 + job.taps.count);
    tile.images[row] = row_of(job.source, group * job.source.pixels);
    tile.sources[row] = entry + 1;
    tile.targets[row] = row_of(job.target, group * job.target.pixels + entry[0]);
    if (row + 1 < tile.count && ++place == length) ++group, place = 0;
  }
  return tile;
}

// Threads share out each run's (tile, panel) pairs.
template <int kColumns>
__attribute__((noinline)) void convolve_runs(const Convolution& shared_job, int part, int parts) {
  constexpr int kRows = kAccumulators / kColumns;
  // A copy cannot be aliased by the stores.
  const Convolution job = shared_job;
  const int panels = (job.target.channels + kColumns - 1) / kColumns;
  for (int index = 0; index < job.runs; ++index) {
    const Range run{index ? job.run_ends[index - 1] : 0, job.run_ends[index]};
    const int64_t tiles = ((run.end - run.begin) * job.target.groups + kRows - 1) / kRows;
    const Range own = Range::part(tiles * panels, part, parts);
    int64_t next = own.begin / panels;
    int panel = own.begin % panels;
    for (int64_t left = own.end - own.begin; left > 0; panel = 0) {
      const Tile<kRows> tile = tile_at<kRows>(job, run, next++ * kRows);
      for (; panel < panels && left > 0; ++panel, --left) {
        convolve_tile<kRows, kColumns>(job, tile, panel);
      }
    }
  }
}

void convolve(const Convolution& job, int part, int parts) {
  [[maybe_unused]] const SubnormalsFlushed flushed;
  if (job.panel_width == kWidePanel) return convolve_runs<kWidePanel>(job, part, parts);
  convolve_runs<kNarrowPanel>(job, part, parts);
}

}  // namespace
}  // namespace gcdm::training
