// The sizes that only tune: they choose which thread computes a result and when, and never change its bits.
// Those that do are in arithmetic.h.
#pragma once

// Ops that go row by row: the values that make a task worth handing to a thread.
constexpr int64_t kValuesPerTask = 8192;
constexpr int64_t kConvChannelsPerTask = 1024;

// Matrix products, for each arithmetic: a tile's sums should just fill the registers.
struct Tiling {
  int vectors, tokens;  // of a panel's tile. Each vector is kLanes rows
  int direct_tokens;    // that share one pass over weights as they stream from memory
  int most_direct;      // tokens, before a panel pays
};
constexpr Tiling kFloatTiling = kRegisters == 32 ? Tiling{4, 6, 4, 8} : Tiling{2, 6, 4, 8};
constexpr Tiling kShortTiling = kRegisters == 32 ? Tiling{4, 6, 8, 12} : Tiling{2, 5, 8, 12};
constexpr Tiling kByteTiling = kRegisters == 32 ? Tiling{2, 6, 8, 12} : Tiling{2, 3, 8, 12};
constexpr Tiling kBlockTiling = kRegisters == 32 ? Tiling{3, 4, 6, 12} : Tiling{2, 4, 6, 12};

constexpr int kStreams = 4;                  // rows read side by side, to keep enough reads in flight
constexpr int64_t kStreamBytes = 256 << 10;  // of weights in a task, enough to hide the start of its streams
constexpr int kNearPrefetchBytes = 512;      // ahead of a stream of blocks, into the first-level cache
constexpr int kFarPrefetchBytes = 3072;      // and into the second
constexpr int64_t kPanelBytes = 256 << 10;   // stays in a core's second-level cache
constexpr int64_t kLeastPanelTokens = 96;    // in a task, where a matrix has too few rows to give each thread some
constexpr int64_t kTasksPerThread = 4;

// Attention.
constexpr int kQueryTile = kRegisters == 32 ? 12 : 6;
constexpr int64_t kQueriesPerTask = 48;
constexpr int64_t kMostSplitBytes = 128 << 20;  // of results that wait to be merged, when a task is one span
