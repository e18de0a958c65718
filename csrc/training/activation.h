// The passes of BatchNorm and ReLU over a feature.
#pragma once

#include "training/operands.h"

namespace gcdm::training {
namespace {

// Calls body(row, channel, centred).
template <class Body>
GCDM_INLINE void each_vector(const Activation& job, Range rows, Body body) {
  [[maybe_unused]] const SubnormalsFlushed flushed;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Element* const convolved = row_of(job.convolved, row);
    for (int64_t channel = 0; channel < job.convolved.channels; ++channel) {
      body(row, channel, load(convolved + channel * kWidth) - job.mean[channel]);
    }
  }
}

GCDM_INLINE Floats only_live(const Activation& job, Floats values) {
  return select(lane_indices() < static_cast<float>(job.live), values, Floats{});
}

GCDM_INLINE Floats normalised(const Activation& job, int64_t channel, Floats centred) {
  return centred * job.scale[channel] + job.shift[channel];
}

GCDM_INLINE Floats passed(const Activation& job, const Map& grad, int64_t row, int64_t channel,
                          Floats centred) {
  const Floats incoming = load(row_of(grad, row) + channel * kWidth);
  return select(normalised(job, channel, centred) <= 0.0f, Floats{}, incoming);
}

GCDM_INLINE void add_pair(float* sums, int64_t channel, Floats values, Floats factor) {
  LooseFloats* const pair = reinterpret_cast<LooseFloats*>(sums) + 2 * channel;
  pair[0] += values;
  pair[1] += values * factor;
}

// Each works on copies, which the stores cannot alias.

void add_moments(const Activation& shared_job, Range rows, float* sums) {
  const Activation job = shared_job;
  each_vector(job, rows, [&](int64_t, int64_t channel, Floats centred) {
    add_pair(sums, channel, centred, centred);
  });
}

void add_gradient_moments(const Activation& shared_job, const Map& shared_grad, Range rows,
                          float* sums) {
  const Activation job = shared_job;
  const Map grad = shared_grad;
  each_vector(job, rows, [&](int64_t row, int64_t channel, Floats centred) {
    add_pair(sums, channel, passed(job, grad, row, channel, centred), centred);
  });
}

void activate(const Activation& shared_job, const Map& shared_target, Range rows) {
  const Activation job = shared_job;
  const Map target = shared_target;
  each_vector(job, rows, [&](int64_t row, int64_t channel, Floats centred) {
    const Floats result = maximum(Floats{}, normalised(job, channel, centred));
    store(row_of(target, row) + channel * kWidth, only_live(job, result));
  });
}

void activate_backward(const Activation& shared_job, const ActivationGradient& shared_gradient,
                       Range rows) {
  const Activation job = shared_job;
  const ActivationGradient gradient = shared_gradient;
  each_vector(job, rows, [&](int64_t row, int64_t channel, Floats centred) {
    const Floats through_statistics = centred * gradient.slope[channel] + gradient.offset[channel];
    const Floats grad = passed(job, gradient.grad, row, channel, centred) - through_statistics;
    store(row_of(job.convolved, row) + channel * kWidth, only_live(job, grad * job.scale[channel]));
  });
}

}  // namespace
}  // namespace gcdm::training
