// Panels of signed bytes on AVX2, whose dot product wants unsigned weights. Each input takes its weight's sign by having
// its bits flipped: negating it would need one of the two ports that also multiply. The integers stay those of blocks.h.
#pragma once

#include "matmul/block_formats.h"

template <class Dot>
constexpr bool kCanFlip = std::is_same_v<Dot, Q8_0::Dot> && kLanes == 8 && !kWideSums;

struct FlippingDot : Q8_0::Dot {
  struct W {
    U sizes[8], negative[8];
    U lost;  // a flipped input is one less than its opposite, so this is the sum of the negative weights' sizes
    F scales[1];
  };

  template <int R, int T>
  static LEYDEN_INLINE void add(const W* w, const auto& x, F (&sums)[R][T]) {
    U dots[R][T];
    for_tile<R, T>([&](int r, int t) { dots[r][t] = w[r].lost; });
    LEYDEN_UNROLL for (int v = 0; v < 8; ++v) {
      U sizes[R], negative[R];
      LEYDEN_UNROLL for (int r = 0; r < R; ++r) {
        sizes[r] = pinned(w[r].sizes[v]);
        negative[r] = pinned(w[r].negative[v]);
      }
      LEYDEN_UNROLL for (int t = 0; t < T; ++t) {
        const U input = shared_by<R>(x(t, v));
        U products[R];
        LEYDEN_UNROLL for (int r = 0; r < R; ++r) products[r] = pinned(input ^ negative[r]);
        LEYDEN_UNROLL for (int r = 0; r < R; ++r) products[r] = pinned(dot_bytes(U{}, sizes[r], products[r]));
        LEYDEN_UNROLL for (int r = 0; r < R; ++r) products[r] = pinned(widen_sums(products[r]));
        LEYDEN_UNROLL for (int r = 0; r < R; ++r) dots[r][t] = pinned(dots[r][t] + products[r]);
      }
    }
    add_weighed(dots, w, 0, x, sums);
  }
};

// A format of signed bytes, decoded for FlippingDot.
template <class Fmt>
struct Flipping : Fmt {
  using Dot = FlippingDot;

  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t*, Dot::W* w) {
    typename Fmt::W plain;
    Fmt::decode(data, nullptr, &plain);
    U lost = {};
    LEYDEN_UNROLL for (int v = 0; v < 8; ++v) {
      const auto negative = (Octets)((Octets)plain.codes[v] > 127);
      w->negative[v] = (U)negative;
      w->sizes[v] = (U)(((Octets)plain.codes[v] ^ negative) - negative);
      lost = dot_bytes(lost, w->sizes[v] & w->negative[v], U{} + 0x01010101);
    }
    w->lost = widen_sums(lost);
    w->scales[0] = plain.scales[0];
  }
};
