// The layers of a unit, forward and backward, shared out among threads.
#pragma once

#include "training/kernels.h"

namespace gcdm::training {

// Each array has a float for each channel. The forward pass fills `mean` and `inverse_std`.
struct Norm {
  const float *weight, *bias;
  float *mean, *inverse_std;
  int64_t samples;
};

struct RunningStatistics {
  float *mean, *variance;
  double momentum, epsilon;
};

// Weights and their gradients are float32 [outputs, taps, inputs]. With the same number of threads,
// results are the same in every run.
class Layers {
 public:
  Layers(const Kernels& kernels, int threads) : kernels_(kernels), threads_(threads) {}

  // If `transposed`, the job's source has the weight's outputs. Fills in the job's weights.
  void convolve(Convolution job, const float* weight, bool transposed) const;
  void weight_gradient(Map source, Map grad, Taps taps, float* result) const;
  void activate(Map convolved, Norm norm, RunningStatistics running, Map target) const;
  // Overwrites `convolved` with its gradient.
  void activate_backward(Map convolved, Norm norm, Map grad, float* weight_grad,
                         float* bias_grad) const;

 private:
  const Kernels& kernels_;
  int threads_;
};

}  // namespace gcdm::training
