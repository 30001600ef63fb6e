// Panels of FP8 on cores that can add vectors while they multiply others. Winograd's inner product trades half of the
// multiplications for additions:
//
//   w0 * x0 + w1 * x1  =  (w0 + x1) * (w1 + x0)  -  w0 * w1  -  x0 * x1
//
// The last two terms are summed once for a row and once for a token. Sums wrap, so the integers stay those of dots.h.
#pragma once

#include "matmul/formats.h"
#include "matmul/panels.h"

template <class Dot>
constexpr bool kCanUseWinograd = std::is_same_v<Dot, FP8::Dot> && kLanes == 16;

struct WinogradDot : FP8::Dot {
  static constexpr int kUnits = 1;
  static constexpr Tiling kTiling = kWinogradTiling;
  struct W {
    U pair[2];
  };
  using X = W;

  // A larger input could overflow 16 bits when it is added to E4M3's largest number. A lane's run has few of those,
  // since the sizes of its inputs add up to less than 65,536.
  static constexpr int16_t kLargestInput = 32767 - 448 * 64;
  static LEYDEN_INLINE U are_large(U inputs) {
    using Shorts = int16_t __attribute__((vector_size(sizeof(U))));
    return (U)(((Shorts)inputs > kLargestInput) | ((Shorts)inputs < int16_t{-kLargestInput}));
  }

  // What a token notes about a run. They follow its runs' scales.
  struct Notes {
    uint32_t start[kLanes];           // minus the sum of x0 * x1
    uint32_t large_steps[2][kLanes];  // a bit for each step that has a larger input
  };
  static_assert(kRunSteps <= 64);

  static void take_notes(const uint8_t* units, int64_t steps, uint8_t* notes) {
    const X* x = reinterpret_cast<const X*>(units);
    const int64_t each = run_steps<WinogradDot>(steps);
    for (int64_t begin = 0; begin < steps; begin += each, notes += sizeof(Notes)) {
      U products = {}, large_steps[2] = {};
      for (int64_t step = 0; step < std::min(each, steps - begin); ++step) {
        const U* pair = x[begin + step].pair;
        products = dot_shorts(products, pair[0], pair[1]);
        const I has_large = (are_large(pair[0]) | are_large(pair[1])) != 0;
        large_steps[step / 32] |= (U)has_large & (1u << step % 32);
      }
      const U vectors[] = {-products, large_steps[0], large_steps[1]};
      std::memcpy(notes, vectors, sizeof(Notes));
    }
  }
};

// E4M3's two codes of NaN read as 480 and -480, which leave less room for an input.
inline bool has_nan_codes(const Band& band) {
  const int64_t bytes = band.rows * band.row_bytes;
  Octets top = {};
  int64_t at = 0;
  for (; at + int64_t{sizeof(U)} <= bytes; at += sizeof(U)) top = max_of((Octets)load(band.data + at) | 0x80, top);
  const bool in_the_tail = std::any_of(band.data + at, band.data + bytes, [](uint8_t code) { return (code | 0x80) == 0xFF; });
  return in_the_tail || top_lane((U)(top == 0xFF)) != 0;
}

// A format of FP8, decoded for WinogradDot.
template <class Fmt>
struct ForWinograd : Fmt {
  using Dot = WinogradDot;
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t* scales, Dot::W* w) { Fmt::decode(data, scales, w->pair); }
};

// Only kRows of a tile's vectors of rows are folded in this way, so that adders and multipliers are equally busy.
struct Winograd {
  using Dot = WinogradDot;
  static constexpr int kTokensTogether = 1, kRows = kWinogradVectors;

  template <int R, int T>
  static LEYDEN_INLINE void fold(const LaneRun<Dot>& run, U (&sums)[R][T]) {
    const Dot::Notes* notes[T];
    uint64_t any_large = 0;
    LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
      notes[t] = reinterpret_cast<const Dot::Notes*>(run.tokens[t].scales + run.count) + run.index;
      any_large |= large_steps(*notes[t], run.lane);
      LEYDEN_UNROLL for (int r = 0; r < kRows; ++r) sums[r][t] = U{} + notes[t]->start[run.lane];
    }
    U own_products[kRows] = {};
    run.for_units([&](const Dot::W* units, const OneLane<Dot>& x) __attribute__((always_inline)) {
      U w[R][2];
      for_tile<R, 2>([&](int r, int v) { w[r][v] = pinned(units[r].pair[v]); });
      LEYDEN_UNROLL for (int r = 0; r < kRows; ++r) own_products[r] = pinned(dot_shorts(own_products[r], w[r][0], w[r][1]));
      LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
        const U x0 = pinned(x(t, 0)), x1 = pinned(x(t, 1));
        LEYDEN_UNROLL for (int r = kRows; r < R; ++r) sums[r][t] = pinned(dot_shorts(sums[r][t], w[r][0], x0));
        LEYDEN_UNROLL for (int r = 0; r < kRows; ++r) sums[r][t] = pinned(add_crossed(sums[r][t], w[r], x0, x1));
        LEYDEN_UNROLL for (int r = kRows; r < R; ++r) sums[r][t] = pinned(dot_shorts(sums[r][t], w[r][1], x1));
      }
    });
    for_tile<kRows, T>([&](int r, int t) { sums[r][t] -= own_products[r]; });
    if (any_large == 0) return;
    LEYDEN_UNROLL for (int t = 0; t < T; ++t)
      for (uint64_t steps = large_steps(*notes[t], run.lane); steps; steps &= steps - 1) {
        const int step = std::countr_zero(steps);
        const OneLane<Dot> x = run.inputs(step);
        LEYDEN_UNROLL for (int r = 0; r < kRows; ++r)
          sums[r][t] += lost_by_overflow(run.weights[step * R + r].pair, x(t, 0), x(t, 1));
      }
  }

 private:
  static LEYDEN_INLINE uint64_t large_steps(const Dot::Notes& notes, int lane) {
    return notes.large_steps[0][lane] | uint64_t{notes.large_steps[1][lane]} << 32;
  }
  static LEYDEN_INLINE U add_crossed(U sums, const U* w, U x0, U x1) {
    using Halves = uint16_t __attribute__((vector_size(sizeof(U))));
    return dot_shorts(sums, (U)((Halves)w[0] + (Halves)x1), (U)((Halves)w[1] + (Halves)x0));
  }
  static LEYDEN_INLINE U lost_by_overflow(const U* w, U x0, U x1) {
    const U wanted = dot_shorts(dot_shorts(U{}, w[0], x0), w[1], x1);
    return dot_shorts(dot_shorts(wanted, w[0], w[1]), x0, x1) - add_crossed(U{}, w, x0, x1);
  }
};
