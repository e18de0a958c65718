// Runs jobs on the CPU, with the instruction set chosen at run time.
#pragma once

#include <string>
#include <vector>

#include "network/step.h"
#include "rows/jobs.h"
#include "training/kernels.h"

namespace gcdm::cpu {

// One thread's share of a job.
struct Slice {
  int64_t begin, end;
  float* scratch;  // scratch_size() floats, aligned to a cache line
};

// What stays in the first-level cache.
inline constexpr int64_t kScratchFloats = 6144;

using SliceRunner = void (*)(AnyJob, Slice);

// kernels.cpp is compiled once for each of these.
void run_baseline(AnyJob job, Slice slice);
void run_avx2(AnyJob job, Slice slice);
void run_avx512(AnyJob job, Slice slice);

struct InstructionSet {
  std::string name;
  SliceRunner runner;
  const network::StepKernels* steps;
  const training::Kernels* training;
  const training::Kernels* bfloat16_training = nullptr;
};

// Those that this processor can run, the fastest first.
std::vector<InstructionSet> instruction_sets();

// Faulting in a fresh output by small pages takes longer than computing it.
void prefer_huge_pages(void* data, int64_t bytes);

// On huge pages where the system allows. Release it with free().
float* allocate_huge(int64_t floats);

int64_t scratch_size(Shape shape);

// `wanted`, or 1 where threads are not safe.
int usable_threads(int wanted);

// Whether the job is done sooner than a second thread could be woken.
bool is_small(Shape shape);

// Results do not depend on the thread count.
void run(AnyJob job, Shape shape, SliceRunner runner, int max_threads);

}  // namespace gcdm::cpu
