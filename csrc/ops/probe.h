// The machine's ceilings: bare loops of what the ops are made of, on every thread.

// Twelve independent chains of one instruction. Returns the multiply-adds done.
template <class V, class Step>
double spin(int per_lane, const Step& step) {
  constexpr int kTurns = 20000;
  V sums[12] = {};
  U operand = U{} + 0x01010101;
  for (int turn = 0; turn < kTurns; ++turn)
    LEYDEN_UNROLL for (V& sum : sums) sum = pinned(step(sum, operand = pinned(operand)));
  return 12.0 * kTurns * kLanes * per_lane;
}

// Returns the bytes read, or the multiply-adds done: none on tiles, which only the AMX tier has.
inline double probe(Pool& pool, Ceiling kind, In memory) {
  std::vector<double> done(kind == Ceiling::kRead ? memory.count : 64 * pool.threads());
  pool.run(std::ssize(done), [&](int64_t task) {
    if (kind == Ceiling::kFloat) done[task] = spin<F>(1, [&](F s, U v) { return mul_add((F)v, (F)v, s); });
    if (kind == Ceiling::kShort) done[task] = spin<U>(2, [&](U s, U v) { return dot_shorts(s, v, v); });
    if (kind == Ceiling::kByte) done[task] = spin<U>(4, [&](U s, U v) { return dot_bytes(s, v, v); });
    if (kind != Ceiling::kRead) return;
    const int64_t part = memory.width / kStreams / 16 * 16;
    U seen = {};
    for (int64_t at = 0; at < part; at += 16)
      LEYDEN_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
        const float* line = memory[task] + stream * part + at;
        prefetch(line, kNearPrefetchBytes);
        seen = pinned(seen | (U)load(line));
      }
    done[task] = 1.0 * kStreams * part * sizeof(float);
  });
  return std::accumulate(done.begin(), done.end(), 0.0);
}
