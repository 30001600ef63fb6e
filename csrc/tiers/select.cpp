// Chooses among the tiers at run time. This file is compiled for the baseline CPU.
#include "kernels.h"

#if defined(__x86_64__) && !defined(LEYDEN_SIMDE)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace leyden {

namespace portable { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }

std::vector<const Kernels*> supported_tiers() {
  std::vector<const Kernels*> tiers;
#if defined(LEYDEN_SIMDE)
  tiers = {&avx512::kKernels, &avx2::kKernels};
#elif defined(__x86_64__)
  // __builtin_cpu_supports also asks whether the system saves the wide registers.
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni"))
    tiers.push_back(&avx512::kKernels);
  if (avx2) tiers.push_back(&avx2::kKernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  tiers.push_back(&neon::kKernels);  // every Apple chip for a Mac has the dot product
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tiers.push_back(&neon::kKernels);
#endif
  tiers.push_back(&portable::kKernels);
  return tiers;
}

}  // namespace leyden
