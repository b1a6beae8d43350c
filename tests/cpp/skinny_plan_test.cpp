// What must hold of any plan for the skinny kernel.
#include "gpu/hopper/skinny/plan.h"

#include <gtest/gtest.h>

#include <array>

namespace torch_ck::gpu::hopper::skinny {
namespace {

using enum Format;

constexpr Device kH100{.clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};

// The planner looks at addresses, never through them.
alignas(kChunkBytes) constexpr std::array<uint8_t, kChunkBytes> kMemory{};

GemmProblem problem_of(int m, int n, int k) {
  const BlockValues scale = {kMemory.data(), k / 32, 1, kBFloat16, 0, 5};
  return {.m = m,
          .n = n,
          .k = k,
          .a = plain_operand(kMemory.data(), kInt8, m, k),
          .b = plain_operand(kMemory.data(), kInt4, n, k / 2),
          .a_scale = scale,
          .b_scale = scale};
}

TEST(SkinnyPlan, BlocksAndTeamsHaveRoomForAllStrips) {
  for (int n = 8; n < 200'000; n += 8 * 37) {
    SCOPED_TRACE(n);
    const Plan plan = plan_for(problem_of(9, n, 1024), kH100).value_or(Plan{});
    const int strips = ceil_div(n, kTileRows);
    ASSERT_TRUE(plan.grid.blocks >= 1 && plan.grid.blocks <= strips);
    EXPECT_EQ(plan.strips, ceil_div(strips, plan.grid.blocks));
    EXPECT_LE(plan.strips, lesser(kBlockStrips, plan.teams * kTeamStrips));
    EXPECT_LE(plan.teams, kWarps);
    EXPECT_EQ(kKernels.at(plan.kernel), (Kernel{kNarrow, 4, 16, 32}));
  }
}

TEST(SkinnyPlan, LeavesToOtherKernelsWhatItCannotRun) {
  const auto is_taken = [](auto change) {
    GemmProblem problem = problem_of(4, 4096, 2048);
    change(problem);
    return plan_for(problem, kH100).has_value();
  };
  using P = GemmProblem;
  EXPECT_TRUE(is_taken([](P&) {}));
  EXPECT_FALSE(is_taken([](P& p) { p = problem_of(17, 4096, 2048); }));
  EXPECT_FALSE(is_taken([](P& p) { p = problem_of(4, 4100, 2048); }));
  EXPECT_FALSE(is_taken([](P& p) { p = problem_of(4, 4096, 2048 + 32); }));
  EXPECT_FALSE(is_taken([](P& p) { p = problem_of(4, 1 << 20, 1 << 13); }));
  EXPECT_FALSE(is_taken([](P& p) { p.k = 0; }));
  EXPECT_FALSE(is_taken([](P& p) { p.batch_invariant = true; }));
  EXPECT_FALSE(is_taken([](P& p) { p.split_k = 1; }));
  EXPECT_FALSE(is_taken([](P& p) { ++p.a.data; }));
  EXPECT_FALSE(is_taken([](P& p) { p.b.permutation.log2_repeats = 1; }));
  EXPECT_FALSE(is_taken([](P& p) { ++p.a_scale.row_stride; }));
  EXPECT_FALSE(is_taken([](P& p) { p.b_scale.data = &kMemory[2]; }));
  EXPECT_FALSE(is_taken([](P& p) { p.b_scale.k_stride = 2; }));
  EXPECT_FALSE(is_taken([](P& p) { p.b_scale.row_stride = 1 << 20; }));
  EXPECT_FALSE(is_taken([](P& p) { p.b_zero = {kMemory.data(), 65, 1, kUInt8, 0, 5}; }));
  EXPECT_FALSE(is_taken([](P& p) { p.a = plain_operand(kMemory.data(), kFloat16, 4, 4096); }));
}

}  // namespace
}  // namespace torch_ck::gpu::hopper::skinny
