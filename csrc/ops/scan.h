// The Mamba-2 recurrence, token by token. A task takes one head of one sequence, in strips of its
// channels; a strip's state is [state index][channel], and stays in the first-level cache.

// V vectors of channels from `channel` on; only with Whole false may the one vector be short.
template <int V, bool Whole>
struct ScanStrip {
  const Scan& in;
  const Segment& segment;
  int64_t head, channel, short_width;
  const float *steps, *decays;  // of each token
  Out y;

  LEYDEN_INLINE int64_t width() const { return Whole ? V * kLanes : short_width; }

  // Takes the state through T tokens from `first` on, in one pass over it.
  template <int T>
  void advance(float* state, int64_t first) const {
    const int64_t width = this->width(), size = in.b.width / in.groups;
    const int64_t group_at = head / (in.dt.width / in.groups) * size;
    const float *b[T], *c[T];
    F decay[T], input[T][V], out[T][V];
    LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
      const int64_t row = segment.row + first + t;
      const float* x = in.x[row] + channel;
      b[t] = in.b[row] + group_at;
      c[t] = in.c[row] + group_at;
      if (first + t + T < segment.count) {  // rows lie pages apart, where the hardware does not look ahead
        const auto ahead = [](const float* p, int64_t count) {
          for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(p + i);
        };
        ahead(x + T * in.x.stride, width);
        ahead(b[t] + T * in.b.stride, size);
        ahead(c[t] + T * in.c.stride, size);
      }
      decay[t] = splat(decays[first + t]);
      LEYDEN_UNROLL for (int v = 0; v < V; ++v) {
        const F value = load(x + v * kLanes, width);
        input[t][v] = value * steps[first + t];
        out[t][v] = value * in.d[head];
      }
    }
    for (int64_t n = 0; n < size; ++n, state += width) {
      F s[V];
      LEYDEN_UNROLL for (int v = 0; v < V; ++v) s[v] = load(state + v * kLanes, width);
      LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
        const F write = splat(b[t][n]), read = splat(c[t][n]);
        LEYDEN_UNROLL for (int v = 0; v < V; ++v) {
          s[v] = mul_add(s[v], decay[t], input[t][v] * write);
          out[t][v] = mul_add(s[v], read, out[t][v]);
        }
      }
      LEYDEN_UNROLL for (int v = 0; v < V; ++v) store(state + v * kLanes, width, s[v]);
    }
    for_tile<T, V>([&](int t, int v) { store(y[segment.row + first + t] + channel + v * kLanes, width, out[t][v]); });
  }

  void advance(float* state, int64_t first, int64_t end) const {
    for (; first + kScanTokens <= end; first += kScanTokens) advance<kScanTokens>(state, first);
    for (; first < end; ++first) advance<1>(state, first);
  }

  void run() const {
    const int64_t size = in.b.width / in.groups, kept = segment.count - segment.tentative;
    float* state = in.states[segment.slot] + channel * size;
    if (segment.position == 0) std::fill_n(state, width() * size, 0.f);
    advance(state, 0, kept);
    if (segment.tentative == 0) return;
    static thread_local Scratch memory;  // the rest goes on in a copy of this one strip
    float* copy = memory.get<float>(width() * size);
    std::copy_n(state, width() * size, copy);
    advance(copy, kept, segment.count);
  }
};

inline void scan(Pool& pool, const Scan& in, Out y) {
  const int64_t heads = in.dt.width, head_dim = in.x.width / heads;
  pool.run(std::ssize(in.segments) * heads, [&](int64_t task) {
    const Segment& segment = in.segments[task / heads];
    const int64_t head = task % heads;
    static thread_local Scratch memory;
    float* steps = memory.get<float>(2 * segment.count);
    float* decays = steps + segment.count;
    for (int64_t t = 0; t < segment.count; ++t) {
      const double step = softplus(in.dt[segment.row + t][head] + in.dt_bias[head]);
      steps[t] = static_cast<float>(step);
      decays[t] = static_cast<float>(std::exp(step * in.a[head]));
    }
    int64_t channel = head * head_dim;
    const int64_t end = channel + head_dim;
    for (; channel + kScanStripVectors * kLanes <= end; channel += kScanStripVectors * kLanes)
      ScanStrip<kScanStripVectors, true>{in, segment, head, channel, 0, steps, decays, y}.run();
    for (; channel < end; channel += kLanes)
      ScanStrip<1, false>{in, segment, head, channel, std::min<int64_t>(kLanes, end - channel), steps, decays, y}.run();
  });
}
