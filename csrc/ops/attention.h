// Attention over paged keys and values. Positions are cut into spans at fixed absolute
// places. Each span is attended to afresh, and the spans' results are merged in order, so it makes
// no difference which thread took a span or which other queries went with it.

// Rounds to nearest, and saturates: a cached value is always finite.
inline uint16_t to_f16(float x) {
  const auto sign = static_cast<uint16_t>(std::bit_cast<uint32_t>(x) >> 16 & 0x8000);
  const float size = std::fabs(x) < 65504.f ? std::fabs(x) : 65504.f;
  if (size < 0x1p-14f) return sign | (std::bit_cast<uint32_t>(size + 0.5f) & 0x7FF);
  const uint32_t bits = std::bit_cast<uint32_t>(size) - (112 << 23);
  return sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13;
}

// One KV head of one sequence. A Value is a half (uint16_t) or an int8_t.
struct KvHead {
  const Attention& in;
  const Segment& segment;
  int64_t head;

  template <class Value>
  Value* page(int64_t position) const {
    const int64_t number = position / kPageTokens;
    uint8_t* page = in.ring ? in.cache[segment.slot] + number % in.ring_pages() * in.page_bytes()
                            : in.cache[segment.pages[number]];
    return reinterpret_cast<Value*>(page + head * head_page_bytes(in.head_dim, sizeof(Value) == 1));
  }
  template <class Value>
  Value* keys(int64_t position) const { return page<Value>(position) + position % kPageTokens; }
  template <class Value>
  Value* values(int64_t position) const {
    return page<Value>(position) + in.head_dim * kPageTokens + position % kPageTokens * value_width(in.head_dim);
  }
  float* scales(int64_t position, bool of_values) const {
    int8_t* end = page<int8_t>(position) + kPageTokens * (in.head_dim + value_width(in.head_dim));
    return reinterpret_cast<float*>(end) + of_values * kPageTokens + position % kPageTokens;
  }

  // Rounds a key or a value to 8 bits, and returns its scale, which is finite whatever it held.
  float narrowed(const float* x, int8_t* out, int64_t stride) const {
    float peak = 1e-30f;
    for (int64_t d = 0; d < in.head_dim; ++d) peak = std::fabs(x[d]) < 65504.f ? std::max(peak, std::fabs(x[d])) : 65504.f;
    for (int64_t d = 0; d < in.head_dim; ++d)
      out[d * stride] = static_cast<int8_t>(std::bit_cast<uint32_t>(std::clamp(x[d], -peak, peak) * (127 / peak) + kRounder));
    return peak / 127;
  }
  void append(int64_t t) const {
    const int64_t at = segment.position + t;
    const float *k = in.k[segment.row + t] + head * in.head_dim, *v = in.v[segment.row + t] + head * in.head_dim;
    if (in.narrow) {
      *scales(at, false) = narrowed(k, keys<int8_t>(at), kPageTokens);
      *scales(at, true) = narrowed(v, values<int8_t>(at), 1);
      return;
    }
    uint16_t *key = keys<uint16_t>(at), *value = values<uint16_t>(at);
    for (int64_t d = 0; d < in.head_dim; ++d) {
      key[d * kPageTokens] = to_f16(k[d]);
      value[d] = to_f16(v[d]);
    }
  }
};

LEYDEN_INLINE F load_kv(const uint16_t* p) { return load_f16(p); }
LEYDEN_INLINE F load_kv(const int8_t* p) { return load_i8(p); }

// c[m][0 .. 2 * kLanes) (+)= the sum, in order of i, of a[m][i] * b[i][0 .. 2 * kLanes).
template <int M, class Value>
void outer_tile(In a, Rows<const Value> b, bool accumulate, Out c) {
  F sums[M][2];
  LEYDEN_UNROLL for (int m = 0; m < M; ++m)
    LEYDEN_UNROLL for (int v = 0; v < 2; ++v) sums[m][v] = accumulate ? load(c[m] + v * kLanes) : F{};
  for (int64_t i = 0; i < b.count; ++i) {
    const F left = load_kv(b[i]), right = load_kv(b[i] + kLanes);
    LEYDEN_UNROLL for (int m = 0; m < M; ++m) {
      const F factor = splat(a[m][i]);
      sums[m][0] = mul_add(factor, left, sums[m][0]);
      sums[m][1] = mul_add(factor, right, sums[m][1]);
    }
  }
  LEYDEN_UNROLL for (int m = 0; m < M; ++m)
    LEYDEN_UNROLL for (int v = 0; v < 2; ++v) store(c[m] + v * kLanes, sums[m][v]);
}

// c (+)= a * b, with b's columns taken up to a multiple of 2 * kLanes.
template <class Value>
void outer_product(In a, Rows<const Value> b, bool accumulate, Out c) {
  const int64_t groups = ceil_div(a.count, kQueryTile);
  for (int64_t group = 0; group < groups; ++group) {
    const int64_t first = a.count * group / groups;
    with_constant<kQueryTile>(a.count * (group + 1) / groups - first, [&]<int M>() {
      for (int64_t column = 0; column < b.width; column += 2 * kLanes)
        outer_tile<M, Value>({a[first], M, a.width, a.stride}, {b.data + column, b.count, 2 * kLanes, b.stride},
                             accumulate, {c[first] + column, M, 2 * kLanes, c.stride});
    });
  }
}

// The queries of neighbouring tokens that share a KV head, which is read once for all of them.
// A query's result over some spans is a row of `stride()` floats: its weighted values, then its top
// score and the sum of its weights. A sum of 0 means that it saw no position.
struct QueryBlock {
  KvHead kv;
  int64_t first, tokens;  // within the segment

  int64_t group() const { return kv.in.q.width / kv.in.k.width; }
  int64_t queries() const { return tokens * group(); }
  int64_t width() const { return value_width(kv.in.head_dim); }
  int64_t stride() const { return width() + 16; }
  int64_t position_of(int64_t query) const { return kv.segment.position + first + query / group(); }
  // The positions that a query sees, and those that any of them does.
  int64_t begin_of(int64_t query) const {
    return kv.in.window ? std::max(kv.in.skip, position_of(query) + 1 - kv.in.window) : kv.in.skip;
  }
  int64_t end_of(int64_t query) const {
    return kv.in.causal ? position_of(query) + 1 : kv.segment.position + kv.segment.count;
  }
  int64_t begin() const { return std::min(begin_of(0), end() - 1); }
  int64_t end() const { return end_of(queries() - 1); }
  // Spans are counted from the first that it sees.
  int64_t spans() const { return ceil_div(end(), kSpan) - begin() / kSpan; }
  int64_t row_of(int64_t query) const { return kv.segment.row + first + query / group(); }
  int64_t column_of(int64_t query) const { return (kv.head * group() + query % group()) * kv.in.head_dim; }

  In gather() const {
    static thread_local Scratch memory;
    const int64_t dim = kv.in.head_dim;
    float* q = memory.get<float>(queries() * dim);
    for (int64_t i = 0; i < queries(); ++i) std::copy_n(kv.in.q[row_of(i)] + column_of(i), dim, q + i * dim);
    return {q, queries(), dim, dim};
  }

  void attend(In q, int64_t span, float* result) const {
    kv.in.narrow ? attend_to<int8_t>(q, span, result) : attend_to<uint16_t>(q, span, result);
  }

  void rescale(float* row, int64_t start, int64_t count, bool of_values) const {
    for (int64_t at = 0; at < count; at += kLanes)
      store(row + at, count - at, load(row + at, count - at) * load(kv.scales(start + at, of_values), count - at));
  }

  template <class Value>
  void attend_to(In q, int64_t span, float* result) const {
    static thread_local Scratch memory;
    constexpr int64_t kStride = kSpan + 16;
    float* scores = memory.get<float>(q.count * kStride);
    const int64_t start = (begin() / kSpan + span) * kSpan, length = std::min(kSpan, end() - start);
    const int64_t from = std::max<int64_t>(begin() - start, 0);  // what lies before it in a ring may be anything
    const float factor = 1 / std::sqrt(static_cast<float>(q.width));

    for (int64_t at = from / kPageTokens * kPageTokens; at < length; at += kPageTokens)
      outer_product<Value>(q, {kv.keys<Value>(start + at), q.width, std::min(kPageTokens, length - at), kPageTokens},
                           false, {scores + at, q.count, kPageTokens, kStride});
    for (int64_t i = 0; i < q.count; ++i) {
      float *row = scores + i * kStride, *stats = result + i * stride() + width();
      const int64_t hidden = std::clamp<int64_t>(begin_of(i) - start, 0, length);
      const int64_t reach = std::clamp<int64_t>(end_of(i) - start, 0, length);
      const int64_t seen = hidden < reach ? reach : 0;
      if (sizeof(Value) == 1) rescale(row, start, seen, false);
      std::fill_n(row, hidden, -kInfinity);
      stats[0] = row_max(row, seen);
      stats[1] = exponentiate(row, seen, stats[0], factor, row);
      if (sizeof(Value) == 1) rescale(row, start, seen, true);
      std::fill_n(row, hidden, 0.f);
      std::fill(row + seen, row + length, 0.f);
    }
    for (int64_t at = from, count; at < length; at += count) {
      count = std::min(kPageTokens - at % kPageTokens, length - at);
      outer_product<Value>({scores + at, q.count, count, kStride}, {kv.values<Value>(start + at), count, width(), width()},
                           at > from, {result, q.count, width(), stride()});
    }
  }

  void merge(float* total, const float* next) const {
    const float factor = 1 / std::sqrt(static_cast<float>(kv.in.head_dim));
    for (int64_t i = 0; i < queries(); ++i, total += stride(), next += stride()) {
      float* stats = total + width();
      const float next_top = next[width()], next_sum = next[width() + 1];
      if (next_sum == 0) continue;
      const float top = std::max(stats[0], next_top);
      const F keep = exponential(splat((stats[0] - top) * factor)), add = exponential(splat((next_top - top) * factor));
      for (int64_t d = 0; d < width(); d += kLanes) store(total + d, mul_add(load(next + d), add, load(total + d) * keep));
      stats[0] = top;
      stats[1] = stats[1] * keep[0] + next_sum * add[0];
    }
  }

  void finish(const float* total, Out y) const {
    const int64_t dim = kv.in.head_dim;
    const float factor = 1 / std::sqrt(static_cast<float>(dim));
    for (int64_t i = 0; i < queries(); ++i, total += stride()) {
      float sum = total[width() + 1];
      if (kv.in.sinks) sum += exponential(splat(kv.in.sinks[column_of(i) / dim] - total[width()] * factor))[0];
      for (int64_t d = 0; d < dim; d += kLanes) store(y[row_of(i)] + column_of(i) + d, dim - d, load(total + d) / sum);
    }
  }
};

// A task takes a block through all of its spans.
inline void attend_by_block(Pool& pool, std::span<const QueryBlock> blocks, Out y) {
  pool.run(std::ssize(blocks), [&](int64_t task) {
    static thread_local Scratch memory;
    const QueryBlock& block = blocks[task];
    const int64_t size = block.queries() * block.stride();
    float* total = memory.get<float>(2 * size);
    const In q = block.gather();
    block.attend(q, 0, total);
    for (int64_t span = 1; span < block.spans(); ++span) {
      block.attend(q, span, total + size);
      block.merge(total, total + size);
    }
    block.finish(total, y);
  });
}

// A task takes one span of a block: for steps with too few blocks to keep every thread busy.
// The spans go in waves, so that the results that wait to be merged do not grow with the context.
inline void attend_by_span(Pool& pool, std::span<const QueryBlock> blocks, int64_t most_spans, int64_t size, Out y) {
  static thread_local Scratch memory;
  const int64_t count = std::ssize(blocks), span_bytes = count * size * sizeof(float);
  const int64_t enough_for_the_threads = ceil_div(kTasksPerThread * pool.threads(), count);
  const int64_t wave = std::min(most_spans, std::max(kWaveBytes / span_bytes, enough_for_the_threads));
  float* results = memory.get<float>(count * (1 + wave) * size);
  // A block's first result has a place of its own, since the others are merged into it.
  const auto result_of = [&](int64_t block, int64_t span) {
    const int64_t place = span == 0 ? 0 : 1 + span % wave;
    return results + (block * (1 + wave) + place) * size;
  };

  for (int64_t first = 0; first < most_spans; first += wave) {
    const int64_t spans = std::min(wave, most_spans - first), end = first + spans;
    pool.run(count * spans, [&](int64_t task) {
      const int64_t index = task / spans, span = first + task % spans;
      const QueryBlock& block = blocks[index];
      if (span < block.spans()) block.attend(block.gather(), span, result_of(index, span));
    });
    pool.run(count, [&](int64_t index) {
      const QueryBlock& block = blocks[index];
      float* total = result_of(index, 0);
      for (int64_t span = std::max<int64_t>(first, 1); span < std::min(end, block.spans()); ++span)
        block.merge(total, result_of(index, span));
      if (end == most_spans) block.finish(total, y);
    });
  }
}

inline void remember(Pool& pool, const Attention& in) {
  const int64_t heads = in.k.width / in.head_dim;
  std::vector<std::tuple<const Segment*, int64_t, int64_t>> parts;  // of a segment, within one page
  for (const Segment& s : in.segments) {
    // Rows that later ones would overwrite are left out, or their tasks would race.
    const int64_t first = in.ring ? std::max<int64_t>(s.count - in.ring_pages() * kPageTokens, 0) : 0;
    for (int64_t t = first; t < s.count; t = std::get<2>(parts.back()))
      parts.emplace_back(&s, t, std::min(s.count, round_up(s.position + t + 1, kPageTokens) - s.position));
  }
  pool.run(std::ssize(parts) * heads, [&](int64_t task) {
    const auto& [segment, begin, end] = parts[task / heads];
    for (int64_t t = begin; t < end; ++t) KvHead{in, *segment, task % heads}.append(t);
  });
}

inline void attention(Pool& pool, const Attention& in, Out y) {
  remember(pool, in);
  const int64_t heads = in.k.width / in.head_dim, tokens = ceil_div(kQueriesPerTask, in.q.width / in.k.width);
  std::vector<QueryBlock> blocks;
  int64_t most_spans = 0, size = 0;
  for (const Segment& segment : in.segments)
    for (int64_t head = 0; head < heads; ++head)
      for (int64_t first = 0; first < segment.count; first += tokens) {
        blocks.push_back({{in, segment, head}, first, std::min(tokens, segment.count - first)});
        most_spans = std::max(most_spans, blocks.back().spans());
        size = std::max(size, blocks.back().queries() * blocks.back().stride());
      }
  if (pool.threads() > 1 && std::ssize(blocks) < kTasksPerThread * pool.threads() && most_spans > 1)
    attend_by_span(pool, blocks, most_spans, size, y);
  else
    attend_by_block(pool, blocks, y);
}
