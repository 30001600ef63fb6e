// Causal depthwise convolution followed by SiLU. `taps` is [tap][channel], the last tap meeting the
// current token. A sequence's state is its last inputs, oldest first, as [tap - 1][channel].

inline void conv(Pool& pool, In x, In taps, const float* bias, Out states, Segments segments, Out y) {
  const int64_t share = round_up(ceil_div(x.width * std::ssize(segments), pool.threads()), kLanes);
  const int64_t each = std::clamp(share, kLeastConvChannels, kMostConvChannels);
  const int64_t blocks = ceil_div(x.width, each), kept = taps.count - 1;
  pool.run(std::ssize(segments) * blocks, [&](int64_t task) {
    const Segment& segment = segments[task / blocks];
    const int64_t begin = task % blocks * each, end = std::min(x.width, begin + each);
    const auto state = [&](int64_t i) { return states[segment.slot] + i * x.width; };
    const auto input = [&](int64_t t) -> const float* { return t < 0 ? state(kept + t) : x[segment.row + t]; };

    if (segment.position == 0)
      for (int64_t i = 0; i < kept; ++i) std::fill(state(i) + begin, state(i) + end, 0.f);
    for (int64_t t = 0; t < segment.count; ++t)
      for (int64_t c = begin; c < end; c += kLanes) {
        F sum = load(bias + c, end - c);
        for (int64_t tap = 0; tap <= kept; ++tap)
          sum = mul_add(load(taps[tap] + c, end - c), load(input(t - kept + tap) + c, end - c), sum);
        store(y[segment.row + t] + c, end - c, silu(sum));
      }
    for (int64_t i = 0; i < kept; ++i) {
      const float* from = input(segment.count - segment.tentative - kept + i);
      if (segment.tentative < segment.count) std::copy(from + begin, from + end, state(i) + begin);
    }
  });
}
