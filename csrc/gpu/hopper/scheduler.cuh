// Which tiles, and which slice of K, each block of a persistent grid takes: of one matrix, or of a
// group of experts.
#pragma once

#include <bit>
#include <cstdint>

#include "core/split_k.h"
#include "gpu/hopper/planning.h"
#include "gpu/hopper/ptx.cuh"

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

// Tiles run down a band of a few and then across, so that those in flight together share their
// operands in L2. With an even height, the two blocks of a pair are always equally far across.
inline constexpr int kBandHeight = 16;

struct Bands {
  struct Place {
    int down;
    int across;
  };

  static Bands of(int tiles_down, int tiles_across, int height) {
    return {.tiles = Divisor::of(height * tiles_across),
            .last = static_cast<uint32_t>((tiles_down - 1) / height),
            .height = Divisor::of(height),
            .last_height = Divisor::of((tiles_down - 1) % height + 1)};
  }

  [[nodiscard]] __device__ Place locate(int tile) const {
    const uint32_t band = tiles.quotient(tile);
    const uint32_t within = tile - band * tiles.value;
    const Divisor own_height = band == last ? Divisor{last_height} : Divisor{height};
    const uint32_t across = own_height.quotient(within);
    return {static_cast<int>(band * height.value + within - across * own_height.value),
            static_cast<int>(across)};
  }

  Divisor tiles;  // in a whole band
  uint32_t last;
  Divisor height;
  Divisor last_height;
};

// A kernel's argument. What its first load depends on comes first, as each line is a cache miss.
struct Schedule {
  int m;
  int short_m;  // rows in a box of TensorMaps::short_a
  int tiles;    // of a dense problem
  int experts;  // 0 for a dense problem
  Divisor slices;
  Bands bands;
  int slice_starts[kMaxClusterSize + 1];  // in steps of the main loop
  int prefetch_steps;
  int n_tiles;
  int rows_between_experts;  // of B
  const int32_t* offsets;
};

// Steps still to load when a block lets the next kernel start.
inline constexpr int kLeadSteps = 2;

// A block takes every `stride`-th tile. Under split-K that is one tile at most.
struct Work {
  __device__ explicit Work(const Schedule& schedule)
      : first(static_cast<int>(schedule.slices.quotient(blockIdx.x))),
        stride(static_cast<int>(gridDim.x)),
        slice(static_cast<int>(blockIdx.x - first * schedule.slices.value)),
        steps{schedule.slice_starts[slice], schedule.slice_starts[slice + 1]} {}

  int first;
  int stride;
  int slice;  // and rank in the cluster
  BlockRange steps;
};

// Where a tile starts.
struct alignas(16) Origin {
  int m;
  int n;      // counts the stored rows of the expert's B
  int m_end;  // of the matrix or of the expert
  int expert;
};

// Finds tiles by their numbers. Experts' tiles are numbered one expert after another, so an empty
// expert has none. A warp holds 32 experts at a time, one to a lane, and moves on as numbers rise.
//
// `Config` has kTileM, kTileN, kBandsRunDownN and is_grouped(schedule).
template <typename Config>
class Scheduler {
 public:
  // With experts this waits for the kernel before, which may be writing their offsets.
  __device__ explicit Scheduler(const Schedule& schedule) : schedule_(schedule) {
    if (!Config::is_grouped(schedule)) return;
    cudaGridDependencySynchronize();
    // One trip to L2 fetches the offsets of a thousand experts.
    prefetch_l1(schedule.offsets + min(lane_index() * kWarpSize, schedule.experts - 1));
  }

  // False if there is no such tile. With experts the whole warp calls this, and tiles never fall.
  __device__ bool locate(int tile, Origin& origin) {
    if (Config::is_grouped(schedule_)) return locate_among_experts(tile, origin);
    const auto [down, across] = schedule_.bands.locate(tile);
    origin = {(Config::kBandsRunDownN ? across : down) * Config::kTileM,
              (Config::kBandsRunDownN ? down : across) * Config::kTileN, schedule_.m, 0};
    return tile < schedule_.tiles;
  }

  // For the tile located last. Weights that no other tile reads must not push A out of L2.
  [[nodiscard]] __device__ uint64_t policy_for_b() const {
    const bool read_once =
        Config::is_grouped(schedule_) ? m_tiles_ == 1 : schedule_.m <= Config::kTileM;
    return read_once ? kEvictFirst : kEvictNormal;
  }

  __device__ void take_all_experts() {
    while (next_expert_ < schedule_.experts) take_next_experts();
  }

  [[nodiscard]] __device__ int tiles_so_far() const { return in_last_lane(tile_end_); }
  [[nodiscard]] __device__ int rows_so_far() const { return in_last_lane(m_end_); }

 private:
  __device__ static int in_last_lane(int value) {
    return __shfl_sync(kAllLanes, value, kWarpSize - 1);
  }

  __device__ static uint32_t m_tiles_in(uint32_t rows) {
    return (rows + Config::kTileM - 1) / Config::kTileM;
  }

  __device__ bool locate_among_experts(int tile, Origin& origin) {
    while (tile >= tiles_so_far()) {
      if (next_expert_ >= schedule_.experts) return false;
      take_next_experts();
    }
    const int lane = __ffs(static_cast<int>(__ballot_sync(kAllLanes, tile < tile_end_))) - 1;
    const int m_begin = __shfl_sync(kAllLanes, m_begin_, lane);
    const int m_end = __shfl_sync(kAllLanes, m_end_, lane);
    m_tiles_ = m_tiles_in(m_end - m_begin);
    const uint32_t n_tiles = schedule_.n_tiles;
    uint32_t within = tile - __shfl_sync(kAllLanes, tile_end_, lane) + m_tiles_ * n_tiles;
    const uint32_t band_start = within / (kBandHeight * n_tiles) * kBandHeight;
    const uint32_t height = min(m_tiles_ - band_start, kBandHeight);
    within -= band_start * n_tiles;
    origin = {m_begin + static_cast<int>(band_start + within % height) * Config::kTileM,
              static_cast<int>(within / height) * Config::kTileN, m_end,
              next_expert_ - kWarpSize + lane};
    return true;
  }

  // Two scans over the warp: the largest offset so far, and the sum of the tiles.
  __device__ void take_next_experts() {
    const int expert = min(next_expert_ + lane_index(), schedule_.experts - 1);
    const int first_row = rows_so_far();
    m_end_ = min(max(schedule_.offsets[expert], first_row), schedule_.m);
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
      m_end_ = max(m_end_, __shfl_up_sync(kAllLanes, m_end_, lanes));
    }
    const int end_before = __shfl_up_sync(kAllLanes, m_end_, 1);
    m_begin_ = lane_index() == 0 ? first_row : end_before;
    int tiles = static_cast<int>(m_tiles_in(m_end_ - m_begin_));
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) {
      const int before = __shfl_up_sync(kAllLanes, tiles, lanes);
      if (lane_index() >= lanes) tiles += before;
    }
    tile_end_ = tiles_so_far() + tiles * schedule_.n_tiles;
    next_expert_ += kWarpSize;
  }

  const Schedule& schedule_;
  int next_expert_ = 0;
  int m_begin_ = 0;
  int m_end_ = 0;
  int tile_end_ = 0;
  uint32_t m_tiles_ = 0;
};

}  // namespace torch_ck::gpu::hopper
