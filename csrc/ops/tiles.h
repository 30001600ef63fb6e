// A band of a matrix's rows times some tokens. One tile loop does all the arithmetic: for a few
// tokens it decodes weights as they stream from memory, and for many it reads a panel decoded once.

// Rows of weights and where their results go. A row's last step may run on into the bytes after it;
// those meet inputs of zero.
struct Band {
  const uint8_t *data, *scales;
  int64_t row_bytes, row_scales;
  int64_t first, rows, steps;
  float factor;
};

struct Token {
  const void* x;  // units of the format's Dot::X
  float* y;
};

LEYDEN_INLINE void prefetch(const uint8_t* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// R rows in the publisher's layout, `gap` rows apart, so that each is part of a long stream.
template <class Fmt, int R>
struct MappedRows {
  static constexpr int kUnits = Fmt::Dot::kUnits;
  static constexpr int kStepsPerLine = std::max(1, 64 / Fmt::kBytes);
  const uint8_t *data[R], *scales[R];

  LEYDEN_INLINE MappedRows(const Band& band, int64_t row, int64_t gap) {
    LEYDEN_UNROLL for (int r = 0; r < R; ++r) {
      data[r] = band.data + (row + r * gap) * band.row_bytes;
      scales[r] = band.scales + (row + r * gap) * band.row_scales;
    }
  }
  LEYDEN_INLINE void fetch_ahead(int64_t step) const {
    constexpr int64_t ahead = 4096 / R;
    LEYDEN_UNROLL for (int r = 0; r < R; ++r) {
      LEYDEN_UNROLL for (int at = 0; at < Fmt::kBytes; at += 64) prefetch(data[r], step * Fmt::kBytes + at + ahead);
      if (Fmt::kScales) prefetch(scales[r], step * Fmt::kScales + ahead / 8);
    }
  }
  LEYDEN_INLINE void decode(int r, int64_t step, typename Fmt::Dot::W* w) const {
    Fmt::decode(data[r] + step * Fmt::kBytes, scales[r] + step * Fmt::kScales, w);
  }
};

// R decoded rows, as [unit][row].
template <class Dot, int R>
struct PanelRows {
  static constexpr int kUnits = 1, kStepsPerLine = 1;
  const typename Dot::W* units;

  LEYDEN_INLINE void fetch_ahead(int64_t) const {}
  LEYDEN_INLINE void decode(int r, int64_t step, typename Dot::W* w) const { *w = units[step * R + r]; }
};

template <class Dot, int R, int T, class Source>
LEYDEN_INLINE void tile_step(const Source& source, const typename Dot::X* const* x, int64_t step, F (&sums)[R][T]) {
  typename Dot::W w[R][Source::kUnits];
  LEYDEN_UNROLL for (int r = 0; r < R; ++r) source.decode(r, step, w[r]);
  LEYDEN_UNROLL for (int u = 0; u < Source::kUnits; ++u)
    LEYDEN_UNROLL for (int t = 0; t < T; ++t)
      LEYDEN_UNROLL for (int r = 0; r < R; ++r)
        sums[r][t] = Dot::add(w[r][u], x[t][step * Source::kUnits + u], sums[r][t]);
}

template <class Dot, int R, int T, class Source>
LEYDEN_INLINE void tile(const Source& source, const Token* tokens, int64_t step, int64_t end, F (&sums)[R][T]) {
  const typename Dot::X* x[T];
  LEYDEN_UNROLL for (int t = 0; t < T; ++t) x[t] = static_cast<const typename Dot::X*>(tokens[t].x);
  for (; step + Source::kStepsPerLine <= end; step += Source::kStepsPerLine) {
    source.fetch_ahead(step);
    LEYDEN_UNROLL for (int s = 0; s < Source::kStepsPerLine; ++s) tile_step<Dot>(source, x, step + s, sums);
  }
  if constexpr (Source::kStepsPerLine > 1)
    for (; step < end; ++step) tile_step<Dot>(source, x, step, sums);
}

// Rows [begin, end) of the band, a multiple of R.
template <class Fmt, int R, int T>
void stream_rows(const Band& band, int64_t begin, int64_t end, const Token* tokens) {
  const int64_t gap = (end - begin) / R;
  for (int64_t row = begin; row < begin + gap; ++row) {
    F sums[R][T] = {};
    tile<typename Fmt::Dot>(MappedRows<Fmt, R>(band, row, gap), tokens, 0, band.steps, sums);
    LEYDEN_UNROLL for (int r = 0; r < R; ++r)
      LEYDEN_UNROLL for (int t = 0; t < T; ++t)
        tokens[t].y[band.first + row + r * gap] = sum_lanes(sums[r][t]) * band.factor;
  }
}

template <class Fmt>
void multiply_direct(const Band& band, const Token* tokens, int64_t count) {
  with_constant<Fmt::Dot::kDirectTokens>(count, [&]<int T>() {
    constexpr int R = Fmt::Dot::direct_rows(T);
    const int64_t whole = band.rows / R * R;
    stream_rows<Fmt, R, T>(band, 0, whole, tokens);
    stream_rows<Fmt, 1, T>(band, whole, band.rows, tokens);
  });
}

constexpr int64_t kPanelBytes = 192 << 10;  // stays in a core's second-level cache
constexpr int64_t kSlabBytes = 16 << 10;    // of a tile's inputs; stays in the first level

// Fetches a range of memory a little at a time, between tiles.
struct Prefetcher {
  const uint8_t* base;
  int64_t at, end, each;

  LEYDEN_INLINE void advance() {
    for (const int64_t stop = std::min(end, at + each); at < stop; at += 64) prefetch(base, at);
  }
};

// The whole panel times T tokens. Long rows go in slabs, with the running sums parked in between.
template <class Dot, int T>
void multiply_panel_by(const Band& band, const typename Dot::W* panel, int64_t units, const Token* tokens,
                       F* parked, Prefetcher (&next)[2]) {
  constexpr int R = Dot::kTileRows;
  const int64_t slab = ceil_div(units, ceil_div(units * T * sizeof(typename Dot::X), kSlabBytes));
  for (int64_t begin = 0; begin < units; begin += slab) {
    const int64_t end = std::min(units, begin + slab);
    for (int64_t row = 0; row < band.rows; row += R) {
      F sums[R][T];
      LEYDEN_UNROLL for (int r = 0; r < R; ++r)
        LEYDEN_UNROLL for (int t = 0; t < T; ++t) sums[r][t] = begin ? parked[(row + r) * T + t] : F{};
      next[0].advance();
      next[1].advance();
      tile<Dot>(PanelRows<Dot, R>{panel + row * units}, tokens, begin, end, sums);
      LEYDEN_UNROLL for (int r = 0; r < R; ++r)
        LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
          if (end < units) parked[(row + r) * T + t] = sums[r][t];
          else if (row + r < band.rows) tokens[t].y[band.first + row + r] = sum_lanes(sums[r][t]) * band.factor;
        }
    }
  }
}

template <class Fmt>
void multiply_panel(const Band& band, const Token* tokens, int64_t count) {
  using Dot = typename Fmt::Dot;
  constexpr int R = Dot::kTileRows;
  static thread_local Scratch panel_memory, parked_memory;
  const int64_t units = band.steps * Dot::kUnits, rows = round_up(band.rows, R);
  auto* panel = panel_memory.get<typename Dot::W>(rows * units);
  F* parked = parked_memory.get<F>(rows * Dot::kTileTokens);

  for (int64_t row = 0; row < rows; ++row) {
    const MappedRows<Fmt, 1> source(band, std::min(row, band.rows - 1), 0);
    auto* out = panel + row / R * R * units + row % R;
    for (int64_t step = 0; step < band.steps; ++step) {
      typename Dot::W w[Dot::kUnits];
      source.decode(0, step, w);
      LEYDEN_UNROLL for (int u = 0; u < Dot::kUnits; ++u) out[(step * Dot::kUnits + u) * R] = w[u];
    }
  }

  // This thread's next band most likely follows in memory: fetch it while this one is multiplied.
  const int64_t groups = ceil_div(count, Dot::kTileTokens), tiles = groups * rows / R;
  const int64_t bytes = band.rows * band.row_bytes, scales = band.rows * band.row_scales;
  Prefetcher next[2] = {{band.data, bytes, 2 * bytes, ceil_div(bytes, tiles)},
                        {band.scales, scales, 2 * scales, ceil_div(scales, tiles)}};
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = count * group / groups;
    with_constant<Dot::kTileTokens>(count * (group + 1) / groups - first, [&]<int T>() {
      multiply_panel_by<Dot, T>(band, panel, units, tokens + first, parked, next);
    });
  }
}
