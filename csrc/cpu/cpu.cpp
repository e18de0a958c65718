#include "cpu/cpu.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace gcdm::cpu {
namespace {

constexpr int64_t kLineFloats = 16;
constexpr uintptr_t kHugePage = 2 << 20;
// Waking a thread costs about as much as this many classes, and a row's reductions as kRowCost.
constexpr int64_t kThreadCost = 8192;
constexpr int64_t kRowCost = 16;

// GNU OpenMP hangs in a forked child whose parent had used it.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

int64_t cost(Shape shape) {
  return int64_t{shape.exits} * shape.samples * (shape.classes + kRowCost);
}

}  // namespace

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  // Clang's builtin does not know F16C.
  unsigned eax, ebx, features, edx;
  __cpuid(1, eax, ebx, features, edx);
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (features & bit_F16C);
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", run_avx512, &network::steps_avx512, &training::kernels_avx512});
    if (__builtin_cpu_supports("avx512bf16")) {
      sets.back().bfloat16_training = &training::kernels_avx512_bf16;
    }
  }
  if (avx2) sets.push_back({"avx2", run_avx2, &network::steps_avx2, &training::kernels_avx2});
  sets.push_back({"sse2", run_baseline, &network::steps_baseline, &training::kernels_baseline});
#elif defined(__aarch64__)
  sets.push_back({"neon", run_baseline, &network::steps_baseline, &training::kernels_baseline});
#else
  sets.push_back({"portable", run_baseline, &network::steps_baseline, &training::kernels_baseline});
#endif
  return sets;
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

float* allocate_huge(int64_t floats) {
  const size_t bytes = (floats * sizeof(float) + kHugePage - 1) & -kHugePage;
  void* const data = std::aligned_alloc(kHugePage, bytes);
  if (!data) throw std::bad_alloc();
  prefer_huge_pages(data, bytes);
#ifdef __SANITIZE_ADDRESS__
  // The rounding would hide an overrun.
  ASAN_POISON_MEMORY_REGION(static_cast<float*>(data) + floats, bytes - floats * sizeof(float));
#endif
  return static_cast<float*>(data);
}

int64_t scratch_size(Shape shape) {
  const int64_t buffer_size = (shape.classes + kLineFloats - 1) / kLineFloats * kLineFloats;
  return std::max(kScratchFloats, buffer_size * shape.buffers);
}

int usable_threads(int wanted) { return forked ? 1 : wanted; }

bool is_small(Shape shape) { return cost(shape) < 2 * kThreadCost; }

void run(AnyJob job, Shape shape, SliceRunner runner, int max_threads) {
  max_threads = usable_threads(max_threads);
  const int threads =
      std::clamp<int64_t>(cost(shape) / kThreadCost, 1, std::min(shape.samples, max_threads));
  const int64_t thread_floats = scratch_size(shape);
  // Allocated here, where running out of memory can be reported.
  std::unique_ptr<float[]> heap;
  float* aligned_heap = nullptr;
  if (thread_floats > kScratchFloats) {
    heap.reset(new float[thread_floats * threads + kLineFloats]);
    const auto misalignment = reinterpret_cast<uintptr_t>(heap.get()) / sizeof(float) % kLineFloats;
    aligned_heap = heap.get() + (kLineFloats - misalignment);
  }
  const auto run_share = [&](int share) {
    alignas(64) float stack[kScratchFloats];
    const int64_t samples = shape.samples;
    runner(job, {samples * share / threads, samples * (share + 1) / threads,
                 heap ? aligned_heap + share * thread_floats : stack});
  };
  if (threads == 1) return run_share(0);
  // The team keeps the size that torch uses, as resizing it would cost more than idle threads do.
#pragma omp parallel for schedule(static, 1) num_threads(max_threads)
  for (int share = 0; share < threads; ++share) run_share(share);
}

}  // namespace gcdm::cpu
