// What a launch tells the kernels, and which share of it each block takes.
#pragma once

#include <cstdint>

#include "core/hopper_plan.h"
#include "core/layout.h"
#include "core/split_k.h"
#include "hopper/ptx.cuh"
#include "hopper/schedule.cuh"
#include "hopper/wgmma.cuh"

namespace torch_ck::hopper {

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
  Bands bands;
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
  const TileIndex index = args.bands.locate(tile);
  return {index.row * Config::kTokens, index.column * Config::kChannels};
}

}  // namespace torch_ck::hopper
