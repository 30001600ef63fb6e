// Chooses among the tiers at run time. This file is compiled for the baseline CPU.
#include "kernels.h"

#if defined(__x86_64__) && !defined(LEYDEN_SIMDE)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace leyden {

namespace portable { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace neon::i8mm { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avxvnni { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512::amx { extern const Kernels kKernels; }

#if defined(__x86_64__) && !defined(LEYDEN_SIMDE)
namespace {

// Linux lets a process use the tiles only once it has asked, since they enlarge every signal's frame.
bool may_use_tiles() {
#if defined(__linux__)
  constexpr unsigned kVbmi = 1 << 1, kTilesWithBf16 = 1 << 24 | 1 << 22;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA
  unsigned a, b, c, d;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && (c & kVbmi) && (d & kTilesWithBf16) == kTilesWithBf16)
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#endif
  return false;
}

}  // namespace
#endif

std::vector<const Kernels*> supported_tiers() {
  std::vector<const Kernels*> tiers;
#if defined(LEYDEN_SIMDE)
  tiers = {&avx512::amx::kKernels, &avx512::kKernels, &avxvnni::kKernels, &avx2::kKernels};
#elif defined(__x86_64__)
  // __builtin_cpu_supports also asks whether the system saves the wide registers.
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
  if (avx512 && may_use_tiles()) tiers.push_back(&avx512::amx::kKernels);
  if (avx512) tiers.push_back(&avx512::kKernels);
  constexpr unsigned kAvxVnni = 1 << 4;  // older compilers do not know it by name
  if (avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & kAvxVnni)) tiers.push_back(&avxvnni::kKernels);
  if (avx2) tiers.push_back(&avx2::kKernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  tiers.push_back(&neon::kKernels);  // every Apple chip for a Mac has the dot product
#elif defined(__aarch64__) && defined(__linux__)
  const bool dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (dot_product && (getauxval(AT_HWCAP2) & HWCAP2_I8MM)) tiers.push_back(&neon::i8mm::kKernels);
  if (dot_product) tiers.push_back(&neon::kKernels);
#endif
  tiers.push_back(&portable::kKernels);
  return tiers;
}

}  // namespace leyden
