// How the ring is filled. In the loading warpgroup, one warp drives TMA and up to three gather
// scales, which may have any stride and dtype. The math warps prefetch while they have no work yet.
#pragma once

#include <cstdint>

#include "hopper/pipeline.cuh"

namespace torch_ck::hopper {

// K blocks still to load when a block lets the next kernel start.
inline constexpr int kLeadSteps = 2;

// Each block of a pair fetches one half of the weight tile for both.
template <typename Config>
__device__ int3 weight_box(const Arguments& args, const Work& work, Origin origin, int step) {
  constexpr int kChunks = kBlockK / kChunkBytes;
  const int half = args.paired ? work.rank : 0;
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
      cp_async_bulk_prefetch_tensor(args.weights, weight_box<Config>(args, work, origin, step));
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

template <typename Config>
__device__ void load_tiles(const Arguments& args, Pipeline<Config>& pipeline) {
  using Ring = Pipeline<Config>;
  constexpr int kOpeningStages = lesser(Ring::kStages - 1, ceil_div(56 * 1024, Ring::kTileBytes));
  pipeline.set_up(args);
  const Work work(args);
  Tiles<Config> tiles(args);
  if (args.paired) Ring::wait_for_cluster(args);

  typename Ring::Position at;
  Origin origin;
  int loaded = 0;
  for (int tile = work.first; tiles.locate(tile, origin); tile += work.stride) {
    const bool is_short = origin.token_end - origin.token <= args.short_rows;
    const CUtensorMap& token_map = is_short ? args.short_tokens : args.tokens;
    const int bytes =
        ((is_short ? args.short_rows : Config::kTokens) + Config::kChannels) * kBlockK;
    // Weights that only one tile reads must not push the tokens out of L2.
    const uint64_t policy = tiles.weights_are_read_once() ? kEvictFirst : kEvictNormal;
    const bool is_last = !Config::kGrouped && tile + work.stride >= args.tiles;
#pragma unroll 1
    for (int step = work.steps.begin; step < work.steps.end; ++step, ++loaded, at.advance()) {
      // The first stage, and its scales above all, must not queue behind a whole ring of loads.
      if (loaded == kOpeningStages) mbarrier_wait(pipeline.full, 0);
      pipeline.wait_until_empty(at);
      if (!elect_sync()) continue;
      uint64_t* const barrier = &pipeline.full[at.stage];
      pipeline.origins[at.stage] = origin;
      mbarrier_arrive_expect_tx(barrier, bytes);
      const int3 box = weight_box<Config>(args, work, origin, step);
      if (loaded == 0) cudaGridDependencySynchronize();  // as late as can be
      if (args.paired) {
        const int32_t coordinates[] = {box.x, box.y, box.z};
        ptx::cp_async_bulk_tensor(
            ptx::space_cluster, ptx::space_global,
            pipeline.weights[at.stage] + work.rank * Config::kChannels * kBlockK / 2, &args.weights,
            coordinates, barrier, uint16_t{0b11});
      } else {
        cp_async_bulk_tensor(pipeline.weights[at.stage], args.weights, box, barrier, policy);
      }
      cp_async_bulk_tensor(pipeline.tokens[at.stage], token_map, {step * kBlockK, origin.token, 0},
                           barrier, kEvictNormal);
      if (is_last && step + kLeadSteps + 1 >= work.steps.end) {
        cudaTriggerProgrammaticLaunchCompletion();
      }
    }
  }
  if (Config::kGrouped) cudaTriggerProgrammaticLaunchCompletion();
  if (args.paired) {
    // A block must outlive its partner's last arrivals on its barriers.
    for (int i = 0; i < Ring::kStages; ++i, at.advance()) pipeline.wait_until_empty(at);
  } else {
    Ring::wait_for_cluster(args);
  }
}

// Fetches eight K blocks at a time, one to a lane, with a quarter of the rows in each eight lanes,
// which reads row-major scales in whole sectors. The next eight are fetched while these are handed
// out, a few loads at a time: the math warps' own reads would queue behind a burst.
//
// `index_of` gives the start of a row of `values` for the sum of two slots, the second a constant.
template <int kRows, typename Config, typename IndexOf>
__device__ void load_scales(const Arguments& args, Pipeline<Config>& pipeline,
                            const BlockValues& values, float* first_stage, int stage_stride,
                            IndexOf index_of) {
  constexpr int kShare = kRows / kQuarters;
  constexpr int kPortion = ceil_div(kShare, kScaleSteps);
  // The quarters interleave in runs, so that their stores are adjacent.
  constexpr int kRun = lesser(kShare & -kShare, 4);
  struct alignas(kRun * sizeof(float)) Run {
    float scales[kRun];
  };
  struct Share {
    float scales[kShare];
  };
  const int first = lane_index() / kScaleSteps * kRun;
  const auto slot_of = [](int i) { return i / kRun * kRun * kQuarters + i % kRun; };
  const int own_turn = lane_index() % kScaleSteps;
  typename Pipeline<Config>::Position at;
  const auto hand_out = [&](const Share& share, int turn) {
    pipeline.wait_until_empty(at);
    if (turn == own_turn) {
#pragma unroll
      for (int i = 0; i < kShare; i += kRun) {
        Run run;
#pragma unroll
        for (int j = 0; j < kRun; ++j) run.scales[j] = share.scales[i + j];
        *reinterpret_cast<Run*>(first_stage + at.stage * stage_stride + first + slot_of(i)) = run;
      }
      ptx::mbarrier_arrive(&pipeline.full[at.stage]);
    }
    at.advance();
  };

  const Work work(args);
  Tiles<Config> tiles(args);
  int tile = work.first;
  int step = work.steps.begin;
  Origin origin;
  uint32_t column = 0;
  const auto own_column = [&] {
    return index_in(values, 0, min(step + own_turn, work.steps.end - 1) * kBlockK);
  };
  const auto element = [&](int i) { return index_of(origin, first, slot_of(i)) + column; };
  Share next = {};
  int coming = tiles.locate(tile, origin) ? min(kScaleSteps, work.steps.end - step) : 0;
  bool fetches = coming > 0;
  int held = 0;
  pipeline.wait_for_set_up(args);
  while (held + coming > 0) {
    const Share current = next;
    const bool spreads = held > 0 && values.present() && values.format == Format::kFloat32;
    column = own_column();
    // Else every row's address would be kept from one turn of the loop to the next, and spill.
    asm volatile("" : "+r"(origin.token));
    if (fetches && !spreads) {
      cudaGridDependencySynchronize();
      gather(next.scales, values, 1.0F, element);
    }
    if (held > 0) {
#pragma unroll
      for (int turn = 0; turn < kScaleSteps; ++turn) {
        if (turn < held) hand_out(current, turn);
#pragma unroll
        for (int i = turn * kPortion; i < lesser((turn + 1) * kPortion, kShare); ++i) {
          if (fetches && spreads)
            next.scales[i] = static_cast<const float*>(values.data)[element(i)];
        }
      }
    }
    held = coming;
    step += kScaleSteps;
    fetches = values.varies_along_k();
    if (step >= work.steps.end && held > 0 && tiles.locate(tile += work.stride, origin)) {
      step = work.steps.begin;
      fetches = true;
    }
    coming = max(min(kScaleSteps, work.steps.end - step), 0);
    fetches = fetches && coming > 0;
  }
}

template <typename Config>
__device__ void load(const Arguments& args, Pipeline<Config>& pipeline, int warp) {
  using Ring = Pipeline<Config>;
  if (warp == 0) {
    load_tiles(args, pipeline);
    return;
  }
  if (warp == 1) {
    load_scales<Ring::kWeightScales>(
        args, pipeline, args.weight_scale, pipeline.weight_scales[0], Ring::kWeightScales,
        [&](Origin origin, int lane_slot, int slot) {
          const int row = origin.channel + (lane_slot + slot) * Config::kScaleSpan;
          return origin.expert * args.experts.scale_stride +
                 index_in(args.weight_scale, min(args.permutation.column_of(row), args.n - 1));
        });
  } else if (warp - 2 < Ring::kTokenScaleWarps) {
    const int first = (warp - 2) * kScaleRows;
    // One scale for all tokens has no stride here.
    const auto stride = static_cast<uint32_t>(args.token_scale.row_stride);
    load_scales<lesser(Config::kTokens, kScaleRows)>(
        args, pipeline, args.token_scale, pipeline.token_scales[0] + first, Config::kTokens,
        [&](Origin origin, int lane_slot, int slot) {
          const int lane_token = origin.token + first + Config::token_in_slot(lane_slot);
          return min(lane_token + Config::token_in_slot(slot), origin.token_end - 1) * stride;
        });
  } else {
    Ring::wait_for_set_up(args);
  }
  Ring::wait_for_cluster(args);
}

}  // namespace torch_ck::hopper
