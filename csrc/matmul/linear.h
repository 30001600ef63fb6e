// Matrix products. Work is split over output rows, never over a sum.

// A matrix and the rows of the input and the output that it joins.
struct Product {
  const Matrix* matrix;
  int64_t first, count;  // a range of the pairs
};

struct RowPair {
  int64_t x, y;
};

// Input rows in one arithmetic's units, each followed by its runs' scales.
template <class Dot>
Rows<typename Dot::X> encode_rows(Pool& pool, In x) {
  using X = typename Dot::X;
  static thread_local Scratch memory;
  const int64_t steps = ceil_div(x.width, Dot::kColumns), units = steps * Dot::kUnits;
  const int64_t stride = units + 2 * ceil_div(ceil_div(steps, Dot::kRunSteps) * sizeof(float), sizeof(X));
  const Rows<X> out{memory.get<X>(x.count * stride), x.count, units, stride};
  for_rows(pool, x.count, x.width,
           [&](int64_t row) { Dot::encode(x[row], x.width, out[row], reinterpret_cast<float*>(out[row] + units)); });
  return out;
}

// How many rows make one task: a panel's worth, or enough of a stream to hide its start.
template <class Fmt>
int64_t band_rows(const Matrix& m, int64_t tokens, int64_t most) {
  using Dot = typename Fmt::Dot;
  const bool direct = tokens <= kMostPasses * Dot::kDirectTokens;
  const int64_t tile = direct ? kStreams : Dot::kTileRows;
  const int64_t units = slab_steps<Dot>(ceil_div(m.columns, Dot::kColumns)) * Dot::kUnits;
  const int64_t rows = direct ? kStreamBytes / m.row_bytes() : kPanelBytes / (units * sizeof(typename Dot::W));
  return round_up(std::clamp<int64_t>(rows, 1, most), tile);
}

template <class Fmt>
void multiply_rows(const Matrix& m, int64_t first, int64_t end, const Token* tokens, int64_t count) {
  const int64_t steps = ceil_div(m.columns, Fmt::Dot::kColumns), bytes = m.row_bytes(), scales = m.row_scales();
  const auto run = [&](const uint8_t* data, const uint8_t* block_scales, int64_t from, int64_t to) {
    const Band band{data, block_scales, bytes, scales, from, to - from, steps, m.scale};
    if (const int64_t passes = ceil_div(count, Fmt::Dot::kDirectTokens); passes <= kMostPasses) {
      for (int64_t pass = 0; pass < passes; ++pass)
        multiply_direct<Fmt>(band, tokens + count * pass / passes, count * (pass + 1) / passes - count * pass / passes);
      return;
    }
    if constexpr (std::is_same_v<Fmt, NVFP4>)
      if (std::none_of(tokens, tokens + count, [](const Token& token) { return *token.scales != 0; }))
        return multiply_panel<SignedNVFP4>(band, tokens, count);
    multiply_panel<Fmt>(band, tokens, count);
  };
  // Rows whose last step would run past the end of the matrix are read from a padded copy.
  const int64_t safe = std::clamp(m.rows + 1 - ceil_div(steps * Fmt::kBytes, bytes), first, end);
  if (first < safe) run(m.data + first * bytes, m.block_scales + first * scales, first, safe);
  if (safe < end) {
    const int64_t rows = end - safe, scales_at = rows * bytes + Fmt::kBytes;
    std::vector<uint8_t> copy(scales_at + rows * scales + Fmt::kScales);
    std::copy_n(m.data + safe * bytes, rows * bytes, copy.data());
    std::copy_n(m.block_scales + safe * scales, rows * scales, copy.data() + scales_at);
    run(copy.data(), scales ? copy.data() + scales_at : nullptr, safe, end);
  }
}

template <class Dot>
struct Encoded {
  Rows<typename Dot::X> rows{};
};

// For each product and each of its pairs: y[pair.y] = matrix * x[pair.x].
inline void multiply(Pool& pool, std::span<const Product> products, std::span<const RowPair> pairs, In x, Out y) {
  struct Task {
    const Product* product;
    int64_t first, end;
  };
  std::vector<Task> tasks;
  std::vector<Token> tokens(pairs.size());
  std::tuple<Encoded<FloatDot>, Encoded<ShortDot<false>>, Encoded<ShortDot<true>>, Encoded<ByteDot<false>>,
             Encoded<BlockInputs>> inputs;
  for (const Product& product : products) {
    const Matrix& m = *product.matrix;
    with_format(m.format, [&]<class Fmt>() {
      using Dot = std::conditional_t<kInBlocks<typename Fmt::Dot>, BlockInputs, typename Fmt::Dot>;
      auto& encoded = std::get<Encoded<Dot>>(inputs).rows;
      if (!encoded.data) encoded = encode_rows<Dot>(pool, x);
      for (int64_t i = product.first; i < product.first + product.count; ++i)
        tokens[i] = {encoded[pairs[i].x], reinterpret_cast<const float*>(encoded[pairs[i].x] + encoded.width), y[pairs[i].y]};
      const int64_t share = ceil_div(m.rows * std::ssize(products), 4 * pool.threads());
      const int64_t each = band_rows<Fmt>(m, product.count, share);
      for (int64_t row = 0; row < m.rows; row += each) tasks.push_back({&product, row, std::min(m.rows, row + each)});
    });
  }
  pool.run(std::ssize(tasks), [&](int64_t i) {
    const auto& [matrix, first, count] = *tasks[i].product;
    const Matrix& m = *matrix;
    const Token* mine = tokens.data() + first;
    const int64_t n = count;
    with_format(m.format, [&]<class Fmt>() { multiply_rows<Fmt>(m, tasks[i].first, tasks[i].end, mine, n); });
  });
}

inline void linear(Pool& pool, In x, const Matrix& matrix, Out y) {
  if (x.count == 0) return;
  std::vector<RowPair> pairs(x.count);
  for (int64_t row = 0; row < x.count; ++row) pairs[row] = {row, row};
  const Product product{&matrix, 0, x.count};
  multiply(pool, {&product, 1}, pairs, x, y);
}
