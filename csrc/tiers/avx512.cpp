// The AVX-512 VNNI tier, and the AMX tier. portable.cpp says what each primitive means.
#include "tiers/tier.h"
#include "tiers/x86.h"

LEYDEN_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace leyden::avx512 {
namespace {

constexpr const char* kName = "avx512";
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
using F = float __attribute__((vector_size(64)));
using I = int32_t __attribute__((vector_size(64)));
using U = uint32_t __attribute__((vector_size(64)));

LEYDEN_INLINE __m256i load_256(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }

LEYDEN_INLINE F mul_add(F a, F b, F c) { return (F)_mm512_fmadd_ps((__m512)a, (__m512)b, (__m512)c); }

constexpr bool kSumsNeighboursFirst = false;
LEYDEN_INLINE float sum_lanes(F v) {
  const __m256 half = _mm256_add_ps(_mm512_castps512_ps256((__m512)v), (__m256)_mm512_extracti64x4_epi64((__m512i)v, 1));
  __m128 s = _mm_add_ps(_mm256_castps256_ps128(half), _mm256_extractf128_ps(half, 1));
  s = _mm_add_ps(s, _mm_movehl_ps(s, s));
  return _mm_cvtss_f32(_mm_add_ss(s, _mm_movehdup_ps(s)));
}

LEYDEN_INLINE F load_f16(const uint16_t* p) { return (F)_mm512_cvtph_ps(load_256(p)); }

LEYDEN_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
LEYDEN_INLINE F load_i8(const int8_t* p) { return __builtin_convertvector((I)_mm512_cvtepi8_epi32(load_128(p)), F); }

LEYDEN_INLINE __m512i look_up(__m128i table, U index) {
  return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)index);
}

// Tables by a code's lowest six bits, and by its highest five. 16 bits cannot hold the largest power of two, so it is one
// less. The mantissas that can meet it are one more, which rounding cancels there and drops elsewhere.
struct E4M3Tables {
  alignas(64) int16_t mantissas[64] = {}, powers[32] = {};

  constexpr E4M3Tables() {
    for (int bits = 0; bits < 64; ++bits) mantissas[bits] = ((8 + bits % 8) << 11) + (bits / 8 == 7);
    for (int exponent = 1; exponent < 16; ++exponent) {  // subnormals become 0
      powers[exponent] = std::min(1 << exponent, 32767);
      powers[16 + exponent] = -powers[exponent];
    }
  }
};

LEYDEN_INLINE U e4m3_in_shorts(__m512i codes) {
  static constexpr E4M3Tables kTables;
  const __m512i power = _mm512_permutexvar_epi16(_mm512_srli_epi16(codes, 3), _mm512_loadu_si512(kTables.powers));
  const __m512i mantissa =
      _mm512_permutex2var_epi16(_mm512_loadu_si512(kTables.mantissas), codes, _mm512_loadu_si512(kTables.mantissas + 32));
  return (U)_mm512_mulhrs_epi16(mantissa, power);
}

LEYDEN_INLINE void widen_e4m3(U codes, U* out) {
  out[0] = e4m3_in_shorts(_mm512_unpacklo_epi8((__m512i)codes, (__m512i)codes));
  out[1] = e4m3_in_shorts(_mm512_unpackhi_epi8((__m512i)codes, (__m512i)codes));
}

LEYDEN_INLINE void load_dealt(const uint8_t* p, U& even, U& odd) {
  const __m512i a = _mm512_loadu_si512(p), b = _mm512_loadu_si512(p + 64);
  const I index = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  even = (U)_mm512_permutex2var_epi32(a, (__m512i)index, b);
  odd = (U)_mm512_permutex2var_epi32(a, (__m512i)(index + 1), b);
}

constexpr int place_of_block(int block) { return block; }
LEYDEN_INLINE void load_blocks(const uint8_t* p, U& first, U& second) { load_dealt(p, first, second); }
LEYDEN_INLINE U load_block_scales(const uint8_t* p) { return (U)_mm512_cvtepu8_epi32(load_128(p)); }

LEYDEN_INLINE U look_up_e2m1(U codes) { return (U)look_up(_mm_setr_epi8(LEYDEN_E2M1_TABLE), codes); }

LEYDEN_INLINE U dot_bytes(U sums, U w, U x) { return (U)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)w, (__m512i)x); }

LEYDEN_INLINE U as_weight(U v) { return v & 0xFFFF; }

LEYDEN_INLINE I weigh(U sums, U weight) { return (I)_mm512_madd_epi16((__m512i)sums, (__m512i)weight); }

LEYDEN_INLINE U dot_shorts(U sums, U w, U x) { return (U)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)w, (__m512i)x); }

LEYDEN_INLINE U scale_shorts(U v, U by) { return (U)_mm512_mulhrs_epi16((__m512i)v, (__m512i)by); }

LEYDEN_INLINE U shorts_to_lanes(U v) { return v; }
LEYDEN_INLINE U shorts_from_lanes(U v) { return v; }

constexpr bool kWideSums = true;
LEYDEN_INLINE U widen_sums(U sums) { return sums; }

constexpr int kSignedBias = 128;
LEYDEN_INLINE U dot_signed(U sums, U w, U x) { return dot_bytes(sums, w, x); }

LEYDEN_INLINE __m256i load_two(const uint8_t* p, const int* at) {
  if (at[0] == at[1]) return _mm256_broadcastsi128_si256(load_128(p + at[0]));
  return _mm256_inserti128_si256(_mm256_castsi128_si256(load_128(p + at[0])), load_128(p + at[1]), 1);
}

LEYDEN_INLINE U load_groups(const uint8_t* p, const int* at) {
  return (U)_mm512_inserti64x4(_mm512_castsi256_si512(load_two(p, at)), load_two(p, at + 2), 1);
}

LEYDEN_INLINE U to_bit_4(U v, U from) { return (U)_mm512_rolv_epi32((__m512i)v, (__m512i)((4 - from) & 31)); }

LEYDEN_INLINE U shuffle_bytes(U v, U index) { return (U)_mm512_shuffle_epi8((__m512i)v, (__m512i)index); }

LEYDEN_INLINE F from_f16(U h) { return (F)_mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)h)); }

}  // namespace

#include "tiers/all.h"

// The AMX tier is this one with other matrix products.
namespace amx {
namespace {
#include "tiers/amx.h"

#include "matmul/amx/linear.h"
#include "matmul/amx/probe.h"

constexpr Kernels with_tiles() {
  Kernels kernels = with_products<multiply_on_tiles>("amx");
  kernels.probe = probe_with_tiles;
  return kernels;
}
}  // namespace

extern const Kernels kKernels = with_tiles();
}  // namespace amx

}  // namespace leyden::avx512
LEYDEN_TARGET_END
