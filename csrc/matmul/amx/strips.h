// The kernel on tiles. A strip of kTileRows rows is decoded step by step, a little ahead of its products.
//
// An output is the sum over its row's tiles in order, for each term; then over the terms, the smallest first.
#pragma once

#include "matmul/amx/inputs.h"
#include "matmul/band.h"

constexpr int kStepsAhead = 1, kStagedSteps = 2;  // a tile cannot be loaded from stores that are still under way

// kTileRows rows, which can be read in whole steps. Those at the end of a matrix are a padded copy.
struct Strip {
  const uint8_t *data, *scales;
  int64_t row_bytes, row_scales, steps;
  int64_t scale_reach;  // how many scales may be read: a multiple of 32

  Strip(const Matrix& m, int64_t first, int step_columns) : row_bytes(m.row_bytes()), steps(ceil_div(m.columns, step_columns)) {
    static thread_local Scratch memory;
    row_scales = m.format == Format::kNVFP4 ? m.row_scales() : 0;
    data = m.data + first * row_bytes;
    scales = m.block_scales + first * row_scales;
    const int64_t rows_left = m.rows - first, columns_read = (kTileRows - 1) * m.columns + steps * step_columns;
    const int64_t data_reach = columns_read * row_bytes / m.columns;
    scale_reach = round_up(columns_read * row_scales / m.columns, 32);
    if (data_reach <= rows_left * row_bytes && scale_reach <= rows_left * row_scales) return;

    uint8_t* copy = memory.get<uint8_t>(data_reach + scale_reach);
    std::fill(std::copy_n(data, std::min(data_reach, rows_left * row_bytes), copy), copy + data_reach + scale_reach, 0);
    std::copy_n(scales, std::min(scale_reach, rows_left * row_scales), copy + data_reach);
    data = copy;
    scales = copy + data_reach;
  }
};

template <class Fmt>
BlockFactors block_factors(const Strip& strip) {
  if constexpr (Fmt::kScales > 0) {
    static thread_local Scratch memory;
    uint16_t *bases = memory.get<uint16_t>(2 * strip.scale_reach), *masks = bases + strip.scale_reach;
    for (int64_t at = 0; at < strip.scale_reach; at += 32) {
      prefetch<kSecondLevel>(strip.scales, kTileRows * strip.row_scales + at);
      Fmt::prepare(strip.scales + at, bases + at, masks + at);
    }
    return {bases, masks};
  }
  return {};
}

template <class Body, int... Index>
LEYDEN_INLINE void for_each_of(const Body& body, std::integer_sequence<int, Index...>) {
  (body.template operator()<Index>(), ...);
}

// Calls body.operator()<I>() for each I below Count. A tile's number is part of its instructions.
template <int Count, class Body>
LEYDEN_INLINE void for_constants(const Body& body) { for_each_of(body, std::make_integer_sequence<int, Count>()); }

using StripSums = U[kMostSumTiles][kTileRows];

// `upcoming` moves on by `each` bytes for every row of every step, and what it points to is fetched.
template <class Fmt, int Tiles>
__attribute__((noinline)) void multiply_strip(const Strip& strip, BlockFactors all_factors, const Pass& pass,
                                              const uint8_t*& upcoming, int64_t each, StripSums& sums) {
  constexpr int kRowsATurn = kTileRows / kStepTiles;
  Shorts staged[kStagedSteps][kStepTiles][kTileRows];
  const int64_t x_row_bytes = pass.row_bytes(), row_bytes = strip.row_bytes, row_scales = strip.row_scales, steps = strip.steps;
  const uint8_t *x = pass.x, *ahead = upcoming;

  const auto run_step = [&]<bool Multiplying, bool Decoding>(int64_t step) __attribute__((always_inline)) {
    const uint8_t* data = strip.data + step * Fmt::kBytes;
    int64_t scale = step * Fmt::kScales;
    auto &decoded = staged[step % kStagedSteps], &ready = staged[(step + kStagedSteps - kStepsAhead) % kStagedSteps];
    // Row by row between the products, so that the vector units and the tiles' unit work side by side.
    for_constants<kTileRows>([&]<int Row>() __attribute__((always_inline)) {
      constexpr int kTurn = Row / kRowsATurn, kTile = Row % kRowsATurn;
      if constexpr (Multiplying && kTile < Tiles) {
        constexpr int kWeights = kFirstWeightTile + kTurn % 2, kInputs = kFirstInputTile + (kTurn * Tiles + kTile) % 2;
        if constexpr (kTile == 0) load_tile<kWeights>(ready[kTurn], kTileRowBytes);
        if constexpr (Tiles == 1) load_tile<kInputs>(x, x_row_bytes);
        else stream_tile<kInputs>(x, x_row_bytes);
        multiply_tiles<kTile, kWeights, kInputs>();
        x += kTileRows * x_row_bytes;
      }
      if constexpr (Decoding) {
        LEYDEN_UNROLL for (int at = 0; at < Fmt::kBytes; at += 64) {
          prefetch(data, Fmt::kBytes + at);
          prefetch<kSecondLevel>(ahead, at);
        }
        Shorts vectors[kStepTiles];
        Fmt::decode(data, {all_factors.base + scale, all_factors.mask + scale}, vectors);
        LEYDEN_UNROLL for (int v = 0; v < kStepTiles; ++v) decoded[v][Row] = vectors[v];
        ahead += each;
        data += row_bytes;
        scale += row_scales;
        asm("" : "+r"(ahead), "+r"(data), "+r"(scale));  // or the compiler keeps a pointer for each row, in memory
      }
    });
  };

  for_constants<Tiles>([]<int Tile>() { zero_tile<Tile>(); });
  for (int64_t step = 0; step < steps + kStepsAhead; ++step) {
    if (step >= kStepsAhead && step < steps) run_step.template operator()<true, true>(step);
    else if (step >= kStepsAhead) run_step.template operator()<true, false>(step);
    else if (step < steps) run_step.template operator()<false, true>(step);
  }
  for_constants<Tiles>([&]<int Tile>() { store_tile<Tile>(sums[Tile], kTileRowBytes); });
  upcoming = ahead;
}

template <class Fmt>
void put_strip(const Pass& pass, StripSums& sums, F factors, int64_t first_row, int64_t rows) {
  for (int tile = 0; tile < pass.tiles; ++tile) transpose(sums[tile]);
  int64_t end = 0;
  for (const ScaledToken& token : pass.tokens) {
    F total = {};
    end += Fmt::kTerms;
    for (int64_t term = end - 1; term >= end - Fmt::kTerms; --term) total += (F)sums[term / kLanes][term % kLanes];
    store(token.y + first_row, rows, total * factors * token.from_unit);
  }
}

// Rows [first, end) times the tokens of some passes, whose tiles are all equally wide.
template <class Fmt>
void multiply_strips(const Matrix& m, int64_t first, int64_t end, std::span<const Pass> passes) {
  const TileShapes shapes(passes[0].row_bytes());
  StripSums sums = {};
  for (int64_t row = first; row < end; row += kTileRows) {
    const Strip strip(m, row, kStepColumns);
    const BlockFactors blocks = block_factors<Fmt>(strip);
    const int64_t rows = std::min<int64_t>(kTileRows, end - row), each = ceil_div(Fmt::kBytes, std::ssize(passes));
    const uint8_t* upcoming = m.data + (row + rows) * m.row_bytes();
    F factors = {};
    for (int r = 0; r < rows; ++r) factors[r] = m.scale * Fmt::factor(m.block_scales + (row + r) * m.row_scales());
    for (const Pass& pass : passes) {
      for (const ScaledToken& token : pass.tokens) __builtin_prefetch(token.y + row, 1);
      with_constant<kMostSumTiles>(pass.tiles, [&]<int Tiles>() { multiply_strip<Fmt, Tiles>(strip, blocks, pass, upcoming, each, sums); });
      put_strip<Fmt>(pass, sums, factors, row, rows);
    }
  }
}
