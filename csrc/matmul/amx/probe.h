// The ceiling of the tiles: a bare loop of their products, on every thread.
#pragma once

#include "matmul/amx/strips.h"

inline double probe_with_tiles(Pool& pool, Ceiling kind, In memory) {
  if (kind != Ceiling::kTiles) return probe(pool, kind, memory);
  constexpr int kTurns = 1000;
  const int64_t tasks = 64 * pool.threads();
  pool.run(tasks, [](int64_t) {
    const TileShapes shapes(kTileRowBytes);
    const Shorts ones = Shorts{} + 0x3F80;
    load_tile<kFirstWeightTile>(&ones, 0);
    load_tile<kFirstInputTile>(&ones, 0);
    for (int turn = 0; turn < kTurns; ++turn)
      for_constants<kMostSumTiles>([]<int Tile>() { multiply_tiles<Tile, kFirstWeightTile, kFirstInputTile>(); });
  });
  return 1.0 * tasks * kTurns * kMostSumTiles * kTileRows * kLanes * 32;
}
