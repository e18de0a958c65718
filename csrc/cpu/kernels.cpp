// Compiled once per instruction set, with GCDM_RUNNER naming the entry point.
#include "cpu/group.h"
// Vector types belong to no namespace, so the jobs must come after their functions.
#include "cpu/cpu.h"

namespace gcdm::cpu {
namespace {

template <bool kGathers, class SomeJob>
__attribute__((flatten, noinline)) void run_samples(const SomeJob* __restrict job, Slice slice) {
  SimdGroup<kGathers> group(job->shape(), slice.scratch);
  const int capacity = group.capacity(kScratchFloats);
  for (int64_t sample = slice.begin; sample < slice.end; sample += capacity) {
    group.hold(sample + capacity < slice.end ? capacity : slice.end - sample);
    job->run(group, sample);
  }
}

template <class SomeJob>
void run_job(const SomeJob* job, Slice slice) {
  bool gathers = false;
  job->visit_tensors([&](const auto& tensor) { gathers = gathers || tensor.class_stride > 1; });
  gathers ? run_samples<true>(job, slice) : run_samples<false>(job, slice);
}

}  // namespace

void GCDM_RUNNER(AnyJob any_job, Slice slice) {
  std::visit(
      [&]<class SomeJob>(const SomeJob* job) {
        if constexpr (SomeJob::kFlushSubnormals) {
          [[maybe_unused]] const SubnormalsFlushed flushed;
          run_job(job, slice);
        } else {
          run_job(job, slice);
        }
      },
      any_job);
}

}  // namespace gcdm::cpu
