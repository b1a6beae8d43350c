// The warps that gather scales, which may have any stride and dtype, and hand them to the stages.
#pragma once

#include <cstdint>

#include "gpu/hopper/fp8/pipeline.cuh"

namespace torch_ck::gpu::hopper {

// Fetches eight K blocks at a time, one to a lane, with a quarter of the rows in each eight lanes.
// That reads row-major scales in whole sectors. Every instruction here takes a slot from a math
// warp, so the rows' places are worked out once for a tile.
//
// `index_of` gives the start of a row of `values` for the sum of two slots, the second a constant.
template <int kRows, typename Config, typename IndexOf>
__device__ void load_scales(const Arguments& args, Pipeline<Config>& pipeline,
                            const BlockValues& values, float* first_stage, int stage_stride,
                            IndexOf index_of) {
  constexpr int kShare = kRows / kQuarters;
  // The quarters interleave in runs, so that their stores are adjacent.
  constexpr int kRun = lesser(kShare & -kShare, 4);
  struct alignas(kRun * sizeof(float)) Run {
    float scales[kRun];
  };
  const int first = lane_index() / kScaleSteps * kRun;
  const auto slot_of = [](int i) { return i / kRun * kRun * kQuarters + i % kRun; };
  const int own_turn = lane_index() % kScaleSteps;
  const Work work(args);
  Tiles<Config> tiles(args);
  typename Pipeline<Config>::Position at;
  Origin origin;
  bool is_set_up = false;
  for (int tile = work.first; tiles.locate(tile, origin); tile += work.stride) {
    uint32_t rows[kShare];
#pragma unroll
    for (int i = 0; i < kShare; ++i) pin(rows[i] = index_of(origin, first, slot_of(i)));
    float scales[kShare];
#pragma unroll 1
    for (int step = work.steps.begin; step < work.steps.end; step += kScaleSteps) {
      const uint32_t column =
          index_in(values, 0, min(step + own_turn, work.steps.end - 1) * kBlockK);
      if (!is_set_up) {
        pipeline.wait_for_set_up(args);
        cudaGridDependencySynchronize();
        is_set_up = true;
      }
      if (step == work.steps.begin || values.varies_along_k()) {
        gather(scales, values, 1.0F, [&](int i) { return rows[i]; }, column);
      }
#pragma unroll 1
      for (int turn = 0; turn < min(kScaleSteps, work.steps.end - step); ++turn, at.advance()) {
        pipeline.wait_until_empty(at);
        if (turn != own_turn) continue;
#pragma unroll
        for (int i = 0; i < kShare; i += kRun) {
          Run run;
#pragma unroll
          for (int j = 0; j < kRun; ++j) run.scales[j] = scales[i + j];
          *reinterpret_cast<Run*>(first_stage + at.stage * stage_stride + first + slot_of(i)) = run;
        }
        ptx::mbarrier_arrive(&pipeline.full[at.stage]);
      }
    }
  }
  if (!is_set_up) pipeline.wait_for_set_up(args);
}

template <typename Config>
__device__ void load_weight_scales(const Arguments& args, Pipeline<Config>& pipeline) {
  constexpr int kRows = Pipeline<Config>::kWeightScales;
  load_scales<kRows>(args, pipeline, args.weight_scale, pipeline.weight_scales[0], kRows,
                     [&](Origin origin, int lane_slot, int slot) {
                       const int row = origin.channel + (lane_slot + slot) * Config::kScaleSpan;
                       return origin.expert * args.experts.scale_stride +
                              index_in(args.weight_scale,
                                       min(args.permutation.column_of(row), args.n - 1));
                     });
}

template <typename Config>
__device__ void load_token_scales(const Arguments& args, Pipeline<Config>& pipeline, int first) {
  // One scale for all tokens has no stride here.
  const auto stride = static_cast<uint32_t>(args.token_scale.row_stride);
  load_scales<lesser(Config::kTokens, kScaleRows)>(
      args, pipeline, args.token_scale, pipeline.token_scales[0] + first, Config::kTokens,
      [&](Origin origin, int lane_slot, int slot) {
        const int lane_token = origin.token + first + Config::token_in_slot(lane_slot);
        return min(lane_token + Config::token_in_slot(slot), origin.token_end - 1) * stride;
      });
}

}  // namespace torch_ck::gpu::hopper
