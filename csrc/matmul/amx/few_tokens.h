// NVFP4 for a few tokens, where decoding to BF16 would cost more than the products: the tiles' bits, without tiles.
//
// A lane sums one block in integers, which is exact, as that block's sum in a tile is. What rounds is the same too:
// two neighbouring blocks are added, and those sums are added to the total in order.
#pragma once

#include "matmul/amx/strips.h"

constexpr int kUnitColumns = 16 * kLanes, kUnitBytes = kUnitColumns / 2;

// A token's inputs for kLanes blocks. The sizes are the unsigned operand of the dot products, so the weights take the signs.
struct SignedUnit {
  U sizes[4];  // byte b of vector v is the block's column (v / 2) * 8 + 2 * b + v % 2, as the nibbles fall
  U signs[2];  // at the places of the weights' sign bits
  F start;     // adding an integer to its bits adds that many of the block's steps, times kUnitLift
};

// A block's scale is read as its value divided by 2^120, and a weight as twice its value.
constexpr float kUnitLift = 0x1p100f, kUnitDrop = 0x1p19f;

inline void encode_units(const ScaledToken& token, int64_t width, SignedUnit* out) {
  for_steps<kUnitColumns>(token.x, width, 0, ceil_div(width, kUnitColumns), [&](const float* columns, int64_t step) {
    F block[16];
    load_columns<16>(columns, block);
    LEYDEN_UNROLL for (F& v : block) v *= token.to_unit;
    const F rounder = TileNVFP4::step_of(block) * kRounder;
    SignedUnit unit = {};
    LEYDEN_UNROLL for (int c = 0; c < 16; ++c) {
      unit.sizes[c / 8 * 2 + c % 2] |= ((U)(size_of(block[c]) + rounder) & 0xFF) << c % 8 / 2 * 8;
      unit.signs[c / 8] |= (U)block[c] >> 31 << (c % 8 * 4 + 3);
    }
    unit.start = rounder * kUnitLift;
    out[step] = unit;
  });
}

// blocks[r] has the sums of row r's blocks along its lanes, and `total` has the rows along its own.
LEYDEN_INLINE F add_blocks(const U (&blocks)[kTileRows], F total) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  U pairs[2][4];  // [which pair in each group of lanes][four rows]
  LEYDEN_UNROLL for (int four = 0; four < 4; ++four) {
    U two[2];
    LEYDEN_UNROLL for (int half = 0; half < 2; ++half) {
      const U a = blocks[4 * four + 2 * half], b = blocks[4 * four + 2 * half + 1];
      two[half] = (U)((F)mix<0, 2, 4, 6>(a, b, lanes) + (F)mix<1, 3, 5, 7>(a, b, lanes));
    }
    pairs[0][four] = mix<0, 2, 4, 6>(two[0], two[1], lanes);
    pairs[1][four] = mix<1, 3, 5, 7>(two[0], two[1], lanes);
  }
  LEYDEN_UNROLL for (auto& v : pairs) {
    const U ab_even = mix_groups<0, 2, 4, 6>(v[0], v[1], lanes), ab_odd = mix_groups<1, 3, 5, 7>(v[0], v[1], lanes);
    const U cd_even = mix_groups<0, 2, 4, 6>(v[2], v[3], lanes), cd_odd = mix_groups<1, 3, 5, 7>(v[2], v[3], lanes);
    v[0] = mix_groups<0, 2, 4, 6>(ab_even, cd_even, lanes);
    v[1] = mix_groups<0, 2, 4, 6>(ab_odd, cd_odd, lanes);
    v[2] = mix_groups<1, 3, 5, 7>(ab_even, cd_even, lanes);
    v[3] = mix_groups<1, 3, 5, 7>(ab_odd, cd_odd, lanes);
  }
  LEYDEN_UNROLL for (int group = 0; group < 4; ++group) total = total + (F)pairs[0][group] + (F)pairs[1][group];
  return total;
}

// One step of one row, for one token.
LEYDEN_INLINE U sum_blocks(const U (&halves)[2], F scale, const SignedUnit& x) {
  U sum = (U)x.start;
  LEYDEN_UNROLL for (int half = 0; half < 2; ++half) {
    const U codes = halves[half] ^ x.signs[half];
    sum = dot_bytes(sum, x.sizes[2 * half], look_up_signed_e2m1(codes));
    sum = dot_bytes(sum, x.sizes[2 * half + 1], look_up_signed_e2m1(codes >> 4));
  }
  return (U)(((F)sum - x.start) * scale);
}

// `units` is [token][step].
template <int T>
void stream_strips(const Matrix& m, int64_t first, int64_t end, const ScaledToken* tokens, const SignedUnit* units) {
  for (int64_t row = first; row < end; row += kTileRows) {
    const Strip strip(m, row, kUnitColumns);
    const int64_t row_bytes = strip.row_bytes, row_scales = strip.row_scales, steps = strip.steps;
    F totals[T] = {};
    // The next strip is fetched in the order in which it lies, which memory likes better than that in which it is used.
    const uint8_t *ahead = strip.data + kTileRows * row_bytes, *scales_ahead = strip.scales + kTileRows * row_scales;
    const int64_t each = ceil_div(row_bytes, steps);
    for (int64_t step = 0; step < steps; ++step, scales_ahead += kTileRows * kLanes) {
      U blocks[T][kTileRows];
      const uint8_t *data = strip.data + step * kUnitBytes, *scales = strip.scales + step * kLanes;
      SignedUnit x[T];
      LEYDEN_UNROLL for (int t = 0; t < T; ++t) x[t] = units[t * steps + step];
      LEYDEN_UNROLL for (int r = 0; r < kTileRows; ++r) {
        LEYDEN_UNROLL for (int at = 0; at < kUnitBytes; at += 64) {
          prefetch<kSecondLevel>(ahead, at);
          prefetch(data, kUnitBytes + at);
        }
        if (r * kLanes % 64 == 0) prefetch<kSecondLevel>(scales_ahead, r * kLanes);
        U halves[2];
        load_dealt(data, halves[0], halves[1]);
        const F scale = (F)(load_block_scales(scales) << 20);
        LEYDEN_UNROLL for (int t = 0; t < T; ++t) blocks[t][r] = sum_blocks(halves, scale, x[t]);
        ahead += each;
        data += row_bytes;
        scales += row_scales;
        asm("" : "+r"(ahead), "+r"(data), "+r"(scales));  // as in multiply_strip
      }
      LEYDEN_UNROLL for (int t = 0; t < T; ++t) totals[t] = add_blocks(blocks[t], totals[t]);
    }
    LEYDEN_UNROLL for (int t = 0; t < T; ++t) store(tokens[t].y + row, end - row, totals[t] * kUnitDrop * m.scale * tokens[t].from_unit);
  }
}
