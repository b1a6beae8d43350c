#include "gpu/mhc/plan.h"

#include <algorithm>

namespace torch_ck::gpu::mhc {
namespace {

// Every block of the second kernel adds up all slices of its token.
constexpr int kMostSlices = 128;
// Matrix cores may truncate as they add, so their error grows with the length of a sum.
constexpr int kMostSliceStages = 256;
// What a block spends on starting and on its partial sums, in stages.
constexpr int kBlockOverhead = 2;
// Large blocks keep more loads in flight. Small ones leave the second kernel room to start early.
constexpr int kTokensForLargeBlocks = 2048;

}  // namespace

ProjectionPlan plan_projection(const Residual& residual, const DeviceInfo& device) {
  ProjectionPlan plan{.block_tokens = residual.tokens < kTokensForLargeBlocks
                                          ? kFewestBlockTokens
                                          : most_block_tokens(device.architecture, residual.format),
                      .stream_stages = ceil_div(residual.width, kStageColumns),
                      .bands = ceil_div(logit_count(residual.streams), kBandRows)};
  const int stages = residual.streams * plan.stream_stages;
  const int64_t tiles = int64_t{ceil_div(residual.tokens, plan.block_tokens)} * plan.bands;
  const auto cost = [&](int slices) {
    const auto rounds = ceil_div<int64_t>(tiles * slices, device.processors);
    return rounds * (ceil_div(stages, slices) + kBlockOverhead);
  };
  plan.slices = ceil_div(stages, kMostSliceStages);
  for (int slices = plan.slices + 1; slices <= std::min(stages, kMostSlices); ++slices) {
    if (cost(slices) < cost(plan.slices)) plan.slices = slices;
  }
  return plan;
}

Fold fold_grid(int items, int item_blocks) {
  const int rows = ceil_div(items, kMostRowBlocks / item_blocks);
  return {.item_blocks = item_blocks, .row_items = ceil_div(items, rows), .rows = rows};
}

}  // namespace torch_ck::gpu::mhc
