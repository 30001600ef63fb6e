// Inputs as the tiles take them. Each term of each token is a column of its own, so no token affects another.
#pragma once

#include "matmul/amx/formats.h"

// A token is multiplied by the power of two that brings its largest input near 1, and its results by the inverse.
struct ScaledToken {
  const float* x;
  float* y;
  float to_unit, from_unit;  // the second is NaN if an input is not finite

  ScaledToken(const float* x_, int64_t width, float* y_) : x(x_), y(y_) {
    I bits = {};  // as integers, sizes keep their order, and NaN is the largest
    for (int64_t i = 0; i < width; i += kLanes) bits = max_of((I)size_of(load(x + i, width - i)), bits);
    const float peak = std::bit_cast<float>(top_lane(bits) & 0x7F800000);
    const float power = std::clamp(peak, 0x1p-100f, 0x1p126f);
    to_unit = 1 / power;
    from_unit = power + peak * 0;
  }
};

// The tokens that share one pass over the weights: [32 columns of the matrix][tile][pair of columns][term of a token].
struct Pass {
  std::span<const ScaledToken> tokens;
  int tiles, width;  // so many tiles side by side, each of so many terms
  uint8_t* x;

  int64_t row_bytes() const { return 4 * width; }
  int64_t tile_bytes() const { return kTileRows * row_bytes(); }
};

template <class Fmt>
LEYDEN_INLINE F lifted(F unit) { return unit * std::bit_cast<float>((127 + Fmt::kLift) << 23); }

// As encode_tile, for so few terms that most of its lanes would be idle. Only for a format without blocks.
template <class Fmt>
void encode_narrow_tile(const Pass& pass, int64_t columns) {
  auto* out = reinterpret_cast<uint32_t*>(pass.x);
  std::fill_n(out, round_up(columns, kStepColumns) / 2 * pass.width, 0);
  for (const ScaledToken& token : pass.tokens) {
    for_steps<kStepColumns>(token.x, columns, 0, ceil_div(columns, kStepColumns), [&](const float* x, int64_t step) {
      uint32_t terms[Fmt::kTerms][kStepColumns];
      LEYDEN_UNROLL for (int at = 0; at < kStepColumns; at += kLanes) {
        F left = lifted<Fmt>(load(x + at) * token.to_unit);
        LEYDEN_UNROLL for (auto& term : terms) {
          store(reinterpret_cast<float*>(term + at), to_bf16(left));
          left -= to_bf16(left);
        }
      }
      uint32_t* row = out + step * kStepColumns / 2 * pass.width;
      for (int v = 0; v < kStepTiles; ++v)
        LEYDEN_UNROLL for (int pair = 0; pair < kTileRows; ++pair, row += pass.width)
          LEYDEN_UNROLL for (int t = 0; t < Fmt::kTerms; ++t)
            row[t] = terms[t][Fmt::column_of(v, 2 * pair)] >> 16 | terms[t][Fmt::column_of(v, 2 * pair + 1)];
    });
    out += Fmt::kTerms;
  }
}

// Fills one of a pass's tiles, for every column. It may write a vector past the end of a narrow one.
template <class Fmt>
void encode_tile(const Pass& pass, int tile, int64_t columns) {
  if constexpr (Fmt::kScales == 0)
    if (pass.width <= kLanes / 4) return encode_narrow_tile<Fmt>(pass, columns);
  const float* x[kLanes];
  F to_unit = {};
  I term = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const int64_t index = tile * kLanes + lane;
    const ScaledToken& token = pass.tokens[std::min(index / Fmt::kTerms, std::ssize(pass.tokens) - 1)];
    x[lane] = token.x;
    to_unit[lane] = token.to_unit;
    term[lane] = index % Fmt::kTerms;
  }
  for (int64_t step = 0; step < ceil_div(columns, kStepColumns); ++step) {
    U rounded[kStepColumns];
    for (int first = 0; first < kStepColumns; first += 16) {
      const int64_t at = std::min(columns, step * kStepColumns + first);
      U raw[kLanes];
      LEYDEN_UNROLL for (int lane = 0; lane < kLanes; ++lane) raw[lane] = (U)load_some(x[lane] + at, columns - at);
      transpose(raw);
      F block[16];
      LEYDEN_UNROLL for (int c = 0; c < 16; ++c) {
        block[c] = lifted<Fmt>((F)raw[c] * to_unit);
        LEYDEN_UNROLL for (int earlier = 0; earlier + 1 < Fmt::kTerms; ++earlier)
          block[c] = term > earlier ? block[c] - to_bf16(block[c]) : block[c];
      }
      Fmt::round(block);
      LEYDEN_UNROLL for (int c = 0; c < 16; ++c) rounded[first + c] = (U)block[c];
    }
    for (int v = 0; v < kStepTiles; ++v) {
      // The rows of a lone, narrow tile overlap, and each overwrites the spare end of the one before.
      auto* rows = reinterpret_cast<float*>(pass.x + ((step * kStepTiles + v) * pass.tiles + tile) * pass.tile_bytes());
      LEYDEN_UNROLL for (int pair = 0; pair < kTileRows; ++pair) {
        const U even = rounded[Fmt::column_of(v, 2 * pair)], odd = rounded[Fmt::column_of(v, 2 * pair + 1)];
        store(rows + pair * pass.width, (F)(even >> 16 | odd));
      }
    }
  }
}
