// Filling a panel: kLanes rows at a time are decoded, and transposed so that they lie along the lanes.
#pragma once

#include "matmul/formats.h"
#include "matmul/panels.h"

// The rows that make up one vector of a panel, and their place in it.
template <class Fmt>
struct PanelRows {
  using W = typename Fmt::Dot::W;

  MappedRow<Fmt> rows[kLanes];
  W* units;
  int64_t turn_units, first_step, columns;

  LEYDEN_INLINE W& unit(int lane, int64_t step, int u = 0) const {
    return units[lane_at(lane) * turn_units + ((step - first_step) * Fmt::Dot::kUnits + u) * Panel<typename Fmt::Dot>::kVectors];
  }
};

template <class Fmt>
void fill_vector(const PanelRows<Fmt> rows, int64_t from, int64_t to) {
  using Dot = typename Fmt::Dot;
  for (int64_t step = from; step < to; ++step) {
    typename Dot::W decoded[kLanes][Dot::kUnits];
    for (int row = 0; row < kLanes; ++row) {
      rows.rows[row].fetch_ahead(step + 1, 63);  // so many rows are more streams than the hardware follows
      rows.rows[row].decode(step, decoded[row]);
    }
    for (int u = 0; u < Dot::kUnits; ++u)
      for (int i = 0; i < kVectorsIn<typename Dot::W>; ++i) {
        U v[kLanes];
        LEYDEN_UNROLL for (int row = 0; row < kLanes; ++row)
          v[row] = to_lanes<Dot>((U)load(reinterpret_cast<const U*>(&decoded[row][u]) + i));
        transpose(v);
        LEYDEN_UNROLL for (int lane = 0; lane < kLanes; ++lane)
          store(reinterpret_cast<float*>(&rows.unit(lane, step, u)) + i * kLanes, (F)from_lanes<Dot>(v[place_of<Dot>(lane)]));
      }
  }
}

// NVFP4 is transposed before it is decoded, while it is small. A vector of a row's nibbles is half a step.
template <class Fmt>
LEYDEN_INLINE void fill_nibbles(const PanelRows<Fmt>& rows, int64_t from, int64_t to) {
  for (int64_t half = 2 * from; half < std::min(2 * to, ceil_div(rows.columns, 8 * kLanes)); ++half) {
    U words[kLanes];
    LEYDEN_UNROLL for (int row = 0; row < kLanes; ++row) {
      words[row] = (U)load(rows.rows[row].data + half * sizeof(U));
      prefetch(rows.rows[row].data, half * sizeof(U) + 3 * 64);
    }
    transpose(words);
    auto* units = &rows.unit(half % 2 * kLanes / 2, half / 2);
    LEYDEN_UNROLL for (int word = 0; word < kLanes; ++word) {
      U* bytes = units[lane_at(word / 2) * rows.turn_units].bytes + word % 2 * 2;
      LEYDEN_UNROLL for (int nibble = 0; nibble < 2; ++nibble) bytes[nibble] = Fmt::bytes_of(words[word], nibble);
    }
  }
}

// A vector of a row's scales is four steps.
template <class Fmt>
LEYDEN_INLINE void fill_block_scales(const PanelRows<Fmt>& rows, int64_t from, int64_t to) {
  for (int64_t first = from; first < to; first += 4) {
    U words[kLanes];
    LEYDEN_UNROLL for (int row = 0; row < kLanes; ++row) words[row] = (U)load(rows.rows[row].scales + first * kLanes);
    transpose(words);
    LEYDEN_UNROLL for (int step = 0; step < 4; ++step) {
      if (first + step == to) break;
      LEYDEN_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        const U word = words[(step * kLanes + lane) / 4];
        const U moved = lane % 4 == 3 ? word >> 4 : word << (20 - lane % 4 * 8);  // its byte, to bit 20
        rows.unit(lane, first + step).scale = Fmt::scale_of(moved & 0xFF << 20);
      }
    }
  }
}

template <std::derived_from<NVFP4> Fmt>
void fill_vector(const PanelRows<Fmt> rows, int64_t from, int64_t to) {
  fill_nibbles(rows, from, to);
  fill_block_scales(rows, from, to);
}

// `last` has the band's last rows, if they cannot be read in place.
template <class Fmt>
void fill_panel(const Band& band, const Band& last, const Panel<typename Fmt::Dot>& panel) {
  constexpr int R = Panel<typename Fmt::Dot>::kVectors;
  const int64_t in_place = band.rows - last.rows;
  for (int64_t vector = 0; vector < ceil_div(band.rows, R * kLanes) * R; ++vector) {
    auto* units = panel.units + vector / R * kLanes * panel.turn_units() + vector % R;
    PanelRows<Fmt> rows{{}, units, panel.turn_units(), panel.from, band.columns};
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t row = std::min(vector * kLanes + lane, band.rows - 1);
      rows.rows[lane] = row < in_place ? MappedRow<Fmt>(band, row) : MappedRow<Fmt>(last, row - in_place);
      panel.factors[vector * kLanes + lane] = band.factor<Fmt>(row);
    }
    fill_vector(rows, panel.from, panel.to);
  }
}
