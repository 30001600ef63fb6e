// GGUF's block formats. Each is one routine, `unpack`, that gives every lane the codes and scales of its block.
#pragma once

#include "matmul/blocks.h"

// For a format that stores Columns columns in Bytes bytes.
template <class Self, int Columns, int Bytes, class Arithmetic>
struct BlockFormat {
  using Dot = Arithmetic;
  using W = typename Dot::W;
  static constexpr int kBytes = Dot::kColumns / Columns * Bytes, kScales = 0;
  static LEYDEN_INLINE float factor(const uint8_t*) { return 1; }
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t*, W* w) {
    Self::template unpack<0>(data, w[0]);
    if constexpr (Dot::kUnits > 1) Self::template unpack<1>(data, w[1]);
  }
  // Where the stored block starts that has these 32 columns.
  static constexpr auto start = [](int block) { return 32 * block / Columns * Bytes; };
};

constexpr uint32_t kNibbles = 0x0F0F0F0F;

// 16 bytes: the low nibbles, then the high ones.
template <int Unit, class At>
LEYDEN_INLINE void load_nibbles(const uint8_t* data, const At& at, U* codes) {
  U words[4];
  load_records<Unit>(data, at, words);
  LEYDEN_UNROLL for (int v = 0; v < 8; ++v) codes[v] = words[v % 4] >> v / 4 * 4 & kNibbles;
}

// Bit i of a lane's word belongs to its column i. The bytes of vector v are 0 where theirs is.
template <int Unit>
LEYDEN_INLINE Octets bits_by_column(U bits, int v) {
  const U own = by_block<Unit>([](int block) { return block / 2 % 4 * 0x04040404; });  // each lane's first byte
  return (Octets)(shuffle_bytes(bits, own + v / 2 * 0x01010101) & 0x08040201u << v % 2 * 4);
}

template <int Unit>
LEYDEN_INLINE void add_fifth_bits(U bits, U* codes) {
  LEYDEN_UNROLL for (int v = 0; v < 8; ++v)
    codes[v] = (U)(bits_by_column<Unit>(bits, v) != 0 ? (Octets)codes[v] + 16 : (Octets)codes[v]);
}

// A half-precision scale, and 16 bytes of nibbles.
struct Q4_0 : BlockFormat<Q4_0, 32, 18, BlockDot<4, 8, Scales::kOne>> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    w.scales[0] = load_halves<Unit>(data, start);
    load_nibbles<Unit>(data + 2, start, w.codes);
  }
};

// A scale, the value of code 0, and nibbles.
struct Q4_1 : BlockFormat<Q4_1, 32, 20, BlockDot<4, 0, Scales::kFloor>> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    const U head = load_words<Unit>(data, start);
    w.scales[0] = from_f16(head);
    w.scales[1] = -from_f16(head >> 16);
    load_nibbles<Unit>(data + 4, start, w.codes);
  }
};

// A scale, 32 fifth bits, and nibbles.
struct Q5_0 : BlockFormat<Q5_0, 32, 22, BlockDot<5, 16, Scales::kOne>> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    U head[4];
    load_records<Unit>(data, start, head);
    w.scales[0] = from_f16(head[0]);
    load_nibbles<Unit>(data + 6, start, w.codes);
    add_fifth_bits<Unit>(head[0] >> 16 | head[1] << 16, w.codes);
  }
};

// A scale, the value of code 0, 32 fifth bits, and nibbles.
struct Q5_1 : BlockFormat<Q5_1, 32, 24, BlockDot<5, 0, Scales::kFloor>> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    U head[4];
    load_records<Unit>(data, start, head);
    w.scales[0] = from_f16(head[0]);
    w.scales[1] = -from_f16(head[0] >> 16);
    load_nibbles<Unit>(data + 8, start, w.codes);
    add_fifth_bits<Unit>(head[1], w.codes);
  }
};

// A scale, and 32 signed bytes.
struct Q8_0 : BlockFormat<Q8_0, 32, 34, BlockDot<8, kSignedBias, Scales::kOne>> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    w.scales[0] = from_f16(load_words<Unit>(data, start));
    load_records<Unit, 8>(data + 2, start, w.codes);
    LEYDEN_UNROLL for (U& codes : w.codes) codes ^= kSignedBias * 0x01010101u;
  }
};

// For each 16 columns a byte with a scale and a floor; 64 bytes of codes; and a half-precision factor for each kind.
// Each 32 bytes of codes have four blocks, from their lowest two bits to their highest.
struct Q2_K : BlockFormat<Q2_K, 256, 84, BlockDot<2, 0, Scales::kHalfFloors>> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    const U both = shuffle_bytes(load_shared<Unit>(data, start), by_block<Unit>([](int b) { return b % 8 * 0x202 + 0x100; }));
    const F scale = load_factor<Unit, 12>(data + 68, start), floor = load_factor<Unit, 14>(data + 68, start);
    LEYDEN_UNROLL for (int half = 0; half < 2; ++half) {
      w.scales[half] = scale * to_float((I)(both >> 8 * half & 0xF));
      w.scales[2 + half] = floor * to_float((I)(both >> (8 * half + 4) & 0xF));
    }
    load_records<Unit, 8>(data + 16, [](int b) { return start(b) + b % 8 / 4 * 32; }, w.codes);
    const U shift = by_block<Unit>([](int b) { return b % 4 * 2; });
    LEYDEN_UNROLL for (U& codes : w.codes) codes = codes >> shift & 0x03030303;
  }
};

// 32 bytes, whose bit b is block b's third; lower bits as in Q2_K; for each 16 columns a scale plus 32, as 8 bytes of
// nibbles and 4 of upper bits; and a half-precision factor.
struct Q3_K : BlockFormat<Q3_K, 256, 110, BlockDot<3, 4, Scales::kHalves>> {
  // Tables of 16 bytes, by four blocks' third bits. They give the even or the odd blocks', as bit 2 of a nibble each.
  static constexpr uint32_t kThirdBits[2][4] = {{0x04000400, 0x44404440, 0x04000400, 0x44404440},
                                                {0x04040000, 0x04040000, 0x44444040, 0x44444040}};

  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    const U tail = load_shared<Unit>(data + 94, start);
    const U low = shuffle_bytes(tail, by_block<Unit>([](int b) { return b % 4 * 0x20002 + 0x30002; }));
    const U high = shuffle_bytes(tail, by_block<Unit>([](int b) { return b % 2 * 0x20002 + 0xB000A; }));
    const U nibble = by_block<Unit>([](int b) { return b % 8 / 4 * 4; });
    const U pair = by_block<Unit>([](int b) { return b % 8 / 2 * 2; });
    const U both = (low >> nibble & 0xF000F) | (to_bit_4(high, pair) & 0x300030);
    const F factor = load_factor<Unit, 14>(data + 94, start);
    w.scales[0] = factor * to_float((I)(both & 0xFFFF) - 32);
    w.scales[1] = factor * to_float((I)(both >> 16) - 32);

    // Four lanes have the even blocks or the odd ones. Their codes are put together as nibbles, before they are dealt out.
    const U parity = by_block<Unit>([](int b) { return b % 2 * 2; });
    const U own = by_block<Unit>([](int b) { return b % 4 / 2 * 4; });
    const U to_nibbles = by_block<Unit>([](int b) { return kThirdBits[b % 2][b / 2 % 4]; });
    LEYDEN_UNROLL for (int half = 0; half < 2; ++half) {
      const U third = load_shared<Unit>(data + 16 * half, start);
      U nibbles[2];
      LEYDEN_UNROLL for (int late = 0; late < 2; ++late) {
        const U lower = load_shared<Unit>(data + 32 + 32 * late + 16 * half, start) >> parity & 0x33333333;
        nibbles[late] = lower | shuffle_bytes(to_nibbles, third >> 4 * late & kNibbles);
      }
      deal_to_pairs(nibbles[0], nibbles[1], w.codes + 4 * half);
    }
    LEYDEN_UNROLL for (U& codes : w.codes) codes = codes >> own & kNibbles;
  }
};

// Q4_K and Q5_K start with two half-precision factors, and 12 bytes that hold a 6-bit scale and floor for each
// block: those of blocks 0 to 3 whole, and the others' as a nibble and the two spare bits of the first.
template <int Unit, class At, class W>
LEYDEN_INLINE void unpack_k_scales(const uint8_t* data, const At& start, W& w) {
  const U head = load_shared<Unit>(data, start);
  const U low_bytes = by_block<Unit>([](int b) { return b % 4 * 0x10001 + (b % 8 < 4 ? 0x80004 : 0xC000C); });
  const U low = shuffle_bytes(head, low_bytes);
  const U high = shuffle_bytes(head, by_block<Unit>([](int b) { return b % 4 * 0x10001 + 0x80004; }));
  const U late = by_block<Unit>([](int b) { return b % 8 >= 4; });
  const U both = ((low & 0xF) | (low >> 4 * late & 0xF0000)) | (high >> 2 * late & 0x300030);
  w.scales[0] = load_factor<Unit, 0>(data, start) * to_float((I)(both & 0xFFFF));
  w.scales[1] = load_factor<Unit, 2>(data, start) * to_float((I)(both >> 16));
}

// Each 32 bytes have one block in their low nibbles, and the next in their high ones.
template <int Unit, class At>
LEYDEN_INLINE void load_k_nibbles(const uint8_t* data, const At&, U* words) {
  load_records<Unit, 8>(data, [](int b) { return At{}(b) + b % 8 / 2 * 32; }, words);
}

struct Q4_K : BlockFormat<Q4_K, 256, 144, BlockDot<4, 0, Scales::kFloor>> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    unpack_k_scales<Unit>(data, start, w);
    load_k_nibbles<Unit>(data + 16, start, w.codes);
    const U shift = by_block<Unit>([](int b) { return b % 2 * 4; });
    constexpr bool kAnyByte = kSignedBias != 0;  // then a high nibble can stay where it is, at 16 times its value
    LEYDEN_UNROLL for (U& codes : w.codes) codes = kAnyByte ? codes & kNibbles << shift : codes >> shift & kNibbles;
    if constexpr (kAnyByte) w.scales[0] *= (F)((127 - shift) << 23);
  }
};

// Before its nibbles are 32 bytes, whose bit b is block b's fifth.
struct Q5_K : BlockFormat<Q5_K, 256, 176, BlockDot<5, 0, Scales::kFloor>> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    unpack_k_scales<Unit>(data, start, w);
    load_k_nibbles<Unit>(data + 48, start, w.codes);
    U high[8];
    load_records<Unit, 8>(data + 16, start, high);
    const U nibble = by_block<Unit>([](int b) { return b % 2 * 4; });
    const U bit = by_block<Unit>([](int b) { return b % 8; });
    LEYDEN_UNROLL for (int v = 0; v < 8; ++v)
      w.codes[v] = (w.codes[v] >> nibble & kNibbles) | (to_bit_4(high[v], bit) & 0x10101010);
  }
};

// Four blocks share 64 bytes of nibbles and 32 of upper bits. After those of all eight come a signed scale for
// each 16 columns, and a half-precision factor.
struct Q6_K : BlockFormat<Q6_K, 256, 210, BlockDot<6, 32, Scales::kHalves>> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    const U scales = shuffle_bytes(load_shared<Unit>(data + 192, start),
                                   by_block<Unit>([](int b) { return b % 8 * 0x2000200 + 0x1000000; }));
    const F factor = load_factor<Unit, 14>(data + 194, start);
    w.scales[0] = factor * to_float((I)(scales << 16) >> 24);
    w.scales[1] = factor * to_float((I)scales >> 24);
    U low[8], high[8];
    load_records<Unit, 8>(data, [](int b) { return start(b) + b % 8 / 4 * 64 + b % 2 * 32; }, low);
    load_records<Unit, 8>(data + 128, [](int b) { return start(b) + b % 8 / 4 * 32; }, high);
    const U nibble = by_block<Unit>([](int b) { return b % 4 / 2 * 4; });
    const U pair = by_block<Unit>([](int b) { return b % 4 * 2; });
    LEYDEN_UNROLL for (int v = 0; v < 8; ++v)
      w.codes[v] = (low[v] >> nibble & kNibbles) | (to_bit_4(high[v], pair) & 0x30303030);
  }
};

// An exponent, and E2M1 nibbles.
struct MXFP4 : BlockFormat<MXFP4, 32, 17, BlockDot<5, 12, Scales::kOne>> {
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    const U exponent = load_words<Unit>(data, start) & 0xFF;
    w.scales[0] = (F)((I)exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);  // halved, for codes are doubled
    load_nibbles<Unit>(data + 1, start, w.codes);
    LEYDEN_UNROLL for (U& codes : w.codes) codes = look_up_e2m1(codes);
  }
};

// Four E4M3 scales without a sign, then for each 8 bytes of nibbles. Moved into a half's bit positions, a scale is
// its value divided by 256; the code of NaN counts as 0.
struct GgufNVFP4 : BlockFormat<GgufNVFP4, 64, 36, BlockDot<5, 12, Scales::kHalves>> {
  static LEYDEN_INLINE float factor(const uint8_t*) { return 128; }
  template <int Unit>
  static LEYDEN_INLINE void unpack(const uint8_t* data, W& w) {
    const U scales = load_words<Unit>(data, start) >> by_block<Unit>([](int b) { return b % 2 * 16; });
    LEYDEN_UNROLL for (int half = 0; half < 2; ++half) {
      const U code = scales >> 8 * half & 0xFF;
      w.scales[half] = code == 0x7F ? F{} : from_f16((code & 0x7F) << 7);
    }
    U codes[8];
    load_nibbles<Unit>(data + 4, [](int b) { return start(b) + b % 2 * 16; }, codes);
    LEYDEN_UNROLL for (int v = 0; v < 8; ++v) w.codes[v] = look_up_e2m1(codes[v / 4 * 2 + v % 2 + v / 2 % 2 * 4]);
  }
};
