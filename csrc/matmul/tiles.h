// A band of a matrix's rows times some tokens. For a few tokens, weights are decoded as they stream
// from memory; for many, into a panel that is then read again and again.

// Rows of weights and where their results go. A row's last step may run on into the bytes after it;
// those meet inputs of zero.
struct Band {
  const uint8_t *data, *scales;
  int64_t row_bytes, row_scales;
  int64_t first, rows, steps;
  float scale;

  template <class Fmt>
  LEYDEN_INLINE float factor(int64_t row) const { return scale * Fmt::factor(scales + row * row_scales); }
};

struct Token {
  const void* x;        // units of the format's Dot::X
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

// Rows [begin, end) of the band, a multiple of R, as R long streams: one alone keeps too few reads in flight.
template <class Fmt, int R, int T>
void stream_rows(const Band& band, int64_t begin, int64_t end, const Token* tokens) {
  using Dot = typename Fmt::Dot;
  const int64_t gap = (end - begin) / R, each = run_steps<Dot>(band.steps), slab = slab_steps<Dot>(band.steps);
  const typename Dot::X* x[T];
  LEYDEN_UNROLL for (int t = 0; t < T; ++t) x[t] = static_cast<const typename Dot::X*>(tokens[t].x);
  for (int64_t row = begin; row < begin + gap; ++row) {
    MappedRow<Fmt> rows[R];
    LEYDEN_UNROLL for (int r = 0; r < R; ++r) rows[r] = {band, row + r * gap};
    if (Fmt::kScales)
      for (const auto& one : rows)
        for (int64_t at = 0; at < band.row_scales; at += 64) prefetch(one.scales, band.row_scales + 64 + at);
    for (int64_t from = 0, step = 0, run = 0; from < band.steps; from += slab) {
      F totals[R][T] = {};
      for (; step < std::min(band.steps, from + slab); ++run) {
        typename Dot::Sums sums[R][1][T] = {};
        for (const int64_t stop = std::min(band.steps, step + each); step < stop; ++step)
          LEYDEN_UNROLL for (int r = 0; r < R; ++r) {
            typename Dot::W w[Dot::kUnits];
            rows[r].fetch_ahead(step, 2048 / R);
            rows[r].decode(step, w);
            LEYDEN_UNROLL for (int u = 0; u < Dot::kUnits; ++u) Dot::add(w + u, x, step * Dot::kUnits + u, sums[r]);
          }
        LEYDEN_UNROLL for (int r = 0; r < R; ++r)
          LEYDEN_UNROLL for (int t = 0; t < T; ++t) totals[r][t] = Dot::close(sums[r][0][t], tokens[t].scales + run, totals[r][t]);
      }
      LEYDEN_UNROLL for (int r = 0; r < R; ++r)
        LEYDEN_UNROLL for (int t = 0; t < T; ++t)
          tokens[t].put(band.first + row + r * gap, from == 0, sum_lanes(totals[r][t]) * band.factor<Fmt>(row + r * gap));
    }
  }
}

// As stream_rows, for any number of rows and tokens. A block's sums change so seldom that they can stay in memory.
// Unpacking takes so many instructions that the core looks only a step ahead, so reads are announced twice.
template <class Fmt>
  requires kInBlocks<typename Fmt::Dot>
void multiply_direct(const Band& band, const Token* tokens, int64_t count) {
  using Dot = typename Fmt::Dot;
  const int64_t gap = ceil_div(band.rows, kStreams), each = run_steps<Dot>(band.steps), apart = gap * band.row_bytes;
  F sums[kStreams * Dot::kDirectTokens];
  for (int64_t i = 0; i < kStreams * count; ++i) sums[i] = F{};
  for (int64_t row = 0, streams = kStreams; row < gap; ++row) {
    while (row + (streams - 1) * gap >= band.rows) --streams;
    for (int64_t from = 0; from < band.steps; from += each) {
      for (int64_t step = from; step < std::min(band.steps, from + each); ++step) {
        const uint8_t* data = band.data + row * band.row_bytes + step * Fmt::kBytes;
        F* sum = sums;
        for (int64_t r = 0; r < streams; ++r) {
          LEYDEN_UNROLL for (int at = 0; at < Fmt::kBytes; at += 64) {
            prefetch(data, r * apart + at + kNearPrefetchBytes);
            prefetch<kSecondLevel>(data, r * apart + at + kFarPrefetchBytes);
          }
          typename Dot::W w[Dot::kUnits];
          Fmt::decode(data + r * apart, nullptr, w);
          for (int64_t t = 0; t < count; ++t, ++sum)
            LEYDEN_UNROLL for (int u = 0; u < Dot::kUnits; ++u)
              Dot::add_one(w[u], static_cast<const typename Dot::X*>(tokens[t].x)[step * Dot::kUnits + u], *sum);
        }
      }
      F* sum = sums;
      for (int64_t r = 0; r < streams; ++r)
        for (int64_t t = 0; t < count; ++t, *sum++ = F{})
          tokens[t].put(band.first + row + r * gap, from == 0, sum_lanes(Dot::close(*sum, nullptr, F{})) * band.factor<Fmt>(0));
    }
  }
}

template <class Fmt>
void multiply_direct(const Band& band, const Token* tokens, int64_t count) {
  with_constant<Fmt::Dot::kDirectTokens>(count, [&]<int T>() {
    constexpr int R = T <= kRegisters / 16 ? kStreams : T <= kRegisters / 4 ? 2 : 1;
    const int64_t whole = band.rows / R * R;
    stream_rows<Fmt, R, T>(band, 0, whole, tokens);
    if constexpr (R > 1)
      for (int t = 0; t < T && whole < band.rows; ++t) stream_rows<Fmt, 1, 1>(band, whole, band.rows, tokens + t);
  });
}

// Fetches the same range of N arrays a little at a time, between tiles.
template <int N>
struct Prefetcher {
  const void* bases[N];
  int64_t at, end, each;

  LEYDEN_INLINE void advance() {
    for (const int64_t stop = std::min(end, at + each); at < stop; at += 64)
      LEYDEN_UNROLL for (const void* base : bases) prefetch(base, at);
  }
};

// One slab of a band, decoded.
template <class Dot>
struct Panel {
  typename Dot::W* units;  // [tile][unit][row]
  float* factors;          // of each row
  F* totals;               // between runs
  Prefetcher<1> next[2];
  Prefetcher<Dot::kTileTokens> inputs;  // of the next tokens
  int64_t from, to;  // its steps
};

// Inlined into the loops around it, this is several per cent slower.
template <class Dot, int T>
__attribute__((noinline)) void multiply_panel_by(const Band& band, Panel<Dot>& panel, const Token* tokens) {
  constexpr int R = Dot::kTileRows;
  const int64_t steps = panel.to - panel.from, rows = band.rows, each = run_steps<Dot>(band.steps);
  const typename Dot::X* x[T];
  LEYDEN_UNROLL for (int t = 0; t < T; ++t) x[t] = static_cast<const typename Dot::X*>(tokens[t].x) + panel.from * Dot::kUnits;
  for (int64_t begin = 0, run = panel.from / each; begin < steps; begin += each, ++run) {
    const int64_t end = std::min(steps, begin + each);
    for (int64_t row = 0; row < rows; row += R) {
      for (auto& next : panel.next) next.advance();
      panel.inputs.advance();
      if (panel.from > 0)
        LEYDEN_UNROLL for (int t = 0; t < T; ++t) prefetch(tokens[t].y + band.first + row + R - 1, 0);
      const auto* units = panel.units + row * steps * Dot::kUnits;
      typename Dot::Sums sums[R][T] = {};
      for (int64_t step = begin; step < end; ++step)
        LEYDEN_UNROLL for (int u = 0; u < Dot::kUnits; ++u)
          Dot::add(units + (step * Dot::kUnits + u) * R, x, step * Dot::kUnits + u, sums);
      F* totals = panel.totals + row * T;
      LEYDEN_UNROLL for (int r = 0; r < R; ++r)
        LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
          const F total = Dot::close(sums[r][t], tokens[t].scales + run, begin ? totals[r * T + t] : F{});
          if (end < steps) totals[r * T + t] = total;
          else if (row + r < rows) tokens[t].put(band.first + row + r, panel.from == 0, sum_lanes(total) * panel.factors[row + r]);
        }
    }
  }
}

template <class Fmt>
void fill_panel(const Band& band, const Panel<typename Fmt::Dot>& panel) {
  using Dot = typename Fmt::Dot;
  constexpr int R = Dot::kTileRows;
  const int64_t steps = panel.to - panel.from;
  for (int64_t row = 0; row < round_up(band.rows, R); ++row) {
    const int64_t from = std::min(row, band.rows - 1);
    const MappedRow<Fmt> source(band, from);
    panel.factors[row] = band.factor<Fmt>(from);
    auto* out = panel.units + row / R * R * steps * Dot::kUnits + row % R;
    for (int64_t step = 0; step < steps; ++step) {
      typename Dot::W w[Dot::kUnits];
      source.decode(panel.from + step, w);
      LEYDEN_UNROLL for (int u = 0; u < Dot::kUnits; ++u) out[(step * Dot::kUnits + u) * R] = w[u];
    }
  }
}

inline thread_local Scratch panel_memory[3];

template <class Dot>
void multiply_panels(const Band& band, void (*fill)(const Band&, const Panel<Dot>&), const Token* tokens, int64_t count) {
  constexpr int64_t kStepBytes = Dot::kUnits * sizeof(typename Dot::X);
  const int64_t slab = slab_steps<Dot>(band.steps), rows = round_up(band.rows, Dot::kTileRows);
  // This thread's next band most likely follows in memory: fetch it while this one is multiplied.
  const int64_t groups = ceil_div(count, Dot::kTileTokens);
  const int64_t tiles = groups * rows / Dot::kTileRows * ceil_div(band.steps, Dot::kRunSteps);
  const int64_t bytes = band.rows * band.row_bytes, scales = band.rows * band.row_scales;
  Panel<Dot> panel{panel_memory[0].get<typename Dot::W>(rows * slab * Dot::kUnits), panel_memory[1].get<float>(rows),
                   panel_memory[2].get<F>(rows * Dot::kTileTokens),
                   {{{band.data}, bytes, 2 * bytes, ceil_div(bytes, tiles)},
                    {{band.scales}, scales, 2 * scales, ceil_div(scales, tiles)}}, {}, 0, 0};
  for (; panel.from < band.steps; panel.from += slab) {
    panel.to = std::min(band.steps, panel.from + slab);
    fill(band, panel);
    const int64_t begin = panel.from * kStepBytes, size = (panel.to - panel.from) * kStepBytes;
    const int64_t each = ceil_div(size, rows / Dot::kTileRows * ceil_div(panel.to - panel.from, Dot::kRunSteps));
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t first = count * group / groups, end = count * (group + 1) / groups;
      panel.inputs = {{}, begin, end < count ? begin + size : begin, each};
      for (int t = 0; t < Dot::kTileTokens; ++t) panel.inputs.bases[t] = tokens[std::min(end + t, count - 1)].x;
      with_constant<Dot::kTileTokens, ceil_div(2 * Dot::kTileTokens, 3)>(  // a panel has tokens enough for that
          end - first, [&]<int T>() { multiply_panel_by<Dot, T>(band, panel, tokens + first); });
    }
  }
}

template <class Fmt>
void multiply_panel(const Band& band, const Token* tokens, int64_t count) {
  multiply_panels<typename Fmt::Dot>(band, fill_panel<Fmt>, tokens, count);
}
