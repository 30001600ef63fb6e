// Three arithmetics of a matrix product; blocks.h has the fourth.
//
// A row is cut into steps of kColumns columns, a step into kUnits units, and the steps into equal runs of at most
// kRunSteps. `add` folds a unit of weights (W) and one of inputs (X) into a vector of sums, for a tile of rows and
// tokens. A slab's part of an output is that fold over each of its runs in order, `close` over the runs, then
// sum_lanes, then the matrix's scale. The parts are added in order, whichever kernel computes them.
#pragma once

#include "tiers/vector.h"

// Each arithmetic also gives first_column(lane): a lane has no column of a step before that one.

// How many vectors make up a unit of weights or of inputs.
template <class Unit>
constexpr int kVectorsIn = sizeof(Unit) / sizeof(U);

// A vector of a unit, with all that is summed into a lane in that lane's own bits; and back.
template <class Dot>
LEYDEN_INLINE U to_lanes(U v) {
  if constexpr (requires { Dot::kInShorts; }) return shorts_to_lanes(v);
  return v;
}
template <class Dot>
LEYDEN_INLINE U from_lanes(U v) {
  if constexpr (requires { Dot::kInShorts; }) return shorts_from_lanes(v);
  return v;
}

// Where a lane lies in an arithmetic's vectors, which changes no bit. It is its own inverse.
template <class Dot>
constexpr int place_of(int lane) {
  if constexpr (requires { Dot::place_of(lane); }) return Dot::place_of(lane);
  return lane;
}

// Moves every lane to its place, or back.
template <class Dot, class V>
LEYDEN_INLINE V swap_places(V v) {
  return [&]<size_t... Lane>(std::index_sequence<Lane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(v, v, place_of<Dot>(Lane)...);
  }(std::make_index_sequence<kLanes>());
}

// `add` reads its inputs through one of these: x(t, v) is vector v of token t's unit.
template <class Dot>
struct WholeUnit {
  const uint8_t* const* tokens;
  int64_t unit;
  LEYDEN_INLINE U operator()(int t, int v) const {
    return (U)load(tokens[t] + (unit * kVectorsIn<typename Dot::X> + v) * sizeof(U));
  }
};

// One lane of that vector, in every lane.
template <class Dot>
struct OneLane {
  const uint8_t* const* tokens;
  int64_t at;  // the unit's first byte
  LEYDEN_INLINE const uint8_t* address(int t, int v) const { return tokens[t] + at + v * sizeof(uint32_t); }
  LEYDEN_INLINE U operator()(int t, int v) const { return from_lanes<Dot>(U{} + load_word(address(t, v))); }
};

template <int R, int T, class Body>
LEYDEN_INLINE void for_tile(const Body& body) {
  LEYDEN_UNROLL for (int r = 0; r < R; ++r)
    LEYDEN_UNROLL for (int t = 0; t < T; ++t) body(r, t);
}

// In a register if several instructions use it. Otherwise the one may as well read it from memory.
template <int Users, class V>
LEYDEN_INLINE V shared_by(V value) { return Users > 1 ? pinned(value) : value; }

// `dot_bytes` for one token of a tile; dot(sums, r) is that of row r. Where it is two instructions, the rows' products
// come before their additions: AMD's cores then keep their multipliers busier.
template <int R, int T>
LEYDEN_INLINE void add_dots(U (&sums)[R][T], int t, const auto& dot) {
  if constexpr (kWideSums) {
    LEYDEN_UNROLL for (int r = 0; r < R; ++r) sums[r][t] = pinned(dot(sums[r][t], r));
  } else {
    using Halves = uint16_t __attribute__((vector_size(sizeof(U))));
    U products[R];
    LEYDEN_UNROLL for (int r = 0; r < R; ++r) products[r] = pinned(dot(U{}, r));
    LEYDEN_UNROLL for (int r = 0; r < R; ++r) sums[r][t] = pinned((U)((Halves)sums[r][t] + (Halves)products[r]));
  }
}

template <class Dot>
constexpr int64_t run_steps(int64_t steps) { return ceil_div(steps, ceil_div(steps, Dot::kRunSteps)); }

// As many runs as fit in kSlabColumns, or one. Too few whole long rows would fit in the cache to repay reading the inputs.
template <class Dot>
constexpr int64_t slab_steps(int64_t steps) {
  const int64_t run = run_steps<Dot>(steps);
  return std::min(steps, run * std::max<int64_t>(1, Dot::kSlabColumns / (run * Dot::kColumns)));
}

// Calls body(columns, step) for some of a row's steps, the last padded with zeros.
template <int Columns, class Body>
LEYDEN_INLINE void for_steps(const float* x, int64_t width, int64_t step, int64_t end, const Body& body) {
  for (; step < end; ++step) {
    float padded[Columns];
    const float* columns = x + step * Columns;
    if (const int64_t left = width - step * Columns; left < Columns) [[unlikely]] {
      std::fill(std::copy_n(columns, left, padded), padded + Columns, 0.f);
      columns = padded;
    }
    body(columns, step);
  }
}

// Float weights and inputs. Of every 2 * kLanes columns, the even ones are a unit and the odd ones
// the next, because that is how narrow floats widen most cheaply.
struct FloatDot {
  static constexpr int kUnits = 2, kColumns = 2 * kLanes, kRunSteps = kFloatRunSteps, kSlabColumns = kLongestSlab;
  static constexpr Tiling kTiling = kFloatTiling;
  static constexpr int first_column(int) { return 0; }
  using W = F;
  using X = F;
  using Sums = F;

  static LEYDEN_INLINE void deal(const void* x, F* out) {
    U even, odd;
    load_dealt(static_cast<const uint8_t*>(x), even, odd);
    out[0] = (F)even;
    out[1] = (F)odd;
  }
  static void encode(const float* x, int64_t width, X* out, float*) {
    for_steps<kColumns>(x, width, 0, ceil_div(width, kColumns),
                        [&](const float* columns, int64_t step) { deal(columns, out + 2 * step); });
  }
  template <int R, int T>
  static LEYDEN_INLINE void add(const W* w, const auto& x, F (&sums)[R][T]) {
    F row[R];
    LEYDEN_UNROLL for (int r = 0; r < R; ++r) row[r] = shared_by<T>(w[r]);
    LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
      const F input = shared_by<R>((F)x(t, 0));
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) sums[r][t] = pinned(mul_add(row[r], input, sums[r][t]));
    }
  }
  static LEYDEN_INLINE F close(F sums, const float*, F total) { return total + sums; }
};

// Two floats times `factor`, rounded to a pair of 16-bit integers.
LEYDEN_INLINE U to_shorts(F even, F odd, F factor) {
  return ((U)mul_add(even, factor, splat(kRounder)) & 0xFFFF) | (U)mul_add(odd, factor, splat(kRounder)) << 16;
}

// 16-bit weights and inputs, summed exactly over a whole run. Each token has a scale for each run:
// the largest with which its inputs fit, and no weights at all could overflow a lane's 32 bits.
// With Dealt, a step's two units take groups of 8 columns in turn, as bytes widen most cheaply.
template <bool Dealt>
struct ShortDot {
  static constexpr int kUnits = 2, kColumns = 4 * kLanes, kRunSteps = kShortRunSteps, kSlabColumns = kLongestSlab;
  static constexpr Tiling kTiling = kShortTiling;
  static constexpr bool kInShorts = true;
  static constexpr int first_column(int) { return 0; }
  using W = U;
  using X = U;
  using Sums = U;

  static LEYDEN_INLINE void round_step(const float* columns, F factor, bool size, U* out) {
    LEYDEN_UNROLL for (int u = 0; u < 2; ++u) {
      float own[2 * kLanes];
      LEYDEN_UNROLL for (int g = 0; g < kLanes / 4; ++g)
        std::memcpy(own + 8 * g, columns + 8 * (Dealt ? 2 * g + u : u * kLanes / 4 + g), 32);
      F pair[2];
      FloatDot::deal(own, pair);
      out[u] = size ? to_shorts(size_of(pair[0]), size_of(pair[1]), factor) : to_shorts(pair[0], pair[1], factor);
    }
  }

  static void encode(const float* x, int64_t width, X* out, float* scales) {
    const int64_t steps = ceil_div(width, kColumns), each = run_steps<ShortDot>(steps);
    for (int64_t begin = 0; begin < steps; begin += each) {
      const int64_t end = std::min(steps, begin + each);
      U sizes = {};
      I bits = {};  // as integers, sizes keep their order, and NaN is the largest
      for_steps<kColumns>(x, width, begin, end, [&](const float* columns, int64_t) {
        LEYDEN_UNROLL for (int v = 0; v < 4; ++v) bits = max_of((I)size_of(load(columns + v * kLanes)), bits);
      });
      const float peak = std::bit_cast<float>(top_lane(bits));
      float factor = peak > 1e-30f ? 32767 / peak : 0;
      for_steps<kColumns>(x, width, begin, end, [&](const float* columns, int64_t) {
        U units[2];
        round_step(columns, splat(factor), true, units);
        for (const U unit : units) sizes = dot_shorts(sizes, U{} + 0x10001, unit);
      });
      // A lane takes 4 * kRunSteps inputs, and each of the two roundings may add a half to every one.
      factor *= std::min(1.f, (65535.f - 8 * kRunSteps) / std::max(1u, top_lane(sizes)));
      for_steps<kColumns>(x, width, begin, end, [&](const float* columns, int64_t step) {
        round_step(columns, splat(factor), false, out + 2 * step);
      });
      *scales++ = factor > 0 ? 1 / factor : peak * 0;
    }
  }

  template <int R, int T>
  static LEYDEN_INLINE void add(const W* w, const auto& x, U (&sums)[R][T]) {
    U row[R];
    LEYDEN_UNROLL for (int r = 0; r < R; ++r) row[r] = pinned(w[r]);
    LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
      const U input = shared_by<R>(x(t, 0));
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) sums[r][t] = pinned(dot_shorts(sums[r][t], row[r], input));
    }
  }
  static LEYDEN_INLINE F close(U sums, const float* scale, F total) {
    return mul_add(to_float((I)sums), splat(*scale), total);
  }
};

// 4-bit weights against 8-bit inputs. A lane holds one block of 16 columns, summed and weighed exactly
// in integers. The inputs are rounded with a scale of their own for each block of each token.
struct ByteUnits {
  static constexpr int kUnits = 1, kColumns = 16 * kLanes, kRunSteps = kByteRunSteps, kSlabColumns = kLongestSlab;
  static constexpr Tiling kTiling = kByteTiling;
  static constexpr int first_column(int lane) { return 16 * lane; }
  static constexpr int place_of(int lane) { return place_of_block(lane); }
  using Sums = F;

  // Byte b of vector v is the block's column (v / 2) * 8 + 2 * b + v % 2, as the nibbles fall.
  struct W {
    U bytes[4];  // twice the E2M1 value, plus 12
    U scale;     // a whole number: a float if kWideSums, and otherwise as `weigh` takes it
  };
  struct X {
    U bytes[4];
    U offset;  // cancels the 12, and adds kStart
    F scale;
  };
  static constexpr int kOffset = 4, kScale = 5;  // among X's vectors

  // A whole lane that starts from the bits of kRounder is that float plus its sum, and so needs no conversion.
  static constexpr uint32_t kStart = kWideSums ? std::bit_cast<uint32_t>(kRounder) : 0;

  static LEYDEN_INLINE void encode_step(const float* x, X& unit, U& signs) {
    F columns[16], peak = {}, poison = {};
    load_columns<16>(x, columns);
    LEYDEN_UNROLL for (const F v : columns) {
      peak = max_of(size_of(v), peak);
      poison = mul_add(v, F{}, poison);  // NaN if an input is not finite, which rounding must not hide
    }
    const F factor = peak > 1e-30f ? 127.f / peak : F{};
    U offset = U{} + kStart;
    LEYDEN_UNROLL for (int v = 0; v < 4; ++v) {
      U bytes = {};
      LEYDEN_UNROLL for (int b = 0; b < 4; ++b)
        bytes |= ((U)mul_add(columns[v / 2 * 8 + 2 * b + v % 2], factor, splat(kRounder)) & 0xFF) << 8 * b;
      signs |= unit.bytes[v] = swap_places<ByteUnits>(bytes);
      offset = dot_bytes(offset, U{} + 0x0C0C0C0C, (U)-(Octets)unit.bytes[v]);
    }
    unit.offset = offset;
    unit.scale = swap_places<ByteUnits>(peak / 127.f + poison);
  }
  // In place of the runs' scales, it notes whether any input is negative.
  static void encode(const float* x, int64_t width, X* out, float* negative) {
    U signs = {};
    for_steps<kColumns>(x, width, 0, ceil_div(width, kColumns),
                        [&](const float* columns, int64_t step) { encode_step(columns, out[step], signs); });
    *negative = top_lane(signs & 0x80808080) != 0;
  }
  static bool has_negative(const float* scales) { return *scales != 0; }
  static LEYDEN_INLINE F close(F sums, const float*, F total) { return total + sums; }
};

// Where no input is negative, as after relu2, they can be the unsigned operand: the weights need no 12,
// and the sums no offset. The integers are the same.
template <bool Positive>
struct ByteDot : ByteUnits {
  // Stage by stage over the whole tile: a sum's chain is long, and would otherwise fill the scheduler.
  template <int R, int T>
  static LEYDEN_INLINE void add(const W* w, const auto& x, F (&sums)[R][T]) {
    U dots[R][T] = {};
    LEYDEN_UNROLL for (int v = 0; v < 4; ++v) {
      U row[R];
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) row[r] = pinned(w[r].bytes[v]);
      LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
        const U input = shared_by<R>(x(t, v));
        if (v == 0) {
          const U start = Positive ? U{} + kStart : shared_by<R>(x(t, kOffset));
          LEYDEN_UNROLL for (int r = 0; r < R; ++r) dots[r][t] = start;
        }
        add_dots(dots, t, [&](U so_far, int r) {
          return Positive ? dot_bytes(so_far, input, row[r]) : dot_bytes(so_far, row[r], input);
        });
      }
    }
    // Either way, each becomes the exact product of its sum and its block's scale, rounded once.
    LEYDEN_UNROLL for (int r = 0; r < R; ++r) {
      const U scale = pinned(w[r].scale);
      const F start = kWideSums ? (F)scale * -kRounder : F{};
      LEYDEN_UNROLL for (int t = 0; t < T; ++t)
        dots[r][t] = pinned(kWideSums ? (U)mul_add((F)dots[r][t], (F)scale, start) : (U)weigh(dots[r][t], scale));
    }
    if constexpr (!kWideSums)
      LEYDEN_UNROLL for (int t = 0; t < T; ++t)
        LEYDEN_UNROLL for (int r = 0; r < R; ++r) dots[r][t] = pinned((U)to_float((I)dots[r][t]));
    LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
      const F scale = shared_by<R>((F)x(t, kScale));
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) sums[r][t] = pinned(mul_add((F)dots[r][t], scale, sums[r][t]));
    }
  }
};
