// Matrix products in the AMX tier: sharing rows and tokens among threads, each of which encodes its own inputs.
#pragma once

#include "matmul/amx/few_tokens.h"
#include "matmul/linear.h"

template <class Fmt>
constexpr int64_t kPassTokens = kMostSumTiles * kLanes / Fmt::kTerms;

// Some tokens, encoded. A thread keeps them, since its next task nearly always has the same.
class TileInputs {
 public:
  template <class Fmt>
  void multiply(const Matrix& m, int64_t first_row, int64_t end_row, uint64_t call, std::span<const RowPair> pairs, In x, Out y) {
    const bool few = std::is_same_v<Fmt, TileNVFP4> && std::ssize(pairs) <= kMostTokensWithoutTiles;
    if (call != call_ || pairs.data() != pairs_) {
      call_ = 0;
      tokens_.clear();
      for (const RowPair pair : pairs) tokens_.emplace_back(x[pair.x], x.width, y[pair.y]);
      few ? encode_few(x.width) : encode_passes<Fmt>(x.width);
      call_ = call;
      pairs_ = pairs.data();
    }
    if (!few) return multiply_strips<Fmt>(m, first_row, end_row, passes_);
    with_constant<kMostTokensWithoutTiles>(std::ssize(tokens_), [&]<int T>() {
      stream_strips<T>(m, first_row, end_row, tokens_.data(), units_);
    });
  }

 private:
  void encode_few(int64_t width) {
    const int64_t steps = ceil_div(width, kUnitColumns);
    units_ = memory_.get<SignedUnit>(std::ssize(tokens_) * steps);
    for (int64_t t = 0; t < std::ssize(tokens_); ++t) encode_units(tokens_[t], width, units_ + t * steps);
  }

  template <class Fmt>
  void encode_passes(int64_t columns) {
    const int width = std::min<int>(kLanes, std::bit_ceil(tokens_.size() * Fmt::kTerms));
    const int64_t tile_bytes = round_up(columns, kStepColumns) * width * sizeof(uint16_t);  // for all the columns
    int64_t tiles = 0;
    passes_.clear();
    for (std::span<const ScaledToken> left = tokens_; !left.empty(); left = left.subspan(passes_.back().tokens.size())) {
      const int64_t count = std::min(kPassTokens<Fmt>, std::ssize(left));
      passes_.push_back({left.first(count), static_cast<int>(ceil_div(count * Fmt::kTerms, kLanes)), width, nullptr});
      tiles += passes_.back().tiles;
    }
    uint8_t* to = memory_.get<uint8_t>(tiles * tile_bytes + sizeof(U));
    for (Pass& pass : passes_) {
      pass.x = std::exchange(to, to + pass.tiles * tile_bytes);
      for (int tile = 0; tile < pass.tiles; ++tile) encode_tile<Fmt>(pass, tile, columns);
    }
  }

  uint64_t call_ = 0;
  const RowPair* pairs_ = nullptr;
  std::vector<ScaledToken> tokens_;
  std::vector<Pass> passes_;
  SignedUnit* units_ = nullptr;
  Scratch memory_;
};

inline thread_local TileInputs tile_inputs;
inline std::atomic<uint64_t> calls_on_tiles = 0;

// As `multiply`, which takes the formats that the tiles do not.
inline void multiply_on_tiles(Pool& pool, std::span<const Product> products, std::span<const RowPair> pairs, In x, Out y) {
  struct Task {
    const Matrix* matrix;
    int64_t first_row, end_row;
    std::span<const RowPair> pairs;
  };
  std::vector<Task> tasks;
  std::vector<Product> others;
  for (const Product& product : products) {
    const Matrix& m = *product.matrix;
    const bool on_tiles = with_tile_format(m.format, [&]<class Fmt>() {
      const int64_t pass_bytes = kMostSumTiles * kLanes * m.columns * sizeof(uint16_t);
      const int64_t most_tokens = std::max<int64_t>(1, kTileInputBytes / pass_bytes) * kPassTokens<Fmt>;
      const int64_t sets = std::ssize(products) * ceil_div(product.count, most_tokens);
      const Bands bands(m.rows, kTileRows, kStreamBytes / m.row_bytes(), sets, pool.threads());
      for (int64_t first = 0; first < product.count; first += most_tokens) {
        const auto own = pairs.subspan(product.first + first, std::min(most_tokens, product.count - first));
        for (int64_t band = 0; band < bands.count(); ++band)
          tasks.push_back({&m, bands.first_row(band), bands.first_row(band + 1), own});
      }
    });
    if (!on_tiles) others.push_back(product);
  }
  if (!others.empty()) multiply(pool, others, pairs, x, y);
  const uint64_t call = ++calls_on_tiles;
  pool.run(std::ssize(tasks), [&](int64_t i) {
    const Task& task = tasks[i];
    with_tile_format(task.matrix->format, [&]<class Fmt>() {
      tile_inputs.multiply<Fmt>(*task.matrix, task.first_row, task.end_row, call, task.pairs, x, y);
    });
  });
}
