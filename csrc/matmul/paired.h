// Panels for Arm's i8mm, whose `dot_pairs` multiplies two tokens by two rows over 8 columns. The integers and every
// rounding stay those of dots.h and blocks.h; only the lane in which a sum lies differs, until its run ends:
//
//   sums[r][t + half], for an even t  =  [token t: row 2 * half, row 2 * half + 1;  token t + 1: the same two rows]
#pragma once

#include "matmul/blocks.h"
#include "matmul/panels.h"

struct InPairs {
  static constexpr int kTokensTogether = 2;

  // Two vectors with 4 columns of four rows become two with 8 columns of two rows.
  static LEYDEN_INLINE void pair_rows(U* two) {
    const U low = __builtin_shufflevector(two[0], two[1], 0, 4, 1, 5);
    two[1] = __builtin_shufflevector(two[0], two[1], 2, 6, 3, 7);
    two[0] = low;
  }

  // Vectors v and v + 1 of two tokens.
  static LEYDEN_INLINE U pair_tokens(const auto& x, int t, int v) {
    return (U)vcombine_u8(vld1_u8(x.address(t, v)), vld1_u8(x.address(t + 1, v)));
  }

  // A value of each token, or of each row, in the lanes of their sums.
  static LEYDEN_INLINE U of_tokens(const auto& x, int t, int v) { return __builtin_shufflevector(x(t, v), x(t + 1, v), 0, 1, 4, 5); }
  static LEYDEN_INLINE F of_rows(const void* values, int half) {
    uint64_t two;
    std::memcpy(&two, static_cast<const uint64_t*>(values) + half, sizeof two);
    return (F)vdupq_n_u64(two);
  }

  template <class Fold, int R, int T>
  static LEYDEN_INLINE void fold_and_part_tokens(const auto& run, F (&sums)[R][T]) {
    run.for_units([&](const auto* w, const auto& x) __attribute__((always_inline)) { Fold::add(w, x, sums); });
    LEYDEN_UNROLL for (auto& row : sums)
      LEYDEN_UNROLL for (int t = 0; t < T; t += 2) {
        const F first = __builtin_shufflevector(row[t], row[t + 1], 0, 1, 4, 5);
        row[t + 1] = __builtin_shufflevector(row[t], row[t + 1], 2, 3, 6, 7);
        row[t] = first;
      }
  }
};

// Floats and 16-bit integers have no such instruction.
template <class Dot>
struct Paired : Plain<Dot> {};

template <>
struct Paired<ByteDot<false>> : InPairs {
  using Dot = ByteDot<false>;

  static LEYDEN_INLINE void fold(const LaneRun<Dot>& run, auto& sums) { fold_and_part_tokens<Paired>(run, sums); }

  // Both operands are signed, so the weights need no 12, and the sums no offset.
  static LEYDEN_INLINE void rearrange(Dot::W& w) {
    LEYDEN_UNROLL for (U& bytes : w.bytes) bytes = (U)((Octets)bytes - 12);
    LEYDEN_UNROLL for (int v = 0; v < 4; v += 2) pair_rows(w.bytes + v);
  }

  template <int R, int T>
  static LEYDEN_INLINE void add(const Dot::W* w, const auto& x, F (&sums)[R][T]) {
    LEYDEN_UNROLL for (int t = 0; t < T; t += 2) {
      const U first = pair_tokens(x, t, 0), second = pair_tokens(x, t, 2);
      const F input_scale = (F)of_tokens(x, t, Dot::kScale);
      LEYDEN_UNROLL for (int r = 0; r < R; ++r)
        LEYDEN_UNROLL for (int half = 0; half < 2; ++half) {
          const U dots = dot_pairs(dot_pairs(U{}, first, w[r].bytes[half]), second, w[r].bytes[2 + half]);
          const F block = to_float((I)dots) * of_rows(&w[r].scale, half);
          sums[r][t + half] = pinned(mul_add(block, input_scale, sums[r][t + half]));
        }
    }
  }
};

template <int Bits, int Zero, Scales Kind>
struct Paired<BlockDot<Bits, Zero, Kind>> : InPairs {
  using Dot = BlockDot<Bits, Zero, Kind>;
  using W = typename Dot::W;
  static constexpr int kScaleVectors = sizeof(W::scales) / sizeof(F);

  static LEYDEN_INLINE void fold(const LaneRun<Dot>& run, auto& sums) { fold_and_part_tokens<Paired>(run, sums); }

  static LEYDEN_INLINE void rearrange(W& w) {
    LEYDEN_UNROLL for (U& codes : w.codes) codes = (U)((Octets)codes - static_cast<uint8_t>(Zero));
    LEYDEN_UNROLL for (int v = 0; v < 8; v += 2) pair_rows(w.codes + v);
  }

  template <int R, int T>
  static LEYDEN_INLINE void add(const W* w, const auto& x, F (&sums)[R][T]) {
    LEYDEN_UNROLL for (int t = 0; t < T; t += 2) {
      U inputs[4];
      LEYDEN_UNROLL for (int v = 0; v < 8; v += 2) inputs[v / 2] = pair_tokens(x, t, v);
      const F scale = (F)of_tokens(x, t, Dot::kScale);
      const U sum = of_tokens(x, t, Dot::kSum), first_sum = of_tokens(x, t, Dot::kFirstSum);
      LEYDEN_UNROLL for (int r = 0; r < R; ++r)
        LEYDEN_UNROLL for (int half = 0; half < 2; ++half) {
          W two_rows;
          LEYDEN_UNROLL for (int s = 0; s < kScaleVectors; ++s) two_rows.scales[s] = of_rows(w[r].scales + s, half);
          LEYDEN_UNROLL for (int part = 0; part < Dot::kParts; ++part) {
            U dots = {};
            LEYDEN_UNROLL for (int v = part * Dot::kVectors; v < (part + 1) * Dot::kVectors; v += 2)
              dots = dot_pairs(dots, inputs[v / 2], w[r].codes[v + half]);
            const F part_sum = to_float((I)Dot::sum_of(part, sum, first_sum));
            sums[r][t + half] = pinned(Dot::weighed(dots, two_rows, part, part_sum, scale, sums[r][t + half]));
          }
        }
      asm volatile("" ::: "memory");  // the weights are read again for the next pair: the registers cannot hold them all
    }
  }
};
