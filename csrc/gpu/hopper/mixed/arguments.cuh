// The shape of each kernel, what a launch tells it, and which share of the work each block takes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/layout.h"
#include "core/split_k.h"
#include "gpu/hopper/mixed/plan.h"
#include "gpu/hopper/mixed/widen.cuh"
#include "gpu/hopper/ptx.cuh"
#include "gpu/hopper/schedule.cuh"

namespace torch_ck::gpu::hopper::mixed {

inline constexpr int kMathGroups = kChannels / kWgmmaRows;
inline constexpr int kMathWarps = kMathGroups * kGroupWarps;
inline constexpr int kThreads = (kMathGroups + 1) * kGroupThreads;

// A batch is four wgmmas, which span TMA's widest swizzle. A step is two batches.
inline constexpr int kBatchBytes = 128;
inline constexpr int kBatchWgmmas = 4;
inline constexpr int kStepBatches = 2;

template <Format math, int weight_bits, int tokens>
struct Shape {
  static constexpr Format kMath = math;
  static constexpr int kWeightBits = weight_bits;
  static constexpr int kTokens = tokens;
  static constexpr int kBlocksPerSm = blocks_per_sm(tokens);
  static constexpr int kStepDepth = step_depth(math);
  static constexpr bool kHasGroups = math != Format::kInt8;
  static constexpr bool kHasTokenScales = bits_of(math) == 8;
  using Sum = std::conditional_t<math == Format::kInt8, int, float>;

  // Of one row of weights, in a batch and in a stage. Wide rows suit memory, and small stages leave
  // more of them in flight.
  static constexpr int kBatchRowBytes = kBatchBytes * weight_bits / bits_of(math);
  static constexpr int kStageBatches =
      tokens <= 64 && tokens * kBatchBytes + kChannels * kBatchRowBytes <= 12 * 1024 ? 2 : 1;
  static constexpr int kRowBytes = kStageBatches * kBatchRowBytes;
  static constexpr int kStepStages = kStepBatches / kStageBatches;
};

// Where a chunk of weights lies in its stage. The map is linear over XOR.
CK_HOST_DEVICE constexpr uint32_t chunk_offset(bool preshuffled, uint32_t row_bytes, uint32_t row,
                                               uint32_t chunk) {
  if (preshuffled) {
    return row / kTileRows * kTileRows * row_bytes +
           (chunk * kTileRows + row % kTileRows) * kChunkBytes;
  }
  const uint32_t swizzle = row * row_bytes / 128 % (row_bytes / kChunkBytes);
  return row * row_bytes + (chunk ^ swizzle) * kChunkBytes;
}

// What the first load depends on comes first, as each line of these is a cache miss.
struct Arguments {
  bool preshuffled;
  bool weights_are_read_once;
  bool store_pairs;  // two adjacent results are an aligned word
  bool store_by_tma;
  bool scales_in_words;  // each four E8M0 scales are an aligned word
  Format weight_format;
  Folding folding;
  uint8_t log2_step_groups;  // a step has 1, 2 or 4 entries in a page
  int slices;
  int tiles;
  int prefetch_steps;
  int lead_steps;
  Bands bands;  // of channel tiles, as weights are the smaller operand
  int m;
  int n;
  int k;
  int slice_starts[kMaxClusterSize + 1];
  uint32_t chunk_offsets[2][8];  // of a stage's first two rows
  Window window;
  float sum_unit;  // what 1 in an accumulator stands for
  Divisor run;     // pairs of rows that each slice owns in the reduction
  // These three may vary along K, and the next three apply to the finished sums.
  BlockValues group_scale;
  BlockValues zero_point;
  BlockValues token_group_scale;
  BlockValues channel_scale;
  BlockValues token_scale;
  BlockValues bias;
  Output out;
  // TMA fills rows past the end with zeros, and more slowly than it loads real ones. So the last
  // token tile has a shorter box; what its other rows hold reaches no stored result.
  CUtensorMap tokens;       // valid if there is a whole tile
  CUtensorMap last_tokens;  // valid if there is a partial one
  CUtensorMap weights;
  CUtensorMap results;  // valid if store_by_tma
};

// The tiles and the steps that this block takes. Under split-K it has one tile.
struct Work {
  __device__ explicit Work(const Arguments& args)
      : slice(static_cast<int>(ptx::get_sreg_cluster_ctarank())),
        first(static_cast<int>(args.slices > 1 ? ptx::get_sreg_clusterid_x() : blockIdx.x)),
        stride(static_cast<int>(gridDim.x)),
        steps{args.slice_starts[slice], args.slice_starts[slice + 1]} {}

  int slice;
  int first;
  int stride;
  BlockRange steps;
};

struct Origin {
  int token;
  int channel;
};

__device__ inline Origin origin_of(const Arguments& args, int tile, int tile_tokens) {
  const TileIndex index = args.bands.locate(tile);
  return {index.column * tile_tokens, index.row * kChannels};
}

// Every warp calls this once, before it touches a barrier.
__device__ inline void wait_for_set_up(const Arguments& args) {
  __syncwarp();
  bar_sync(0, kThreads);
  if (args.slices > 1) {
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }
}

}  // namespace torch_ck::gpu::hopper::mixed
