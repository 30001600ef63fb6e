// The AVX-VNNI tier: AVX2 with AVX-512's dot products. Those are exact, so it gives the bits of the AVX2 tier.
#include "tiers/tier.h"
#include "tiers/x86.h"

LEYDEN_TARGET_BEGIN("avx2,fma,f16c,avxvnni")
namespace leyden::avxvnni {
namespace {

constexpr const char* kName = "avxvnni";

#include "tiers/avx2_vectors.h"

LEYDEN_INLINE U dot_bytes(U sums, U w, U x) { return (U)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)w, (__m256i)x); }

LEYDEN_INLINE U dot_shorts(U sums, U w, U x) { return (U)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)w, (__m256i)x); }

constexpr bool kWideSums = true;
LEYDEN_INLINE U widen_sums(U sums) { return sums; }

constexpr int kSignedBias = 128;
LEYDEN_INLINE U dot_signed(U sums, U w, U x) { return dot_bytes(sums, w, x); }

}  // namespace

#include "tiers/all.h"

}  // namespace leyden::avxvnni
LEYDEN_TARGET_END
