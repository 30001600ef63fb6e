// The sizes that define the bits: they fix the order of a sum, where numbers are rounded, or the layout of state.
// A change to one needs a new ARITHMETIC_VERSION, as does one to a tier's kLanes or to the KV page in kernels.h.
// Those that only tune are in tuning.h.
#pragma once

// Matrix products. A row is summed in runs of at most so many steps, and the runs in slabs (matmul/dots.h).
constexpr int kFloatRunSteps = 64;
constexpr int kShortRunSteps = 64;
constexpr int kByteRunSteps = kLanes == 16 ? 12 : 32;
constexpr int kBlocksInRun = 96;  // GGUF's formats, where every run is a slab
constexpr int kLongestSlab = 4608;  // columns

// Attention takes this many positions at a time, and merges the results in order.
constexpr int64_t kSpan = 4 * kPageTokens;

// A head's recurrent state is stored in strips of this many vectors of channels.
constexpr int kScanStripVectors = 4;
constexpr int kDeltaStripVectors = 2;

// Sums over a vocabulary. Each piece is summed on its own, in double, from float sums of so many terms.
constexpr int64_t kSamplePiece = 8192;
constexpr int64_t kFloatSumTerms = 256;
