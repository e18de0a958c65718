// Compiled once per instruction set, with GCDM_RUNNER naming the entry point.
#include "cpu/group.h"
// Vector types belong to no namespace, so the jobs must come after their functions.
#include "cpu/cpu.h"

namespace gcdm::cpu {
namespace {

template <class SomeJob>
__attribute__((flatten, noinline)) void run_samples(const SomeJob* __restrict job, Slice slice) {
  SimdGroup group(job->shape(), slice.scratch);
  const int capacity = group.capacity(kScratchFloats);
  for (int64_t sample = slice.begin; sample < slice.end; sample += capacity) {
    group.hold(sample + capacity < slice.end ? capacity : slice.end - sample);
    job->run(group, sample);
  }
}

}  // namespace

void GCDM_RUNNER(AnyJob any_job, Slice slice) {
  std::visit(
      [&]<class SomeJob>(const SomeJob* job) {
        if constexpr (SomeJob::kFlushSubnormals) {
          [[maybe_unused]] const SubnormalsFlushed flushed;
          run_samples(job, slice);
        } else {
          run_samples(job, slice);
        }
      },
      any_job);
}

}  // namespace gcdm::cpu
