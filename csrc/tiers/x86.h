// The x86 intrinsics: the real ones, or SIMDe's, which let tests run a tier that the CPU lacks.
#pragma once

#if !defined(LEYDEN_SIMDE)
#include <immintrin.h>
#else
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#if !defined(_mm512_cvtph_ps)  // missing from SIMDe 0.7
inline simde__m512 _mm512_cvtph_ps(simde__m256i v) {
  const auto low = (simde__m256i)simde_mm256_cvtph_ps(simde_mm256_castsi256_si128(v));
  const auto high = (simde__m256i)simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(v, 1));
  return (simde__m512)simde_mm512_inserti64x4(simde_mm512_castsi256_si512(low), high, 1);
}
#endif
#endif

// Twice each E2M1 value, plus 12: the unsigned operand of the byte dot products.
#define LEYDEN_E2M1_TABLE _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0)
