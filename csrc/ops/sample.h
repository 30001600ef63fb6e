// From logits to logprobs and to a sampled token.

inline void log_softmax(Pool& pool, In logits, Out y) {
  for_rows(pool, logits.count, logits.width, [&](int64_t row) {
    const int64_t count = logits.width;
    const float top = row_max(logits[row], count);
    double sum = 0;  // in pieces: a float sum of a whole vocabulary would drop the unlikely tokens
    for (int64_t i = 0; i < count; i += 256)
      sum += exponentiate(logits[row] + i, std::min<int64_t>(256, count - i), top, 1, y[row] + i);
    const auto shift = static_cast<float>(std::log(sum));
    for (int64_t i = 0; i < count; i += kLanes)
      store(y[row] + i, count - i, load(logits[row] + i, count - i) - top - shift);
  });
}

// A token's noise, uniform in (0, 1): output `token + 1` of SplitMix64 started at `key`.
LEYDEN_INLINE double noise(uint64_t key, uint64_t token) {
  uint64_t z = key + (token + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return (static_cast<double>(static_cast<int64_t>((z ^ z >> 31) >> 12)) + 0.5) * 0x1p-52;
}

// Of the tokens that weigh more than `floor`, the one with the highest weight / -log(1 - noise).
inline int64_t race(const float* weights, int64_t count, float floor, uint64_t key) {
  int64_t winner = -1;
  double best = 0;
  for (int64_t token = 0; token < count; ++token) {
    if (!(weights[token] > floor)) continue;
    const double u = noise(key, token);
    if (weights[token] <= best * u) continue;  // -log(1 - u) >= u, so it cannot win
    const double score = weights[token] / -std::log1p(-u);
    if (score > best) best = score, winner = token;
  }
  return winner;
}

inline double mass_above(const float* weights, int64_t count, float floor) {
  double mass = 0;
  for (int64_t begin = 0; begin < count; begin += 256) {
    F sum = {};
    for (int64_t i = begin; i < std::min(count, begin + 256); i += kLanes) {
      const F w = load(weights + i, count - i);
      sum += w > floor ? w : F{};
    }
    mass += sum_lanes(sum);
  }
  return mass;
}

// No sort: a winner that falls outside top-p rules out every token that weighs no more than it does,
// and the race is run again with the same noise. That takes 1 / top_p rounds or fewer, on average.
// Returns -1 if the logits hold no finite maximum.
inline int64_t sample(Pool& pool, const float* logits, int64_t count, const Sampling& how) {
  int64_t winner = -1;
  pool.run(1, [&](int64_t) {
    const float top = row_max(logits, count);
    if (!std::isfinite(top)) return;
    if (how.temperature == 0) {
      winner = std::find(logits, logits + count, top) - logits;
      return;
    }
    static thread_local Scratch memory;
    float* weights = memory.get<float>(count);
    float floor = 0;
    if (how.top_k > 0 && how.top_k < count) {
      exponentiate(logits, count, top, 1 / how.temperature, weights);
      std::replace_if(weights, weights + count, [](float w) { return std::isnan(w); }, 0.f);
      std::nth_element(weights, weights + count - how.top_k, weights + count);
      const float least = weights[count - how.top_k];
      floor = least > 0 ? std::nextafter(least, 0.f) : 0;
    }
    exponentiate(logits, count, top, 1 / how.temperature, weights);
    const double nucleus = how.top_p < 1 ? how.top_p * mass_above(weights, count, floor) : 0;
    for (;;) {
      winner = race(weights, count, floor, how.key);
      if (winner < 0 || how.top_p >= 1) return;
      floor = weights[winner];
      const double above = mass_above(weights, count, floor);
      if (above == 0 || above < nucleus) return;
    }
  });
  return winner;
}
