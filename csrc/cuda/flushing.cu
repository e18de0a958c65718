// Compiled with subnormal numbers taken as zero, which makes an exponential one instruction.
#include "cuda/kernel.cuh"

namespace gcdm::cuda {

void launch_flushing_subnormals(AnyJob any_job, int device, cudaStream_t stream,
                                const Allocator& allocate) {
  std::visit(
      [&]<class SomeJob>(const SomeJob* job) {
        if constexpr (SomeJob::kFlushSubnormals) launch_job(*job, device, stream, allocate);
      },
      any_job);
}

}  // namespace gcdm::cuda
