// Matrix products. Work is split over output rows, never over a sum.
#pragma once

#include "matmul/filling.h"
#include "matmul/flipping.h"
#include "matmul/formats.h"
#include "matmul/panels.h"
#include "matmul/streams.h"
#include "matmul/winograd.h"

// A matrix and the rows of the input and the output that it joins.
struct Product {
  const Matrix* matrix;
  int64_t first, count;  // a range of the pairs
};

struct RowPair {
  int64_t x, y;
};

template <class Dot>
constexpr bool needs_a_panel(int64_t tokens) { return tokens > Dot::kTiling.most_direct; }

// Input rows in one arithmetic's units, each followed by its runs' scales.
struct Encoded {
  Rows<uint8_t> rows{};  // `width` is the bytes of the units
  bool by_lane = false;  // as panels read them
};

inline thread_local Scratch reordering_memory;

template <class Dot>
Encoded encode_rows(Pool& pool, In x, bool by_lane) {
  using X = typename Dot::X;
  static thread_local Scratch memory;
  const int64_t steps = ceil_div(x.width, Dot::kColumns), bytes = steps * Dot::kUnits * sizeof(X);
  const int64_t runs = ceil_div(steps, Dot::kRunSteps), notes_at = bytes + runs * sizeof(float);
  const bool takes_notes = kCanUseWinograd<Dot> && by_lane && adds_while_it_multiplies();
  // An odd number of lines, so that a tile's tokens do not compete for the same sets of the cache.
  const int64_t stride = (ceil_div(notes_at + takes_notes * runs * sizeof(WinogradDot::Notes), 64) | 1) * 64;
  const Rows<uint8_t> out{memory.get<uint8_t>(x.count * stride), x.count, bytes, stride};
  for_rows(pool, x.count, x.width, [&](int64_t row) {
    uint8_t* units = by_lane ? reordering_memory.get<uint8_t>(bytes) : out[row];
    Dot::encode(x[row], x.width, reinterpret_cast<X*>(units), reinterpret_cast<float*>(out[row] + bytes));
    if (takes_notes) WinogradDot::take_notes(units, steps, out[row] + notes_at);
    if (by_lane) order_slabs<Dot>(order_by_lane<Dot>, units, steps, out[row]);
  });
  return {out, by_lane};
}

// A matrix's rows, cut into bands that differ by at most one grain.
class Bands {
 public:
  // `sets` is how many such matrices, or parts of the tokens, the threads share at once.
  Bands(int64_t rows, int64_t grain, int64_t most_rows, int64_t sets, int64_t threads) : rows_(rows), grain_(grain) {
    count_ = std::max(ceil_div(grains(), std::max<int64_t>(1, most_rows / grain)), ceil_div(kTasksPerThread * threads, sets));
    if (count_ * sets < kEvenTasksPerThread * threads) count_ = round_up(count_, threads / std::gcd(threads, sets));
    count_ = std::min(count_, grains());
  }

  int64_t count() const { return count_; }
  int64_t first_row(int64_t band) const { return std::min(rows_, grains() * band / count_ * grain_); }

 private:
  int64_t grains() const { return ceil_div(rows_, grain_); }

  int64_t rows_, grain_, count_;
};

// Calls body<format, fold>() with the form in which a panel of that format is fastest here. All give the same bits.
template <class Fmt, template <class> class Fold>
auto with_panel_form(int64_t tokens, const auto& body) {
  using Dot = typename Fmt::Dot;
  if constexpr (kCanFlip<Dot>)
    if (tokens >= kLeastFlippingTokens) return body.template operator()<Flipping<Fmt>, Plain<FlippingDot>>();
  if constexpr (kCanUseWinograd<Dot>)
    if (tokens >= kLeastWinogradTokens && adds_while_it_multiplies())
      return body.template operator()<ForWinograd<Fmt>, Winograd>();
  return body.template operator()<Fmt, Fold<Dot>>();
}

// One task takes a panel's worth of rows, or enough of a stream to hide its start.
template <class Fmt>
Bands bands_of(const Matrix& m, int64_t tokens, int64_t sets, int64_t threads) {
  if (!needs_a_panel<typename Fmt::Dot>(tokens)) return {m.rows, kStreams, kStreamBytes / m.row_bytes(), sets, threads};
  return with_panel_form<Fmt, Plain>(tokens, [&]<class Form, class>() {
    using Dot = typename Form::Dot;
    const int64_t row_bytes = slab_steps<Dot>(ceil_div(m.columns, Dot::kColumns)) * Dot::kUnits * sizeof(typename Dot::W);
    return Bands(m.rows, Panel<Dot>::kTileRows, kPanelBytes / row_bytes, sets, threads);
  });
}

template <class Fmt>
void multiply_in_passes(const Band& band, const Token* tokens, int64_t count) {
  const int64_t passes = ceil_div(count, Fmt::Dot::kTiling.direct_tokens);
  for (int64_t pass = 0; pass < passes && band.rows > 0; ++pass) {
    const int64_t first = count * pass / passes, end = count * (pass + 1) / passes;
    multiply_direct<Fmt>(band, tokens + first, end - first);
  }
}

// In FP8 blocks, the rows must share their scales.
template <class Fmt>
Band band_of(const Matrix& m, int64_t first, int64_t end) {
  const int64_t steps = ceil_div(m.columns, Fmt::Dot::kColumns), bytes = m.row_bytes();
  Band band{m.data + first * bytes, nullptr, bytes, 0, first, end - first, m.columns, steps, m.scale};
  if constexpr (std::is_same_v<Fmt, FP8Blocks>) {
    band.scales = Fmt::prepare(m, first);
  } else {
    band.row_scales = m.row_scales();
    band.scales = m.block_scales + first * band.row_scales;
  }
  return band;
}

// As with_panel_form, but what the inputs or the weights hold may allow a faster form, or forbid one.
template <class Fmt, template <class> class Fold>
void multiply_in_panels(const Band& band, const Band& last, const Token* tokens, int64_t count) {
  if constexpr (std::is_same_v<Fmt, NVFP4> && !kWideSums)
    if (std::none_of(tokens, tokens + count, [](const Token& token) { return ByteUnits::has_negative(token.scales); }))
      return multiply_panels<ByteDot<true>>(band, last, fill_panel<SignedNVFP4>, tokens, count);
  with_panel_form<Fmt, Fold>(count, [&]<class Form, class FormFold>() {
    if constexpr (std::is_same_v<FormFold, Winograd>)
      if (has_nan_codes(band)) return multiply_panels<typename Fmt::Dot>(band, last, fill_panel<Fmt>, tokens, count);
    multiply_panels<typename Form::Dot, FormFold>(band, last, fill_panel<Form>, tokens, count);
  });
}

template <class Fmt, template <class> class Fold>
void multiply_rows(const Matrix& m, int64_t first, int64_t end, const Token* tokens, int64_t count, bool by_lane) {
  using Dot = typename Fmt::Dot;
  if constexpr (std::is_same_v<Fmt, FP8Blocks>)
    for (int64_t next; (next = round_up(first + 1, m.rows_sharing_scales)) < end; first = next)
      multiply_rows<Fmt, Fold>(m, first, next, tokens, count, by_lane);
  Band band = band_of<Fmt>(m, first, end);
  const int64_t steps = band.steps, bytes = band.row_bytes, scales = band.row_scales;

  // Rows whose last step, or last vector of scales, would run past the end of the matrix are read from a padded copy.
  int64_t spanned_rows = ceil_div(steps * Fmt::kBytes, bytes);
  if constexpr (std::is_same_v<Fmt, NVFP4>)
    if (needs_a_panel<Dot>(count)) spanned_rows = ceil_div((steps - 1) * Fmt::kScales + sizeof(U), scales);
  Band last = band;
  last.first = std::clamp(m.rows + 1 - spanned_rows, first, end);
  last.rows = end - last.first;
  std::vector<uint8_t> copy;
  if (last.rows > 0) {
    const int64_t scales_at = last.rows * bytes + Fmt::kBytes;
    copy.resize(scales_at + last.rows * scales + sizeof(U));
    std::copy_n(m.data + last.first * bytes, last.rows * bytes, copy.data());
    std::copy_n(m.block_scales + last.first * scales, last.rows * scales, copy.data() + scales_at);
    last.data = copy.data();
    last.scales = scales ? copy.data() + scales_at : band.scales;
  }

  if (needs_a_panel<Dot>(count)) return multiply_in_panels<Fmt, Fold>(band, last, tokens, count);

  Token reordered[Dot::kTiling.most_direct];
  if (by_lane) {  // for another expert's sake
    const int64_t token_bytes = steps * Dot::kUnits * sizeof(typename Dot::X);
    uint8_t* units = reordering_memory.get<uint8_t>(count * token_bytes);
    for (int64_t t = 0; t < count; ++t, units += token_bytes) {
      order_slabs<Dot>(order_by_vector<Dot>, tokens[t].x, steps, units);
      reordered[t] = {units, tokens[t].scales, tokens[t].y};
    }
    tokens = reordered;
  }
  band.rows -= last.rows;
  multiply_in_passes<Fmt>(band, tokens, count);
  multiply_in_passes<Fmt>(last, tokens, count);
}

template <class Dot>
struct EncodedFor : Encoded {};

// For each product and each of its pairs: y[pair.y] = matrix * x[pair.x].
template <template <class> class Fold = Plain>
void multiply(Pool& pool, std::span<const Product> products, std::span<const RowPair> pairs, In x, Out y) {
  struct Task {
    const Matrix* matrix;
    int64_t first_row, end_row, first_token, end_token;
    bool by_lane;
  };
  std::vector<Task> tasks;
  std::vector<Token> tokens(pairs.size());
  std::tuple<EncodedFor<FloatDot>, EncodedFor<ShortDot<false>>, EncodedFor<ShortDot<true>>, EncodedFor<ByteDot<false>>,
             EncodedFor<BlockInputs>> inputs;
  int64_t most_tokens = 0;
  for (const Product& product : products) most_tokens = std::max(most_tokens, product.count);
  const int64_t wanted_tasks = ceil_div(kTasksPerThread * pool.threads(), std::max<int64_t>(1, std::ssize(products)));

  for (const Product& product : products) {
    const Matrix& m = *product.matrix;
    with_format(m.format, [&]<class Fmt>() {
      using Dot = std::conditional_t<kInBlocks<typename Fmt::Dot>, BlockInputs, typename Fmt::Dot>;
      Encoded& encoded = std::get<EncodedFor<Dot>>(inputs);
      if (!encoded.rows.data) encoded = encode_rows<Dot>(pool, x, needs_a_panel<Dot>(most_tokens));
      for (int64_t i = product.first; i < product.first + product.count; ++i) {
        const uint8_t* units = encoded.rows[pairs[i].x];
        tokens[i] = {units, reinterpret_cast<const float*>(units + encoded.rows.width), y[pairs[i].y]};
      }
      const Bands bands = bands_of<Fmt>(m, product.count, std::ssize(products), pool.threads());
      const int64_t most_parts = std::max<int64_t>(1, product.count / kLeastPanelTokens);
      const int64_t parts = std::min(most_parts, ceil_div(wanted_tasks, bands.count()));
      for (int64_t part = 0; part < parts; ++part) {
        const int64_t first = product.first + product.count * part / parts;
        const int64_t end = product.first + product.count * (part + 1) / parts;
        for (int64_t band = 0; band < bands.count(); ++band)
          tasks.push_back({&m, bands.first_row(band), bands.first_row(band + 1), first, end, encoded.by_lane});
      }
    });
  }
  pool.run(std::ssize(tasks), [&](int64_t i) {
    const Task& task = tasks[i];
    with_format(task.matrix->format, [&]<class Fmt>() {
      multiply_rows<Fmt, Fold>(*task.matrix, task.first_row, task.end_row, tokens.data() + task.first_token,
                               task.end_token - task.first_token, task.by_lane);
    });
  });
}

using Multiply = void (*)(Pool&, std::span<const Product>, std::span<const RowPair>, In, Out);

template <Multiply multiply>
void linear(Pool& pool, In x, const Matrix& matrix, Out y) {
  if (x.count == 0) return;
  std::vector<RowPair> pairs(x.count);
  for (int64_t row = 0; row < x.count; ++row) pairs[row] = {row, row};
  const Product product{&matrix, 0, x.count};
  multiply(pool, {&product, 1}, pairs, x, y);
}
