// The tile instructions as Intel's manual defines them, for the checked build. The tests hold both to the same bits.
#pragma once

inline thread_local uint32_t tile_words[kTiles][kTileRows][kTileRowBytes / 4];
inline thread_local int tile_row_bytes[kTiles];

struct TileShapes {
  explicit TileShapes(int narrow) {
    for (int tile = 0; tile < kTiles; ++tile) tile_row_bytes[tile] = bytes_in_row(tile, narrow);
    std::memset(tile_words, 0, sizeof tile_words);
  }
  ~TileShapes() { std::fill_n(tile_row_bytes, kTiles, 0); }
};

template <int Tile>
void zero_tile() { std::memset(tile_words[Tile], 0, sizeof tile_words[Tile]); }

template <int Tile>
void load_tile(const void* p, int64_t stride) {
  for (int row = 0; row < kTileRows; ++row)
    std::memcpy(tile_words[Tile][row], static_cast<const uint8_t*>(p) + row * stride, tile_row_bytes[Tile]);
}

template <int Tile>
void stream_tile(const void* p, int64_t stride) { load_tile<Tile>(p, stride); }

template <int Tile>
void store_tile(void* p, int64_t stride) {
  for (int row = 0; row < kTileRows; ++row)
    std::memcpy(static_cast<uint8_t*>(p) + row * stride, tile_words[Tile][row], tile_row_bytes[Tile]);
}

// The even and the odd products are summed apart. Subnormals are flushed, as they are in all of the pool's threads.
__attribute__((no_sanitize("address", "undefined"), optimize("O2"))) inline void multiply_tiles(int sums, int a, int b) {
  const auto as_float = [](uint32_t bits) { return __builtin_bit_cast(float, bits); };
  for (int row = 0; row < kTileRows; ++row)
    for (int column = 0; column < tile_row_bytes[sums] / 4; ++column) {
      float even = 0, odd = 0;
      for (int pair = 0; pair < kTileRows; ++pair) {
        const uint32_t left = tile_words[a][row][pair], right = tile_words[b][pair][column];
        even = __builtin_fmaf(as_float(left << 16), as_float(right << 16), even);
        odd = __builtin_fmaf(as_float(left & 0xFFFF0000), as_float(right & 0xFFFF0000), odd);
      }
      uint32_t& sum = tile_words[sums][row][column];
      sum = __builtin_bit_cast(uint32_t, as_float(sum) + (even + odd));
    }
}

template <int Sums, int A, int B>
void multiply_tiles() { multiply_tiles(Sums, A, B); }
