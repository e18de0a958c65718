// How a job is laid out over blocks, threads and memory. Shared by the GPU and its simulator.
#pragma once

#include <algorithm>
#include <bit>
#include <functional>

#include "cuda/quad.h"
#include "rows/skeleton.h"

namespace gcdm::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kMaxTerms = 5;
// Where a block's warps meet: two rounds of one float per term and warp.
inline constexpr int kExchangeFloats = 2 * kMaxTerms * kWarp;

struct DeviceLimits {
  int multiprocessors;
  int shared_bytes;  // per block
};

// Returns device memory for this many floats, which stays valid for the launch.
using Allocator = std::function<float*(int64_t)>;

struct Plan {
  int blocks;
  int threads;
  int lanes;  // to a sample: part of a warp, or the whole block
  int shared_bytes;
  int buffer_quads;
  // The first buffers are in shared memory, and any that do not fit are in the workspace.
  int shared_buffers;
  int workspace_buffers;
  float* workspace;
  // Whether every tensor allows 16-byte or, for half precision, 8-byte accesses.
  bool packed;
};

inline bool is_aligned(const char* data, Dtype dtype) {
  return reinterpret_cast<uintptr_t>(data) % (kQuad * item_size(dtype)) == 0;
}

// A broadcast value is loaded singly, whatever the layout.
inline bool is_packed(const Tensor& tensor) {
  return !tensor || tensor.class_stride == 0 ||
         (tensor.class_stride == 1 && tensor.exit_stride % kQuad == 0 &&
          tensor.sample_stride % kQuad == 0 && is_aligned(tensor.data, tensor.dtype));
}

inline bool is_packed(const Logits& logits) {
  return std::all_of(logits.exit_data, logits.exit_data + logits.exits, [&](char* data) {
    return is_packed(Tensor{data, 0, logits.sample_stride, logits.class_stride, logits.dtype});
  });
}

inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Few lanes to a sample spend least on reductions, but there must be enough to fill the device.
inline int choose_lanes(Shape shape, DeviceLimits device, int max_lanes) {
  constexpr int kMinLanes = 8;
  constexpr int kQuadsPerLane = 4;
  constexpr int kBusyThreads = 1024;  // per multiprocessor
  const int64_t quads = divide_up(shape.classes, kQuad);
  const int64_t to_fill = int64_t{device.multiprocessors} * kBusyThreads / shape.samples;
  const int64_t wanted = std::clamp(to_fill, divide_up(quads, kQuadsPerLane), quads);
  return std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(wanted, kMinLanes, max_lanes)));
}

template <class SomeJob>
Plan make_plan(const SomeJob& job, DeviceLimits device, const Allocator& allocate) {
  constexpr int kSmallBlock = 128;
  Shape shape = job.shape();
  if (SomeJob::kRegisterBuffers) shape.buffers = 0;
  Plan plan{};
  plan.lanes = choose_lanes(shape, device, SomeJob::kMaxLanes);
  plan.threads = plan.lanes > kWarp ? plan.lanes : kSmallBlock;
  const int groups = plan.threads / plan.lanes;
  plan.blocks = divide_up(shape.samples, groups);

  plan.buffer_quads = divide_up(shape.classes, kQuad * plan.lanes) * plan.lanes;
  const int64_t buffer_bytes = int64_t{groups} * plan.buffer_quads * sizeof(Floats);
  const int exchange_bytes = kExchangeFloats * sizeof(float);
  plan.shared_buffers =
      std::min<int64_t>(shape.buffers, (device.shared_bytes - exchange_bytes) / buffer_bytes);
  plan.shared_bytes = exchange_bytes + plan.shared_buffers * buffer_bytes;
  plan.workspace_buffers = shape.buffers - plan.shared_buffers;
  if (plan.workspace_buffers) {
    // The blocks take turns over the samples, so that the workspace does not grow with the batch.
    plan.blocks = std::min(plan.blocks, device.multiprocessors);
    plan.workspace = allocate(buffer_bytes / sizeof(float) * plan.workspace_buffers * plan.blocks);
  }

  plan.packed = shape.classes % kQuad == 0;
  job.visit_tensors([&](const auto& tensor) { plan.packed = plan.packed && is_packed(tensor); });
  return plan;
}

}  // namespace gcdm::cuda
