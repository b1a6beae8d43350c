// The loading warpgroup. One warp drives TMA for the operands, and the others fetch scales. The
// math warps prefetch while they have no work yet.
#pragma once

#include <cstdint>

#include "gpu/hopper/fp8/pipeline.cuh"
#include "gpu/hopper/fp8/scales.cuh"

namespace torch_ck::gpu::hopper {

// K blocks still to load when a block lets the next kernel start.
inline constexpr int kLeadSteps = 2;

// Each block of a pair fetches one half of the weight tile for both.
template <typename Config>
__device__ int3 weight_box(const Arguments& args, Origin origin, int step) {
  constexpr int kChunks = kBlockK / kChunkBytes;
  const int half = Pipeline<Config>::is_paired(args) ? Work::half() : 0;
  const uint32_t row = origin.channel + origin.expert * args.experts.weight_rows;
  if (args.preshuffled) {
    return {0, static_cast<int>(row / kTileRows), step * kChunks + half * kChunks / 2};
  }
  return {step * kBlockK, static_cast<int>(row) + half * Config::kChannels / 2, 0};
}

// Keeps memory busy while the kernel before this one finishes. That kernel may still be writing
// the weights: a prefetch is safe because it stops at L2, where those writes land too.
template <typename Config>
__device__ void prefetch_weights(const Arguments& args) {
  const Work work(args);
  const DenseTiles<Config> tiles(args);
  int left = args.prefetch_steps;
  Origin origin;
  for (int tile = work.first; left > 0 && tiles.locate(tile, origin); tile += work.stride) {
#pragma unroll 1
    for (int step = work.steps.begin; step < work.steps.end && left > 0; ++step, --left) {
      cp_async_bulk_prefetch_tensor(args.weights, weight_box<Config>(args, origin, step));
    }
  }
}

template <typename Config>
__device__ void prefetch(const Arguments& args, int math_warp) {
  if (math_warp >= 2) {
    // The grid shares the work, one 32-byte sector to a lane.
    const ByteRange& range = args.prefetched[math_warp % 2];
    const int64_t offset = (int64_t{blockIdx.x} * kWarpSize + lane_index()) * 32;
    if (math_warp < 4 && offset < range.size) prefetch_l2(range.data + offset);
  } else if (elect_sync()) {
    if (math_warp == 0) {
      prefetch_tensormap(args.weights);
      if constexpr (!Config::kGrouped) prefetch_weights<Config>(args);
    } else {
      if (args.m > args.short_rows) prefetch_tensormap(args.tokens);
      if (args.short_rows > 0) prefetch_tensormap(args.short_tokens);
      if (args.store_by_tma) prefetch_tensormap(args.results);
    }
  }
}

// One thread's loads for one tile. It must turn the inner loop within a step of the narrowest tile,
// at about five cycles an instruction, so whatever can stand outside of it does.
template <bool kPaired, typename Config>
__device__ void load_tile(const Arguments& args, Pipeline<Config>& pipeline, const Work& work,
                          typename Pipeline<Config>::Position at, Origin origin, uint64_t policy,
                          bool holds_back, bool starts_next) {
  using Ring = Pipeline<Config>;
  constexpr int kOpeningStages = lesser(Ring::kStages - 1, ceil_div(56 * 1024, Ring::kTileBytes));
  const bool is_short = origin.token_end - origin.token <= args.short_rows;
  const CUtensorMap& token_map = is_short ? args.short_tokens : args.tokens;
  const int bytes = ((is_short ? args.short_rows : Config::kTokens) + Config::kChannels) * kBlockK;
  const int3 stride = args.preshuffled ? int3{0, 0, kBlockK / kChunkBytes} : int3{kBlockK, 0, 0};
  int3 box = weight_box<Config>(args, origin, work.steps.begin);
  int k = work.steps.begin * kBlockK;
  const int k_end = work.steps.end * kBlockK;
  const int k_lead = starts_next ? k_end - kLeadSteps * kBlockK : k_end;
  int k_stop = holds_back ? min(k + kOpeningStages * kBlockK, k_end) : k;

  pipeline.wait_until_empty(at);
  pipeline.origins[at.stage] = origin;
  cudaGridDependencySynchronize();  // as late as can be
  while (true) {
#pragma unroll 1
    for (; k < k_stop; k += kBlockK, box.x += stride.x, box.z += stride.z, at.advance()) {
      uint64_t* const barrier = &pipeline.full[at.stage];
      pipeline.wait_until_empty(at);
      if constexpr (kPaired) {
        const int32_t coordinates[] = {box.x, box.y, box.z};
        ptx::cp_async_bulk_tensor(
            ptx::space_cluster, ptx::space_global,
            pipeline.weights[at.stage] + Work::half() * Config::kChannels * kBlockK / 2,
            &args.weights, coordinates, barrier, uint16_t{0b11});
      } else {
        cp_async_bulk_tensor(pipeline.weights[at.stage], args.weights, box, barrier, policy);
      }
      cp_async_bulk_tensor(pipeline.tokens[at.stage], token_map, {k, origin.token, 0}, barrier,
                           kEvictNormal);
      mbarrier_arrive_expect_tx(barrier, bytes);
    }
    if (starts_next && k >= k_lead) cudaTriggerProgrammaticLaunchCompletion();
    if (k == k_end) return;
    // Scales that are gathered for the first stage must not queue behind a whole ring of loads.
    if (holds_back) mbarrier_wait(pipeline.full, 0);
    holds_back = false;
    k_stop = k < k_lead ? k_lead : k_end;
  }
}

template <typename Config>
__device__ void load_tiles(const Arguments& args, Pipeline<Config>& pipeline) {
  using Ring = Pipeline<Config>;
  const Work work(args);
  Tiles<Config> tiles(args);
  Origin origin;
  bool more = tiles.locate(work.first, origin);
  Ring::wait_for_set_up(args, true);
  // Only experts take the whole warp to find. One thread alone stays in uniform registers.
  if (!Config::kGrouped && !elect_sync()) return;
  if (Ring::is_paired(args)) Ring::wait_for_cluster(args);

  typename Ring::Position at;
  for (int tile = work.first; more; more = tiles.locate(tile += work.stride, origin)) {
    // Weights that only one tile reads must not push the tokens out of L2.
    const uint64_t policy = tiles.weights_are_read_once() ? kEvictFirst : kEvictNormal;
    const bool holds_back = tile == work.first;
    const bool starts_next = args.starts_next_early && tile + work.stride >= args.tiles;
    if (Ring::is_paired(args)) {
      load_tile<true>(args, pipeline, work, at, origin, policy, holds_back, starts_next);
    } else if (!Config::kGrouped || elect_sync()) {
      load_tile<false>(args, pipeline, work, at, origin, policy, holds_back, starts_next);
    }
    at = at.after(work.steps.end - work.steps.begin);
  }
  if (Config::kGrouped) cudaTriggerProgrammaticLaunchCompletion();
  if (Ring::is_paired(args)) {
    // A block must outlive its partner's last arrivals on its barriers.
    for (int i = 0; i < Ring::kStages; ++i, at.advance()) pipeline.wait_until_empty(at);
  } else {
    Ring::wait_for_cluster(args);
  }
}

template <typename Config>
__device__ void load(const Arguments& args, Pipeline<Config>& pipeline, int warp) {
  if (warp == 0) {
    load_tiles(args, pipeline);
    return;
  }
  if (warp == 1) {
    load_weight_scales(args, pipeline);
  } else if (warp - 2 < Pipeline<Config>::kTokenScaleWarps) {
    load_token_scales(args, pipeline, (warp - 2) * kScaleRows);
  } else {
    pipeline.wait_for_set_up(args);
  }
  pipeline.wait_for_cluster(args);
}

}  // namespace torch_ck::gpu::hopper
