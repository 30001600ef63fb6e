// How weights become BF16 for the tiles, and how inputs are rounded to meet them.
//
// Weights stay exact, but for E4M3's subnormals, which become 0 as in the other tiers. A format decodes one step of a
// row into kStepTiles vectors, whose columns `column_of` gives. An input is the sum of kTerms values in BF16.
#pragma once

#include "matmul/formats.h"

constexpr int kStepTiles = 4, kStepColumns = 32 * kStepTiles;

// What a format makes of a row's block scales, once for all tokens.
struct BlockFactors {
  const uint16_t *base, *mask;
};

// To the nearest BF16. The input is finite.
LEYDEN_INLINE F to_bf16(F v) {
  const U bits = (U)v;
  return (F)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

struct TileFormat {
  static constexpr int kScales = 0, kTerms = 1;
  static constexpr int kLift = 0;  // weights are decoded as their value divided by 2^kLift, and inputs make up for it
  static LEYDEN_INLINE float factor(const uint8_t*) { return 1; }

  // Each vector is one of 16 neighbouring columns, for some tokens.
  static LEYDEN_INLINE void round(F (&block)[16]) {
    LEYDEN_UNROLL for (F& v : block) v = to_bf16(v);
  }
};

// Two terms round an input to 17 bits, and three keep it whole.
template <int Terms>
struct TileBF16 : TileFormat {
  static constexpr int kBytes = 2 * kStepColumns, kTerms = Terms;
  static constexpr int column_of(int tile, int index) { return 32 * tile + index; }
  static LEYDEN_INLINE void decode(const uint8_t* data, BlockFactors, Shorts* out) {
    LEYDEN_UNROLL for (int v = 0; v < kStepTiles; ++v) out[v] = (Shorts)load(data + v * sizeof(Shorts));
  }
};

// Its bits are only moved to their places in a BF16. One term would double a model's divergence from the reference.
struct TileFP8 : TileFormat {
  static constexpr int kBytes = kStepColumns, kTerms = 2, kLift = 120;
  static constexpr int column_of(int tile, int index) { return tile / 2 * 64 + 2 * index + tile % 2; }
  static LEYDEN_INLINE float factor(const uint8_t* scales) { return scales ? ScaledBF16::multiplier(scales) : 1.f; }
  static LEYDEN_INLINE void decode(const uint8_t* data, BlockFactors, Shorts* out) {
    LEYDEN_UNROLL for (int v = 0; v < kStepTiles; v += 2) {
      const auto pairs = (SignedShorts)pinned(load(data + v / 2 * sizeof(Shorts)));
      out[v] = (Shorts)((SignedShorts)((Shorts)pairs << 8) >> 4) & 0x87F0;
      out[v + 1] = (Shorts)(pairs >> 4) & 0x87F0;
    }
  }
};

// A tile holds two blocks, one in its even columns and one in its odd. The instruction sums those apart, and a block's
// inputs are whole multiples of one step, so each block's sum is exact. That lets few_tokens.h give the same bits.
//
// No instruction multiplies in BF16, so the bits of a weight times its block's scale are added up:
//
//   the scale's bits  +  the weight's sign and exponent  +  what 1.5 times the scale adds, if its mantissa is 1.5
//
// The first is `base`. The others are code(weight) & mask(scale).
struct TileNVFP4 : TileFormat {
  static constexpr int kBytes = kStepColumns / 2, kScales = kStepColumns / 16;
  static constexpr int column_of(int tile, int index) { return 32 * tile + index % 2 * 16 + index / 2; }

  // The least power of two in which the block's inputs round to at most 255. Far below the token's peak it stays at 2^-70.
  static LEYDEN_INLINE F step_of(const F (&block)[16]) {
    F peak = splat(0x1p-63f);
    LEYDEN_UNROLL for (const F v : block) peak = max_of(size_of(v), peak);
    return (F)(((U)peak + 0x8000) & 0x7F800000) * (1.f / 128);
  }
  static LEYDEN_INLINE void round(F (&block)[16]) {
    const F rounder = step_of(block) * kRounder;
    LEYDEN_UNROLL for (F& v : block) v = v + rounder - rounder;
  }

  // Moved from `base` to the codes. That makes `base` negative, so that adding the lowest short saturates, to -0.
  static constexpr uint16_t kShift = 0x5000;

  static constexpr uint16_t code(int index) {
    constexpr int kExponents[] = {0, -1, 0, 0, 1, 1, 2, 2};  // of 0, 0.5, 1, 1.5, 2, 3, 4, 6
    const int size = index & 7, half = size > 2 && size % 2 ? 0x5C : 0;
    return size == 0 ? 0x8000 : (index & 8) << 12 | (kShift + kExponents[size] * 128 + half);
  }
  static constexpr uint16_t mask(int index) {
    const float scale = 1 + index % 8 / 8.f;
    return 0xFF80 | (std::bit_cast<uint32_t>(1.5f * scale) - std::bit_cast<uint32_t>(scale)) >> 16;
  }

  // 32 block scales.
  static LEYDEN_INLINE void prepare(const uint8_t* scales, uint16_t* bases, uint16_t* masks) {
    const Shorts codes = load_u8_as_shorts(scales);
    const Shorts base = (codes << 4) + static_cast<uint16_t>((120 << 7) - kShift);
    store(reinterpret_cast<float*>(bases), (F)(codes < 8 ? Shorts{} : base));
    store(reinterpret_cast<float*>(masks), (F)(codes < 8 ? Shorts{} : look_up_shorts(shorts_of<mask>(), codes)));
  }

  static constexpr uint16_t byte_of(int index) { return column_of(0, index) / 2; }
  static constexpr uint16_t bit_of(int index) { return column_of(0, index) % 2 * 4; }

  static LEYDEN_INLINE void decode(const uint8_t* data, BlockFactors factors, Shorts* out) {
    LEYDEN_UNROLL for (int v = 0; v < kStepTiles; ++v) {
      const auto bytes = (Shorts)look_up(load_128(data + 16 * v), (U)shorts_of<byte_of>());
      const Shorts codes = look_up_shorts(shorts_of<code>(), bytes >> shorts_of<bit_of>());
      out[v] = add_saturating((Shorts)((U)codes & load_pair(factors.mask + 2 * v)), (Shorts)load_pair(factors.base + 2 * v));
    }
  }
};

// Calls body.operator()<Fmt>() and returns true, if the tiles take that format.
template <class Body>
LEYDEN_INLINE bool with_tile_format(Format format, const Body& body) {
  switch (format) {
    case Format::kBF16: return body.template operator()<TileBF16<3>>(), true;
    case Format::kScaledBF16: return body.template operator()<TileBF16<2>>(), true;
    case Format::kFP8: case Format::kFP8Rows: return body.template operator()<TileFP8>(), true;
    case Format::kNVFP4: return body.template operator()<TileNVFP4>(), true;
    default: return false;
  }
}
