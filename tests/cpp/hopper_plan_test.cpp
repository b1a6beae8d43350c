// What must hold of any plan, however the cost model is tuned.
#include "core/hopper_plan.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "core/split_k.h"

namespace torch_ck::hopper {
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
}  // namespace torch_ck::hopper
