// How a launch's blocks share out a panel of the output.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/split_k.h"
#include "gpu/platform/atom.h"

namespace torch_ck::gpu::tile {

// Indices are unsigned, because a tile may reach past 2^31.
struct Panel {
  uint32_t first_token;
  uint32_t token_end;
  uint32_t first_column;
  uint32_t column_end;
  uint32_t tiles_m;
  uint32_t tiles_n;
  uint32_t dies;  // see tile_of_block()
  int slices;
  int first_slice;  // of this launch
  float* partials;  // null with one slice
  int64_t partial_token_stride;
  int64_t partial_slice_stride;
  uint64_t* flags;         // null unless this launch adds up its slices
  uint64_t done;           // see draw_done_flag()
  int64_t partial_origin;  // the index in `partials` that token 0, column 0 would have
};

// One block's task. A kernel needs nothing else from its scheduler.
struct Work {
  uint32_t first_token;
  uint32_t token_end;
  uint32_t first_column;  // a position in TileOrder
  uint32_t column_end;
  uint32_t k_begin;
  uint32_t k_end;
  Output out;
  int64_t out_origin;  // the index in `out` that token 0, column 0 would have
  bool adds_bias;
  int expert;
  const int32_t* a_rows;  // see GroupedProblem
  // A tile of gated experts is a run of gate rows, and then after a gap their up rows.
  int half;
  uint32_t gap;

  [[nodiscard]] CK_DEVICE uint32_t position(int in_tile) const {
    return first_column + in_tile + (in_tile >= half ? gap : 0);
  }
};

// Kernels walk permuteN weights with the repeats of each 16 columns next to each other, so that one
// lane comes to hold adjacent columns. Without permuteN a position in that order is also the
// output's column and the weights' stored row.
struct TileOrder {
  RowPermutation permutation;

  [[nodiscard]] CK_DEVICE uint32_t repeat(uint32_t position) const {
    return position / kTileRows & ((1U << permutation.log2_repeats) - 1);
  }

  [[nodiscard]] CK_DEVICE uint32_t column(uint32_t position) const {
    const uint32_t first = position & (~0U << (4 + permutation.log2_repeats));
    return first + (position % kTileRows << permutation.log2_repeats) + repeat(position);
  }

  [[nodiscard]] CK_DEVICE uint32_t stored_row(uint32_t position) const {
    const uint32_t within = position & (permutation.run() - 1U);
    const uint32_t wave = within >> (4 + permutation.log2_repeats);
    return position - within + ((repeat(position) << permutation.log2_waves) + wave) * kTileRows +
           position % kTileRows;
  }
};

// Columns and tokens past the end repeat the last one. Their results are never stored.
CK_DEVICE uint32_t row_of_token(const Work& work, int token) {
  const uint32_t clamped = lesser(work.first_token + token, work.token_end - 1);
  return work.a_rows == nullptr ? clamped : work.a_rows[clamped];
}

CK_DEVICE uint32_t clamped_column(RowPermutation order, const Work& work, int position) {
  return lesser(TileOrder{order}.column(work.position(position)), work.column_end - 1);
}

CK_DEVICE const uint8_t* weight_row(const Operand& b, const Work& work, int position) {
  const uint32_t stored = TileOrder{b.permutation}.stored_row(work.position(position));
  return b.chunk(lesser(stored, static_cast<uint32_t>(b.stored_rows - 1)), 0);
}

CK_DEVICE const uint8_t* token_row(const Operand& a, const Work& work, int token) {
  return a.data + row_of_token(work, token) * a.row_stride;
}

// The MI300 and MI350 deal blocks in turn to their dies, each with an L2 cache of its own.
// Renumbering gives every die a run of neighbouring tiles.
CK_DEVICE uint32_t tile_of_block(uint32_t block, uint32_t tiles, uint32_t dies) {
  if (kArchitecture != Architecture::kGfx942 && kArchitecture != Architecture::kGfx950)
    return block;
  const uint32_t die = block % dies;
  return die * (tiles / dies) + lesser(die, tiles % dies) + block / dies;
}

// Tiles run down bands of tokens, so that those in flight share both operands.
CK_DEVICE Work work_of(const GemmProblem& problem, const Panel& panel, uint32_t tile, int slice,
                       int tile_m, int tile_n) {
  constexpr uint32_t kBand = 8;
  uint32_t index_m = 0;
  uint32_t index_n = tile_of_block(tile, panel.tiles_m * panel.tiles_n, panel.dies);
  if (panel.tiles_m > 1) {
    const uint32_t band_start = index_n / (kBand * panel.tiles_n) * kBand;
    const uint32_t within = index_n - band_start * panel.tiles_n;
    const uint32_t height = lesser(kBand, panel.tiles_m - band_start);
    index_m = band_start + within % height;
    index_n = within / height;
  }
  Work work{.first_token = panel.first_token + index_m * tile_m,
            .token_end = panel.token_end,
            .first_column = panel.first_column + index_n * tile_n,
            .column_end = panel.column_end,
            .k_begin = 0,
            .k_end = static_cast<uint32_t>(problem.k),
            .out = problem.out,
            .out_origin = 0,
            .adds_bias = true,
            .half = tile_n / 2};
  if (panel.slices > 1) {
    const BlockRange blocks = k_slice(k_blocks(problem.k), panel.slices, slice);
    work.k_begin = static_cast<uint32_t>(blocks.begin) * kBlockK;
    work.k_end = lesser(work.k_end, static_cast<uint32_t>(blocks.end) * kBlockK);
    work.out = {panel.partials, panel.partial_token_stride, Format::kFloat32};
    work.out_origin = panel.partial_origin + slice * panel.partial_slice_stride;
    work.adds_bias = false;
  }
  return work;
}

}  // namespace torch_ck::gpu::tile
