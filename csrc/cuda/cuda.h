// Runs jobs on an NVIDIA GPU, or on its simulation.
#pragma once

#include <atomic>
#include <string>

#include "cuda/plan.h"
#include "rows/jobs.h"

namespace gcdm::cuda {

// Why the CUDA runtime that we were built with cannot run here; empty if it can.
std::string runtime_problem();

inline std::atomic<bool> allows_untried_plans = false;

// Queues the job on the stream, without waiting for it.
void launch(AnyJob job, int device, uintptr_t stream, const Allocator& allocate);

// Runs the same threads on the host, over host memory. Throws where a GPU would hang.
void simulate(AnyJob job, DeviceLimits device);

}  // namespace gcdm::cuda
