// The start of every tier's file. A tier defines its vector types and a few primitives, then includes
// tiers/all.h, so that the ops are compiled once for each instruction set.
//
// The instruction set is switched on by pragma, after all library headers, and not by compiler flags:
// with flags, the linker could keep an AVX-512 copy of an inline library function for every caller.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numeric>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "kernels.h"
#include "runtime/scratch.h"
#include "tiers/cpu.h"

#define LEYDEN_PRAGMA(text) _Pragma(#text)
#if defined(LEYDEN_SIMDE)  // emulated and sanitized, it would take minutes to compile
#define LEYDEN_INLINE inline
#define LEYDEN_UNROLL
#else
#define LEYDEN_INLINE inline __attribute__((always_inline))
#define LEYDEN_UNROLL LEYDEN_PRAGMA(GCC unroll 16)
#endif

// Twice each E2M1 value, plus 12: the unsigned operand of the byte dot products.
#define LEYDEN_E2M1_TABLE 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0

#if defined(LEYDEN_SIMDE)
#define LEYDEN_VECTOR_REGISTER "+m"
#elif defined(__aarch64__)
#define LEYDEN_VECTOR_REGISTER "+w"
#else
#define LEYDEN_VECTOR_REGISTER "+v"
#endif

#if defined(LEYDEN_SIMDE)
#define LEYDEN_TARGET_BEGIN(features)
#define LEYDEN_TARGET_END
#elif defined(__clang__)
#define LEYDEN_TARGET_BEGIN(features) \
  LEYDEN_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define LEYDEN_TARGET_END LEYDEN_PRAGMA(clang attribute pop)
#else
#define LEYDEN_TARGET_BEGIN(features) LEYDEN_PRAGMA(GCC push_options) LEYDEN_PRAGMA(GCC target(features))
#define LEYDEN_TARGET_END LEYDEN_PRAGMA(GCC pop_options)
#endif
