// What a launch tells the FP8 kernels.
#pragma once

#include <cstdint>

#include "core/layout.h"
#include "gpu/hopper/fp8/plan.h"
#include "gpu/hopper/ptx.cuh"
#include "gpu/hopper/schedule.cuh"
#include "gpu/hopper/wgmma.cuh"

namespace torch_ck::gpu::hopper {

struct ByteRange {
  const uint8_t* data;
  int64_t size;
};

// The experts' weights are described as one tall matrix. Strides of scales count elements.
struct Experts {
  const int32_t* offsets;
  int count;
  int channel_tiles;
  int weight_rows;  // from one expert's first row to the next one's
  uint32_t scale_stride;
  uint32_t bias_stride;
};

// What the first load depends on comes first, as each line of these is a cache miss. So do the
// flags that let the common case run straight through: code that a block runs once is not cached
// either, and costs it about ten cycles an instruction.
struct Arguments {
  bool preshuffled;
  bool paired;
  bool in_cluster;
  bool weights_are_read_once;
  bool starts_next_early;
  bool store_by_tma;
  bool store_is_plain;  // bfloat16 by TMA, with nothing left to apply
  int m;
  int short_rows;  // in a box of `short_tokens`
  int tiles;
  Divisor slices;
  Bands bands;
  int slice_starts[kMaxClusterSize + 1];
  int n;
  int prefetch_steps;
  Divisor run;  // pairs of rows that each slice owns in the reduction
  RowPermutation permutation;
  BlockValues token_scale;
  BlockValues weight_scale;   // applied to each K block
  BlockValues channel_scale;  // applied once, at the end
  BlockValues bias;
  OperandLayout weight_layout;
  Output out;
  ByteRange prefetched[2];  // the weights' scales and the bias
  Experts experts;
  // TMA fills rows past the end with zeros, and more slowly than it loads real ones. So a tile of
  // few tokens has a shorter box; what its other rows hold reaches no stored result.
  CUtensorMap tokens;        // valid if m > short_rows
  CUtensorMap short_tokens;  // valid if short_rows > 0
  CUtensorMap weights;
  CUtensorMap results;  // valid if store_by_tma
};

}  // namespace torch_ck::gpu::hopper
