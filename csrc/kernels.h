// What a kernel tier offers. The contracts are those of src/leyden/ops/backend.py.
// Kernels trust their arguments: bindings.cpp has checked every shape and index.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "pool.h"

namespace leyden {

template <class T>
struct Rows {
  T* data;
  int64_t count, width, stride;
  T* operator[](int64_t row) const { return data + row * stride; }
};
using In = Rows<const float>;
using Out = Rows<float>;

enum class Format { kF32, kBF16, kScaledBF16, kFP8, kNVFP4 };
enum class Ceiling { kRead, kFloat, kShort, kByte };

constexpr int64_t bits_of(Format format) {
  return format == Format::kF32 ? 32 : format == Format::kFP8 ? 8 : format == Format::kNVFP4 ? 4 : 16;
}

// Weights in the publisher's layout: row-major [rows, columns], at any alignment.
struct Matrix {
  Format format;
  int64_t rows, columns;
  const uint8_t* data;
  const uint8_t* block_scales;  // NVFP4: one E4M3 for 16 columns. Scaled BF16: a float for the row
  float scale;

  int64_t row_bytes() const { return columns * bits_of(format) / 8; }
  int64_t row_scales() const { return format == Format::kNVFP4 ? columns / 16 : format == Format::kScaledBF16 ? 4 : 0; }
};

// Consecutive rows of a step that continue one sequence.
struct Segment {
  int64_t row, count;
  int64_t position;  // of its first row; at 0 the sequence's recurrent state is taken as zero
  int64_t slot;
  std::vector<int32_t> pages;
  int64_t tentative;  // this many of its last rows leave no trace in the recurrent state
};
using Segments = std::span<const Segment>;

// A KV page holds, for each head, keys as [head_dim][kPageTokens] and then values as
// [kPageTokens][value_width]: in IEEE half precision, or if `narrow` as 8-bit integers followed by a
// float scale for each token's key and then for each token's value.
constexpr int64_t kPageTokens = 64;
constexpr int64_t value_width(int64_t head_dim) { return (head_dim + 31) / 32 * 32; }
constexpr int64_t head_page_bytes(int64_t head_dim, bool narrow) {
  const int64_t values = head_dim + value_width(head_dim);
  return kPageTokens * (narrow ? values + 8 : 2 * values);
}

struct Attention {
  In q, k, v;
  int64_t head_dim;
  Rows<uint8_t> pages;
  Segments segments;
  bool narrow = false;
  int64_t skip = 0;  // leading positions that no query sees
};

struct Scan {
  In x, b, c, dt;
  const float *a, *d, *dt_bias;  // one of each for a head
  int64_t groups;
  Out states;
  Segments segments;
};

struct Moe {
  In x;
  std::span<const Matrix> up, down;
  Rows<const int32_t> chosen;
  In weights;
};

struct Sampling {
  float temperature, top_p;
  int64_t top_k;
  uint64_t key;
};

struct Kernels {
  const char* name;
  void (*scale_rows)(Pool&, const Matrix&, float* multipliers);
  void (*linear)(Pool&, In x, const Matrix&, Out);
  void (*route)(Pool&, In logits, const float* bias, bool normalise, float scale, Rows<int32_t> chosen, Out weights);
  void (*moe)(Pool&, const Moe&, Out);
  void (*conv)(Pool&, In x, In taps, const float* bias, Out states, Segments, Out);
  void (*scan)(Pool&, const Scan&, Out);
  void (*remember)(Pool&, const Attention&);
  void (*attention)(Pool&, const Attention&, Out);
  void (*rope)(Pool&, In x, In cos, In sin, Out);
  void (*rms_norm)(Pool&, In x, const float* weight, int64_t groups, float eps, Out);
  void (*add)(Pool&, In, In, Out);
  void (*relu2)(Pool&, In x, Out);
  void (*silu_gate)(Pool&, In x, In gate, Out);
  void (*log_softmax)(Pool&, In logits, Out);
  int64_t (*sample)(Pool&, const float* logits, int64_t count, const Sampling&);
  double (*probe)(Pool&, Ceiling, In memory);
};

// The tiers that this CPU can run, fastest first.
std::vector<const Kernels*> supported_tiers();

}  // namespace leyden
