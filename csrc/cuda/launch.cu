#include <cuda_runtime.h>

// The one assertion here is about the caller's labels, so a release build keeps it.
#undef NDEBUG
#include <cassert>
#include <stdexcept>

#include "cuda/cuda.h"
#include "cuda/group.h"

namespace gcdm::cuda {
namespace {

struct DeviceThread {
  __device__ int index() const { return threadIdx.x; }
  __device__ int block() const { return blockIdx.x; }
  __device__ float* shared_memory() const {
    extern __shared__ Floats shared[];
    return reinterpret_cast<float*>(shared);
  }
  __device__ float shuffle_xor(unsigned mask, float value, int distance) const {
    return __shfl_xor_sync(mask, value, distance);
  }
  __device__ void sync_block() const { __syncthreads(); }
  __device__ void fail_on_label() const { assert(!"target is out of bounds"); }
  __device__ void prefetch(const char* address) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
  }
};

// Grid constants can be indexed in place; other parameters would be copied to each thread's stack.
template <class SomeJob, bool kPacked>
__global__ void __launch_bounds__(SomeJob::kMaxLanes, 1)
    kernel(const __grid_constant__ SomeJob job, const __grid_constant__ Plan plan) {
  run_thread<kPacked>(DeviceThread{}, job, plan);
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_;
  int previous_;
};

template <class SomeJob>
void launch_job(const SomeJob& job, int device, cudaStream_t stream, const Allocator& allocate) {
  constexpr int kDefaultSharedBytes = 48 * 1024;
  static_assert(sizeof(SomeJob) + sizeof(Plan) <= 4096, "too large for a kernel's parameters");
  DeviceLimits limits;
  check(cudaDeviceGetAttribute(&limits.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  check(cudaDeviceGetAttribute(&limits.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin,
                               device));
  const Plan plan = make_plan(job, limits, allocate);

  const DeviceGuard guard(device);
  const auto entry = plan.packed ? kernel<SomeJob, true> : kernel<SomeJob, false>;
  if (plan.shared_bytes > kDefaultSharedBytes) {
    // Always the most, so that launches from several threads cannot lower it for each other.
    check(cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               limits.shared_bytes));
  }
  entry<<<plan.blocks, plan.threads, plan.shared_bytes, stream>>>(job, plan);
  check(cudaGetLastError());
}

}  // namespace

std::string runtime_problem() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

void launch(AnyJob any_job, int device, uintptr_t stream, const Allocator& allocate) {
  std::visit(
      [&](const auto* job) {
        launch_job(*job, device, reinterpret_cast<cudaStream_t>(stream), allocate);
      },
      any_job);
}

}  // namespace gcdm::cuda
