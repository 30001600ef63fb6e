// From logits to logprobs and to a sampled token.

inline void log_softmax(Pool& pool, In logits, Out y) {
  for_rows(pool, logits.count, logits.width, [&](int64_t row) {
    const int64_t count = logits.width;
    const float top = row_max(logits[row], count);
    double sum = 0;  // in pieces: a float sum of a whole vocabulary would drop the unlikely tokens
    for (int64_t i = 0; i < count; i += kFloatSumTerms)
      sum += exponentiate(logits[row] + i, std::min<int64_t>(kFloatSumTerms, count - i), top, 1, y[row] + i);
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

// body(begin, end) for each piece, in order. Their size is fixed, so no result depends on the threads.
template <class Body>
auto over_pieces(Pool& pool, int64_t count, const Body& body) {
  std::vector<decltype(body(count, count))> results(ceil_div(count, kSamplePiece));
  pool.run(std::ssize(results), [&](int64_t piece) {
    results[piece] = body(piece * kSamplePiece, std::min(count, (piece + 1) * kSamplePiece));
  });
  return results;
}

// Of the tokens that weigh more than `floor`, the first with the highest weight / -log(1 - noise).
inline int64_t race(Pool& pool, const float* weights, int64_t count, float floor, uint64_t key) {
  struct Leader {
    int64_t token = -1;
    double score = 0;
  };
  const auto leaders = over_pieces(pool, count, [&](int64_t begin, int64_t end) {
    Leader best;
    for (int64_t token = begin; token < end; ++token) {
      if (!(weights[token] > floor)) continue;
      const double u = noise(key, token);
      if (weights[token] <= best.score * u) continue;  // -log(1 - u) >= u, so it cannot win
      const double score = weights[token] / -std::log1p(-u);
      if (score > best.score) best = {token, score};
    }
    return best;
  });
  Leader best;
  for (const Leader& leader : leaders)
    if (leader.score > best.score) best = leader;
  return best.token;
}

inline double mass_above(Pool& pool, const float* weights, int64_t count, float floor) {
  const auto masses = over_pieces(pool, count, [&](int64_t first, int64_t end) {
    double mass = 0;
    for (int64_t begin = first; begin < end; begin += kFloatSumTerms) {
      F sum = {};
      for (int64_t i = begin; i < std::min(end, begin + kFloatSumTerms); i += kLanes) {
        const F w = load(weights + i, end - i);
        sum += w > floor ? w : F{};
      }
      mass += sum_lanes(sum);
    }
    return mass;
  });
  return std::accumulate(masses.begin(), masses.end(), 0.0);
}

// No sort: a winner that falls outside top-p rules out every token that weighs no more than it does,
// and the race is run again with the same noise. That takes 1 / top_p rounds or fewer, on average.
// Returns -1 if the logits hold no finite maximum.
inline int64_t sample(Pool& pool, const float* logits, int64_t count, const Sampling& how) {
  const auto tops =
      over_pieces(pool, count, [&](int64_t begin, int64_t end) { return row_max(logits + begin, end - begin); });
  const auto highest = std::max_element(tops.begin(), tops.end());
  if (highest == tops.end() || !std::isfinite(*highest)) return -1;
  const float top = *highest;
  if (how.temperature == 0) {
    const float* found = logits + (highest - tops.begin()) * kSamplePiece;
    pool.run(1, [&](int64_t) { found = std::find(found, logits + count, top); });  // in the pool's floating-point mode
    return found - logits;
  }

  static thread_local Scratch memory;
  float* weights = memory.get<float>(count);
  const auto weigh = [&] {
    over_pieces(pool, count, [&](int64_t begin, int64_t end) {
      return exponentiate(logits + begin, end - begin, top, 1 / how.temperature, weights + begin);
    });
  };
  float floor = 0;
  if (how.top_k > 0 && how.top_k < count) {
    weigh();
    std::replace_if(weights, weights + count, [](float w) { return std::isnan(w); }, 0.f);
    std::nth_element(weights, weights + count - how.top_k, weights + count);
    const float least = weights[count - how.top_k];
    floor = least > 0 ? std::nextafter(least, 0.f) : 0;
  }
  weigh();
  const double nucleus = how.top_p < 1 ? how.top_p * mass_above(pool, weights, count, floor) : 0;
  for (;;) {
    const int64_t winner = race(pool, weights, count, floor, how.key);
    if (winner < 0 || how.top_p >= 1) return winner;
    floor = weights[winner];
    const double above = mass_above(pool, weights, count, floor);
    if (above == 0 || above < nucleus) return winner;
  }
}
