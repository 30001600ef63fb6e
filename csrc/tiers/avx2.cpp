// The AVX2 tier (with FMA and F16C). portable.cpp says what each primitive means.
#include "tiers/tier.h"
#include "tiers/x86.h"

LEYDEN_TARGET_BEGIN("avx2,fma,f16c")
namespace leyden::avx2 {
namespace {

constexpr const char* kName = "avx2";
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
using F = float __attribute__((vector_size(32)));
using I = int32_t __attribute__((vector_size(32)));
using U = uint32_t __attribute__((vector_size(32)));

LEYDEN_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }

LEYDEN_INLINE F mul_add(F a, F b, F c) { return (F)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }

LEYDEN_INLINE float sum_lanes(F v) {
  __m128 s = _mm_add_ps(_mm256_castps256_ps128((__m256)v), _mm256_extractf128_ps((__m256)v, 1));
  s = _mm_add_ps(s, _mm_movehl_ps(s, s));
  return _mm_cvtss_f32(_mm_add_ss(s, _mm_movehdup_ps(s)));
}

LEYDEN_INLINE F load_f16(const uint16_t* p) { return (F)_mm256_cvtph_ps(load_128(p)); }

LEYDEN_INLINE F load_e4m3(const uint8_t* p) {
  int64_t bytes;
  std::memcpy(&bytes, p, sizeof bytes);
  const __m128i wide = _mm_cvtepi8_epi16(_mm_cvtsi64_si128(bytes));
  return (F)_mm256_cvtph_ps(_mm_and_si128(_mm_slli_epi16(wide, 7), _mm_set1_epi16(~0x4000)));
}

// The multiplication picks one byte of each pair, extends its sign and shifts it, all at once.
LEYDEN_INLINE void load_e4m3_dealt(const uint8_t* p, F& even, F& odd) {
  const __m128i bytes = load_128(p), mask = _mm_set1_epi16(~0x4000);
  even = (F)_mm256_cvtph_ps(_mm_and_si128(_mm_maddubs_epi16(_mm_set1_epi16(0x80), bytes), mask));
  odd = (F)_mm256_cvtph_ps(_mm_and_si128(_mm_maddubs_epi16(_mm_set1_epi16(INT16_MIN), bytes), mask));
}

LEYDEN_INLINE void load_dealt(const uint8_t* p, U& even, U& odd) {
  const auto a = (__m256)_mm256_inserti128_si256(_mm256_castsi128_si256(load_128(p)), load_128(p + 32), 1);
  const auto b = (__m256)_mm256_inserti128_si256(_mm256_castsi128_si256(load_128(p + 16)), load_128(p + 48), 1);
  even = (U)_mm256_shuffle_ps(a, b, 0x88);
  odd = (U)_mm256_shuffle_ps(a, b, 0xDD);
}

LEYDEN_INLINE U look_up_e2m1(U codes) {
  return (U)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(LEYDEN_E2M1_TABLE), (__m256i)codes);
}

// Eight products of at most 24 * 127 fit in 16 bits, so the sums are widened only once.
LEYDEN_INLINE I dot_bytes(const U* w, const U* x) {
  __m256i sum = _mm256_maddubs_epi16((__m256i)w[0], (__m256i)x[0]);
  LEYDEN_UNROLL for (int i = 1; i < 4; ++i)
    sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16((__m256i)w[i], (__m256i)x[i]));
  return (I)_mm256_madd_epi16(sum, _mm256_set1_epi16(1));
}

}  // namespace

#include "ops/all.h"

}  // namespace leyden::avx2
LEYDEN_TARGET_END
