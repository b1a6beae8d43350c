#include "core/mhc_plan.h"

#include <algorithm>

namespace torch_ck::mhc {
namespace {

// Every block of the second kernel adds up all slices of its token.
constexpr int kMostSlices = 128;
// Matrix cores may truncate as they add, so their error grows with the length of a sum.
constexpr int kMostSliceStages = 256;
// What a block spends on starting and on its partial sums, in stages.
constexpr int kBlockOverhead = 2;

}  // namespace

ProjectionPlan plan_projection(const Residual& residual, const DeviceInfo& device) {
  ProjectionPlan plan{.stream_stages = ceil_div(residual.width, kStageColumns),
                      .bands = ceil_div(logit_count(residual.streams), kBandRows)};
  const int stages = residual.streams * plan.stream_stages;
  const int64_t tiles = int64_t{ceil_div(residual.tokens, kBlockTokens)} * plan.bands;
  const int64_t resident = int64_t{device.processors} * kResidentProjections;
  const auto cost = [&](int slices) {
    return ceil_div(tiles * slices, resident) * (ceil_div(stages, slices) + kBlockOverhead);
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

}  // namespace torch_ck::mhc
