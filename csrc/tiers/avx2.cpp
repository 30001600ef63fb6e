// The AVX2 tier (with FMA and F16C). portable.cpp says what each primitive means.
#include "tiers/tier.h"
#include "tiers/x86.h"

LEYDEN_TARGET_BEGIN("avx2,fma,f16c")
namespace leyden::avx2 {
namespace {

constexpr const char* kName = "avx2";

#include "tiers/avx2_vectors.h"

LEYDEN_INLINE U dot_bytes(U sums, U w, U x) {
  return (U)_mm256_add_epi16(_mm256_maddubs_epi16((__m256i)w, (__m256i)x), (__m256i)sums);
}

LEYDEN_INLINE U dot_shorts(U sums, U w, U x) { return sums + (U)weigh(w, x); }

constexpr bool kWideSums = false;
LEYDEN_INLINE U widen_sums(U sums) { return (U)weigh(sums, U{} + 0x10001); }

constexpr int kSignedBias = 0;
LEYDEN_INLINE U dot_signed(U sums, U w, U x) {
  return sums + widen_sums((U)_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)w), _mm256_sign_epi8((__m256i)x, (__m256i)w)));
}

}  // namespace

#include "tiers/all.h"

}  // namespace leyden::avx2
LEYDEN_TARGET_END
