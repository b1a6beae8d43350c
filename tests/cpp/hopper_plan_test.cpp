// What must hold of any plan, however the cost model is tuned.
#include "gpu/hopper/fp8/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "core/split_k.h"

namespace torch_ck::gpu::hopper {
namespace {

constexpr Device kH100{.clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};

// The planner looks at addresses, never through them.
alignas(kChunkBytes) constexpr std::array<uint8_t, kChunkBytes> kMemory{};

GemmProblem block_scaled(int m, int n, int k) {
  const BlockValues groups{
      .data = kMemory.data(), .row_stride = k_blocks(k), .k_stride = 1, .k_shift = 7};
  GemmProblem problem{.m = m,
                      .n = n,
                      .k = k,
                      .a = plain_operand(kMemory.data(), Format::kE4M3, m, k),
                      .b = preshuffled_operand(kMemory.data(), Format::kE4M3,
                                               round_up(n, kTileRows), k / kChunkBytes),
                      .a_scale = groups,
                      .b_scale = groups};
  problem.a_scale.row_shift = 0;
  problem.b_scale.row_shift = 7;
  return problem;
}

void expect_launchable(const GemmProblem& problem) {
  SCOPED_TRACE(testing::Message() << problem.m << " x " << problem.n << " x " << problem.k);
  const std::optional<Plan> plan = best_plan(problem, kH100);
  ASSERT_TRUE(plan);
  ASSERT_GE(plan->slices, 1);
  EXPECT_LE(plan->slices, k_blocks(problem.k));
  EXPECT_LE(plan->slices, kMaxClusterSize);
  EXPECT_TRUE(problem.split_k == 0 || plan->slices == problem.split_k);
  EXPECT_GT(plan->blocks, 0);
  EXPECT_EQ(plan->blocks % plan->slices, 0);
  EXPECT_TRUE(std::isfinite(plan->microseconds) && plan->microseconds > 0);
}

TEST(HopperPlan, EveryAlignedShapeHasALaunchablePlan) {
  for (const int m : {1, 9, 64, 65, 300, 4096, 70000}) {
    for (const int n : {1, 100, 576, 7168, 131072}) {
      for (const int k : {16, 128, 400, 7168, 65536}) expect_launchable(block_scaled(m, n, k));
    }
  }
}

TEST(HopperPlan, TakesTheCallersSplit) {
  for (const int m : {1, 100, 4096}) {
    GemmProblem problem = block_scaled(m, 7168, 1280);
    for (problem.split_k = 1; problem.split_k <= kMaxClusterSize; ++problem.split_k) {
      expect_launchable(problem);
    }
  }
}

TEST(HopperPlan, SplitsALongSumOverFewColumns) {
  EXPECT_GT(best_plan(block_scaled(1, 256, 16384), kH100).value().slices, 1);
}

GroupedProblem experts_of(int experts, int rows, int n, int k) {
  const GemmProblem first = block_scaled(rows, n, k);
  return {.first = first,
          .experts = experts,
          .strides = {.b = first.b.stored_rows * k,
                      .b_scale = int64_t{ceil_div(n, 128)} * k_blocks(k)}};
}

// A split grid is not persistent, so it must have a cluster for each tile of any routing.
TEST(HopperPlan, ASplitGroupHasClustersForTheWorstRouting) {
  for (const int experts : {1, 3, 64}) {
    for (const int rows : {1, 50, 200, 5000}) {
      GroupedProblem problem = experts_of(experts, rows, 400, 1024);
      problem.first.split_k = 2;
      const std::vector<Plan> plans = candidate_plans(problem, kH100);
      ASSERT_FALSE(plans.empty());
      for (const Plan& plan : plans) {
        const Tile& tile = kTiles[plan.tile];
        // One row for every expert but the last.
        const int single = std::min(experts, rows) - 1;
        const int token_tiles = single + ceil_div(rows - single, tile.tokens);
        EXPECT_TRUE(tile.also_grouped && !plan.paired);
        EXPECT_GE(plan.blocks, 2 * token_tiles * ceil_div(400, tile.channels));
      }
    }
  }
}

TEST(HopperPlan, LeavesStacksThatAreNoTallMatrix) {
  GroupedProblem problem = experts_of(8, 64, 1024, 2048);
  EXPECT_TRUE(best_plan(problem, kH100));
  EXPECT_EQ(rows_between_experts(problem), 1024);
  problem.strides.b += kChunkBytes;
  EXPECT_FALSE(best_plan(problem, kH100));
  EXPECT_FALSE(best_plan(experts_of(1 << 22, 64, 1024, 2048), kH100));
}

TEST(HopperPlan, LeavesToTheTileEngineWhatItCannotRun) {
  const auto is_taken = [](auto change) {
    GemmProblem problem = block_scaled(64, 1024, 2048);
    change(problem);
    return best_plan(problem, kH100).has_value();
  };
  EXPECT_TRUE(is_taken([](GemmProblem&) {}));
  EXPECT_FALSE(is_taken([](GemmProblem& p) { p.k = 0; }));
  EXPECT_FALSE(is_taken([](GemmProblem& p) { p.b.format = Format::kE4M3Fnuz; }));
  EXPECT_FALSE(is_taken([](GemmProblem& p) { ++p.a.data; }));
  EXPECT_FALSE(is_taken([](GemmProblem& p) { ++p.a.row_stride; }));
  EXPECT_FALSE(is_taken([](GemmProblem& p) { p.a_scale.k_shift = 4; }));
  EXPECT_FALSE(is_taken([](GemmProblem& p) { p.split_k = kMaxClusterSize + 1; }));
  EXPECT_FALSE(is_taken([](GemmProblem& p) { p.batch_invariant = true; }));
}

}  // namespace
}  // namespace torch_ck::gpu::hopper
