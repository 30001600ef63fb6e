// GGUF's IQ formats. They are block formats whose codes stand for the entries of a codebook.
#pragma once

#include "matmul/block_formats.h"
#include "matmul/codebooks.h"

// Nibbles become signed bytes, as Q8_0 has them.
LEYDEN_INLINE void look_up_iq4(U* codes) {
  constexpr int kSameForAll[kLanes / 4] = {};
  const U levels = load_groups(reinterpret_cast<const uint8_t*>(kIq4Levels), kSameForAll) ^ kSignedBias * 0x01010101u;
  LEYDEN_UNROLL for (int v = 0; v < 8; ++v) codes[v] = shuffle_bytes(levels, codes[v]);
}

// Laid out as Q4_0.
struct IQ4_NL : BlockFormat<IQ4_NL, 32, 18, Q8_0::Dot> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    w.scales[0] = load_halves<Unit>(data, start);
    load_nibbles<Unit>(data + 2, start, w.codes);
    look_up_iq4(w.codes);
  }
};

// A half-precision factor; for each block a scale plus 32, as 2 bytes of upper bits and 4 of nibbles; and its nibbles.
struct IQ4_XS : BlockFormat<IQ4_XS, 256, 136, Q8_0::Dot> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    U head[4];
    load_records<Unit>(data, start, head);
    const U low = head[1] >> by_block<Unit>([](int b) { return b % 8 * 4; }) & 0xF;
    const U high = head[0] >> by_block<Unit>([](int b) { return b % 8 * 2 + 12; }) & 0x30;
    w.scales[0] = load_factor<Unit, 0>(data, start) * to_float((I)(low | high) - 32);
    load_nibbles<Unit>(data + 8, [](int b) { return start(b) + b % 8 * 16; }, w.codes);
    look_up_iq4(w.codes);
  }
};

// Sizes become codes on either side of Zero. Bit i of `negative` is the sign of a lane's column i.
template <int Unit, uint8_t Zero>
LEYDEN_INLINE U with_signs(U sizes, U negative, int v) {
  return (U)(bits_by_column<Unit>(negative, v) != 0 ? Zero - (Octets)sizes : Zero + (Octets)sizes);
}

// A half-precision factor; a byte for each four columns; their ninth bits; 256 signs; and a nibble of scale a block.
struct IQ3_S : BlockFormat<IQ3_S, 256, 110, Q5_0::Dot> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    const U nibbles = by_block<Unit>([&](int b) { return load_word(data + start(b) + 106); });
    const U scale = nibbles >> by_block<Unit>([](int b) { return b % 8 * 4; }) & 0xF;
    w.scales[0] = load_factor<Unit, 0>(data, start) * to_float((I)(2 * scale + 1));
    const U negative = by_block<Unit>([&](int b) { return load_word(data + start(b) + 74 + b % 8 * 4); });
    for (int v = 0; v < 8; ++v) {
      const U sizes = by_block<Unit>([&](int b) {
        const uint8_t* block = data + start(b);
        return kIq3SCodebook.entries[block[2 + b % 8 * 8 + v] | (block[66 + b % 8] >> v & 1) << 8];
      });
      w.codes[v] = with_signs<Unit, 16>(sizes, negative, v);
    }
  }
};

// A half-precision factor, a byte for each four columns, and a word for each block. That has its scale on top, and
// seven of every eight signs: the eighth makes the count of minuses even.
struct IQ3_XXS : BlockFormat<IQ3_XXS, 256, 98, Q6_K::Dot> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    const U word = by_block<Unit>([&](int b) { return load_word(data + start(b) + 66 + b % 8 * 4); });
    w.scales[0] = w.scales[1] = load_factor<Unit, 0>(data, start) * (to_float((I)(word >> 28)) + 0.5f);
    const U seven = (word & 0x7F) | (word << 1 & 0x7F00) | (word << 2 & 0x7F0000) | (word << 3 & 0x7F000000);
    U parity = seven;
    LEYDEN_UNROLL for (int shift = 4; shift > 0; shift /= 2) parity ^= parity >> shift;
    const U negative = seven | (parity & 0x01010101) << 7;
    for (int v = 0; v < 8; ++v) {
      const U sizes = by_block<Unit>([&](int b) { return kIq3XxsCodebook.entries[data[start(b) + 2 + b % 8 * 8 + v]]; });
      w.codes[v] = with_signs<Unit, 32>(sizes, negative, v);
    }
  }
};
