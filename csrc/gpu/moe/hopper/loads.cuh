// The fused kernel's loading warps: one for the weights, two for the tokens, one for the scales.
#pragma once

#include "gpu/moe/hopper/tiles.cuh"

namespace torch_ck::gpu::hopper::mixture {

inline constexpr int kTokenWarps = 2;

// Also brings the next K block of a token into L2, since memory is slow at scattered lines.
__device__ inline void cp_async_16(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(target), "l"(source)
               : "memory");
}

// Copies `bytes` of 16, and fills the rest with zeros.
__device__ inline void cp_async_16(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(bytes)
               : "memory");
}

__device__ inline void cp_async_4(float* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}

// Arrives once this thread's copies so far have landed.
__device__ inline void cp_async_arrive(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// One thread's work.
template <Family kFamily>
__device__ void load_weights(const Arguments& args) {
  constexpr int kHalfBytes = weight_bytes(kFamily) / 2;
  const bool preshuffled = args.product.weights.first.b.preshuffled;
  const auto box_at = [&](int row, int step) -> int3 {
    if (!preshuffled) return {step * kHalfBytes / kHalfN, row, 0};
    // Eight chunks of FP8, or the lines of 128 bytes that 16 rows have in a K block.
    return kFamily == Family::kFp8
               ? int3{0, row / kTileRows, 8 * step}
               : int3{0, (has_nibbles(kFamily) ? 8 : 16) * step, row / kTileRows};
  };
  StageCursor at;
  Tile tile;
  for (Tiles tiles(args, control().place); tiles.next(tile);) {
    // Weights that only one tile reads must not push the tokens out of L2.
    const uint64_t policy = tile.is_only ? kEvictFirst : kEvictNormal;
#pragma unroll 1
    for (int step = 0; step < k_blocks(args.product.k()); ++step, at.advance(args.stages)) {
      uint64_t* const full = &control().full[at.stage];
      mbarrier_wait(&control().empty[at.stage], at.phase ^ 1);
      if (step == 0) control().tiles[at.stage] = tile;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row =
            tile.expert * args.rows_between_experts + weight_row(args, tile, half * kHalfN);
        cp_async_bulk_tensor(stage_at(args, at.stage) + half * kHalfBytes, args.weights,
                             box_at(row, step), full, policy);
      }
      mbarrier_arrive_expect_tx(full, 2 * kHalfBytes);
    }
  }
}

// TMA cannot gather, so eight lanes copy 128 bytes of a token, under TMA's swizzle. Rows past the
// tile's last keep what they held; their sums are never stored.
template <Family kFamily, int kMostM>
__device__ void load_tokens(const Arguments& args, int warp) {
  constexpr int kRounds = kMostM / 8;
  const int own = warp * 4 + lane_index() / 8;
  const int chunk = lane_index() % 8;
  const int place = weight_bytes(kFamily) + own * kBlockBytes + (chunk ^ own) * kChunkBytes;
  StageCursor at;
  Tile tile;
  for (Tiles tiles(args, control().place); tiles.next(tile);) {
    uint32_t rounds = (tile.m - own + 7) / 8;
    uint32_t offsets[kRounds];  // scratch memory stays below 4 GB
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      offsets[i] = tile.first_m + own + 8 * i;
      if (args.token_of_row != nullptr && i < rounds) offsets[i] = args.token_of_row[offsets[i]];
    }
#pragma unroll
    for (uint32_t& offset : offsets)
      pin(offset = offset * static_cast<uint32_t>(args.input.stride) + chunk * kChunkBytes);
    const uint8_t* source = args.input.data;
#pragma unroll 1
    for (int step = 0; step < k_blocks(args.product.k()); ++step, at.advance(args.stages)) {
      const uint32_t target = shared_address(stage_at(args, at.stage)) + place;
      mbarrier_wait(&control().empty[at.stage], at.phase ^ 1);
      pin(rounds);  // or the compiler keeps a predicate for each
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        if (i == 4 && tile.m <= 32) break;
        if (i >= rounds) continue;
#pragma unroll
        for (int box = 0; box < token_boxes(kFamily); ++box) {
          cp_async_16(target + (i * token_boxes(kFamily) + box) * kBoxBytes,
                      source + offsets[i] + box * kBlockBytes);
        }
      }
      cp_async_arrive(&control().full[at.stage]);
      source += token_boxes(kFamily) * kBlockBytes;
    }
  }
}

// For FP8: a scale for each token and for each 16 weight rows, with every stage.
__device__ inline void load_stage_scales(const Arguments& args) {
  constexpr int kRounds = most_tile_m(Family::kFp8) / kWarpSize;
  const GroupedProblem& weights = args.product.weights;
  const BlockValues& scale = weights.first.b_scale;
  const int lane = lane_index();
  const int slot = lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2;
  StageCursor at;
  Tile tile;
  for (Tiles tiles(args, control().place); tiles.next(tile);) {
    int rows[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      rows[i] = tile.first_m + min(lane + kWarpSize * i, tile.m - 1);
      if (args.token_of_row != nullptr) rows[i] = args.token_of_row[rows[i]];
    }
    const auto* weight_scales = reinterpret_cast<const float*>(
        values_of_row(scale, weights.strides.b_scale, tile.expert,
                      clamped_weight_row(args, tile, lane % 16 * kTileRows)));
    const auto* token_scales = reinterpret_cast<const float*>(args.input.scales);
#pragma unroll 1
    for (int step = 0; step < k_blocks(args.product.k()); ++step, at.advance(args.stages)) {
      StageScales& target = stage_scales(args, at.stage);
      mbarrier_wait(&control().empty[at.stage], at.phase ^ 1);
      if (lane < 16 && scale.varies_along_k()) {
        cp_async_4(&target.weights[weight_slot(lane)],
                   weight_scales + scale.index(0, step * kBlockK));
      }
#pragma unroll
      for (int i = 0; i < kRounds; ++i) {
        if (kWarpSize * i < tile.m)
          cp_async_4(&target.tokens[kWarpSize * i + slot], token_scales + rows[i]);
      }
      cp_async_arrive(&control().full[at.stage]);
      token_scales += args.input.scale_group_stride;
    }
  }
}

// Copies each row's window, from element `k` on. Past the row's end it reads nothing.
__device__ inline void load_windows(const Arguments& args, const Tile& tile,
                                    const BlockValues& values, int64_t expert_stride, int k,
                                    uint8_t* buffer) {
  const int bytes = size_of(values.format);
  const int first = (k >> values.k_shift) * bytes;
  const int end = (((args.product.k() - 1) >> values.k_shift) + 1) * bytes;
  const uint8_t* const data = values_of_row(values, expert_stride, tile.expert, 0);
  const auto row_bytes = static_cast<uint32_t>(values.row_stride) * bytes;
  const int last = min(end, first + kChunkBytes);
  const uint32_t target = shared_address(buffer) + lane_index() * kChunkBytes;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const int first_row = weight_row(args, tile, half * kHalfN + lane_index() / 2);
#pragma unroll
    for (int i = 0; i < kHalfN; i += kWarpSize / 2) {
      const uint32_t row =
          (min(first_row + i, args.product.n() - 1) >> values.row_shift) * row_bytes;
      const int misalignment =
          (static_cast<uint32_t>(reinterpret_cast<uintptr_t>(data)) + row + first) % kChunkBytes;
      const int start = first - misalignment + lane_index() % 2 * kChunkBytes;
      const int size = max(min(last - start, kChunkBytes), 0);
      cp_async_16(target + (half * kHalfN + i) * kWindowBytes,
                  data + static_cast<int>(row + start - (size > 0 ? 0 : kChunkBytes)), size);
    }
  }
}

// For widened weights: scales and zero points as they are stored, for several stages at a time.
template <Family kFamily>
__device__ void load_scale_buffers(const Arguments& args) {
  const GroupedProblem& weights = args.product.weights;
  Cursor<2> at;
  Tile tile;
  for (Tiles tiles(args, control().place); tiles.next(tile);) {
#pragma unroll 1
    for (int k = 0; k < args.product.k(); k += buffer_steps(kFamily) * kBlockK, at.advance()) {
      mbarrier_wait(&control().buffer_empty[at.stage], at.phase ^ 1);
      if (has_nibbles(kFamily) || weights.first.b_scale.varies_along_k()) {
        load_windows(args, tile, weights.first.b_scale, weights.strides.b_scale, k,
                     scale_buffer(args, at.stage));
      }
      if (weights.first.b_zero.present()) {
        load_windows(args, tile, weights.first.b_zero, weights.strides.b_zero, k,
                     scale_buffer(args, 2 + at.stage));
      }
      cp_async_arrive(&control().buffer_full[at.stage]);
    }
  }
}

}  // namespace torch_ck::gpu::hopper::mixture
