// Which tiles, and which slice of K, each block takes: of one matrix, or of a group of experts.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/split_k.h"
#include "gpu/hopper/fp8/arguments.cuh"

namespace torch_ck::gpu::hopper {

// A block takes every `stride`-th tile. Under split-K that is one tile at most.
struct Work {
  __device__ explicit Work(const Arguments& args)
      : first(static_cast<int>(args.slices.quotient(blockIdx.x))),
        stride(static_cast<int>(gridDim.x)),
        slice(static_cast<int>(blockIdx.x - first * args.slices.value)),
        steps{args.slice_starts[slice], args.slice_starts[slice + 1]} {}

  // Which of a pair this block is.
  __device__ static int half() { return static_cast<int>(blockIdx.x % 2); }

  int first;
  int stride;
  int slice;  // and rank in the cluster
  BlockRange steps;
};

struct alignas(16) Origin {
  int token;
  int channel;    // a stored row of the expert's weights
  int token_end;  // of the matrix or of the expert
  int expert;
};

template <typename Config>
class DenseTiles {
 public:
  __device__ explicit DenseTiles(const Arguments& args) : args_(args) {}

  // False if there is no such tile.
  __device__ bool locate(int tile, Origin& origin) const {
    const TileIndex index = args_.bands.locate(tile);
    origin = {index.row * Config::kTokens, index.column * Config::kChannels, args_.m, 0};
    return tile < args_.tiles;
  }

  [[nodiscard]] __device__ bool weights_are_read_once() const {
    return args_.weights_are_read_once;
  }

 private:
  const Arguments& args_;
};

// A warp holds 32 experts at a time, one to a lane, and moves on as the tiles' numbers rise.
template <typename Config>
class GroupedTiles {
 public:
  __device__ explicit GroupedTiles(const Arguments& args) : args_(args) {
    cudaGridDependencySynchronize();
    // One trip to L2 fetches the offsets of a thousand experts.
    prefetch_l1(args.experts.offsets + min(lane_index() * kWarpSize, args.experts.count - 1));
  }

  // The whole warp calls this, with tiles that never decrease.
  __device__ bool locate(int tile, Origin& origin) {
    while (tile >= tiles_so_far()) {
      if (next_expert_ >= args_.experts.count) return false;
      take_next_experts();
    }
    const int lane = __ffs(static_cast<int>(__ballot_sync(kAllLanes, tile < tile_end_))) - 1;
    const int row_begin = __shfl_sync(kAllLanes, row_begin_, lane);
    const int row_end = __shfl_sync(kAllLanes, row_end_, lane);
    token_tiles_ = token_tiles_in(row_end - row_begin);
    const uint32_t columns = args_.experts.channel_tiles;
    uint32_t within = tile - __shfl_sync(kAllLanes, tile_end_, lane) + token_tiles_ * columns;
    const uint32_t band_start = within / (kBandHeight * columns) * kBandHeight;
    const uint32_t height = min(token_tiles_ - band_start, kBandHeight);
    within -= band_start * columns;
    origin = {row_begin + static_cast<int>(band_start + within % height) * Config::kTokens,
              static_cast<int>(within / height) * Config::kChannels, row_end,
              next_expert_ - kWarpSize + lane};
    return true;
  }

  // Of the tile located last.
  [[nodiscard]] __device__ bool weights_are_read_once() const { return token_tiles_ == 1; }

  __device__ void take_all_experts() {
    while (next_expert_ < args_.experts.count) take_next_experts();
  }

  [[nodiscard]] __device__ int tiles_so_far() const { return in_last_lane(tile_end_); }
  [[nodiscard]] __device__ int rows_so_far() const { return in_last_lane(row_end_); }

 private:
  __device__ static int in_last_lane(int value) {
    return __shfl_sync(kAllLanes, value, kWarpSize - 1);
  }

  __device__ static uint32_t token_tiles_in(uint32_t rows) {
    return (rows + Config::kTokens - 1) / Config::kTokens;
  }

  __device__ void take_next_experts() {
    const int expert = min(next_expert_ + lane_index(), args_.experts.count - 1);
    const int first_row = rows_so_far();
    row_end_ = min(max(args_.experts.offsets[expert], first_row), args_.m);
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
      row_end_ = max(row_end_, __shfl_up_sync(kAllLanes, row_end_, lanes));
    }
    const int row_before = __shfl_up_sync(kAllLanes, row_end_, 1);
    row_begin_ = lane_index() == 0 ? first_row : row_before;
    int tiles = static_cast<int>(token_tiles_in(row_end_ - row_begin_));
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
      const int before = __shfl_up_sync(kAllLanes, tiles, lanes);
      if (lane_index() >= lanes) tiles += before;
    }
    tile_end_ = tiles_so_far() + tiles * args_.experts.channel_tiles;
    next_expert_ += kWarpSize;
  }

  const Arguments& args_;
  int next_expert_ = 0;
  int row_begin_ = 0;
  int row_end_ = 0;
  int tile_end_ = 0;
  uint32_t token_tiles_ = 0;
};

template <typename Config>
using Tiles = std::conditional_t<Config::kGrouped, GroupedTiles<Config>, DenseTiles<Config>>;

}  // namespace torch_ck::gpu::hopper
