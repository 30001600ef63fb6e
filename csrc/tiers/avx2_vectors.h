// The primitives that avx2.cpp and avxvnni.cpp share: all but the dot products.
#pragma once

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
using F = float __attribute__((vector_size(32)));
using I = int32_t __attribute__((vector_size(32)));
using U = uint32_t __attribute__((vector_size(32)));

LEYDEN_INLINE __m128i load_128(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }

LEYDEN_INLINE F mul_add(F a, F b, F c) { return (F)_mm256_fmadd_ps((__m256)a, (__m256)b, (__m256)c); }

constexpr bool kSumsNeighboursFirst = false;
LEYDEN_INLINE float sum_lanes(F v) {
  __m128 s = _mm_add_ps(_mm256_castps256_ps128((__m256)v), _mm256_extractf128_ps((__m256)v, 1));
  s = _mm_add_ps(s, _mm_movehl_ps(s, s));
  return _mm_cvtss_f32(_mm_add_ss(s, _mm_movehdup_ps(s)));
}

LEYDEN_INLINE F load_f16(const uint16_t* p) { return (F)_mm256_cvtph_ps(load_128(p)); }

LEYDEN_INLINE __m128i load_64(const void* p) { return _mm_loadu_si64(p); }
LEYDEN_INLINE F load_i8(const int8_t* p) { return (F)_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(load_64(p))); }

LEYDEN_INLINE __m256i look_up(__m128i table, U index) {
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)index);
}

// The mantissa times a power of two. Both are negated, since 16 bits hold -32,768 but not its opposite.
LEYDEN_INLINE void widen_e4m3(U codes, U* out) {
  const U exponent = codes >> 3 & 0x0F0F0F0F;
  const __m256i low = look_up(LEYDEN_POWERS_LOW, exponent), high = look_up(LEYDEN_POWERS_HIGH, exponent);
  const __m256i mantissa = _mm256_sign_epi8(look_up(LEYDEN_MANTISSAS, codes & 0x07070707), (__m256i)codes), zero = {};
  out[0] = (U)_mm256_mulhrs_epi16(_mm256_unpacklo_epi8(zero, mantissa), _mm256_unpacklo_epi8(low, high));
  out[1] = (U)_mm256_mulhrs_epi16(_mm256_unpackhi_epi8(zero, mantissa), _mm256_unpackhi_epi8(low, high));
}

LEYDEN_INLINE void load_dealt(const uint8_t* p, U& even, U& odd) {
  const auto a = (__m256)_mm256_inserti128_si256(_mm256_castsi128_si256(load_128(p)), load_128(p + 32), 1);
  const auto b = (__m256)_mm256_inserti128_si256(_mm256_castsi128_si256(load_128(p + 16)), load_128(p + 48), 1);
  even = (U)_mm256_shuffle_ps(a, b, 0x88);
  odd = (U)_mm256_shuffle_ps(a, b, 0xDD);
}

// Words move cheaply only within each half of a vector, so the blocks stay in the order in which that deals them.
constexpr int place_of_block(int block) { return (block & 1) | (block & 2) << 1 | (block & 4) >> 1; }

LEYDEN_INLINE void load_blocks(const uint8_t* p, U& first, U& second) {
  __m256 a = (__m256)_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p));
  asm("" : LEYDEN_VECTOR_REGISTER(a));  // or it is read twice
  const auto b = (__m256)_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p + 32));
  first = (U)_mm256_shuffle_ps(a, b, 0x88);
  second = (U)_mm256_shuffle_ps(a, b, 0xDD);
}

LEYDEN_INLINE U load_block_scales(const uint8_t* p) {
  constexpr uint32_t kThreeZeros = 0x80808000;
  return (U)_mm256_shuffle_epi8(_mm256_broadcastq_epi64(load_64(p)), (__m256i)(U{0, 1, 4, 5, 2, 3, 6, 7} | kThreeZeros));
}

LEYDEN_INLINE U look_up_e2m1(U codes) { return (U)look_up(_mm_setr_epi8(LEYDEN_E2M1_TABLE), codes); }

LEYDEN_INLINE U as_weight(U v) {
  const __m128i twice = _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13);
  return (U)_mm256_shuffle_epi8((__m256i)v, _mm256_broadcastsi128_si256(twice));
}

LEYDEN_INLINE I weigh(U sums, U weight) { return (I)_mm256_madd_epi16((__m256i)sums, (__m256i)weight); }

LEYDEN_INLINE U scale_shorts(U v, U by) { return (U)_mm256_mulhrs_epi16((__m256i)v, (__m256i)by); }

LEYDEN_INLINE U shorts_to_lanes(U v) { return v; }
LEYDEN_INLINE U shorts_from_lanes(U v) { return v; }

LEYDEN_INLINE U load_groups(const uint8_t* p, const int* at) {
  if (at[0] == at[1]) return (U)_mm256_broadcastsi128_si256(load_128(p + at[0]));
  // AMD's cores blend four times as fast as they insert. The empty statement keeps the compiler from making it an insertion.
  __m256i upper = _mm256_broadcastsi128_si256(load_128(p + at[1]));
  asm("" : LEYDEN_VECTOR_REGISTER(upper));
  return (U)_mm256_blend_epi32(_mm256_castsi128_si256(load_128(p + at[0])), upper, 0xF0);
}

LEYDEN_INLINE U to_bit_4(U v, U from) { return v >> from << 4; }

LEYDEN_INLINE U shuffle_bytes(U v, U index) { return (U)_mm256_shuffle_epi8((__m256i)v, (__m256i)index); }

LEYDEN_INLINE F from_f16(U h) {
  const auto low = (__m256i)(h & 0xFFFF);
  return (F)_mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
