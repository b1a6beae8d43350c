// The order in which a persistent grid takes the tiles of the output.
#pragma once

#include <bit>
#include <cstdint>

#include "core/base.h"

namespace torch_ck::gpu::hopper {

// Divides values below 2^31 by one multiplication. A real division would add hundreds of cycles
// before a block's first load.
struct Divisor {
  static Divisor of(uint32_t value) {
    const uint32_t shift = 31 + std::bit_width(value - 1);
    return {value, static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift, value)), shift};
  }

  [[nodiscard]] __device__ uint32_t quotient(uint32_t dividend) const {
    return static_cast<uint32_t>(uint64_t{dividend} * multiplier >> shift);
  }

  uint32_t value;
  uint32_t multiplier;
  uint32_t shift;
};

// Tiles run down bands of token tiles, so that those in flight together share their operands in L2.
// With an even height, the two blocks of a pair always have the same channels.
inline constexpr int kBandHeight = 16;

struct TileIndex {
  int row;     // counts token tiles
  int column;  // counts channel tiles
};

struct Bands {
  static Bands of(int token_tiles, int channel_tiles, int height = kBandHeight) {
    return {.tiles = Divisor::of(height * channel_tiles),
            .last = static_cast<uint32_t>((token_tiles - 1) / height),
            .height = Divisor::of(height),
            .last_height = Divisor::of((token_tiles - 1) % height + 1)};
  }

  [[nodiscard]] __device__ TileIndex locate(int tile) const {
    const uint32_t band = tiles.quotient(tile);
    const uint32_t within = tile - band * tiles.value;
    const Divisor own_height = band == last ? Divisor{last_height} : Divisor{height};
    const uint32_t column = own_height.quotient(within);
    return {static_cast<int>(band * height.value + within - column * own_height.value),
            static_cast<int>(column)};
  }

  Divisor tiles;  // in a whole band
  uint32_t last;
  Divisor height;
  Divisor last_height;
};

}  // namespace torch_ck::gpu::hopper
