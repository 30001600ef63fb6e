// Rotary positions: column i of a head turns with column i + head_dim / 2.

inline void rope(Pool& pool, In x, In cos, In sin, Out y) {
  const int64_t half = cos.width;
  for_rows(pool, x.count, x.width, [&](int64_t row) {
    for (int64_t head = 0; head < x.width; head += 2 * half)
      for (int64_t i = 0; i < half; i += kLanes) {
        const int64_t left = half - i, at = head + i;
        const F a = load(x[row] + at, left), b = load(x[row] + at + half, left);
        const F c = load(cos[row] + i, left), s = load(sin[row] + i, left);
        store(y[row] + at, left, a * c - b * s);
        store(y[row] + at + half, left, b * c + a * s);
      }
  });
}
