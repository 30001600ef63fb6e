// The sizes that only tune: they choose which thread computes a result and when, and never change its bits.
// Those that do are in arithmetic.h.
#pragma once

// Ops that go row by row: the values that make a task worth handing to a thread.
constexpr int64_t kValuesPerTask = 8192;
constexpr int64_t kLeastConvChannels = 64, kMostConvChannels = 1024;  // in a task

constexpr int kScanTokens = kRegisters / 16;  // that share one pass over a strip of state

constexpr int kStreams = 4;  // rows of weights read side by side, to keep enough reads in flight

// Matrix products, for each arithmetic: a tile's sums should just fill the registers.
struct Tiling {
  int vectors, tokens;     // of a panel's tile. Each vector is kLanes rows
  int direct_tokens;       // that share one pass over weights as they stream; their inputs should fit the first cache
  int most_direct;         // tokens, before a panel pays
  int most_for_pairs = 0;  // tokens, for which two streams share each load of an input
  int most_for_all_streams = kRegisters == 32 ? 4 : 1;  // tokens. With more, the registers hold the sums of fewer rows

  constexpr int streams_for(int tokens) const {
    if (tokens <= most_for_all_streams) return kStreams;
    return tokens <= kRegisters / 4 ? 2 : 1;
  }
};

// The portable tier spends its time in the dot products themselves, so more kernels would only take longer to compile.
constexpr bool kIsTuned = std::string_view(kName) != "portable";

constexpr Tiling for_this_tier(Tiling in_32_registers, Tiling in_16) {
  if (!kIsTuned) return {2, 2, 4, 4};
  return kRegisters == 32 ? in_32_registers : in_16;
}
constexpr Tiling kFloatTiling = for_this_tier({4, 6, 4, 8, 2}, {2, 6, 4, 8});
constexpr Tiling kShortTiling = for_this_tier({4, 6, 8, 12, 8}, {2, kWideSums ? 6 : 5, 6, 16});
constexpr Tiling kByteTiling = for_this_tier({2, 6, 8, 16, 8, 2}, {2, 3, 6, 16});
constexpr Tiling kBlockTiling = for_this_tier({2, 6, 6, 12}, {2, 4, 6, 12});

constexpr int64_t kStreamBytes = 512 << 10;  // of weights in a task, enough to hide the start of its streams
constexpr int kStreamPrefetchBytes = 4096;   // ahead of the streams, all together
constexpr int kLongPrefetchBytes = 8192;     // the same on a CPU that prefers one stream (cpu.h)
constexpr int kNearPrefetchBytes = 512;      // ahead of each of several streams of blocks, into the first-level cache
constexpr int kFarPrefetchBytes = 3072;      // and into the second
constexpr int kMostFewStreamTokens = kIsTuned ? 2 : 0;  // for which such a CPU reads as few streams as it can
constexpr int few_streams_for(int tokens) { return kRegisters == 32 ? tokens : 1; }

constexpr int64_t kPanelBytes = 256 << 10;   // stays in a core's second-level cache
constexpr int64_t kLeastPanelTokens = 96;    // in a task, where a matrix has too few rows to give each thread some
constexpr int64_t kTasksPerThread = 4;       // at least, so that a slow core holds up little
constexpr int64_t kEvenTasksPerThread = 16;  // with fewer, every thread is given as many as the next

// Of a tile's vectors of rows, those that use Winograd's inner product (matmul/winograd.h).
constexpr int kWinogradVectors = 2;
constexpr int64_t kLeastWinogradTokens = 32;  // that repay searching a band for NaN
constexpr Tiling kWinogradTiling = {3, 6, kShortTiling.direct_tokens, kShortTiling.most_direct};

constexpr int64_t kLeastFlippingTokens = 48;  // that repay a panel of twice the size (matmul/flipping.h)

// Matrix products on AMX tiles.
constexpr int64_t kTileInputBytes = 750 << 10;  // of a task, which stay in a core's second-level cache
constexpr int kMostTokensWithoutTiles = 4;      // of NVFP4

// Attention.
constexpr int kQueryTile = kRegisters == 32 ? 12 : 6;
constexpr int64_t kQueriesPerTask = 48;
constexpr int64_t kWaveBytes = 4 << 20;  // of results that wait to be merged, when a task is one span
