// Runs jobs on the CPU, with the instruction set chosen at run time.
#pragma once

#include <string>
#include <vector>

#include "rows/jobs.h"

namespace gcdm::cpu {

// One thread's share of a job.
struct Slice {
  int64_t begin, end;
  float* scratch;
  int64_t buffer_size;
};

using SliceRunner = void (*)(AnyJob, Slice);

// kernels.cpp is compiled once for each of these.
void run_baseline(AnyJob job, Slice slice);
void run_avx2(AnyJob job, Slice slice);
void run_avx512(AnyJob job, Slice slice);

struct InstructionSet {
  std::string name;
  SliceRunner runner;
};

// Those that this processor can run, the fastest first.
std::vector<InstructionSet> instruction_sets();

// Whether the job is done sooner than a second thread could be woken.
bool is_small(Shape shape);

// Results do not depend on the thread count.
void run(AnyJob job, Shape shape, SliceRunner runner, int max_threads);

}  // namespace gcdm::cpu
