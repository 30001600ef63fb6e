// Mixture of experts: choosing them, and running them with a step's tokens grouped by expert.

inline void route(Pool& pool, In logits, const float* bias, bool softmax, bool normalise, float scale,
                  Rows<int32_t> chosen, Out weights) {
  const int64_t experts = logits.width;
  for_rows(pool, logits.count, experts * chosen.width, [&](int64_t row) {
    static thread_local Scratch memory;
    float* scores = memory.get<float>(experts);
    const float total = softmax ? exponentiate(logits[row], experts, row_max(logits[row], experts), 1, scores) : 0;
    for (int64_t e = 0; e < experts; e += kLanes) {
      const int64_t left = experts - e;
      store(scores + e, left, softmax ? load(scores + e, left) / total : sigmoid(load(logits[row] + e, left)));
    }
    float sum = 0;
    for (int64_t k = 0; k < chosen.width; ++k) {
      int64_t best = -1;  // a tie goes to the lower index; even NaN scores give valid experts
      for (int64_t e = 0; e < experts; ++e)
        if (!(scores[e] < 0) && (best < 0 || scores[e] + bias[e] > scores[best] + bias[best])) best = e;
      chosen[row][k] = static_cast<int32_t>(best);
      sum += weights[row][k] = scores[best];
      scores[best] = -1;
    }
    const float factor = normalise ? scale / (sum + 1e-20f) : scale;
    for (int64_t k = 0; k < chosen.width; ++k) weights[row][k] *= factor;
  });
}

// A token's experts are added in the order in which it chose them, whatever else is in the step.
template <Multiply multiply>
void moe(Pool& pool, const Moe& in, Out y) {
  const int64_t experts = std::ssize(in.up), picks = in.chosen.width, total = in.x.count * picks;
  const int64_t inner = in.up[0].rows;

  std::vector<int64_t> next(experts + 1);  // a counting sort of (token, pick) by expert
  for (int64_t row = 0; row < in.x.count; ++row)
    for (int64_t k = 0; k < picks; ++k) ++next[in.chosen[row][k] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Product> ups, downs, gates;
  for (int64_t e = 0; e < experts; ++e)
    if (const int64_t count = next[e + 1] - next[e]) {
      ups.push_back({&in.up[e], next[e], count});
      downs.push_back({&in.down[e], next[e], count});
      if (!in.gate.empty()) gates.push_back({&in.gate[e], next[e], count});
    }
  std::vector<RowPair> gather(total), scatter(total);
  for (int64_t row = 0; row < in.x.count; ++row)
    for (int64_t k = 0; k < picks; ++k) {
      const int64_t at = next[in.chosen[row][k]]++;
      gather[at] = {row, at};
      scatter[at] = {at, row * picks + k};
    }

  static thread_local Scratch hidden_memory, result_memory;
  const Out hidden{hidden_memory.get<float>(total * inner), total, inner, inner};
  const Out results{result_memory.get<float>(total * y.width), total, y.width, y.width};
  const In hidden_in{hidden.data, total, inner, inner};
  multiply(pool, ups, gather, in.x, hidden);
  if (in.gate.empty()) {
    relu2(pool, hidden_in, hidden);
  } else {
    static thread_local Scratch gate_memory;
    const Out gate{gate_memory.get<float>(total * inner), total, inner, inner};
    multiply(pool, gates, gather, in.x, gate);
    silu_gate(pool, hidden_in, {gate.data, total, inner, inner}, hidden);
  }
  multiply(pool, downs, scatter, hidden_in, results);
  for_rows(pool, y.count, y.width * picks, [&](int64_t row) {
    for (int64_t i = 0; i < y.width; i += kLanes) {
      F sum = {};
      for (int64_t k = 0; k < picks; ++k)
        sum = mul_add(splat(in.weights[row][k]), load(results[row * picks + k] + i, y.width - i), sum);
      store(y[row] + i, y.width - i, sum);
    }
  });
}
