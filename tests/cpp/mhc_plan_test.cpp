// What must hold of any mHC plan, however its costs are tuned.
#include "gpu/mhc/plan.h"

#include <gtest/gtest.h>

#include <climits>

namespace torch_ck::gpu::mhc {
namespace {

constexpr DeviceInfo kH100{.architecture = Architecture::kSm90, .processors = 132};

ProjectionPlan plan_of(int tokens, int streams, int width) {
  return plan_projection({.tokens = tokens, .streams = streams, .width = width}, kH100);
}

TEST(MhcPlan, EverySliceHasAStageAndEveryLogitAColumn) {
  for (int streams = kFewestStreams; streams <= kMostStreams; ++streams) {
    for (const int tokens : {1, 64, 129, 8192, INT_MAX}) {
      for (const int width : {1, 85, 128, 7168, INT_MAX / streams}) {
        const ProjectionPlan plan = plan_of(tokens, streams, width);
        EXPECT_GE(int64_t{plan.stream_stages} * kStageColumns, width);
        EXPECT_GE(plan.slices, 1);
        EXPECT_LE(plan.slices, streams * plan.stream_stages);
        EXPECT_LE(plan.slices * plan.bands, kMostRowBlocks);
        EXPECT_GE(plan.line(), kSquareParts + logit_count(streams));
      }
    }
  }
}

TEST(MhcPlan, NeedsNoProjectionWithoutColumns) { EXPECT_EQ(plan_of(5, 4, 0).slices, 0); }

TEST(MhcPlan, SharesOneTokenAmongManyProcessors) {
  EXPECT_GE(plan_of(1, 4, 7168).slices, kH100.processors / 4);
}

TEST(MhcPlan, KeepsTheWorkspaceSmallBesideALargeResidual) {
  for (int tokens = 2048; tokens < 100'000; tokens += 777) {
    const size_t residual_bytes = size_t{4} * 4096 * 2 * tokens;
    EXPECT_LE(plan_of(tokens, 4, 4096).workspace_bytes(tokens), residual_bytes / 8) << tokens;
  }
}

TEST(MhcPlan, FoldedGridCoversEveryItemWithinTheLimits) {
  for (const int item_blocks : {1, 3, 7, 1000, kMostRowBlocks}) {
    for (const int items : {1, 5, 4'200'000, INT_MAX}) {
      if (int64_t{items} * item_blocks > int64_t{1} << 36) continue;  // more than any memory
      const Fold fold = fold_grid(items, item_blocks);
      EXPECT_LE(int64_t{fold.row_items} * item_blocks, kMostRowBlocks);
      EXPECT_LE(fold.rows, 65535);
      EXPECT_GE(int64_t{fold.row_items} * fold.rows, items);
      EXPECT_LT(int64_t{fold.row_items} * fold.rows, int64_t{items} + fold.rows);
    }
  }
}

}  // namespace
}  // namespace torch_ck::gpu::mhc
