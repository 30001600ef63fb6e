// What the kernels ask about the CPU besides its instructions. It only tunes, and never changes a bit.
#pragma once

#include <cstdlib>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace leyden {

// AMD's cores have two pipes that add vectors besides the two that multiply. Intel's have two for both, at 512 bits.
inline bool adds_while_it_multiplies() {
#if defined(LEYDEN_SIMDE)
  return true;  // so that the tests reach those kernels on any machine
#elif defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Since Zen 5, one stream of reads that is announced far ahead is faster than several side by side.
inline bool prefers_one_stream() {
#if defined(LEYDEN_SIMDE)
  return std::rand() % 2;  // so that the tests reach both kinds of kernel on any machine
#elif defined(__x86_64__)
  static const bool is_zen_5_or_later = [] {
    unsigned a, b, c, d;
    if (!__builtin_cpu_is("amd") || !__get_cpuid(1, &a, &b, &c, &d)) return false;
    const unsigned family = (a >> 8 & 0xF) + (a >> 20 & 0xFF);
    return family >= 0x1A;
  }();
  return is_zen_5_or_later;
#else
  return false;
#endif
}

}  // namespace leyden
