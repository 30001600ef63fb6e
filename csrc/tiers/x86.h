// The x86 intrinsics: the real ones, or SIMDe's, which let tests run a tier that the CPU lacks.
#pragma once

#if !defined(LEYDEN_SIMDE)
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 trips over its own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#else
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// SIMDe rounds the product and then the sum. The instructions round once, and the tests pin their bits.
template <class V>
__attribute__((no_sanitize("address", "undefined"))) V fused_multiply_add(V a, V b, V c) {
  for (size_t lane = 0; lane < sizeof(V) / sizeof(float); ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}
#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#define _mm256_fmadd_ps fused_multiply_add
#define _mm512_fmadd_ps fused_multiply_add

#undef _mm512_madd_epi16  // wrong in SIMDe 0.7
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// The instruction's sums wrap, which matmul/winograd.h relies on. SIMDe's overflow.
inline simde__m512i wrapping_dpwssd(simde__m512i sums, simde__m512i a, simde__m512i b) {
  typedef int32_t Signed __attribute__((vector_size(64)));
  typedef uint32_t Words __attribute__((vector_size(64)));
  const auto even = [](simde__m512i v) { return (Words)((Signed)((Words)v << 16) >> 16); };
  const auto odd = [](simde__m512i v) { return (Words)((Signed)v >> 16); };
  return (simde__m512i)((Words)sums + even(a) * even(b) + odd(a) * odd(b));
}
#undef _mm512_dpwssd_epi32
#define _mm512_dpwssd_epi32 wrapping_dpwssd

#if !defined(_mm256_dpbusd_avx_epi32)  // SIMDe has them only under the names of AVX-512's
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#endif

#if !defined(_mm512_cvtepu8_epi32)  // missing from SIMDe 0.7
template <class Byte>
simde__m512i widened(simde__m128i v) {
  typedef Byte Bytes __attribute__((vector_size(16)));
  typedef int32_t Words __attribute__((vector_size(64)));
  return (simde__m512i)__builtin_convertvector((Bytes)v, Words);
}
#undef _mm512_cvtepi8_epi32
#define _mm512_cvtepi8_epi32 widened<int8_t>
#define _mm512_cvtepu8_epi32 widened<uint8_t>
#endif

#if !defined(_mm512_cvtepi32_epi16)  // missing from SIMDe 0.7
inline simde__m256i _mm512_cvtepi32_epi16(simde__m512i v) {
  typedef uint32_t Words __attribute__((vector_size(64)));
  typedef uint16_t Shorts __attribute__((vector_size(32)));
  return (simde__m256i)__builtin_convertvector((Words)v, Shorts);
}
#endif

#if !defined(_mm512_cvtph_ps)  // missing from SIMDe 0.7
inline simde__m512 _mm512_cvtph_ps(simde__m256i v) {
  const auto low = (simde__m256i)simde_mm256_cvtph_ps(simde_mm256_castsi256_si128(v));
  const auto high = (simde__m256i)simde_mm256_cvtph_ps(simde_mm256_extracti128_si256(v, 1));
  return (simde__m512)simde_mm512_inserti64x4(simde_mm512_castsi256_si512(low), high, 1);
}
#endif
#endif

// For widen_e4m3: -8 * (8 + mantissa), and the two bytes of -(2 ^ exponent). Subnormals become 0.
#define LEYDEN_MANTISSAS _mm_setr_epi8(-64, -72, -80, -88, -96, -104, -112, -120, 0, 0, 0, 0, 0, 0, 0, 0)
#define LEYDEN_POWERS_LOW _mm_setr_epi8(0, -2, -4, -8, -16, -32, -64, -128, 0, 0, 0, 0, 0, 0, 0, 0)
#define LEYDEN_POWERS_HIGH _mm_setr_epi8(0, -1, -1, -1, -1, -1, -1, -1, -1, -2, -4, -8, -16, -32, -64, -128)
