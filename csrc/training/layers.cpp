#include "training/layers.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <memory>
#include <vector>

#include "rows/halves.h"

namespace gcdm::training {
namespace {

// Fewer would not pay for a copy of the weights' gradient.
constexpr int64_t kFewestRowsPerPart = 256;
// More would let float32 sums drift.
constexpr int64_t kMostRowsPerSum = 256;

int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

int64_t rows_of(const Map& map) { return map.groups * map.pixels; }

template <class Body>
void in_parallel(int64_t count, [[maybe_unused]] int threads, Body body) {
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t index = 0; index < count; ++index) body(index);
}

// Floats in parts that each start on a cache line.
class Sums {
 public:
  Sums(int parts, int64_t size)
      : size_(divide_up(size, kLine) * kLine), memory_(new Line[parts * size_ / kLine]) {}

  float* part(int index) const { return reinterpret_cast<float*>(memory_.get()) + index * size_; }
  float* cleared(int index) const { return std::fill_n(part(index), size_, 0.0f) - size_; }

 private:
  static constexpr int kLine = 16;
  struct alignas(64) Line {
    float floats[kLine];
  };
  int64_t size_;
  std::unique_ptr<Line[]> memory_;
};

// Calls body(job, rows, part) on blocks of rows. Only the last group may have lanes with no sample.
template <class Body>
void over_rows(const Activation& job, int64_t samples, int lanes, int threads, Body body) {
  const int64_t full_rows = samples / lanes * job.convolved.pixels;
  in_parallel(threads, threads, [&](int part) {
    const Range own = Range::part(rows_of(job.convolved), part, threads);
    Activation block = job;
    for (Range rows{own.begin, 0}; rows.begin < own.end; rows.begin = rows.end) {
      const bool is_full = rows.begin < full_rows;
      rows.end = std::min({rows.begin + kMostRowsPerSum, own.end, is_full ? full_rows : own.end});
      block.live = is_full ? lanes : samples % lanes;
      body(block, rows, part);
    }
  });
}

// The two sums that add(job, rows, sums) gives for each channel, over all the samples.
template <class Add>
std::vector<double> total_moments(Activation job, int64_t samples, int lanes, int threads,
                                  Add add) {
  const int64_t count = 2 * job.convolved.channels;
  const Sums by_lane(threads, count * lanes);
  std::vector<double> totals(threads * count);
  over_rows(job, samples, lanes, threads, [&](const Activation& block, Range rows, int part) {
    float* const sums = by_lane.cleared(part);
    add(block, rows, sums);
    for (int64_t i = 0; i < count; ++i) {
      double total = 0;
      for (int lane = 0; lane < block.live; ++lane) total += sums[i * lanes + lane];
      totals[part * count + i] += total;
    }
  });
  for (int64_t i = count; i < threads * count; ++i) totals[i % count] += totals[i];
  return totals;
}

// The wide panel is the faster, unless it takes a tenth more padding.
int panel_width(int64_t outputs) {
  const auto padded = [&](int width) { return divide_up(outputs, width) * width; };
  return 10 * padded(kWidePanel) <= 11 * padded(kNarrowPanel) ? kWidePanel : kNarrowPanel;
}

std::vector<float> scales(const Norm& norm, int channels) {
  std::vector<float> result(channels);
  for (int c = 0; c < channels; ++c) result[c] = norm.weight[c] * norm.inverse_std[c];
  return result;
}

}  // namespace

void Layers::convolve(Convolution job, const float* weight, bool transposed) const {
  const int64_t inputs = job.source.channels, outputs = job.target.channels, taps = job.taps.count;
  job.panel_width = panel_width(outputs);
  const int64_t padded_outputs = divide_up(outputs, job.panel_width) * job.panel_width;
  const std::unique_ptr<uint32_t[]> packed(
      new uint32_t[padded_outputs * taps * divide_up(inputs, kernels_.depth)]);
  job.weights = packed.get();
  in_parallel(threads_, threads_,
              [&](int part) { kernels_.pack(job, weight, transposed, part, threads_); });
  in_parallel(threads_, threads_, [&](int part) { kernels_.convolve(job, part, threads_); });
}

void Layers::weight_gradient(Map source, Map grad, Taps taps, float* result) const {
  const WeightGradient job{source, grad, taps,
                           static_cast<int>(divide_up(grad.channels, kernels_.tile_outputs)),
                           static_cast<int>(divide_up(source.channels, kernels_.tile_inputs))};
  // A strip is the tiles of one tap and some inputs.
  const int64_t strips = int64_t{taps.count} * job.input_tiles;
  const int64_t strip_size = int64_t{job.output_tiles} * kernels_.tile_size;
  // Threads share out the rows, each with its own sums, or where those are large the strips.
  const bool by_rows = rows_of(grad) >= kFewestRowsPerPart * threads_ || strips < 2 * threads_;
  const int row_parts = by_rows ? threads_ : 1;
  const Sums sums(row_parts, strips * strip_size);
  in_parallel(threads_, threads_, [&](int part) {
    const Range rows = Range::part(rows_of(grad), part % row_parts, row_parts);
    const Range own = Range::part(strips, part / row_parts, threads_ / row_parts);
    float* const tiles = sums.part(part % row_parts);
    std::fill(tiles + own.begin * strip_size, tiles + own.end * strip_size, 0.0f);
    kernels_.add_weight_gradient(job, rows, own, tiles);
  });
  in_parallel(strips, threads_, [&](int64_t strip) {
    float* const total = sums.part(0) + strip * strip_size;
    for (int part = 1; part < row_parts; ++part) {
      std::transform(total, total + strip_size, sums.part(part) + strip * strip_size, total,
                     std::plus());
    }
    const int64_t tap = strip / job.input_tiles;
    const Range inputs = Range::part(source.channels, strip % job.input_tiles, job.input_tiles);
    for (int i = 0; i < job.output_tiles; ++i) {
      const Range outputs = Range::part(grad.channels, i, job.output_tiles);
      const float* tile = total + i * kernels_.tile_size;
      for (int64_t output = outputs.begin; output < outputs.end; ++output) {
        std::copy_n(tile, inputs.end - inputs.begin,
                    result + (output * taps.count + tap) * source.channels + inputs.begin);
        tile += kernels_.tile_inputs;
      }
    }
  });
}

void Layers::activate(Map convolved, Norm norm, RunningStatistics running, Map target) const {
  const int channels = convolved.channels, lanes = kernels_.lanes;
  // Moments about one of the values lose nothing to a mean that is far from zero.
  for (int c = 0; c < channels; ++c) {
    norm.mean[c] =
        load_element(static_cast<char*>(convolved.data), kernels_.dtype(), int64_t{c} * lanes);
  }
  Activation job{convolved, norm.mean, nullptr, norm.bias, lanes};
  const auto totals = total_moments(job, norm.samples, lanes, threads_, kernels_.add_moments);
  const double count = norm.samples * convolved.pixels;
  for (int c = 0; c < channels; ++c) {
    const double shift = totals[2 * c] / count;
    const double variance = std::fabs(totals[2 * c + 1] / count - shift * shift);
    norm.mean[c] += shift;
    norm.inverse_std[c] = 1 / std::sqrt(variance + running.epsilon);
    running.mean[c] += running.momentum * (norm.mean[c] - running.mean[c]);
    running.variance[c] +=
        running.momentum * (variance * count / (count - 1) - running.variance[c]);
  }
  const std::vector<float> scale = scales(norm, channels);
  job.scale = scale.data();
  over_rows(job, norm.samples, lanes, threads_, [&](const Activation& block, Range rows, int) {
    kernels_.activate(block, target, rows);
  });
}

void Layers::activate_backward(Map convolved, Norm norm, Map grad, float* weight_grad,
                               float* bias_grad) const {
  const int channels = convolved.channels, lanes = kernels_.lanes;
  const std::vector<float> scale = scales(norm, channels);
  const Activation job{convolved, norm.mean, scale.data(), norm.bias, lanes};
  const auto add = [&](const Activation& block, Range rows, float* sums) {
    kernels_.add_gradient_moments(block, grad, rows, sums);
  };
  const auto totals = total_moments(job, norm.samples, lanes, threads_, add);
  const double count = norm.samples * convolved.pixels;
  std::vector<float> offset(channels), slope(channels);
  for (int c = 0; c < channels; ++c) {
    bias_grad[c] = totals[2 * c];
    weight_grad[c] = totals[2 * c + 1] * norm.inverse_std[c];
    offset[c] = bias_grad[c] / count;
    slope[c] = weight_grad[c] * norm.inverse_std[c] / count;
  }
  const ActivationGradient gradient{grad, offset.data(), slope.data()};
  over_rows(job, norm.samples, lanes, threads_, [&](const Activation& block, Range rows, int) {
    kernels_.activate_backward(block, gradient, rows);
  });
}

}  // namespace gcdm::training
