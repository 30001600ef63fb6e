// What a kernel tier offers. The contracts are those of src/leyden/backends/base.py.
// Kernels trust their arguments: runtime/bindings.cpp has checked every shape and index.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "runtime/pool.h"

namespace leyden {

template <class T>
struct Rows {
  T* data;
  int64_t count, width, stride;
  T* operator[](int64_t row) const { return data + row * stride; }
};
using In = Rows<const float>;
using Out = Rows<float>;

enum class Format {
  kF32, kBF16, kScaledBF16, kFP8, kNVFP4, kF16, kFP8Rows,
  kQ4_0, kQ5_0, kQ5_1, kQ8_0, kQ4_K, kQ5_K, kQ6_K, kMXFP4, kGgufNVFP4,
  kQ4_1, kQ2_K, kQ3_K, kIQ3_XXS, kIQ3_S, kIQ4_NL, kIQ4_XS, kFP8Blocks,
};
enum class Ceiling { kRead, kFloat, kShort, kByte, kTiles };

// The least that a row of a format can hold.
struct Block {
  int64_t columns, bytes;
};

constexpr Block block_of(Format format) {
  switch (format) {
    case Format::kF32: return {1, 4};
    case Format::kBF16: case Format::kScaledBF16: case Format::kF16: return {1, 2};
    case Format::kFP8: case Format::kFP8Rows: case Format::kFP8Blocks: return {1, 1};
    case Format::kNVFP4: return {16, 8};
    case Format::kQ4_0: case Format::kIQ4_NL: return {32, 18};
    case Format::kQ4_1: return {32, 20};
    case Format::kQ5_0: return {32, 22};
    case Format::kQ5_1: return {32, 24};
    case Format::kQ8_0: return {32, 34};
    case Format::kQ2_K: return {256, 84};
    case Format::kQ3_K: case Format::kIQ3_S: return {256, 110};
    case Format::kQ4_K: return {256, 144};
    case Format::kQ5_K: return {256, 176};
    case Format::kQ6_K: return {256, 210};
    case Format::kIQ3_XXS: return {256, 98};
    case Format::kIQ4_XS: return {256, 136};
    case Format::kMXFP4: return {32, 17};
    case Format::kGgufNVFP4: return {64, 36};
  }
  return {1, 1};
}

constexpr int64_t kFP8Block = 128;  // the rows, and the columns, that share a scale

// Weights in the publisher's layout: row-major [rows, columns], at any alignment.
struct Matrix {
  Format format;
  int64_t rows, columns;
  const uint8_t* data;
  const uint8_t* block_scales;  // NVFP4: an E4M3 for 16 columns. Otherwise floats: for a row, or for each FP8 block
  float scale;
  int64_t rows_sharing_scales = 1;  // only FP8 blocks have more

  int64_t row_bytes() const { return columns / block_of(format).columns * block_of(format).bytes; }
  int64_t row_scales() const {
    switch (format) {
      case Format::kNVFP4: return columns / 16;
      case Format::kScaledBF16: case Format::kFP8Rows: return sizeof(float);
      case Format::kFP8Blocks: return (columns + kFP8Block - 1) / kFP8Block * sizeof(float);
      default: return 0;
    }
  }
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
  Rows<uint8_t> cache;  // a row for each page, or if it is a `ring` of whole pages, for each slot
  Segments segments;
  bool narrow = false;
  bool ring = false;
  int64_t skip = 0;              // leading positions that no query sees
  int64_t window = 0;            // if set, a query sees only so many positions that end with its own
  bool causal = true;            // otherwise it also sees the later rows of its segment
  const float* sinks = nullptr;  // one more score for each query head, unscaled and with no value

  int64_t page_bytes() const { return k.width / head_dim * head_page_bytes(head_dim, narrow); }
  int64_t ring_pages() const { return cache.width / page_bytes(); }
};

struct Scan {
  In x, b, c, dt;
  const float *a, *d, *dt_bias;  // one of each for a head
  int64_t groups;
  Out states;
  Segments segments;
};

struct Delta {
  In q, k, v, dt, beta;
  const float *a, *dt_bias;  // one of each for a value head
  int64_t key_heads;
  bool tiled;
  Out states;
  Segments segments;
};

struct Moe {
  In x;
  std::span<const Matrix> up, down, gate;  // `gate` may be empty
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
  void (*route)(Pool&, In logits, const float* bias, bool softmax, bool normalise, float scale, Rows<int32_t> chosen,
                Out weights);
  void (*moe)(Pool&, const Moe&, Out);
  void (*conv)(Pool&, In x, In taps, const float* bias, Out states, Segments, Out);
  void (*scan)(Pool&, const Scan&, Out);
  void (*delta)(Pool&, const Delta&, Out);
  void (*remember)(Pool&, const Attention&);
  void (*attention)(Pool&, const Attention&, Out);
  void (*rope)(Pool&, In x, In cos, In sin, int64_t head_dim, bool interleaved, Out);
  void (*rms_norm)(Pool&, In x, const float* weight, int64_t groups, float eps, Out);
  void (*add)(Pool&, In, In, Out);
  void (*relu2)(Pool&, In x, Out);
  void (*silu_gate)(Pool&, In x, In gate, Out);
  void (*sigmoid_gate)(Pool&, In x, In gate, Out);
  void (*unzip)(Pool&, In x, int64_t run, Out even, Out odd);
  void (*log_softmax)(Pool&, In logits, Out);
  int64_t (*sample)(Pool&, const float* logits, int64_t count, const Sampling&);
  double (*probe)(Pool&, Ceiling, In memory);
};

// The tiers that this CPU can run, fastest first.
std::vector<const Kernels*> supported_tiers();

}  // namespace leyden
