// How a job is laid out over blocks, threads and memory. Shared by the GPU and its simulator.
#pragma once

#include <algorithm>
#include <bit>
#include <functional>

#include "cuda/quad.h"
#include "rows/skeleton.h"

namespace gcdm::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kFewestLanes = 8;
// With buffers in registers, to a block of the hardware's, and those blocks to a cluster.
inline constexpr int kMostRegisterThreads = 256;
inline constexpr int kLargestCluster = 8;
inline constexpr int kMostWarps = kLargestCluster * kMostRegisterThreads / kWarp;
inline constexpr int kMaxTerms = 5;
// Where a block's warps meet: two rounds of one float per term and warp.
inline constexpr int kExchangeFloats = 2 * kMaxTerms * kMostWarps;

struct DeviceLimits {
  int multiprocessors;
  int shared_bytes;  // per block
  bool has_clusters;
  // Rows in registers and shared exits have never run on a GPU.
  bool allows_untried;
};

// Returns device memory for this many floats, which stays valid for the launch.
using Allocator = std::function<float*(int64_t)>;

struct Plan {
  int blocks;
  // The grid's second dimension: shares of the exits, or without reductions, parts of a row.
  int slices;
  int cluster;  // the hardware's blocks to one of ours
  int threads;
  int groups;  // to a block
  int lanes, lane_bits;
  int shares, share_bits;
  int quads;  // of each buffer in a lane's registers, or 0 for buffers in memory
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

template <class SomeJob>
constexpr int most_quads() {
  if (SomeJob::kReduces) return SomeJob::kRegisterBuffers ? 4 : 0;
  return SomeJob::kRegisterBuffers < 10 ? 2 : 1;
}

template <class SomeJob>
constexpr int most_threads(int quads) {
  return quads ? kMostRegisterThreads : SomeJob::kMaxLanes;
}

inline int lanes_for(Shape shape, int quads_per_lane) {
  const int lanes = divide_up(shape.classes, kQuad * quads_per_lane);
  return std::bit_ceil(static_cast<unsigned>(std::max(lanes, kFewestLanes)));
}

// Many classes to a lane spend least on scalars and reductions, but leave a small batch waiting on
// a few threads. It gets more lanes, and then shares of the exits, until the device is busy.
template <class SomeJob>
void spread(Shape shape, DeviceLimits device, Plan& plan) {
  constexpr int kBusyThreads = 256;  // per multiprocessor
  const int64_t wanted = int64_t{device.multiprocessors} * kBusyThreads / shape.samples;
  plan.quads = most_quads<SomeJob>();
  while (plan.quads > 1 && lanes_for(shape, plan.quads) < 4 * kWarp &&
         lanes_for(shape, plan.quads / 2) <= std::max<int64_t>(wanted, kFewestLanes)) {
    plan.quads /= 2;
  }
  plan.lanes = lanes_for(shape, plan.quads);
  plan.shares = std::max<int64_t>(1, std::min<int64_t>(wanted / plan.lanes, shape.shares));
}

inline void share_rows_out(Shape shape, Plan& plan) {
  plan.shares = std::min<int>(std::bit_ceil(static_cast<unsigned>(plan.shares)), kFewestLanes);
  plan.threads = kMostRegisterThreads / 2;
  // A grid has at most 65535 slices.
  if (shape.classes > 1 << 20) plan.shares = 1;
  plan.lanes = std::min(plan.lanes, plan.threads / plan.shares);
  plan.groups = plan.threads / (plan.lanes * plan.shares);
  plan.slices = divide_up(shape.classes, plan.lanes * plan.quads * kQuad);
}

// Whether the row fits in the registers of one block, or of a cluster.
inline bool join_blocks(Shape shape, DeviceLimits device, Plan& plan) {
  if (plan.lanes <= kMostRegisterThreads) return true;
  const int warps = divide_up(shape.classes, plan.quads * kQuad * kWarp);
  const int cluster = divide_up(warps * kWarp, kMostRegisterThreads);
  if (!device.has_clusters || cluster > kLargestCluster) return false;
  plan.cluster = cluster;
  plan.lanes = divide_up(warps, cluster) * kWarp * cluster;
  return true;
}

inline void place_buffers(Shape shape, DeviceLimits device, const Allocator& allocate, Plan& plan) {
  plan.buffer_quads = divide_up(shape.classes, kQuad * plan.lanes) * plan.lanes;
  const int64_t buffer_bytes = int64_t{plan.groups} * plan.buffer_quads * sizeof(Floats);
  plan.shared_buffers =
      std::min<int64_t>(shape.buffers, (device.shared_bytes - plan.shared_bytes) / buffer_bytes);
  plan.shared_bytes += plan.shared_buffers * buffer_bytes;
  plan.workspace_buffers = shape.buffers - plan.shared_buffers;
  if (plan.workspace_buffers) {
    // The blocks take turns over the samples, so that the workspace does not grow with the batch.
    plan.blocks = std::min(plan.blocks, device.multiprocessors);
    plan.workspace = allocate(buffer_bytes / sizeof(float) * plan.workspace_buffers * plan.blocks);
  }
}

// For buffers in memory, enough to fill the device.
inline int lanes_without_registers(Shape shape, DeviceLimits device, int most) {
  constexpr int kBusyThreads = 1024;  // per multiprocessor
  const int64_t wanted = int64_t{device.multiprocessors} * kBusyThreads / shape.samples;
  const int64_t lanes = std::clamp<int64_t>(wanted, lanes_for(shape, 4), lanes_for(shape, 1));
  return std::bit_ceil(static_cast<unsigned>(std::min<int64_t>(lanes, most)));
}

template <class SomeJob>
Plan make_plan(const SomeJob& job, DeviceLimits device, const Allocator& allocate) {
  const Shape shape = job.shape();
  Plan plan{};
  plan.cluster = 1;
  if (SomeJob::kRegisterBuffers && device.allows_untried) {
    spread<SomeJob>(shape, device, plan);
  } else if (!SomeJob::kReduces) {
    plan.quads = plan.shares = 1;
    plan.lanes = lanes_for(shape, 1);
  }
  if (SomeJob::kReduces) {
    if (!plan.quads || !join_blocks(shape, device, plan)) {
      plan.quads = 0, plan.shares = 1;
      plan.lanes = lanes_without_registers(shape, device, SomeJob::kMaxLanes);
    }
    plan.threads = std::max(plan.lanes, 2 * kWarp);
    plan.groups = plan.threads / plan.lanes;
    plan.slices = plan.shares;
    plan.shared_bytes = kExchangeFloats * sizeof(float);
  } else {
    share_rows_out(shape, plan);
  }
  plan.lane_bits = std::bit_width(plan.lanes - 1u);
  plan.share_bits = std::bit_width(plan.shares - 1u);
  plan.blocks = divide_up(shape.samples, plan.groups);
  if (!plan.quads) place_buffers(shape, device, allocate, plan);

  plan.packed = shape.classes % kQuad == 0;
  job.visit_tensors([&](const auto& tensor) { plan.packed = plan.packed && is_packed(tensor); });
  return plan;
}

}  // namespace gcdm::cuda
