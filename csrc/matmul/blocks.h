// The arithmetic of GGUF's block formats: unsigned codes against 8-bit inputs. A lane holds one block of 32
// columns, summed exactly in integers. The inputs are rounded with a scale for each block of each token.
#pragma once

#include "matmul/dots.h"

// Which of a step's blocks a lane has. Of every eight the even ones come first, as the K-quants' nibbles fall.
constexpr int block_in(int unit, int lane) {
  const int slot = unit * kLanes + lane;
  return slot / 8 * 8 + slot % 4 * 2 + slot / 4 % 2;
}

// A vector of value(block). It is a constant if the compiler can work `value` out.
template <int Unit, class Value, size_t... Lane>
LEYDEN_INLINE U by_block(const Value& value, std::index_sequence<Lane...>) {
  return U{static_cast<uint32_t>(value(block_in(Unit, Lane)))...};
}
template <int Unit, class Value>
LEYDEN_INLINE U by_block(const Value& value) { return by_block<Unit>(value, std::make_index_sequence<kLanes>()); }

// Every four lanes get the 16 bytes at at(block) of the one among them that `which` counts to.
template <int Unit, class At>
LEYDEN_INLINE U load_shared(const uint8_t* data, const At& at, int which = 0) {
  int offsets[kLanes / 4];
  LEYDEN_UNROLL for (int group = 0; group < kLanes / 4; ++group) offsets[group] = at(block_in(Unit, 4 * group + which));
  return load_groups(data, offsets);
}

// The half-precision factor that eight blocks share, at byte Byte of the 16 at at(block).
template <int Unit, int Byte, class At>
LEYDEN_INLINE F load_factor(const uint8_t* data, const At& at) {
  if constexpr (kLanes == 8) {
    using Halves = uint16_t __attribute__((vector_size(16)));
    uint16_t half, halves[8];
    std::memcpy(&half, data + Byte, sizeof half);
    const Halves repeated = Halves{} + half;
    std::memcpy(halves, &repeated, sizeof halves);
    return load_f16(halves);
  } else {
    return from_f16(shuffle_bytes(load_shared<Unit>(data, at), U{} + (Byte + ((Byte + 1) << 8))));
  }
}

// Where the records of four neighbouring lanes lie.
template <int Unit, class At, int Words, int Group>
struct Window {
  static constexpr int at(int lane) { return At{}(block_in(Unit, 4 * Group + lane)); }
  static constexpr int kBegin = at(0), kSize = at(3) + 4 * Words - kBegin;
  static constexpr bool kFits = kSize >= 64 && kSize <= 128 && (at(1) - kBegin) % 4 == 0;  // two vectors of 16 words
  // Where a block is not whole words, windows start within a word, and a Zen 5 is slow to load those from memory.
  static constexpr bool kPays = kFits && At{}(1) % 4 == 0;

  // Four words of each record from word First on, word by word.
  template <int First, size_t... Lane>
  static LEYDEN_INLINE U gather(const uint8_t* data, std::index_sequence<Lane...>) {
    constexpr auto pick = [](int word) { return word < 16 ? word : word + 32 - kSize / 4; };
    return __builtin_shufflevector((U)load(data + kBegin), (U)load(data + kBegin + kSize - 64),
                                   pick((at(Lane % 4) - kBegin) / 4 + First + Lane / 4)...);
  }
};

// In every four lanes, the first two get word V of `first`, and the others that of `second`. x86 does that in one
// instruction, but the compiler takes it only for floats.
template <int V, size_t... Lane>
LEYDEN_INLINE U to_pairs(U first, U second, std::index_sequence<Lane...>) {
  return (U)__builtin_shufflevector((F)first, (F)second, (Lane / 4 * 4 + V + Lane % 4 / 2 * kLanes)...);
}

LEYDEN_INLINE void deal_to_pairs(U first, U second, U* words) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  words[0] = to_pairs<0>(first, second, lanes);
  words[1] = to_pairs<1>(first, second, lanes);
  words[2] = to_pairs<2>(first, second, lanes);
  words[3] = to_pairs<3>(first, second, lanes);
}

// Each lane gets Words words (4 or 8) from at(block) on, as one word of each of that many vectors.
template <int Unit, int Words = 4, int First = 0, class At>
LEYDEN_INLINE void load_records(const uint8_t* data, const At& at, U* words) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  if constexpr (At{}(0) == At{}(2) && At{}(4) == At{}(6)) {  // pairs of lanes share a record
    deal_to_pairs(load_shared<Unit>(data + 4 * First, at, 0), load_shared<Unit>(data + 4 * First, at, 2), words);
  } else if constexpr (kLanes == 16 && Window<Unit, At, Words, 0>::kPays) {  // half the instructions, with whole vectors
    const U a = Window<Unit, At, Words, 0>::template gather<First>(data, lanes);
    const U c = Window<Unit, At, Words, 2>::template gather<First>(data, lanes);
    if constexpr (At{}(0) == At{}(1)) {
      words[0] = mix_groups<0, 0, 4, 4>(a, c, lanes);
      words[1] = mix_groups<1, 1, 5, 5>(a, c, lanes);
      words[2] = mix_groups<2, 2, 6, 6>(a, c, lanes);
      words[3] = mix_groups<3, 3, 7, 7>(a, c, lanes);
    } else {
      const U b = Window<Unit, At, Words, 1>::template gather<First>(data, lanes);
      const U d = Window<Unit, At, Words, 3>::template gather<First>(data, lanes);
      const U ab_low = mix_groups<0, 1, 4, 5>(a, b, lanes), ab_high = mix_groups<2, 3, 6, 7>(a, b, lanes);
      const U cd_low = mix_groups<0, 1, 4, 5>(c, d, lanes), cd_high = mix_groups<2, 3, 6, 7>(c, d, lanes);
      words[0] = mix_groups<0, 2, 4, 6>(ab_low, cd_low, lanes);
      words[1] = mix_groups<1, 3, 5, 7>(ab_low, cd_low, lanes);
      words[2] = mix_groups<0, 2, 4, 6>(ab_high, cd_high, lanes);
      words[3] = mix_groups<1, 3, 5, 7>(ab_high, cd_high, lanes);
    }
  } else {
    const uint8_t* from = data + 4 * First;
    const U a = load_shared<Unit>(from, at, 0), b = load_shared<Unit>(from, at, 1);
    const U c = load_shared<Unit>(from, at, 2), d = load_shared<Unit>(from, at, 3);
    const U ab_low = mix<0, 4, 1, 5>(a, b, lanes), ab_high = mix<2, 6, 3, 7>(a, b, lanes);
    const U cd_low = mix<0, 4, 1, 5>(c, d, lanes), cd_high = mix<2, 6, 3, 7>(c, d, lanes);
    words[0] = mix<0, 1, 4, 5>(ab_low, cd_low, lanes);
    words[1] = mix<2, 3, 6, 7>(ab_low, cd_low, lanes);
    words[2] = mix<0, 1, 4, 5>(ab_high, cd_high, lanes);
    words[3] = mix<2, 3, 6, 7>(ab_high, cd_high, lanes);
  }
  if constexpr (First + 4 < Words) load_records<Unit, Words, First + 4>(data, at, words + 4);
}

// Each lane gets the four bytes at at(block).
template <int Unit, class At>
LEYDEN_INLINE U load_words(const uint8_t* data, const At& at) {
  U words[4];
  load_records<Unit>(data, at, words);
  return words[0];
}

// Each of the first eight lanes gets the word that holds byte at(block), out of two vectors. The other lanes repeat them.
template <class At, size_t... Lane>
LEYDEN_INLINE U pick_words_of_eight(const uint8_t* data, std::index_sequence<Lane...>) {
  return __builtin_shufflevector((U)load(data), (U)load(data + sizeof(U)), (At{}(block_in(0, Lane % 8)) / 4)...);
}

// Each lane gets the half-precision number at at(block).
template <int Unit, class At>
LEYDEN_INLINE F load_halves(const uint8_t* data, const At& at) {
  constexpr int kEightBlocks = At{}(8), kTwoVectors = 2 * sizeof(U);
  constexpr bool kHoldsAllEight = At{}(7) + 2 <= kTwoVectors, kStaysInTheStep = kTwoVectors <= kEightBlocks;
  if constexpr (kLanes == 16 && kEightBlocks % 4 == 0 && kHoldsAllEight && kStaysInTheStep) {  // a quarter of the loads
    constexpr auto lanes = std::make_index_sequence<kLanes>();
    const U first = pick_words_of_eight<At>(data, lanes), second = pick_words_of_eight<At>(data + kEightBlocks, lanes);
    const U shift = by_block<Unit>([](int block) { return At{}(block) % 4 * 8; });
    return from_f16(mix_groups<0, 1, 4, 5>(first, second, lanes) >> shift);
  } else {
    return from_f16(load_words<Unit>(data, at));
  }
}

struct BlockInputs {
  static constexpr int kUnits = kLanes < 8 ? 8 / kLanes : 1, kBlocks = kUnits * kLanes, kColumns = 32 * kBlocks;
  static constexpr int kRunSteps = kBlocksInRun / kBlocks, kSlabColumns = 0;
  static constexpr Tiling kTiling = kBlockTiling;
  static constexpr int first_column(int lane) { return 32 * block_in(0, lane); }
  using Sums = F;

  struct X {
    U bytes[8];  // vector v has columns 4 * v to 4 * v + 3
    F scale;
    I sum, first_sum;  // negated: of all the bytes, and of the first 16
  };
  static constexpr int kScale = 8, kSum = 9, kFirstSum = 10;  // among X's vectors

  template <int Unit>
  static LEYDEN_INLINE void encode_unit(const float* x, X& unit) {
    U columns[32];
    F peak = {}, poison = {};
    for (int v = 0; v < 8; ++v)
      load_records<Unit>(reinterpret_cast<const uint8_t*>(x + 4 * v), [](int block) { return 128 * block; }, columns + 4 * v);
    for (const U v : columns) {
      peak = max_of(size_of((F)v), peak);
      poison = mul_add((F)v, F{}, poison);  // NaN if an input is not finite, which rounding must not hide
    }
    // The peak may become any of four integers. The one with which the block happens to round best cuts a tenth
    // off the squared error, for nothing in the products.
    F factor = {}, top = splat(127), least = splat(kInfinity);
    for (float tried = 127; tried > 123; --tried) {
      const F scale = peak > 1e-30f ? tried / peak : F{};
      F errors[2] = {};
      for (int c = 0; c < 32; c += 2)
        LEYDEN_UNROLL for (int i = 0; i < 2; ++i) {
          const F v = (F)columns[c + i], error = mul_add(v, scale, kRounder - mul_add(v, scale, splat(kRounder)));
          errors[i] = mul_add(error, error, errors[i]);
        }
      const F error = (errors[0] + errors[1]) * (1 / (tried * tried));
      const I better = error < least;
      factor = better ? scale : factor;
      top = better ? splat(tried) : top;
      least = better ? error : least;
    }
    U sum = {};
    for (int v = 0; v < 8; ++v) {
      U bytes = {};
      LEYDEN_UNROLL for (int b = 0; b < 4; ++b)
        bytes |= ((U)mul_add((F)columns[4 * v + b], factor, splat(kRounder)) & 0xFF) << 8 * b;
      unit.bytes[v] = bytes;
      sum = dot_bytes(sum, U{} + 0x01010101, bytes);
      if (v == 3) unit.first_sum = -(I)widen_sums(sum);
    }
    unit.sum = -(I)widen_sums(sum);
    unit.scale = peak / top + poison;
  }
  static void encode(const float* x, int64_t width, X* out, float*) {
    for_steps<kColumns>(x, width, 0, ceil_div(width, kColumns), [&](const float* columns, int64_t step) {
      encode_unit<0>(columns, out[step * kUnits]);
      if constexpr (kUnits > 1) encode_unit<1>(columns, out[step * kUnits + 1]);
    });
  }
  static LEYDEN_INLINE F close(F sums, const float*, F total) { return total + sums; }
};

template <class Dot>
constexpr bool kInBlocks = std::is_base_of_v<BlockInputs, Dot>;

// What a block has besides its codes.
enum class Scales {
  kOne,         // scale * (code - Zero)
  kHalves,      // the same, with a scale for each 16 columns
  kFloor,       // scale * code - floor
  kHalfFloors,  // the same, with a scale and a floor for each 16 columns
};

// For codes of up to Bits bits. Those of 8 are signed, plus kSignedBias.
template <int Bits, int Zero, Scales Kind>
struct BlockDot : BlockInputs {
  static constexpr bool kFloors = Kind == Scales::kFloor || Kind == Scales::kHalfFloors;
  static constexpr int kParts = Kind == Scales::kHalves || Kind == Scales::kHalfFloors ? 2 : 1, kVectors = 8 / kParts;
  static constexpr int kDepth = kWideSums || Bits == 8 ? kVectors : std::min(kVectors, 128 >> Bits);  // in 16 bits

  struct W {
    U codes[8];
    F scales[kFloors ? 2 * kParts : kParts];  // of each part, and then its floor
  };

  // The negated sum of a part's inputs.
  static LEYDEN_INLINE U sum_of(int part, U sum, U first_sum) { return kParts == 1 ? sum : part ? sum - first_sum : first_sum; }

  static LEYDEN_INLINE F weighed(U dots, const W& w, int part, F sum, F scale, F sums) {
    F value = to_float((I)dots) * w.scales[part];
    if constexpr (kFloors) value = mul_add(sum, w.scales[kParts + part], value);
    return mul_add(value, scale, sums);
  }

  // One row and one token: a single chain of sums would be as slow as its latency.
  static LEYDEN_INLINE void add_one(const W& w, const X& x, F& sums) {
    LEYDEN_UNROLL for (int part = 0; part < kParts; ++part) {
      constexpr int kChain = std::min(kDepth, 4);
      const U sum = sum_of(part, (U)x.sum, (U)x.first_sum);
      U dots = sum * Zero;
      LEYDEN_UNROLL for (int begin = part * kVectors; begin < (part + 1) * kVectors; begin += kChain) {
        U chain = {};
        LEYDEN_UNROLL for (int v = begin; v < begin + kChain; ++v)
          chain = Bits == 8 ? dot_signed(chain, w.codes[v], x.bytes[v]) : dot_bytes(chain, w.codes[v], x.bytes[v]);
        dots += Bits == 8 ? chain : widen_sums(chain);
      }
      sums = weighed(dots, w, part, to_float((I)sum), x.scale, sums);
    }
  }

  // Adds the products of Count vectors of codes from `first` on. Narrow sums must have room for them.
  template <int Count, int R, int T>
  static LEYDEN_INLINE void add_codes(const W* w, int first, const auto& x, U (&dots)[R][T]) {
    LEYDEN_UNROLL for (int v = first; v < first + Count; ++v) {
      U row[R];
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) row[r] = pinned(w[r].codes[v]);
      LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
        const U input = shared_by<R>(x(t, v));
        if constexpr (Bits == 8)
          LEYDEN_UNROLL for (int r = 0; r < R; ++r) dots[r][t] = pinned(dot_signed(dots[r][t], row[r], input));
        else
          add_dots(dots, t, [&](U so_far, int r) { return dot_bytes(so_far, row[r], input); });
      }
    }
  }

  // The same for two vectors, into whole lanes. Token by token, so that narrow sums take few registers.
  template <int R, int T>
  static LEYDEN_INLINE void add_two_codes(const W* w, int first, const auto& x, U (&dots)[R][T]) {
    U rows[2][R];
    for_tile<2, R>([&](int v, int r) { rows[v][r] = pinned(w[r].codes[first + v]); });
    LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
      U narrow[R][1] = {}, wide[R];
      LEYDEN_UNROLL for (int v = 0; v < 2; ++v) {
        const U input = shared_by<R>(x(t, first + v));
        add_dots(narrow, 0, [&](U so_far, int r) { return dot_bytes(so_far, rows[v][r], input); });
      }
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) wide[r] = pinned(widen_sums(narrow[r][0]));
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) dots[r][t] = pinned(dots[r][t] + wide[r]);
    }
  }

  // As sum_of. Pinned, or the compiler works on the word before it is broadcast, which takes more instructions.
  static LEYDEN_INLINE U sum_of_inputs(const auto& x, int t, int part) {
    if (kParts == 1) return pinned(x(t, kSum));
    const U first_sum = pinned(x(t, kFirstSum));
    return part == 0 ? first_sum : pinned(x(t, kSum)) - first_sum;
  }

  // Whole lanes start from their Zero, and as in ByteUnits from the bits of kRounder.
  template <int R, int T>
  static LEYDEN_INLINE void start_wide(U (&dots)[R][T], int part, const auto& x) {
    LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
      U start = U{} + ByteUnits::kStart;
      if constexpr (Zero != 0) start += sum_of_inputs(x, t, part) * Zero;
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) dots[r][t] = start;
    }
  }

  // As `weighed`, for a tile. Narrow sums still lack their Zero.
  template <int R, int T>
  static LEYDEN_INLINE void add_weighed(U (&dots)[R][T], const auto* w, int part, const auto& x, F (&sums)[R][T]) {
    F values[R][T];
    if constexpr (kWideSums) {
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) {
        const F scale = pinned(w[r].scales[part]), start = scale * -kRounder;  // exact: no scale has over 19 bits
        LEYDEN_UNROLL for (int t = 0; t < T; ++t) values[r][t] = pinned(mul_add((F)dots[r][t], scale, start));
      }
    } else {
      if constexpr (Zero != 0)
        LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
          const U offset = pinned(sum_of_inputs(x, t, part) * Zero);
          LEYDEN_UNROLL for (int r = 0; r < R; ++r) dots[r][t] = pinned(dots[r][t] + offset);
        }
      for_tile<R, T>([&](int r, int t) { values[r][t] = pinned(to_float((I)dots[r][t])); });
      for_tile<R, T>([&](int r, int t) { values[r][t] = pinned(values[r][t] * w[r].scales[part]); });
    }
    if constexpr (kFloors)
      LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
        const F sum = pinned(to_float((I)sum_of_inputs(x, t, part)));
        LEYDEN_UNROLL for (int r = 0; r < R; ++r) values[r][t] = pinned(mul_add(sum, w[r].scales[kParts + part], values[r][t]));
      }
    LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
      const F scale = shared_by<R>((F)x(t, kScale));
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) sums[r][t] = pinned(mul_add(values[r][t], scale, sums[r][t]));
    }
  }

  // Stage by stage over the whole tile, as in ByteDot.
  template <int R, int T>
  static LEYDEN_INLINE void add(const W* w, const auto& x, F (&sums)[R][T]) {
    LEYDEN_UNROLL for (int part = 0; part < kParts; ++part) {
      U dots[R][T] = {};
      if constexpr (kWideSums) start_wide(dots, part, x);
      LEYDEN_UNROLL for (int v = part * kVectors; v < (part + 1) * kVectors; v += kDepth)
        if constexpr (kWideSums || Bits == 8) {
          add_codes<kDepth>(w, v, x, dots);
        } else if constexpr (kDepth == 2) {
          add_two_codes(w, v, x, dots);
        } else {
          U narrow[R][T] = {};
          add_codes<kDepth>(w, v, x, narrow);
          for_tile<R, T>([&](int r, int t) { dots[r][t] = pinned(dots[r][t] + widen_sums(narrow[r][t])); });
        }
      add_weighed(dots, w, part, x, sums);
    }
  }
};
