// Elementwise activations.

// max(x, 0)^2. `y` may be `x`.
inline void relu2(Pool& pool, In x, Out y) {
  for_rows(pool, x.count, x.width, [&](int64_t row) {
    for (int64_t i = 0; i < x.width; i += kLanes) {
      const F v = max_of(F{}, load(x[row] + i, x.width - i));
      store(y[row] + i, x.width - i, v * v);
    }
  });
}

inline void silu_gate(Pool& pool, In x, In gate, Out y) {
  for_rows(pool, x.count, x.width, [&](int64_t row) {
    for (int64_t i = 0; i < x.width; i += kLanes) {
      const int64_t left = x.width - i;
      store(y[row] + i, left, load(x[row] + i, left) * silu(load(gate[row] + i, left)));
    }
  });
}
