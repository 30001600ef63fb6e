// The Mamba-2 recurrence, token by token. A task takes one head of one sequence, in strips of its
// channels; a strip's state is [state index][channel], and stays in the first-level cache.

// V vectors of channels from `channel` on; only with Whole false may the one vector be short.
template <int V, bool Whole>
void scan_strip(const Scan& in, const Segment& segment, int64_t head, int64_t channel, int64_t strip,
                const float* steps, const float* decays, Out y) {
  const int64_t width = Whole ? V * kLanes : strip, size = in.b.width / in.groups;
  const int64_t group_at = head / (in.dt.width / in.groups) * size;
  float* state = in.states[segment.slot] + channel * size;
  if (segment.position == 0) std::fill_n(state, width * size, 0.f);

  for (int64_t t = 0; t < segment.count; ++t) {
    if (t == segment.count - segment.tentative) {  // the rest goes on in a copy of this one strip
      static thread_local Scratch memory;
      state = static_cast<float*>(std::memcpy(memory.get<float>(width * size), state, width * size * sizeof(float)));
    }
    const int64_t row = segment.row + t;
    const float *x = in.x[row] + channel, *b = in.b[row] + group_at, *c = in.c[row] + group_at;
    if (t + 1 < segment.count) {  // rows lie pages apart, where the hardware does not look ahead
      const auto ahead = [](const float* p, int64_t count) {
        for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(p + i);
      };
      ahead(x + in.x.stride, width);
      ahead(b + in.b.stride, size);
      ahead(c + in.c.stride, size);
    }
    const F decay = splat(decays[t]);
    F input[V], out[V];
    LEYDEN_UNROLL for (int v = 0; v < V; ++v) {
      const F value = load(x + v * kLanes, width);
      input[v] = value * steps[t];
      out[v] = value * in.d[head];
    }
    for (int64_t n = 0; n < size; ++n) {
      const F write = splat(b[n]), read = splat(c[n]);
      LEYDEN_UNROLL for (int v = 0; v < V; ++v) {
        float* at = state + n * width + v * kLanes;
        const F s = mul_add(load(at, width), decay, input[v] * write);
        store(at, width, s);
        out[v] = mul_add(s, read, out[v]);
      }
    }
    LEYDEN_UNROLL for (int v = 0; v < V; ++v) store(y[row] + channel + v * kLanes, width, out[v]);
  }
}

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
      scan_strip<kScanStripVectors, true>(in, segment, head, channel, 0, steps, decays, y);
    for (; channel < end; channel += kLanes)
      scan_strip<1, false>(in, segment, head, channel, std::min<int64_t>(kLanes, end - channel), steps, decays, y);
  });
}
