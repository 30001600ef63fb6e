// What the kernels ask about the CPU besides its instructions. It only tunes, and never changes a bit.
#pragma once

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

}  // namespace leyden
