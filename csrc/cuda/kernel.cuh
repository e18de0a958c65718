// A job's kernel and its launch. Files that include this choose how it treats subnormal numbers.
#pragma once

#include <cooperative_groups.h>
#include <cuda_runtime.h>

// The one assertion here is about the caller's labels, so a release build keeps it.
#undef NDEBUG
#include <cassert>

#include "cuda/cuda.h"
#include "cuda/group.h"

namespace gcdm::cuda {

void check(cudaError_t status);
DeviceLimits limits_of(int device);
void launch_flushing_subnormals(AnyJob job, int device, cudaStream_t stream,
                                const Allocator& allocate);

namespace {

struct DeviceThread {
  int cluster;

#if __CUDA_ARCH__ >= 900
  using Cluster = cooperative_groups::cluster_group;

  __device__ int index() const { return Cluster::block_rank() * blockDim.x + threadIdx.x; }
  __device__ int block() const { return __clusterIdx().x; }
  __device__ void sync_block() const { cluster > 1 ? Cluster::sync() : __syncthreads(); }
  // Each block of a cluster gets a copy, from a lane of its own.
  __device__ void publish(int place, float value) const {
    const int lane = threadIdx.x % kWarp;
    if (lane >= cluster) return;
    if (cluster == 1) {
      shared_memory()[place] = value;
    } else {
      *Cluster::map_shared_rank(shared_memory() + place, lane) = value;
    }
  }
#else
  __device__ int index() const { return threadIdx.x; }
  __device__ int block() const { return blockIdx.x; }
  __device__ void sync_block() const { __syncthreads(); }
  __device__ void publish(int place, float value) const {
    if (threadIdx.x % kWarp == 0) shared_memory()[place] = value;
  }
#endif

  __device__ int slice() const { return blockIdx.y; }
  __device__ float* shared_memory() const {
    extern __shared__ Floats shared[];
    return reinterpret_cast<float*>(shared);
  }
  __device__ float shuffle_xor(float value, int distance) const {
    return __shfl_xor_sync(~0u, value, distance);
  }
  __device__ void fail_on_label() const { assert(!"target is out of bounds"); }
  __device__ void prefetch(const char* address) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
  }
};

// Grid constants can be indexed in place; other parameters would be copied to each thread's stack.
template <class SomeJob, bool kPacked, int kQuads>
__global__ void __launch_bounds__(most_threads<SomeJob>(kQuads), 1)
    kernel(const __grid_constant__ SomeJob job, const __grid_constant__ Plan plan) {
  const DeviceThread thread{kQuads == most_quads<SomeJob>() && kQuads ? plan.cluster : 1};
  // No block may write to another's shared memory before that one has started.
  if (thread.cluster > 1) thread.sync_block();
  run_thread<kPacked, kQuads>(thread, job, plan);
}

template <class SomeJob>
void launch_job(const SomeJob& job, int device, cudaStream_t stream, const Allocator& allocate) {
  constexpr int kDefaultSharedBytes = 48 * 1024;
  static_assert(sizeof(SomeJob) + sizeof(Plan) <= 4096, "too large for a kernel's parameters");
  const DeviceLimits limits = limits_of(device);
  const Plan plan = make_plan(job, limits, allocate);
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(plan.cluster), 1, 1};
  const cudaLaunchConfig_t config{dim3(plan.blocks * plan.cluster, plan.slices),
                                  dim3(plan.threads / plan.cluster),
                                  static_cast<size_t>(plan.shared_bytes),
                                  stream,
                                  &cluster,
                                  plan.cluster > 1};
  with_form<SomeJob>(plan, [&]<bool kPacked, int kQuads>() {
    const auto entry = kernel<SomeJob, kPacked, kQuads>;
    if (plan.shared_bytes > kDefaultSharedBytes) {
      // Always the most, so that launches from several threads cannot lower it for each other.
      check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 limits.shared_bytes));
    }
    check(cudaLaunchKernelEx(&config, entry, job, plan));
  });
}

}  // namespace
}  // namespace gcdm::cuda
