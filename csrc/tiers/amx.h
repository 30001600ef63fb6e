// The primitives that the AMX tier adds to those of avx512.cpp, which includes this file.
//
// The tile instructions are in assembly: GCC's intrinsics do not tell the compiler which memory they read.
#pragma once

using Shorts = uint16_t __attribute__((vector_size(64)));
using SignedShorts = int16_t __attribute__((vector_size(64)));

// Only the low five bits of an index count.
LEYDEN_INLINE Shorts look_up_shorts(Shorts table, Shorts index) {
  return (Shorts)_mm512_permutexvar_epi16((__m512i)index, (__m512i)table);
}

LEYDEN_INLINE Shorts add_saturating(Shorts a, Shorts b) { return (Shorts)_mm512_adds_epi16((__m512i)a, (__m512i)b); }

LEYDEN_INLINE Shorts load_u8_as_shorts(const uint8_t* p) {
  typedef uint8_t Bytes __attribute__((vector_size(32)));
  return __builtin_convertvector((Bytes)load_256(p), Shorts);
}

// Two shorts, in every lane.
LEYDEN_INLINE U load_pair(const uint16_t* p) {
  uint32_t pair;
  std::memcpy(&pair, p, sizeof pair);
  return U{} + pair;
}

// Value(0) to Value(31).
template <uint16_t (*Value)(int), int... Index>
LEYDEN_INLINE Shorts shorts_of(std::integer_sequence<int, Index...>) {
  return Shorts{std::integral_constant<uint16_t, Value(Index)>()...};
}
template <uint16_t (*Value)(int)>
LEYDEN_INLINE Shorts shorts_of() { return shorts_of<Value>(std::make_integer_sequence<int, 32>()); }

// As load(p, left), without a branch.
LEYDEN_INLINE F load_some(const float* p, int64_t left) {
#if defined(LEYDEN_SIMDE)
  return load(p, left);
#else
  return (F)_mm512_maskz_loadu_ps(left >= kLanes ? 0xFFFF : (1 << left) - 1, p);
#endif
}

// Twice the E2M1 value of each byte's low four bits.
LEYDEN_INLINE U look_up_signed_e2m1(U codes) {
  const __m128i table = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
#if defined(LEYDEN_SIMDE)
  return (U)look_up(table, codes & 0x0F0F0F0F);
#else
  U values;  // in assembly, since the rest of the file is not compiled for VBMI, which every CPU with tiles has
  asm("vpermb %2, %1, %0" : "=v"(values) : "v"(codes), "v"(_mm512_broadcast_i32x4(table)));
  return values;
#endif
}

constexpr int kTiles = 8, kTileRows = 16, kTileRowBytes = 64;

// The first four tiles hold sums. Of the others, two take turns with the weights, and two with the inputs.
constexpr int kMostSumTiles = 4, kFirstWeightTile = 4, kFirstInputTile = 6;

// Sums and inputs are only as wide as the tokens need.
constexpr int bytes_in_row(int tile, int narrow) { return tile / 2 == kFirstWeightTile / 2 ? kTileRowBytes : narrow; }

#if !defined(LEYDEN_SIMDE)
// The tiles are this thread's for as long as this lives. They start as zeros.
class TileShapes {
 public:
  explicit TileShapes(int narrow) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < kTiles; ++tile) config.row_bytes[tile] = bytes_in_row(tile, narrow);
    std::fill_n(config.rows, kTiles, kTileRows);
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  ~TileShapes() { asm volatile("tilerelease"); }
};

template <int Tile>
LEYDEN_INLINE void zero_tile() { asm volatile("tilezero %%tmm%c0" : : "i"(Tile)); }

template <int Tile>
LEYDEN_INLINE void load_tile(const void* p, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(p), "r"(stride), "i"(Tile) : "memory");
}

// For what will not be read again before it has left the first-level cache.
template <int Tile>
LEYDEN_INLINE void stream_tile(const void* p, int64_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(p), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
LEYDEN_INLINE void store_tile(void* p, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(p), "r"(stride), "i"(Tile) : "memory");
}

// Sums += A * B. A is [row][32 BF16 values], B is [pair of those][column][2], and Sums is [row][column] in floats.
template <int Sums, int A, int B>
LEYDEN_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}
#else
#include "tiers/amx_emulated.h"
#endif
