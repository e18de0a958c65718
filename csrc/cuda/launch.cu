#include <stdexcept>

#include "cuda/kernel.cuh"

namespace gcdm::cuda {
namespace {

#ifdef GCDM_HAS_SM_90
constexpr bool kHasHopperCode = true;
#else
constexpr bool kHasHopperCode = false;
#endif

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

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

DeviceLimits limits_of(int device) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value;
    check(cudaDeviceGetAttribute(&value, name, device));
    return value;
  };
  // Clusters need code that was compiled for Hopper.
  return {
      attribute(cudaDevAttrMultiProcessorCount), attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      kHasHopperCode && attribute(cudaDevAttrComputeCapabilityMajor) == 9, allows_untried_plans};
}

std::string runtime_problem() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

void launch(AnyJob any_job, int device, uintptr_t stream, const Allocator& allocate) {
  const DeviceGuard guard(device);
  const auto queue = reinterpret_cast<cudaStream_t>(stream);
  std::visit(
      [&]<class SomeJob>(const SomeJob* job) {
        if constexpr (SomeJob::kFlushSubnormals) {
          launch_flushing_subnormals(job, device, queue, allocate);
        } else {
          launch_job(*job, device, queue, allocate);
        }
      },
      any_job);
}

}  // namespace gcdm::cuda
