#include "gpu/tile/grouped_plan.h"

#include <gtest/gtest.h>

#include <limits>
#include <map>

#include "core/split_k.h"

namespace torch_ck::gpu::tile {
namespace {

constexpr DeviceInfo kMi355{.architecture = Architecture::kGfx950, .processors = 256};
constexpr DeviceInfo kDevices[] = {
    kMi355, {Architecture::kSm90, 132}, {Architecture::kGfx11, 48}, {Architecture::kGfx942, 304}};

// Block-scale FP8. The planners look at addresses, never through them.
GemmProblem block_scaled(int m, int n, int k, int split_k = 0) {
  alignas(kChunkBytes) static const uint8_t kMemory[2 * kChunkBytes] = {};
  const uint8_t k_shift = k > 128 ? 7 : kWholeAxis;
  return {.m = m,
          .n = n,
          .k = k,
          .a = plain_operand(kMemory, Format::kE4M3, m, k),
          .b = plain_operand(kMemory, Format::kE4M3, n, k),
          .a_scale = {.data = kMemory, .row_shift = 0, .k_shift = k_shift},
          .b_scale = {.data = kMemory, .row_shift = 7, .k_shift = k_shift},
          .split_k = split_k};
}

GroupedProblem experts(int count, const GemmProblem& first) {
  return {.first = first, .experts = count, .strides = {.b = kChunkBytes}};
}

int tile_tokens(TileKernel kernel) { return shape_of(kMi355.architecture, kernel).m; }

// Each problem's plan, which must be there once.
std::map<size_t, TilePlan> plans_of(const ListPlan& launches) {
  std::map<size_t, TilePlan> plans;
  for (const ListLaunch& launch : launches) {
    EXPECT_LE(launch.partial_bytes(), kWorkspaceLimit);
    for (const auto& [index, plan] : launch.members) {
      EXPECT_TRUE(plans.emplace(index, plan).second);
      EXPECT_EQ(plan.kernel, launch.members.front().plan.kernel);
    }
  }
  return plans;
}

TEST(GroupedPlan, EverySizeCanBeLaunched) {
  constexpr int kLargest = std::numeric_limits<int>::max();
  for (const DeviceInfo& device : kDevices) {
    for (const int count : {1, 256, kLargest}) {
      for (const int size : {1, 4096, kLargest}) {
        for (const int k : {0, 7168, kLargest}) {
          for (const int split_k : {0, lesser(56, max_split_k(k))}) {
            for (const GemmProblem& first :
                 {block_scaled(size, 576, k, split_k), block_scaled(33, size, k, split_k)}) {
              const auto [tiles, blocks] = plan_groups(experts(count, first), device);
              EXPECT_TRUE(can_run(tiles.kernel, first, device.architecture));
              EXPECT_TRUE(split_k == 0 || tiles.slices == split_k);
              EXPECT_LE(tiles.workspace_bytes(), kWorkspaceLimit);
              EXPECT_TRUE(blocks >= 1 && blocks < 1 << 20);
            }
          }
        }
      }
    }
  }
}

TEST(GroupedPlan, ExpertsAndListsGetThePipelinedLoop) {
  const GemmProblem problem = block_scaled(8192, 4096, 7168);
  const GemmProblem list[] = {problem, block_scaled(300, 512, 2048)};
  for (const TilePlan& plan :
       {plan_groups(experts(32, problem), kMi355).tiles, plans_of(plan_list(list, kMi355)).at(1)}) {
    EXPECT_TRUE(shape_of(kMi355.architecture, plan.kernel).is_pipelined());
  }
}

TEST(GroupedPlan, TheTileFollowsTheTokensOfOneExpert) {
  const GemmProblem first = block_scaled(8192, 4096, 7168);
  EXPECT_EQ(tile_tokens(plan_groups(experts(2048, first), kMi355).tiles.kernel), 16);
  EXPECT_GE(tile_tokens(plan_groups(experts(32, first), kMi355).tiles.kernel), 64);
}

TEST(GroupedPlan, OnlyActiveExpertsFillTheGpu) {
  EXPECT_GT(plan_groups(experts(256, block_scaled(2, 128, 65536)), kMi355).tiles.slices, 1);
  EXPECT_EQ(plan_groups(experts(256, block_scaled(1024, 4096, 7168)), kMi355).tiles.slices, 1);
  EXPECT_EQ(plan_groups(experts(256, block_scaled(3, 16, 128)), kMi355).blocks, 3);
}

TEST(GroupedPlan, OneUnalignedExpertSendsAllToTheGeneralKernel) {
  GroupedProblem problem = experts(4, block_scaled(16, 512, 512));
  EXPECT_EQ(plan_groups(problem, kMi355).tiles.kernel.recipe, Recipe::kFp8);
  problem.strides.b = 8;
  EXPECT_EQ(plan_groups(problem, kMi355).tiles.kernel.recipe, Recipe::kGeneral);
  problem.first.b.data += 8;  // now the second is aligned
  EXPECT_EQ(plan_groups(problem, kMi355).tiles.kernel.recipe, Recipe::kGeneral);
}

TEST(GroupedPlan, BatchInvariantCallsArePlannedLikeDenseOnes) {
  for (const DeviceInfo& device : kDevices) {
    GemmProblem problem = block_scaled(1, 512, 7168);
    problem.batch_invariant = true;
    const TilePlan dense = plan_tiles(problem, device);
    for (const int tokens : {1, 513, 1 << 20}) {
      problem.m = tokens;
      GemmProblem other = block_scaled(9999, 32768, 128);
      other.batch_invariant = true;
      for (const TilePlan& plan : {plan_groups(experts(64, problem), device).tiles,
                                   plans_of(plan_list({{other, problem}}, device)).at(1)}) {
        EXPECT_EQ(plan.kernel, dense.kernel);
        EXPECT_EQ(plan.slices, dense.slices);
      }
    }
  }
}

TEST(ListPlan, ProblemsOfOneModeShareALaunch) {
  std::vector<GemmProblem> problems;
  for (int i = 0; i < 3000; ++i) {
    problems.push_back(block_scaled(1 + i % 300, 16 + i % 999, 128 * (1 + i % 9)));
    problems.back().b_scale.row_shift = 0;  // with K = 128, any FP8 recipe would take these
  }
  for (const DeviceInfo& device : kDevices) {
    const ListPlan launches = plan_list(problems, device);
    EXPECT_EQ(launches.size(), 1U);
    const auto plans = plans_of(launches);
    ASSERT_EQ(plans.size(), problems.size());
    for (const auto& [i, plan] : plans) {
      EXPECT_TRUE(can_run(plan.kernel, problems[i], device.architecture));
    }
  }
}

TEST(ListPlan, ARaggedProblemLeavesTheOthersTheirKernel) {
  const auto plans = plans_of(plan_list(
      {{block_scaled(4, 64, 256), block_scaled(4, 64, 250), block_scaled(9, 32, 512)}}, kMi355));
  EXPECT_EQ(plans.at(0).kernel.recipe, Recipe::kFp8);
  EXPECT_EQ(plans.at(1).kernel.recipe, Recipe::kGeneral);
  EXPECT_EQ(plans.at(2).kernel, plans.at(0).kernel);
}

TEST(ListPlan, TheKernelTakesEvenTheLongestK) {
  const DeviceInfo device{Architecture::kSm90, 132};
  std::vector<GemmProblem> problems = {block_scaled(4, 65536, 4096), block_scaled(8, 16, 1 << 17)};
  for (GemmProblem& problem : problems) {
    problem.a.format = Format::kBFloat16;
    problem.b.format = Format::kFp4;
    problem.a_scale = {};
    problem.b_scale.format = Format::kE8M0;
    problem.b_scale.k_shift = 5;
  }
  ASSERT_FALSE(can_run(plan_tiles(problems[0], device).kernel, problems[1], device.architecture));
  for (const auto& [i, plan] : plans_of(plan_list(problems, device))) {
    EXPECT_TRUE(can_run(plan.kernel, problems[i], device.architecture));
  }
}

TEST(ListPlan, TheCostliestProblemsChooseTheTile) {
  std::vector<GemmProblem> problems(100, block_scaled(2, 4096, 4096));
  problems.push_back(block_scaled(200, 4096, 4096));
  EXPECT_EQ(tile_tokens(plans_of(plan_list(problems, kMi355)).at(0).kernel), 16);
  problems.back().m = 65536;
  EXPECT_GE(tile_tokens(plans_of(plan_list(problems, kMi355)).at(0).kernel), 64);
}

TEST(ListPlan, OnlyAProblemThatWouldFinishLateIsSplit) {
  std::vector<GemmProblem> problems(64, block_scaled(4, 4096, 1024));
  problems.push_back(block_scaled(4, 64, 1 << 20));
  const auto plans = plans_of(plan_list(problems, kMi355));
  EXPECT_EQ(plans.at(0).slices, 1);
  EXPECT_GT(plans.at(64).slices, 16);
}

TEST(ListPlan, PartialSumsStayWithinTheLimit) {
  // 25 MB each, and then one that needs several panels.
  std::vector<GemmProblem> problems(5, block_scaled(512, 4096, 1024, 3));
  problems.push_back(block_scaled(8192, 4096, 1024, 8));
  const ListPlan launches = plan_list(problems, kMi355);
  EXPECT_EQ(launches.size(), 4U);
  for (const auto& [i, plan] : plans_of(launches)) EXPECT_EQ(plan.slices, problems[i].split_k);
  for (const ListLaunch& launch : launches) {
    for (const auto& member : launch.members) {
      EXPECT_TRUE(member.index != 5 || launch.members.size() == 1);
    }
  }
}

}  // namespace
}  // namespace torch_ck::gpu::tile
