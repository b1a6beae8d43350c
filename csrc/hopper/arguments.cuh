// What a launch tells the kernels, and which share of it each block takes.
#pragma once

#include <bit>
#include <cstdint>

#include "core/hopper_plan.h"
#include "core/layout.h"
#include "core/split_k.h"
#include "hopper/ptx.cuh"
#include "hopper/wgmma.cuh"

namespace torch_ck::hopper {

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

// Tiles run down bands of this many token tiles, so that those in flight together share their
// operands in L2, and the two blocks of a pair always have the same channels.
inline constexpr int kBandHeight = 16;

// What the first load depends on comes first, as each line of these is a cache miss.
struct Arguments {
  bool preshuffled;
  bool paired;
  bool store_by_tma;
  bool weights_are_read_once;
  int slices;
  int tiles;
  int steps;  // K blocks
  int prefetch_steps;
  int lead_steps;
  Divisor band_tiles;
  uint32_t last_band;
  Divisor last_band_height;
  int m;
  int slice_starts[kMaxClusterSize + 1];
  int n;
  Divisor run;  // pairs of rows that each slice owns in the reduction
  RowPermutation permutation;
  OperandLayout weight_layout;
  BlockValues token_scale;
  BlockValues weight_scale;   // applied to each K block
  BlockValues channel_scale;  // applied once, at the end
  BlockValues bias;
  Output out;
  // TMA fills rows past the end with zeros, and more slowly than it loads real ones. So the last
  // token tile has a shorter box; what its other rows hold reaches no stored result.
  CUtensorMap tokens;       // valid if there is a whole tile
  CUtensorMap last_tokens;  // valid if there is a partial one
  CUtensorMap weights;
  CUtensorMap results;  // valid if store_by_tma
};

// The tiles and the slice of K that this block takes. Under split-K it has one tile.
struct Work {
  __device__ explicit Work(const Arguments& args)
      : rank(static_cast<int>(ptx::get_sreg_cluster_ctarank())),
        first(static_cast<int>(args.slices > 1 ? ptx::get_sreg_clusterid_x() : blockIdx.x)),
        stride(static_cast<int>(gridDim.x)),
        end(args.tiles),
        steps(args.slices > 1 ? BlockRange{args.slice_starts[rank], args.slice_starts[rank + 1]}
                              : BlockRange{0, args.steps}) {}

  int rank;
  int first;
  int stride;
  int end;
  BlockRange steps;
};

struct Origin {
  int token;
  int channel;  // a stored row of the weights
};

template <typename Config>
__device__ Origin origin_of(const Arguments& args, int tile) {
  const uint32_t band = args.band_tiles.quotient(tile);
  const uint32_t within = tile - band * args.band_tiles.value;
  const bool is_last = band == args.last_band;
  const uint32_t column = is_last ? args.last_band_height.quotient(within) : within / kBandHeight;
  const uint32_t row = within - column * (is_last ? args.last_band_height.value : kBandHeight);
  return {static_cast<int>(band * kBandHeight + row) * Config::kTokens,
          static_cast<int>(column) * Config::kChannels};
}

}  // namespace torch_ck::hopper
