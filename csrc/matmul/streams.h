// The kernels for a few tokens. Weights are decoded as they stream from memory, with columns along the lanes.
#pragma once

#include "matmul/band.h"
#include "matmul/blocks.h"

inline int64_t prefetch_bytes() { return prefers_one_stream() ? kLongPrefetchBytes : kStreamPrefetchBytes; }

// Folds one step of R rows into their sums.
template <class Fmt, int R, int T>
LEYDEN_INLINE void add_step(const MappedRow<Fmt>* rows, int64_t step, int64_t ahead, const uint8_t* const* x,
                            typename Fmt::Dot::Sums (&sums)[R][T]) {
  using Dot = typename Fmt::Dot;
  typename Dot::W by_unit[Dot::kUnits][R];
  LEYDEN_UNROLL for (int r = 0; r < R; ++r) {
    typename Dot::W units[Dot::kUnits];
    rows[r].fetch_ahead(step, ahead);
    rows[r].decode(step, units);
    LEYDEN_UNROLL for (int u = 0; u < Dot::kUnits; ++u) by_unit[u][r] = units[u];
  }
  LEYDEN_UNROLL for (int u = 0; u < Dot::kUnits; ++u)
    Dot::add(by_unit[u], WholeUnit<Dot>{x, step * Dot::kUnits + u}, sums);
}

// Rows [begin, end) of the band, a multiple of R, as R long streams: on most CPUs one alone keeps too few reads in flight.
template <class Fmt, int R, int T>
void stream_rows(const Band& band, int64_t begin, int64_t end, const Token* tokens) {
  using Dot = typename Fmt::Dot;
  const int64_t gap = (end - begin) / R, each = run_steps<Dot>(band.steps), slab = slab_steps<Dot>(band.steps);
  constexpr int kTogether = R > 1 && T <= Dot::kTiling.most_for_pairs ? 2 : 1;
  const int64_t ahead = prefetch_bytes() / R;
  const uint8_t* x[T];
  LEYDEN_UNROLL for (int t = 0; t < T; ++t) x[t] = tokens[t].x;
  for (int64_t row = begin; row < begin + gap; ++row) {
    MappedRow<Fmt> rows[R];
    LEYDEN_UNROLL for (int r = 0; r < R; ++r) rows[r] = {band, row + r * gap};
    if (Fmt::kScales)
      for (const auto& one : rows)
        for (int64_t at = 0; at < band.row_scales; at += 64) prefetch(one.scales, band.row_scales + 64 + at);
    for (int64_t from = 0, step = 0, run = 0; from < band.steps; from += slab) {
      F totals[R][T] = {};
      for (; step < std::min(band.steps, from + slab); ++run) {
        typename Dot::Sums sums[R / kTogether][kTogether][T] = {};
        for (const int64_t stop = std::min(band.steps, step + each); step < stop; ++step)
          LEYDEN_UNROLL for (int r = 0; r < R; r += kTogether) add_step(rows + r, step, ahead, x, sums[r / kTogether]);
        LEYDEN_UNROLL for (int r = 0; r < R; ++r)
          LEYDEN_UNROLL for (int t = 0; t < T; ++t)
            totals[r][t] = Dot::close(sums[r / kTogether][r % kTogether][t], tokens[t].scales + run, totals[r][t]);
      }
      LEYDEN_UNROLL for (int r = 0; r < R; ++r)
        LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
          const float sum = sum_lanes(swap_places<Dot>(totals[r][t]));
          tokens[t].put(band.first + row + r * gap, from == 0, sum * band.factor<Fmt>(row + r * gap));
        }
    }
  }
}

// As stream_rows, for any number of rows and tokens. A block's sums change so seldom that they can stay in memory.
// Unpacking takes so many instructions that the core looks only a step ahead, so reads are announced early.
template <class Fmt>
void stream_blocks(const Band& band, const Token* tokens, auto count) {
  using Dot = typename Fmt::Dot;
  const bool alone = prefers_one_stream();
  const int64_t most_streams = alone ? 1 : kStreams, near = alone ? kLongPrefetchBytes : kNearPrefetchBytes;
  const int64_t gap = ceil_div(band.rows, most_streams), each = run_steps<Dot>(band.steps), apart = gap * band.row_bytes;
  F sums[kStreams * Dot::kTiling.direct_tokens];
  for (int64_t i = 0; i < kStreams * count; ++i) sums[i] = F{};
  for (int64_t row = 0, streams = most_streams; row < gap; ++row) {
    while (row + (streams - 1) * gap >= band.rows) --streams;
    for (int64_t from = 0; from < band.steps; from += each) {
      for (int64_t step = from; step < std::min(band.steps, from + each); ++step) {
        const uint8_t* data = band.data + row * band.row_bytes + step * Fmt::kBytes;
        F* sum = sums;
        for (int64_t r = 0; r < streams; ++r) {
          LEYDEN_UNROLL for (int at = 0; at < Fmt::kBytes; at += 64) prefetch(data, r * apart + at + near);
          if (!alone)
            LEYDEN_UNROLL for (int at = 0; at < Fmt::kBytes; at += 64)
              prefetch<kSecondLevel>(data, r * apart + at + kFarPrefetchBytes);
          typename Dot::W w[Dot::kUnits];
          Fmt::decode(data + r * apart, nullptr, w);
          for (int64_t t = 0; t < count; ++t, ++sum)
            LEYDEN_UNROLL for (int u = 0; u < Dot::kUnits; ++u)
              Dot::add_one(w[u], reinterpret_cast<const typename Dot::X*>(tokens[t].x)[step * Dot::kUnits + u], *sum);
        }
      }
      F* sum = sums;
      for (int64_t r = 0; r < streams; ++r)
        for (int64_t t = 0; t < count; ++t, *sum++ = F{})
          tokens[t].put(band.first + row + r * gap, from == 0, sum_lanes(Dot::close(*sum, nullptr, F{})) * band.factor<Fmt>(0));
    }
  }
}

// One token and one stream, whose sums stay in a register.
template <class Fmt>
void stream_blocks_for_one(const Band& band, const Token token) {
  using Dot = typename Fmt::Dot;
  const auto* x = reinterpret_cast<const typename Dot::X*>(token.x);
  const int64_t each = run_steps<Dot>(band.steps);
  // A row's last step may be mostly padding. Reads are announced at an even pace, and so never run back at a new row.
  const int64_t pace = band.row_bytes / band.steps;
  for (int64_t row = 0; row < band.rows; ++row) {
    const MappedRow<Fmt> weights(band, row);
    for (int64_t from = 0; from < band.steps; from += each) {
      F sums = {};
      for (int64_t step = from; step < std::min(band.steps, from + each); ++step) {
        LEYDEN_UNROLL for (int at = 0; at < Fmt::kBytes; at += 64)
          prefetch(weights.data, step * pace + at + kLongPrefetchBytes);
        typename Dot::W w[Dot::kUnits];
        weights.decode(step, w);
        LEYDEN_UNROLL for (int u = 0; u < Dot::kUnits; ++u) Dot::add_one(w[u], x[step * Dot::kUnits + u], sums);
      }
      token.put(band.first + row, from == 0, sum_lanes(Dot::close(sums, nullptr, F{})) * band.factor<Fmt>(0));
    }
  }
}

// With no loop over tokens, a vector of weights is used as soon as it is unpacked, which is about a sixth faster.
template <class Fmt>
  requires kInBlocks<typename Fmt::Dot>
void multiply_direct(const Band& band, const Token* tokens, int64_t count) {
  if constexpr (kIsTuned) {
    if (count == 1 && prefers_one_stream()) return stream_blocks_for_one<Fmt>(band, *tokens);
    if (count == 1) return stream_blocks<Fmt>(band, tokens, std::integral_constant<int64_t, 1>());
  }
  stream_blocks<Fmt>(band, tokens, count);
}

// The whole band, as R streams and then the rows that are left over.
template <class Fmt, int R, int T>
void stream_band(const Band& band, const Token* tokens) {
  const int64_t whole = band.rows / R * R;
  stream_rows<Fmt, R, T>(band, 0, whole, tokens);
  if constexpr (R > 1)
    for (int t = 0; t < T && whole < band.rows; ++t) stream_rows<Fmt, 1, 1>(band, whole, band.rows, tokens + t);
}

template <class Fmt>
void multiply_direct(const Band& band, const Token* tokens, int64_t count) {
  static constexpr Tiling kTiling = Fmt::Dot::kTiling;
  with_constant<kTiling.direct_tokens>(count, [&]<int T>() {
    if constexpr (T <= kMostFewStreamTokens)
      if (prefers_one_stream()) return stream_band<Fmt, few_streams_for(T), T>(band, tokens);
    stream_band<Fmt, kTiling.streams_for(T), T>(band, tokens);
  });
}
