// What one task multiplies: a band of a matrix's rows, and some tokens.
#pragma once

#include "tiers/vector.h"

// Rows of weights and where their results go. A row's last step may run on into the bytes after it;
// those meet inputs of zero.
struct Band {
  const uint8_t *data, *scales;
  int64_t row_bytes, row_scales;
  int64_t first, rows, columns, steps;
  float scale;

  template <class Fmt>
  LEYDEN_INLINE float factor(int64_t row) const { return scale * Fmt::factor(scales + row * row_scales); }
};

struct Token {
  const uint8_t* x;     // units of the format's Dot::X, as they are or by lane (panels.h)
  const float* scales;  // one for each run
  float* y;

  LEYDEN_INLINE void put(int64_t row, bool first_slab, float part) const { y[row] = first_slab ? part : y[row] + part; }
};

constexpr int kFirstLevel = 3, kSecondLevel = 1;

template <int Level = kFirstLevel>
LEYDEN_INLINE void prefetch(const void* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, Level);
}

// One row in the publisher's layout.
template <class Fmt>
struct MappedRow {
  const uint8_t *data, *scales;

  MappedRow() = default;
  LEYDEN_INLINE MappedRow(const Band& band, int64_t row)
      : data(band.data + row * band.row_bytes), scales(band.scales + row * band.row_scales) {}
  LEYDEN_INLINE void fetch_ahead(int64_t step, int64_t ahead) const {
    LEYDEN_UNROLL for (int at = 0; at < Fmt::kBytes; at += 64) prefetch(data, step * Fmt::kBytes + at + ahead);
  }
  LEYDEN_INLINE void decode(int64_t step, typename Fmt::Dot::W* w) const {
    Fmt::decode(data + step * Fmt::kBytes, scales + step * Fmt::kScales, w);
  }
};
