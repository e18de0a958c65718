// Pairs each instruction set with the dot products that this processor has beside it.
#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#include "network/network.h"

namespace gcdm::network {

std::vector<Kernels> available_kernels() {
  std::vector<Kernels> all;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    const auto add = [&](const char* suffix, const ByteKernel& bytes) {
      all.push_back({set.name + suffix, set.runner, set.steps, &bytes});
    };
#ifdef __x86_64__
    if (set.name == "avx512") {
      if (__builtin_cpu_supports("avx512vnni")) {
        add("_vnni", dots_avx512_vnni);
        if (__builtin_cpu_supports("avx512bf16")) all.back().bfloat16 = dots_avx512_bf16;
      }
      add("", dots_avx512);
      continue;
    }
    if (set.name == "avx2") {
      constexpr unsigned kAvxVnni = 1 << 4;
      unsigned features = 0, unused;
      __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
      if (features & kAvxVnni) add("_vnni", dots_avx2_vnni);
      add("", dots_avx2);
      continue;
    }
#elif defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) add("_dot", dots_neon_dot);
#endif
    add("", dots_baseline);
  }
  return all;
}

}  // namespace gcdm::network
