// What must hold of any plan for FP8 x FP8, however the cost model is tuned.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <vector>

#include "core/split_k.h"
#include "gpu/hopper/plan.h"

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
  const std::optional<Plan> best = best_plan(problem, kH100);
  ASSERT_TRUE(best);
  const auto& plan = std::get<fp8::Plan>(best->kernel);
  ASSERT_GE(plan.grid.slices, 1);
  EXPECT_LE(plan.grid.slices, k_blocks(problem.k));
  EXPECT_LE(plan.grid.slices, kMaxClusterSize);
  EXPECT_TRUE(problem.split_k == 0 || best->slices() == problem.split_k);
  EXPECT_TRUE(plan.serial_slices == 1 || plan.grid.slices == 1);
  EXPECT_GT(plan.grid.blocks, 0);
  EXPECT_EQ(plan.grid.blocks % plan.grid.slices, 0);
  EXPECT_TRUE(std::isfinite(plan.microseconds) && plan.microseconds > 0);
}

TEST(Fp8Plan, EveryAlignedShapeHasALaunchablePlan) {
  for (const int m : {1, 9, 64, 65, 300, 4096, 70000}) {
    for (const int n : {1, 100, 576, 7168, 131072}) {
      for (const int k : {16, 128, 400, 7168, 65536}) expect_launchable(block_scaled(m, n, k));
    }
  }
}

TEST(Fp8Plan, TakesTheCallersSplit) {
  for (const int m : {1, 100, 4096}) {
    GemmProblem problem = block_scaled(m, 7168, 1280);
    for (problem.split_k = 1; problem.split_k <= kMaxClusterSize; ++problem.split_k) {
      expect_launchable(problem);
    }
  }
}

TEST(Fp8Plan, SplitsALongSumOverFewColumns) {
  EXPECT_GT(best_plan(block_scaled(1, 256, 16384), kH100).value().slices(), 1);
}

GroupedProblem experts_of(int experts, int rows, int n, int k) {
  const GemmProblem first = block_scaled(rows, n, k);
  return {.first = first,
          .experts = experts,
          .strides = {.b = first.b.stored_rows * k,
                      .b_scale = int64_t{ceil_div(n, 128)} * k_blocks(k)}};
}

// A split grid is not persistent, so it must have a cluster for each tile of any routing.
TEST(Fp8Plan, ASplitGroupHasClustersForTheWorstRouting) {
  for (const int experts : {1, 3, 64}) {
    for (const int rows : {1, 50, 200, 5000}) {
      GroupedProblem problem = experts_of(experts, rows, 400, 1024);
      problem.first.split_k = 2;
      const std::vector<fp8::Plan> plans = fp8::candidate_plans(problem, kH100);
      ASSERT_FALSE(plans.empty());
      for (const fp8::Plan& plan : plans) {
        const fp8::Tile& tile = fp8::kTiles[plan.tile];
        // One row for every expert but the last.
        const int single = std::min(experts, rows) - 1;
        const int m_tiles = single + ceil_div(rows - single, tile.m);
        EXPECT_TRUE(tile.also_grouped && !plan.paired);
        EXPECT_GE(plan.grid.blocks, 2 * m_tiles * ceil_div(400, tile.n));
      }
    }
  }
}

TEST(Fp8Plan, LeavesStacksThatAreNoTallMatrix) {
  GroupedProblem problem = experts_of(8, 64, 1024, 2048);
  EXPECT_TRUE(best_plan(problem, kH100));
  EXPECT_EQ(Problem(problem).rows_between_experts(), 1024);
  problem.strides.b += kChunkBytes;
  EXPECT_FALSE(best_plan(problem, kH100));
  EXPECT_FALSE(best_plan(experts_of(1 << 22, 64, 1024, 2048), kH100));
}

TEST(Fp8Plan, UnderBatchInvarianceNeitherFamilyNorSplitDependsOnM) {
  for (const uint8_t row_shift : {0, 7}) {
    for (const int n : {256, 2112, 32768}) {
      std::set<int> splits;
      for (const int m : {1, 16, 100, 700, 4096, 70000}) {
        GemmProblem problem = block_scaled(m, n, 16384);
        problem.b_scale.row_shift = row_shift;
        problem.batch_invariant = true;
        problem.a.row_stride += m % 3;
        const Plan plan = best_plan(problem, kH100).value();
        EXPECT_TRUE(std::holds_alternative<fp8::Plan>(plan.kernel));
        splits.insert(plan.slices());
      }
      ASSERT_EQ(splits.size(), 1);
      EXPECT_TRUE(n == 2112 || (*splits.begin() > 1) == (n == 256));
    }
  }
}

TEST(Fp8Plan, ABlockTakesLongSlicesInTurnRatherThanInWavesOfClusters) {
  for (const int m : {1024, 2048, 4096}) {
    GemmProblem problem = block_scaled(m, 4096, 14336);
    problem.split_k = 2;
    EXPECT_EQ(std::get<fp8::Plan>(best_plan(problem, kH100).value().kernel).serial_slices, 2);
  }
}

// Clusters that do not fit the GPU at once take their turns.
TEST(Fp8Plan, ASplitOfManyRowsTakesALargeTile) {
  GemmProblem problem = block_scaled(4096, 4096, 7168);
  problem.split_k = 2;
  const auto plan = std::get<fp8::Plan>(best_plan(problem, kH100).value().kernel);
  EXPECT_EQ(fp8::kTiles[plan.tile].m, 128);
}

TEST(Fp8Plan, PassesOnWhatItCannotRun) {
  const auto route = [](auto change) {
    GemmProblem problem = block_scaled(64, 1024, 2048);
    change(problem);
    const std::string name = best_plan(problem, kH100) ? name_of(*best_plan(problem, kH100)) : "";
    return name.substr(0, name.find('/'));
  };
  EXPECT_EQ(route([](GemmProblem&) {}), "fp8");
  EXPECT_EQ(route([](GemmProblem& p) { ++p.a.data; }), "copy+fp8");
  EXPECT_EQ(route([](GemmProblem& p) { ++p.a.row_stride; }), "copy+fp8");
  EXPECT_EQ(route([](GemmProblem& p) { p.b.format = Format::kE4M3Fnuz; }), "widen+mixed");
  EXPECT_EQ(route([](GemmProblem& p) { p.a_scale.k_shift = 4; }), "widen+mixed");
  EXPECT_EQ(route([](GemmProblem& p) { p.k = 0; }), "");
  EXPECT_EQ(route([](GemmProblem& p) { ++p.b.data; }), "");
  EXPECT_EQ(route([](GemmProblem& p) { p.split_k = kMaxClusterSize + 1; }), "");
}

}  // namespace
}  // namespace torch_ck::gpu::hopper
