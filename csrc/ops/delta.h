// The gated delta rule, token by token. A task takes one value head of one sequence, in strips of its channels,
// which do not interact; a strip's state is [key index][channel], and stays in the first-level cache.

// The factors of one token in one head. Those of its query and key bring them to their lengths.
struct DeltaStep {
  float decay, beta, query, key;
};

// V vectors of channels from `channel` on; only with Whole false may the one vector be short.
template <int V, bool Whole>
void delta_strip(const Delta& in, const Segment& segment, int64_t key_at, int64_t channel, int64_t strip,
                 const DeltaStep* steps, Out y) {
  const int64_t width = Whole ? V * kLanes : strip, size = in.k.width / in.key_heads;
  float* state = in.states[segment.slot] + channel * size;
  if (segment.position == 0) std::fill_n(state, width * size, 0.f);

  F recalled[V] = {};  // key @ state. The pass that writes one token's state makes the next token's.
  for (int64_t n = 0; n < size; ++n) {
    prefetch(state + n * width, 2048);
    prefetch(state + n * width, 2048 + 64);
    LEYDEN_UNROLL for (int v = 0; v < V; ++v)
      recalled[v] = mul_add(load(state + n * width + v * kLanes, width), splat(in.k[segment.row][key_at + n]), recalled[v]);
  }
  for (int64_t t = 0; t < segment.count; ++t) {
    if (t == segment.count - segment.tentative) {  // the rest goes on in a copy of this one strip
      static thread_local Scratch memory;
      state = static_cast<float*>(std::memcpy(memory.get<float>(width * size), state, width * size * sizeof(float)));
    }
    const int64_t row = segment.row + t;
    const float *q = in.q[row] + key_at, *k = in.k[row] + key_at, *next = t + 1 < segment.count ? k + in.k.stride : k;
    for (int64_t i = 0; i < size; i += 16) {  // rows lie pages apart, where the hardware does not look ahead
      prefetch(q + i, 4 * in.q.stride);
      prefetch(k + i, 8 * in.k.stride);
    }
    for (int64_t i = 0; i < width; i += 16) prefetch(in.v[row] + channel + i, 4 * in.v.stride);
    const DeltaStep step = steps[t];
    const F decay = splat(step.decay);
    F change[V], out[V] = {};
    LEYDEN_UNROLL for (int v = 0; v < V; ++v) {
      change[v] = (load(in.v[row] + channel + v * kLanes, width) - recalled[v] * (step.decay * step.key)) * (step.beta * step.key);
      recalled[v] = F{};
    }
    for (int64_t n = 0; n < size; ++n) {
      const F write = splat(k[n]), read = splat(q[n]), recall = splat(next[n]);
      LEYDEN_UNROLL for (int v = 0; v < V; ++v) {
        float* at = state + n * width + v * kLanes;
        const F s = mul_add(load(at, width), decay, change[v] * write);
        store(at, width, s);
        out[v] = mul_add(s, read, out[v]);
        recalled[v] = mul_add(s, recall, recalled[v]);
      }
    }
    LEYDEN_UNROLL for (int v = 0; v < V; ++v) store(y[row] + channel + v * kLanes, width, out[v] * step.query);
  }
}

inline void delta(Pool& pool, const Delta& in, Out y) {
  const int64_t heads = in.dt.width, head_dim = in.v.width / heads, size = in.k.width / in.key_heads;
  pool.run(std::ssize(in.segments) * heads, [&](int64_t task) {
    const Segment& segment = in.segments[task / heads];
    const int64_t head = task % heads, key_at = size * (in.tiled ? head % in.key_heads : head / (heads / in.key_heads));
    static thread_local Scratch memory;
    DeltaStep* steps = memory.get<DeltaStep>(segment.count);
    for (int64_t t = 0, row = segment.row; t < segment.count; ++t, ++row) {
      const auto shrink = [&](In x) { return 1 / std::sqrt(sum_of_squares(x[row] + key_at, size) + 1e-6f); };
      steps[t] = {static_cast<float>(std::exp(softplus(in.dt[row][head] + in.dt_bias[head]) * in.a[head])),
                  static_cast<float>(1 / (1 + std::exp(-double{in.beta[row][head]}))),
                  shrink(in.q) / std::sqrt(static_cast<float>(size)), shrink(in.k)};
    }
    int64_t channel = head * head_dim;
    const int64_t end = channel + head_dim;
    for (; channel + kDeltaStripVectors * kLanes <= end; channel += kDeltaStripVectors * kLanes)
      delta_strip<kDeltaStripVectors, true>(in, segment, key_at, channel, 0, steps, y);
    for (; channel < end; channel += kLanes)
      delta_strip<1, false>(in, segment, key_at, channel, std::min<int64_t>(kLanes, end - channel), steps, y);
  });
}
