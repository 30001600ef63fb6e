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

// The sum of the lanes, by a tree of additions. It starts with neighbours, or else with the two halves.
constexpr bool kSumsNeighboursFirst = false;
LEYDEN_INLINE float sum_lanes(F v) { return (v[0] + v[2]) + (v[1] + v[3]); }

// Finite half-precision numbers, in the low 16 bits of each lane.
LEYDEN_INLINE F from_f16(U h) {
  const U magnitude = h & 0x7FFF;
  const F normal = (F)((magnitude << 13) + (112 << 23));
  const F subnormal = __builtin_convertvector((I)magnitude, F) * 0x1p-24f;
  return (F)((U)((I)magnitude < 0x400 ? subnormal : normal) | (h & 0x8000) << 16);
}

LEYDEN_INLINE F load_f16(const uint16_t* p) { return from_f16(U{p[0], p[1], p[2], p[3]}); }

LEYDEN_INLINE F load_i8(const int8_t* p) { return __builtin_convertvector((I{p[0], p[1], p[2], p[3]}), F); }

// E4M3 numbers times 64 as 16-bit integers, to within one. The two results take groups of 8 in turn.
LEYDEN_INLINE void widen_e4m3(U codes, U* out) {
  const Bytes bytes = (Bytes)codes;
  const Shorts halves[] = {
      (Shorts)__builtin_shufflevector(bytes, bytes, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7),
      (Shorts)__builtin_shufflevector(bytes, bytes, 8, 8, 9, 9, 10, 10, 11, 11, 12, 12, 13, 13, 14, 14, 15, 15)};
  for (const Shorts v : halves) {
    Shorts size = ((v & 7) | 8) << 11;
    LEYDEN_UNROLL for (int bit = 0; bit < 4; ++bit) size = (v >> (3 + bit) & 1) != 0 ? size : size >> (1 << bit);
    *out++ = (U)(v < 0 ? -size : size);
  }
}

// Reads 2 * kLanes 32-bit words, and deals them out in turn.
LEYDEN_INLINE void load_dealt(const uint8_t* p, U& even, U& odd) {
  uint32_t w[8];
  std::memcpy(w, p, sizeof w);
  even = U{w[0], w[2], w[4], w[6]};
  odd = U{w[1], w[3], w[5], w[7]};
}

// kLanes blocks of NVFP4: the two words of each, and its byte of scale. A block gets the lane that place_of_block gives.
constexpr int place_of_block(int block) { return block; }
LEYDEN_INLINE void load_blocks(const uint8_t* p, U& first, U& second) { load_dealt(p, first, second); }
LEYDEN_INLINE U load_block_scales(const uint8_t* p) { return U{p[0], p[1], p[2], p[3]}; }

// For each byte that holds an E2M1 code: twice its value, plus 12.
LEYDEN_INLINE U look_up_e2m1(U codes) {
  const Bytes index = (Bytes)codes & 7, negative = (Bytes)codes > 7;
  const Bytes value = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
  return (U)((value ^ negative) - negative + 12);
}

// 16 bytes for every four lanes, each from its own offset.
LEYDEN_INLINE U load_groups(const uint8_t* p, const int* at) {
  U v;
  std::memcpy(&v, p + at[0], sizeof v);
  return v;
}

// Moves each byte's bits from `from` on to its bit 4, and leaves anything in the others.
LEYDEN_INLINE U to_bit_4(U v, U from) { return v >> from << 4; }

// Each byte of `index`, from 0 to 15, picks one among the 16 bytes of v that lie beside it.
LEYDEN_INLINE U shuffle_bytes(U v, U index) {
  Bytes picked;
  for (int i = 0; i < 16; ++i) picked[i] = ((Bytes)v)[((Bytes)index)[i]];
  return (U)picked;
}

// In each lane, adds the 4 products of a byte of `w` (0 to 127) and a signed byte of `x`. The sums are whole lanes
// if kWideSums. Otherwise they are two halves, each of which gets two of the products and must fit 16 bits.
constexpr bool kWideSums = false;
LEYDEN_INLINE U dot_bytes(U sums, U w, U x) {
  const Shorts even = ((Shorts)w & 0xFF) * ((Shorts)((UShorts)x << 8) >> 8), odd = ((Shorts)w >> 8) * ((Shorts)x >> 8);
  return (U)((UShorts)sums + (UShorts)even + (UShorts)odd);
}

// Adds all the products of 16-bit integers, two to each lane.
LEYDEN_INLINE U dot_shorts(U sums, U w, U x) {
#if defined(__SSE2__)
  return sums + (U)__builtin_ia32_pmaddwd128((Shorts)w, (Shorts)x);
#else
  return sums + (U)(((I)(w << 16) >> 16) * ((I)(x << 16) >> 16)) + (U)(((I)w >> 16) * ((I)x >> 16));
#endif
}

// 16-bit integers times so many 32,768ths, rounded half up. Neither is -32,768.
LEYDEN_INLINE U scale_shorts(U v, U by) {
  const I even = ((I)(v << 16) >> 16) * ((I)(by << 16) >> 16), odd = ((I)v >> 16) * ((I)by >> 16);
  return ((U)((even + 0x4000) >> 15) & 0xFFFF) | (U)((odd + 0x4000) >> 15) << 16;
}

// Moves the two integers that `dot_shorts` sums into a lane to that lane's own bits, and back.
LEYDEN_INLINE U shorts_to_lanes(U v) { return v; }
LEYDEN_INLINE U shorts_from_lanes(U v) { return v; }

// Each lane's low 16 bits as a signed weight, in the form that `weigh` takes. Neither is used if kWideSums.
LEYDEN_INLINE U as_weight(U v) { return (v & 0xFFFF) | v << 16; }

// Sums from `dot_bytes` that fit 16 bits, times their weights.
LEYDEN_INLINE I weigh(U sums, U weight) { return (I)dot_shorts(U{}, sums, weight); }

// Sums from `dot_bytes`, as whole lanes.
LEYDEN_INLINE U widen_sums(U sums) { return dot_shorts(U{}, sums, U{} + 0x10001); }

// As `dot_bytes`, into whole lanes, where a byte of `w` is any signed one plus kSignedBias.
constexpr int kSignedBias = 0;
LEYDEN_INLINE U dot_signed(U sums, U w, U x) {
  const auto even = [](U v) { return (U)((Shorts)((UShorts)v << 8) >> 8); };
  return dot_shorts(dot_shorts(sums, even(w), even(x)), (U)((Shorts)w >> 8), (U)((Shorts)x >> 8));
}

}  // namespace

#include "tiers/all.h"

}  // namespace leyden::portable
