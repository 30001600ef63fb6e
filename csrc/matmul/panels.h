// The kernel for many tokens. A band is decoded once into a panel, with rows along the lanes.
//
// It gives the very bits of the kernels in streams.h. What those do in all lanes at once, it does for one lane after
// another: the same fold over that lane's columns, and then the same tree of additions as in sum_lanes.
#pragma once

#include "matmul/band.h"
#include "matmul/dots.h"

constexpr int kLaneBits = std::countr_zero(unsigned{kLanes});

// The lanes in an order in which sum_lanes adds neighbours first. It is its own inverse.
constexpr int lane_at(int turn) {
  int reversed = 0;
  for (int bit = 0; bit < kLaneBits; ++bit) reversed |= (turn >> bit & 1) << (kLaneBits - 1 - bit);
  return kSumsNeighboursFirst ? turn : reversed;
}

// A slab of a token's inputs, from [vector][lane] to [turn][vector], so that a tile reads them in order.
template <class Dot>
void order_by_lane(const uint8_t* from, int64_t vectors, uint8_t* to) {
  for (int64_t first = 0; first < vectors; first += kLanes) {
    U v[kLanes];
    LEYDEN_UNROLL for (int i = 0; i < kLanes; ++i)
      v[i] = to_lanes<Dot>((U)load(from + std::min(first + i, vectors - 1) * sizeof(U)));
    transpose(v);
    LEYDEN_UNROLL for (int turn = 0; turn < kLanes; ++turn)
      store(reinterpret_cast<float*>(to) + turn * vectors + first, vectors - first, (F)v[place_of<Dot>(lane_at(turn))]);
  }
}

// And back.
template <class Dot>
void order_by_vector(const uint8_t* from, int64_t vectors, uint8_t* to) {
  for (int64_t first = 0; first < vectors; first += kLanes) {
    U v[kLanes];
    LEYDEN_UNROLL for (int turn = 0; turn < kLanes; ++turn)
      v[place_of<Dot>(lane_at(turn))] = (U)load(reinterpret_cast<const float*>(from) + turn * vectors + first, vectors - first);
    transpose(v);
    LEYDEN_UNROLL for (int i = 0; i < kLanes; ++i)
      if (first + i < vectors) store(reinterpret_cast<float*>(to) + (first + i) * kLanes, (F)from_lanes<Dot>(v[i]));
  }
}

// One of those two, for each slab of a token's inputs.
template <class Dot>
void order_slabs(auto order, const uint8_t* from, int64_t steps, uint8_t* to) {
  constexpr int64_t kStepVectors = Dot::kUnits * kVectorsIn<typename Dot::X>;
  const int64_t slab = slab_steps<Dot>(steps);
  for (int64_t step = 0; step < steps; step += slab) {
    const int64_t at = step * kStepVectors * sizeof(U);
    order(from + at, std::min(slab, steps - step) * kStepVectors, to + at);
  }
}

// Fetches a range of memory a little at a time, between folds.
struct Prefetcher {
  const void* base;
  int64_t at, end, each;

  LEYDEN_INLINE void advance() {
    for (const int64_t stop = std::min(end, at + each); at < stop; at += 64) prefetch(base, at);
  }
};

// One slab of a band, decoded.
template <class Dot>
struct Panel {
  static constexpr int kVectors = Dot::kTiling.vectors, kTileRows = kVectors * kLanes;

  typename Dot::W* units;  // [tile][turn][unit][vector of rows]
  float* factors;          // of each row
  Prefetcher next[2];      // the data and the scales of the band that most likely follows
  int64_t from, to;        // its steps
  int64_t run;             // steps in each
  int64_t first_run, runs;  // among all those of a row
  int64_t lane_steps[kLanes];  // in each turn. A lane that has only padding in the row's last step leaves that out

  int64_t turn_units() const { return (to - from) * Dot::kUnits * kVectors; }
};

// What a tile multiplies at a time: one lane's columns of one run.
template <class Dot>
struct LaneRun {
  static constexpr int64_t kUnitBytes = kVectorsIn<typename Dot::X> * sizeof(uint32_t);  // of a token's inputs

  const typename Dot::W* weights;  // [unit][vector of rows]
  const Token* tokens;
  const uint8_t* const* x;  // of each token
  int64_t first_byte, steps;
  int lane;
  int64_t index, count;  // among the row's runs

  LEYDEN_INLINE OneLane<Dot> inputs(int64_t unit) const { return {x, first_byte + unit * kUnitBytes}; }

  // Calls body(weights, inputs) for each unit.
  LEYDEN_INLINE void for_units(const auto& body) const {
    int64_t at = first_byte;
    for (int64_t step = 0; step < steps; ++step, at += Dot::kUnits * kUnitBytes) {
      asm("" : "+r"(at));  // one index for all tokens: the compiler would rather move a pointer for each
      LEYDEN_UNROLL for (int u = 0; u < Dot::kUnits; ++u)
        body(weights + (step * Dot::kUnits + u) * Panel<Dot>::kVectors, OneLane<Dot>{x, at + u * kUnitBytes});
    }
  }
};

// How a tile folds that into its sums: as its arithmetic does, or else as in paired.h or winograd.h.
template <class Dot>
struct Plain {
  static constexpr int kTokensTogether = 1;
  static LEYDEN_INLINE void fold(const LaneRun<Dot>& run, auto& sums) {
    run.for_units([&](const auto* w, const auto& x) __attribute__((always_inline)) { Dot::add(w, x, sums); });
  }
};

// Inlined into the loops around it, this is several per cent slower.
template <class Dot, class Fold, int T>
__attribute__((noinline)) void multiply_tile(const Band& band, Panel<Dot>& panel, int64_t tile, const Token* tokens) {
  constexpr int R = Panel<Dot>::kVectors, kFolded = round_up(T, Fold::kTokensTogether);
  const typename Dot::W* weights = panel.units + tile * kLanes * panel.turn_units();
  const uint8_t* x[kFolded];
  LEYDEN_UNROLL for (int t = 0; t < kFolded; ++t) x[t] = tokens[std::min(t, T - 1)].x;

  F partial[kLaneBits + 1][R][T];  // at each level of the tree, the sum that waits for its partner
  for (int turn = 0; turn < kLanes; ++turn, weights += panel.turn_units()) {
    for (auto& next : panel.next) next.advance();
    // A store that misses the cache would hold up those of the next tile.
    for (int t = turn; t < T; t += kLanes)
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) prefetch(tokens[t].y + band.first, (tile * R + r) * sizeof(F));
    const int64_t first_step = kLanes * panel.from + turn * (panel.to - panel.from), steps = panel.lane_steps[turn];

    F totals[R][T];
    auto& between_runs = partial[kLaneBits];
    for (int64_t begin = 0, run = panel.first_run;; begin += panel.run, ++run) {
      const int64_t end = std::min(steps, begin + panel.run);
      typename Dot::Sums sums[R][kFolded] = {};
      const int64_t first_byte = (first_step + begin) * Dot::kUnits * LaneRun<Dot>::kUnitBytes;
      Fold::fold({weights + begin * Dot::kUnits * R, tokens, x, first_byte, end - begin, lane_at(turn), run, panel.runs}, sums);
      if (begin == 0)
        for_tile<R, T>([&](int r, int t) { totals[r][t] = Dot::close(sums[r][t], tokens[t].scales + run, F{}); });
      else
        for_tile<R, T>([&](int r, int t) { totals[r][t] = Dot::close(sums[r][t], tokens[t].scales + run, between_runs[r][t]); });
      if (end == steps) break;
      for_tile<R, T>([&](int r, int t) { between_runs[r][t] = totals[r][t]; });
    }
    int level = 0;
    for (; turn >> level & 1; ++level) for_tile<R, T>([&](int r, int t) { totals[r][t] = partial[level][r][t] + totals[r][t]; });
    for_tile<R, T>([&](int r, int t) { partial[level][r][t] = totals[r][t]; });
  }

  for (int t = 0; t < T; ++t)
    for (int64_t r = 0, row = tile * R * kLanes; r < R && row < band.rows; ++r, row += kLanes) {
      float* y = tokens[t].y + band.first + row;
      const F part = partial[kLaneBits][r][t] * load(panel.factors + row);
      store(y, band.rows - row, panel.from == 0 ? part : load(y, band.rows - row) + part);
    }
}

inline thread_local Scratch panel_memory, factor_memory;

template <class Dot>
using FillPanel = void (*)(const Band&, const Band&, const Panel<Dot>&);

// For more tokens than a tile has, with their inputs by lane.
template <class Dot, class Fold = Plain<Dot>>
void multiply_panels(const Band& band, const Band& last, FillPanel<Dot> fill, const Token* tokens, int64_t count) {
  constexpr int kTokens = Dot::kTiling.tokens;
  const int64_t slab = slab_steps<Dot>(band.steps), tiles = ceil_div(band.rows, Panel<Dot>::kTileRows);
  const int64_t groups = ceil_div(count, kTokens), folds = ceil_div(band.steps, slab) * groups * tiles * kLanes;
  const int64_t bytes = band.rows * band.row_bytes, scales = band.rows * band.row_scales;
  Panel<Dot> panel;
  panel.units = panel_memory.get<typename Dot::W>(tiles * Panel<Dot>::kTileRows * slab * Dot::kUnits);
  panel.factors = factor_memory.get<float>(tiles * Panel<Dot>::kTileRows);
  panel.next[0] = {band.data, bytes, 2 * bytes, ceil_div(bytes, folds)};
  panel.next[1] = {band.scales, scales, 2 * scales, ceil_div(scales, folds)};
  panel.run = run_steps<Dot>(band.steps);
  panel.runs = ceil_div(band.steps, panel.run);
  for (panel.from = 0; panel.from < band.steps; panel.from += slab) {
    panel.to = std::min(band.steps, panel.from + slab);
    panel.first_run = panel.from / panel.run;
    for (int turn = 0; turn < kLanes; ++turn) {
      const bool only_padding = (panel.to - 1) * Dot::kColumns + Dot::first_column(lane_at(turn)) >= band.columns;
      panel.lane_steps[turn] = panel.to - panel.from - only_padding;
    }
    fill(band, last, panel);
    if constexpr (Fold::kTokensTogether > 1)
      for (auto& unit : std::span(panel.units, tiles * kLanes * panel.turn_units())) Fold::rearrange(unit);
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = count * group / groups, end = count * (group + 1) / groups;
      for (int64_t tile = 0; tile < tiles; ++tile)
        with_constant<kTokens, (kTokens + 1) / 2>(end - first, [&]<int T>() {
          multiply_tile<Dot, Fold, T>(band, panel, tile, tokens + first);
        });
    }
  }
}
