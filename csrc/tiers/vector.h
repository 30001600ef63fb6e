// Vector helpers, written once over a tier's primitives. A short vector goes through the same
// arithmetic as a whole one, so that a value never depends on where in a row it stands.
#pragma once

#include "tiers/arithmetic.h"
#include "tiers/tuning.h"

using Octets = uint8_t __attribute__((vector_size(sizeof(F))));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

LEYDEN_INLINE F splat(float x) { return x - F{}; }
LEYDEN_INLINE F size_of(F v) { return (F)((U)v & 0x7FFFFFFF); }
LEYDEN_INLINE F to_float(I v) { return __builtin_convertvector(v, F); }

template <class V>
LEYDEN_INLINE V max_of(V a, V b) { return a > b ? a : b; }

template <class V>
LEYDEN_INLINE auto top_lane(V v) {
  auto top = v[0];
  for (int lane = 1; lane < kLanes; ++lane) top = v[lane] > top ? v[lane] : top;
  return top;
}

// The same value, in a register at just this point: the compiler keeps a tile's instructions in our order.
template <class V>
LEYDEN_INLINE V pinned(V v) {
  asm volatile("" : LEYDEN_VECTOR_REGISTER(v));
  return v;
}

LEYDEN_INLINE F load(const void* p) {
  F v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

LEYDEN_INLINE uint32_t load_word(const void* p) {
  uint32_t word;
  std::memcpy(&word, p, sizeof word);
  return word;
}

LEYDEN_INLINE void store(float* p, F v) { std::memcpy(p, &v, sizeof v); }

// With `left` values to go in the row: missing lanes read as `fill`, and are not written.
LEYDEN_INLINE F load(const float* p, int64_t left, float fill = 0) {
  if (left >= kLanes) [[likely]] return load(p);
  F v = splat(fill);
  std::memcpy(&v, p, left * sizeof(float));
  return v;
}

LEYDEN_INLINE void store(float* p, int64_t left, F v) {
  if (left >= kLanes) [[likely]] return store(p, v);
  const F copy = v;
  std::memcpy(p, &copy, left * sizeof(float));
}

// In every four lanes, picks from a's (0 to 3) and b's (4 to 7).
template <int A, int B, int C, int D, size_t... Lane>
LEYDEN_INLINE U mix(U a, U b, std::index_sequence<Lane...>) {
  constexpr int kPicks[] = {A, B, C, D};
  return __builtin_shufflevector(a, b, (Lane / 4 * 4 + kPicks[Lane % 4] % 4 + kPicks[Lane % 4] / 4 * kLanes)...);
}

// As `mix`, with groups of four lanes in place of lanes.
template <int A, int B, int C, int D, size_t... Lane>
LEYDEN_INLINE U mix_groups(U a, U b, std::index_sequence<Lane...>) {
  constexpr int kPicks[] = {A, B, C, D};
  return __builtin_shufflevector(a, b, (4 * kPicks[Lane / 4] + Lane % 4)...);
}

// Lane j of vector i changes places with lane i of vector j.
LEYDEN_INLINE void transpose(U (&v)[kLanes]) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  LEYDEN_UNROLL for (int i = 0; i < kLanes; i += 4) {
    const U ab_low = mix<0, 4, 1, 5>(v[i], v[i + 1], lanes), ab_high = mix<2, 6, 3, 7>(v[i], v[i + 1], lanes);
    const U cd_low = mix<0, 4, 1, 5>(v[i + 2], v[i + 3], lanes), cd_high = mix<2, 6, 3, 7>(v[i + 2], v[i + 3], lanes);
    v[i] = mix<0, 1, 4, 5>(ab_low, cd_low, lanes);
    v[i + 1] = mix<2, 3, 6, 7>(ab_low, cd_low, lanes);
    v[i + 2] = mix<0, 1, 4, 5>(ab_high, cd_high, lanes);
    v[i + 3] = mix<2, 3, 6, 7>(ab_high, cd_high, lanes);
  }
  // Then the groups of four lanes. Each round deals them by one bit of their number.
  LEYDEN_UNROLL for (int groups = kLanes / 4; groups > 1; groups /= 2) {
    U dealt[kLanes];
    LEYDEN_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      const int first = i / 4 * 8 + i % 4, second = (first + 4) % kLanes;
      dealt[i] = mix_groups<0, 2, 4, 6>(v[first], v[second], lanes);
      dealt[kLanes / 2 + i] = mix_groups<1, 3, 5, 7>(v[first], v[second], lanes);
    }
    LEYDEN_UNROLL for (int i = 0; i < kLanes; ++i) v[i] = dealt[i];
  }
}

// Reads kLanes blocks of Size floats: vector c gets column c of each block. Each round deals by one bit of c.
template <int Size>
LEYDEN_INLINE void load_columns(const float* x, F* columns) {
  F spare[Size];
  const void* from = x;
  LEYDEN_UNROLL for (int rounds_left = std::countr_zero(unsigned{Size}); rounds_left > 0; --rounds_left) {
    F* to = rounds_left % 2 ? columns : spare;
    LEYDEN_UNROLL for (int v = 0; v < Size / 2; ++v) {
      U even, odd;
      load_dealt(static_cast<const uint8_t*>(from) + 2 * v * sizeof(F), even, odd);
      to[v] = (F)even;
      to[Size / 2 + v] = (F)odd;
    }
    from = to;
  }
}

// The largest value of a row, passing over NaN.
inline float row_max(const float* x, int64_t count) {
  F best = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) best = max_of(load(x + i, count - i, -kInfinity), best);
  return top_lane(best);
}

LEYDEN_INLINE float sum_of_squares(const float* x, int64_t count) {
  F squares = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F v = load(x + i, count - i);
    squares = mul_add(v, v, squares);
  }
  return sum_lanes(squares);
}

// Adding this leaves a float's nearest integer, in two's complement, in its low bits.
constexpr float kRounder = 0x1.8p23f;

// e^x to about one unit in the last place: 2^n * e^r with |r| <= ln(2) / 2, and e^r by its series.
// It is 0 below -87, and stays at e^88 above 88.
LEYDEN_INLINE F exponential(F x) {
  const F bounded = x > 88.f ? splat(88.f) : x;
  const F shifted = mul_add(bounded, splat(1.44269504f), splat(kRounder));
  const F n = shifted - kRounder;
  const F r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), bounded));
  F series = splat(1.f / 5040);
  series = mul_add(series, r, splat(1.f / 720));
  series = mul_add(series, r, splat(1.f / 120));
  series = mul_add(series, r, splat(1.f / 24));
  series = mul_add(series, r, splat(1.f / 6));
  series = mul_add(series, r, splat(0.5f));
  series = mul_add(series, r, splat(1.f));
  series = mul_add(series, r, splat(1.f));
  return x < -87.f ? F{} : series * (F)(((U)shifted + 127) << 23);
}

// In double, so that the last bit of the system's maths library does not reach a result.
inline double softplus(double x) { return x > 20 ? x : std::log1p(std::exp(x)); }

LEYDEN_INLINE F sigmoid(F x) { return 1.f / (1.f + exponential(-x)); }
LEYDEN_INLINE F silu(F x) { return x / (1.f + exponential(-x)); }

// Writes e^((x - top) * factor) for a row, and returns the sum. `out` may be `x`.
inline float exponentiate(const float* x, int64_t count, float top, float factor, float* out) {
  F sum = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const F e = exponential((load(x + i, count - i, -kInfinity) - top) * factor);
    store(out + i, count - i, e);
    sum += e;
  }
  return sum_lanes(sum);
}

// Calls body(row) for every row, in tasks large enough to be worth handing to a thread.
template <class Body>
void for_rows(Pool& pool, int64_t rows, int64_t width, const Body& body) {
  const int64_t each = ceil_div(kValuesPerTask, std::max<int64_t>(width, 1));
  pool.run(ceil_div(rows, each), [&](int64_t task) {
    for (int64_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) body(row);
  });
}

// Calls body.operator()<count>() for a count from Least to Most that is known only at run time.
template <int Most, int Least = 1, class Body>
LEYDEN_INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (Most > Least)
    if (count < Most) return with_constant<Most - 1, Least>(count, body);
  body.template operator()<Most>();
}
