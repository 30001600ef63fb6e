// The portable tier: 128-bit compiler vectors, which become SSE2 or NEON.
// It also states what each primitive means; the other tiers offer the same ones.
#include "tiers/tier.h"

namespace leyden::portable {
namespace {

constexpr const char* kName = "portable";
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
using F = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));
using U = uint32_t __attribute__((vector_size(16)));
using Bytes = int8_t __attribute__((vector_size(16)));
using Shorts = int16_t __attribute__((vector_size(16)));
using UShorts = uint16_t __attribute__((vector_size(16)));

LEYDEN_INLINE F mul_add(F a, F b, F c) { return a * b + c; }

// The sum of the lanes, in one fixed order.
LEYDEN_INLINE float sum_lanes(F v) { return (v[0] + v[2]) + (v[1] + v[3]); }

// Finite half-precision numbers, one in each lane.
LEYDEN_INLINE F from_f16(U h) {
  const U magnitude = h & 0x7FFF;
  const F normal = (F)((magnitude << 13) + (112 << 23));
  const F subnormal = __builtin_convertvector((I)magnitude, F) * 0x1p-24f;
  return (F)((U)((I)magnitude < 0x400 ? subnormal : normal) | (h & 0x8000) << 16);
}

LEYDEN_INLINE F load_f16(const uint16_t* p) { return from_f16(U{p[0], p[1], p[2], p[3]}); }

// E4M3 numbers divided by 256: moved into a half's bit positions, they are just that.
LEYDEN_INLINE F from_e4m3(U v) { return from_f16((v & 0x7F) << 7 | (v & 0x80) << 8); }
LEYDEN_INLINE F load_e4m3(const uint8_t* p) { return from_e4m3(U{p[0], p[1], p[2], p[3]}); }

// Reads 2 * kLanes of them, and deals them out in turn.
LEYDEN_INLINE void load_e4m3_dealt(const uint8_t* p, F& even, F& odd) {
  uint16_t pairs[4];
  std::memcpy(pairs, p, sizeof pairs);
  const U v = {pairs[0], pairs[1], pairs[2], pairs[3]};
  even = from_e4m3(v);
  odd = from_e4m3(v >> 8);
}

// Reads 2 * kLanes 32-bit words, and deals them out in turn.
LEYDEN_INLINE void load_dealt(const uint8_t* p, U& even, U& odd) {
  uint32_t w[8];
  std::memcpy(w, p, sizeof w);
  even = U{w[0], w[2], w[4], w[6]};
  odd = U{w[1], w[3], w[5], w[7]};
}

// For each byte that holds an E2M1 code: twice its value, plus 12.
LEYDEN_INLINE U look_up_e2m1(U codes) {
  const Bytes index = (Bytes)codes & 7, negative = (Bytes)codes > 7;
  const Bytes value = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
  return (U)((value ^ negative) - negative + 12);
}

// In each lane, the sum of 16 products of a byte of `w` (0 to 24) and a signed byte of `x`.
LEYDEN_INLINE I dot_bytes(const U* w, const U* x) {
  Shorts sum = {};
  LEYDEN_UNROLL for (int i = 0; i < 4; ++i)
    sum += ((Shorts)w[i] & 0xFF) * ((Shorts)((UShorts)x[i] << 8) >> 8) + ((Shorts)w[i] >> 8) * ((Shorts)x[i] >> 8);
  return ((I)((U)sum << 16) >> 16) + ((I)sum >> 16);
}

}  // namespace

#include "ops/all.h"

}  // namespace leyden::portable
