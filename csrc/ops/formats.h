// The two arithmetics of a matrix product, and how each weight format is read into one of them.
//
// A row is cut into steps of kColumns columns, and a step into kUnits units. `add` folds one unit of
// weights (W) and one of inputs (X) into a vector of running sums. An output is that fold over the
// row's units in order, then sum_lanes, then the matrix's scale, whichever kernel computes it.

// Float weights and inputs. Of every 2 * kLanes columns, the even ones are a unit and the odd ones
// the next, because that is how narrow floats widen most cheaply.
struct FloatDot {
  static constexpr int kUnits = 2, kColumns = 2 * kLanes;
  static constexpr int kTileRows = kRegisters == 32 ? 4 : 3, kTileTokens = kRegisters == 32 ? 6 : 4;
  static constexpr int kDirectTokens = 4;
  static constexpr int direct_rows(int tokens) { return tokens <= kRegisters / 16 ? 4 : 2; }
  using W = F;
  using X = F;

  static LEYDEN_INLINE void encode(const void* x, X* out) {
    U even, odd;
    load_dealt(static_cast<const uint8_t*>(x), even, odd);
    out[0] = (F)even;
    out[1] = (F)odd;
  }
  static LEYDEN_INLINE F add(const W& w, const X& x, F sums) { return mul_add(w, x, sums); }
};

// 4-bit weights against 8-bit inputs. A lane holds one block of 16 columns, summed exactly in
// integers. The inputs are rounded with a scale of their own for each block of each token.
struct ByteDot {
  static constexpr int kUnits = 1, kColumns = 16 * kLanes;
  static constexpr int kTileRows = kRegisters / 16, kTileTokens = 6;
  static constexpr int kDirectTokens = 6;
  static constexpr int direct_rows(int) { return kRegisters / 16; }

  // Byte b of vector v is the block's column (v / 2) * 8 + 2 * b + v % 2, as the nibbles fall.
  struct W {
    U bytes[4];  // twice the E2M1 value, plus 12
    F scale;
  };
  struct X {
    U bytes[4];
    F scale;
    F offset;  // cancels the 12
  };

  static LEYDEN_INLINE void encode(const float* x, X* unit) {
    F columns[16], peak = {}, poison = {};
    for (int column = 0; column < 16; ++column) {
      F v = {};
      LEYDEN_UNROLL for (int lane = 0; lane < kLanes; ++lane) v[lane] = x[lane * 16 + column];
      columns[column] = v;
      peak = max_of((F)((U)v & 0x7FFFFFFF), peak);
      poison += v * 0.f;  // NaN if an input is not finite, which rounding must not hide
    }
    const F factor = peak > 1e-30f ? 127.f / peak : F{};
    X out = {};
    F sum = poison;
    LEYDEN_UNROLL for (int column = 0; column < 16; ++column) {
      const F shifted = mul_add(columns[column], factor, splat(kRounder));
      out.bytes[column / 8 * 2 + column % 2] |= ((U)shifted & 0xFF) << (column % 8 / 2 * 8);
      sum += shifted - kRounder;
    }
    out.scale = peak / 127.f;
    out.offset = sum * -12.f * out.scale;
    *unit = out;
  }

  static LEYDEN_INLINE F add(const W& w, const X& x, F sums) {
    return mul_add(mul_add(to_float(dot_bytes(w.bytes, x.bytes)), x.scale, x.offset), w.scale, sums);
  }
};

// A format decodes one step of a row from kBytes of data and kScales block scales.
// What it decodes is the true weight divided by kFactor and by the matrix's scale.

struct F32 {
  using Dot = FloatDot;
  static constexpr int kBytes = 8 * kLanes, kScales = 0;
  static constexpr float kFactor = 1;
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t*, F* w) { FloatDot::encode(data, w); }
};

struct BF16 {
  using Dot = FloatDot;
  static constexpr int kBytes = 4 * kLanes, kScales = 0;
  static constexpr float kFactor = 1;
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t*, F* w) {
    const U pairs = (U)load(data);
    w[0] = (F)(pairs << 16);
    w[1] = (F)(pairs & 0xFFFF0000);
  }
};

struct FP8 {
  using Dot = FloatDot;
  static constexpr int kBytes = 2 * kLanes, kScales = 0;
  static constexpr float kFactor = 256;
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t*, F* w) { load_e4m3_dealt(data, w[0], w[1]); }
};

struct NVFP4 {
  using Dot = ByteDot;
  static constexpr int kBytes = 8 * kLanes, kScales = kLanes;
  static constexpr float kFactor = 256 / 2;
  static LEYDEN_INLINE void decode(const uint8_t* data, const uint8_t* scales, ByteDot::W* w) {
    U halves[2];
    load_dealt(data, halves[0], halves[1]);
    LEYDEN_UNROLL for (int v = 0; v < 4; ++v) w->bytes[v] = look_up_e2m1(halves[v / 2] >> (v % 2 * 4) & 0x0F0F0F0F);
    w->scale = load_e4m3(scales);
  }
};

template <class Body>
LEYDEN_INLINE void with_format(Format format, const Body& body) {
  switch (format) {
    case Format::kF32: return body.template operator()<F32>();
    case Format::kBF16: return body.template operator()<BF16>();
    case Format::kFP8: return body.template operator()<FP8>();
    case Format::kNVFP4: return body.template operator()<NVFP4>();
  }
}
