// What the fused kernel's warps share: its arguments, the order of its tiles, and shared memory.
#pragma once

#include "core/split_k.h"
#include "gpu/hopper/ring.cuh"
#include "gpu/hopper/wgmma.cuh"
#include "gpu/moe/hopper/plan.h"
#include "gpu/quantize/product_input.h"

namespace torch_ck::gpu::hopper::mixture {

using namespace moe;

inline constexpr int kHalfN = kTileN / 2;
inline constexpr int kMathWarps = 2 * kGroupWarps;
inline constexpr int kBoxBytes = 8 * kBlockBytes;
inline constexpr int kMostStages = 8;
// Tiles of one expert that run down M before they move along N, for the sake of L2.
inline constexpr int kBand = 16;

// A scale buffer has 16 bytes of each weight row's scales, within the two aligned chunks around
// them.
inline constexpr int kWindowBytes = 2 * kChunkBytes;
inline constexpr int kScaleBufferBytes = kTileN * kWindowBytes;

// The activations of 32 tokens, padded against bank conflicts.
inline constexpr int kRoundM = 32;
inline constexpr int kStagingPitch = kHalfN + 4;

// An entry for each tile along M. All of an expert's have the same.
struct alignas(16) ExpertRows {
  int expert;
  int first_m;
  int m;
  int first_entry;
};

struct Arguments {
  CUtensorMap weights;
  MoeProduct product;
  Activation activation;
  bool is_first;
  bool has_halves;  // the tile is 128 gate rows and their up rows; else 256 consecutive rows
  bool has_terms;   // the epilogue has a scale or a bias to apply
  int first_n;      // of this launch
  int n_tiles;
  int rows_between_experts;
  int tile_m;
  int stages;
  int stage_bytes;
  int buffers_at;
  int staging_at;
  int processors;
  int* claims;  // zeros, one for each block
  const int* entry_count;
  const ExpertRows* entries;
  const int32_t* token_of_row;  // null if the input is sorted already
  InputRows input;
  Format next_scale_format;
  InputRows next_input;   // the first product's results
  Output out;             // the second's, or activations that are quantized apart
  BlockValues row_scale;  // the weights' scale, if the epilogue applies it
};

struct alignas(16) Tile {
  int expert;
  int first_m;
  int m;
  uint16_t n_tile;
  bool is_only;  // of its expert along M
  bool is_last;  // of its block
};

// An expert's rows are dealt out evenly to its tiles, 16 at a time.
__device__ inline int m_tiles_of(int rows, int tile_m) { return (rows + tile_m - 1) / tile_m; }

// A block takes every gridDim.x-th tile from its place on. Each loading warp walks them by itself,
// one entry ahead.
class Tiles {
 public:
  __device__ Tiles(const Arguments& args, int place)
      : args_(args), end_(*args.entry_count * args.n_tiles), index_(place) {
    read_ahead();
  }

  __device__ bool next(Tile& tile) {
    if (index_ >= end_) return false;
    const ExpertRows entry = entry_;
    const uint32_t m_tiles = m_tiles_of(entry.m, args_.tile_m);
    const uint32_t within = index_ - entry.first_entry * args_.n_tiles;
    const uint32_t band_start = within / (kBand * args_.n_tiles) * kBand;
    const uint32_t height = min(m_tiles - band_start, kBand);
    const uint32_t in_band = within - band_start * args_.n_tiles;
    const BlockRange units =
        k_slice(ceil_div(entry.m, kUnitM), m_tiles, band_start + in_band % height);
    index_ += static_cast<int>(gridDim.x);
    tile = {.expert = entry.expert,
            .first_m = entry.first_m + units.begin * kUnitM,
            .m = min(units.end * kUnitM, entry.m) - units.begin * kUnitM,
            .n_tile = static_cast<uint16_t>(in_band / height),
            .is_only = m_tiles == 1,
            .is_last = index_ >= end_};
    read_ahead();
    return true;
  }

 private:
  __device__ void read_ahead() {
    if (index_ < end_) entry_ = args_.entries[static_cast<uint32_t>(index_) / args_.n_tiles];
  }

  const Arguments& args_;
  int end_;
  int index_;
  ExpertRows entry_ = {};
};

// The expert's weight row for row `i` of a tile. It may lie past the end.
__device__ inline int weight_row(const Arguments& args, const Tile& tile, int i) {
  if (!args.has_halves) return args.first_n + tile.n_tile * kTileN + i;
  return tile.n_tile * kHalfN + i % kHalfN + i / kHalfN * (args.product.n() / 2);
}

__device__ inline int clamped_weight_row(const Arguments& args, const Tile& tile, int i) {
  return min(weight_row(args, tile, i), args.product.n() - 1);
}

__device__ inline int natural_row(int warp, int r) { return 16 * warp + 8 * r + lane_index() / 4; }

// Against widened weights, a K block of 16-bit inputs is held in the order in which wgmma meets the
// widened nibbles: element 32 t + 8 j + 4 c + s lies at 32 j + 8 s + 2 t + c. In the first product
// a thread takes the two channels that lie from its place on, so that a warp fills whole sectors.
// For kFineInt4, t and j change places in the element, so that no wgmma spans two groups.
__device__ inline int nibble_place(int warp) {
  return 16 * warp + lane_index() / 4 % 2 * 8 + lane_index() / 8 * 2;
}
// Half the lanes then take their two in reverse, which halves the bank conflicts of ldmatrix.
__device__ inline int reverses_channels(Family family) {
  return family == Family::kFineInt4 ? lane_index() / 16 : 0;
}
__device__ inline int nibble_channel(Family family, int warp, int r) {
  const int t = lane_index() / 8;
  const int j = warp / 2;
  return (family == Family::kFineInt4 ? 32 * j + 8 * t : 32 * t + 8 * j) +
         4 * (r ^ reverses_channels(family)) + warp % 2 * 2 + lane_index() / 4 % 2;
}

// In a transposed tile a thread has rows `r` of two parts: in the first product, a gate and its up.
template <Family kFamily>
__device__ int own_row(const Arguments& args, int warp, int part, int r) {
  if (kFamily == Family::kFp8 || !args.is_first) return part * kHalfN + natural_row(warp, r);
  const int channel = nibble_channel(kFamily, warp, r);
  return args.has_halves ? part * kHalfN + channel : 2 * channel + part;
}

__host__ __device__ constexpr Math math_of(Format input) {
  return input == Format::kFloat16 ? Math::kFloat16 : Math::kBFloat16;
}

// The first byte of a row's scales or zero points.
__device__ inline const uint8_t* values_of_row(const BlockValues& values, int64_t expert_stride,
                                               int expert, int row) {
  const int64_t index = expert * expert_stride + values.index(row, 0);
  return static_cast<const uint8_t*>(values.data) + index * size_of(values.format);
}

// The start of shared memory. The stages follow, then the scale buffers and the staging.
struct alignas(1024) Control {
  uint64_t full[kMostStages];
  uint64_t empty[kMostStages];
  uint64_t buffer_full[2];
  uint64_t buffer_empty[2];
  int place;
  Tile tiles[kMostStages];  // valid in a tile's first stage
  Tile kept[kMathWarps];    // through the main loop, which has no registers for it
};

// INT8 runs on the FP8 loops, and its K blocks are converted as they are scaled.
template <Format kInput>
using ProductOf = std::conditional_t<kInput == Format::kInt8, int, float>;

template <int kCount>
__device__ void block_product(int (&product)[kCount], OperandLayout left, OperandLayout right) {
#pragma unroll
  for (int i = 0; i < kBlockWgmmas; ++i)
    wgmma<Format::kInt8>(product, left.descriptor(i), right.descriptor(i), i);
}

// Only FP8 has these, at the start of the place for scale buffers.
struct alignas(16) StageScales {
  float weights[kTileN / kTileRows];        // by weight_slot()
  float tokens[most_tile_m(Family::kFp8)];  // a thread's four of each 16 lie side by side
};

// For the n-th 16 rows. The four that a wide tile reads come first.
__device__ inline int weight_slot(int n) { return n % 4 * 4 + n / 4; }

__device__ inline int token_slot(int token) {
  return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

// Every lane arrives for its own reads. That costs no more than electing one.
__device__ inline void release(uint64_t* barrier) { ptx::mbarrier_arrive(barrier); }

// The ring has Arguments::stages, which advance() must be told.
using StageCursor = Cursor<kMostStages>;

__device__ inline Control& control() { return shared_storage<Control>(); }

// A loop whose count might differ between lanes would cost the main loops their uniform registers.
__device__ inline Tile kept_tile(int warp) {
  Tile tile = control().kept[warp];
  tile.m = uniform(tile.m);
  return tile;
}

__device__ inline uint8_t* shared_at(int offset) {
  return reinterpret_cast<uint8_t*>(&control()) + offset;
}

// A stage is the tile's weights, and then its tokens, eight at a time. Those are one box of 128
// bytes from each for FP8, and two for 16 bits.
__device__ inline uint8_t* stage_at(const Arguments& args, int stage) {
  return shared_at(static_cast<int>(sizeof(Control)) + stage * args.stage_bytes);
}
__host__ __device__ constexpr int weight_bytes(Family family) {
  return kTileN * kBlockK / (has_nibbles(family) ? 2 : 1);
}
__host__ __device__ constexpr int token_boxes(Family family) {
  return family == Family::kFp8 ? 1 : 2;
}

// The K blocks that a scale buffer covers.
__host__ __device__ constexpr int buffer_steps(Family family) {
  return family == Family::kInt4 ? 8 : family == Family::kMxFp4 || family == Family::kW8 ? 4 : 2;
}

__device__ inline OperandLayout token_layout(Family family) {
  OperandLayout layout = swizzled_rows();
  layout.high += (token_boxes(family) - 1) * kBoxBytes / 16;
  return layout;
}

__device__ inline StageScales& stage_scales(const Arguments& args, int stage) {
  return reinterpret_cast<StageScales*>(shared_at(args.buffers_at))[stage];
}

// The two buffers of zero points follow the two of scales.
__device__ inline uint8_t* scale_buffer(const Arguments& args, int index) {
  return shared_at(args.buffers_at + index * kScaleBufferBytes);
}

}  // namespace torch_ck::gpu::hopper::mixture
