// How each weight format is read into one of the arithmetics.
//
// A format decodes one step of a row from kBytes of data and kScales block scales. What it decodes is
// the true weight divided by the row's `factor` and by the matrix's scale.
#pragma once

#include "matmul/block_formats.h"
#include "matmul/codebook_formats.h"
#include "matmul/dots.h"

struct F32 {
  using Dot = FloatDot;
  static constexpr int kBytes = 8 * kLanes, kScales = 0;
  static LEYDEN_INLINE float factor(const uint8_t*) { return 1; }
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t*, F* w) { FloatDot::deal(data, w); }
};

struct BF16 {
  using Dot = FloatDot;
  static constexpr int kBytes = 4 * kLanes, kScales = 0;
  static LEYDEN_INLINE float factor(const uint8_t*) { return 1; }
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t*, F* w) {
    const U pairs = (U)load(data);
    w[0] = (F)(pairs << 16);
    w[1] = (F)(pairs & 0xFFFF0000);
  }
};

struct F16 : BF16 {
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t*, F* w) {
    uint16_t halves[2 * kLanes];
    std::memcpy(halves, data, sizeof halves);
    const F both[] = {load_f16(halves), load_f16(halves + kLanes)};
    FloatDot::deal(both, w);
  }
};

// BF16 times a power of two that brings the row's largest weight to 15 bits: exact down to 1/128 of that.
struct ScaledBF16 {
  using Dot = ShortDot<false>;
  static constexpr int kBytes = 8 * kLanes, kScales = 0;
  static LEYDEN_INLINE float multiplier(const uint8_t* scales) {
    float value;
    std::memcpy(&value, scales, sizeof value);
    return value;
  }
  static LEYDEN_INLINE float factor(const uint8_t* scales) { return 1 / multiplier(scales); }
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t* scales, U* w) {
    LEYDEN_UNROLL for (int u = 0; u < 2; ++u) {
      F pair[2];
      BF16::decode(data + u * BF16::kBytes, nullptr, pair);
      w[u] = to_shorts(pair[0], pair[1], splat(multiplier(scales)));
    }
  }
};

// The multiplier of each row of a BF16 matrix. It is NaN if a weight is not finite.
inline void scale_rows(Pool& pool, const Matrix& m, float* multipliers) {
  for_rows(pool, m.rows, m.columns / 8, [&](int64_t row) {
    I peak = {};
    for (int64_t at = 0; at < m.row_bytes(); at += sizeof(U)) {
      const uint8_t* data = m.data + row * m.row_bytes() + at;
      U pairs = {};
      if (m.row_bytes() - at >= int64_t{sizeof(U)}) pairs = (U)load(data);
      else std::memcpy(&pairs, data, m.row_bytes() - at);
      peak = max_of(max_of((I)(pairs << 16 & 0x7F800000), (I)(pairs & 0x7F800000)), peak);
    }
    const float power = std::bit_cast<float>(top_lane(peak));
    multipliers[row] = 16384 / std::max(power, 0x1p-100f) + power * 0;
  });
}

// E4M3 times 64 is whole from 1/8 up, which is 1/3,584 of the largest. Smaller values are rounded.
struct FP8 {
  using Dot = ShortDot<true>;
  static constexpr int kBytes = 4 * kLanes, kScales = 0;
  static LEYDEN_INLINE float factor(const uint8_t* scales) { return (scales ? ScaledBF16::multiplier(scales) : 1.f) / 64; }
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t*, U* w) { widen_e4m3((U)load(data), w); }
};

// As FP8, times its block's share of the row's largest scale. That rounds it to 15 bits of the row's largest weight.
struct FP8Blocks {
  using Dot = ShortDot<true>;
  static constexpr int kBytes = 4 * kLanes, kScales = sizeof(uint32_t);
  static constexpr float kWholeShare = 32767;

  // The scales that `factor` and `decode` read: the row's factor, and then each step's share in both halves of a word.
  static const uint8_t* prepare(const Matrix& m, int64_t row) {
    static thread_local Scratch memory;
    const uint8_t* stored = m.block_scales + row / m.rows_sharing_scales * m.row_scales();
    const auto scale_at = [&](int64_t column) { return ScaledBF16::multiplier(stored + column / kFP8Block * sizeof(float)); };
    float peak = 0;
    for (int64_t column = 0; column < m.columns; column += kFP8Block) peak = std::max(peak, std::abs(scale_at(column)));
    uint32_t* words = memory.get<uint32_t>(1 + ceil_div(m.columns, Dot::kColumns));
    words[0] = std::bit_cast<uint32_t>(peak * (32768 / kWholeShare / 64));
    for (int64_t column = 0; column < m.columns; column += Dot::kColumns) {
      const float share = peak > 0 ? scale_at(column) / peak * kWholeShare : 0;
      words[1 + column / Dot::kColumns] = (std::bit_cast<uint32_t>(share + kRounder) & 0xFFFF) * 0x10001;
    }
    return reinterpret_cast<const uint8_t*>(words);
  }

  static LEYDEN_INLINE float factor(const uint8_t* scales) { return ScaledBF16::multiplier(scales); }
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t* scales, U* w) {
    const U share = U{} + load_word(scales + sizeof(float));
    widen_e4m3((U)load(data), w);
    LEYDEN_UNROLL for (int u = 0; u < 2; ++u) w[u] = scale_shorts(w[u], share);
  }
};

// Its block scales are E4M3 without a sign, and are likewise taken times 64. Moved into a float's bit
// positions, one is its value divided by 2^120.
struct NVFP4 {
  using Dot = ByteDot<false>;
  static constexpr int kBytes = 8 * kLanes, kScales = kLanes;
  static LEYDEN_INLINE float factor(const uint8_t*) { return 1.f / 128; }

  // A word of nibbles gives two vectors of W::bytes.
  static LEYDEN_INLINE U bytes_of(U word, int nibble) { return look_up_e2m1(word >> 4 * nibble & 0x0F0F0F0F); }
  // From a scale that has been moved to bit 20.
  static LEYDEN_INLINE U scale_of(U moved) {
    const F rounded = mul_add((F)moved, splat(0x1p126f), splat(kRounder));
    return kWideSums ? (U)(rounded - kRounder) : as_weight((U)rounded);
  }

  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t* scales, Dot::W* w) {
    U words[2];
    load_blocks(data, words[0], words[1]);
    LEYDEN_UNROLL for (int v = 0; v < 4; ++v) w->bytes[v] = bytes_of(words[v / 2], v % 2);
    w->scale = scale_of(load_block_scales(scales) << 20);
  }
};

// Only for panels.
struct SignedNVFP4 : NVFP4 {
  using Dot = ByteDot<true>;
  static LEYDEN_INLINE U bytes_of(U word, int nibble) { return (U)((Octets)NVFP4::bytes_of(word, nibble) - 12); }
};

template <class Body>
LEYDEN_INLINE void with_format(Format format, const Body& body) {
  switch (format) {
    case Format::kF32: return body.template operator()<F32>();
    case Format::kBF16: return body.template operator()<BF16>();
    case Format::kScaledBF16: return body.template operator()<ScaledBF16>();
    case Format::kF16: return body.template operator()<F16>();
    case Format::kFP8: case Format::kFP8Rows: return body.template operator()<FP8>();
    case Format::kFP8Blocks: return body.template operator()<FP8Blocks>();
    case Format::kNVFP4: return body.template operator()<NVFP4>();
    case Format::kQ4_0: return body.template operator()<Q4_0>();
    case Format::kQ5_0: return body.template operator()<Q5_0>();
    case Format::kQ5_1: return body.template operator()<Q5_1>();
    case Format::kQ8_0: return body.template operator()<Q8_0>();
    case Format::kQ4_K: return body.template operator()<Q4_K>();
    case Format::kQ5_K: return body.template operator()<Q5_K>();
    case Format::kQ6_K: return body.template operator()<Q6_K>();
    case Format::kMXFP4: return body.template operator()<MXFP4>();
    case Format::kGgufNVFP4: return body.template operator()<GgufNVFP4>();
    case Format::kQ4_1: return body.template operator()<Q4_1>();
    case Format::kQ2_K: return body.template operator()<Q2_K>();
    case Format::kQ3_K: return body.template operator()<Q3_K>();
    case Format::kIQ3_XXS: return body.template operator()<IQ3_XXS>();
    case Format::kIQ3_S: return body.template operator()<IQ3_S>();
    case Format::kIQ4_NL: return body.template operator()<IQ4_NL>();
    case Format::kIQ4_XS: return body.template operator()<IQ4_XS>();
  }
}
