// What must hold of any plan for weight-only quantization or INT8, however the model is tuned.
#include "gpu/hopper/mixed/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace torch_ck::gpu::hopper::mixed {
namespace {

using enum Format;

constexpr Device kH100{.clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};

// The planner looks at addresses, never through them.
alignas(kChunkBytes) constexpr std::array<uint8_t, kChunkBytes> kMemory{};

struct Scheme {
  Format a;
  Format b;
  Format scales;
  uint8_t k_shift;
};

constexpr Scheme kInt4Groups{kBFloat16, kInt4, kBFloat16, 7};
constexpr Scheme kMxfp4{kFloat16, kFp4, kE8M0, 5};
constexpr Scheme kFp8Rows{kBFloat16, kE4M3, kFloat32, kWholeAxis};
constexpr Scheme kInt8Groups{kFloat16, kInt8, kFloat16, 7};
constexpr Scheme kInt8Both{kInt8, kInt8, kFloat32, kWholeAxis};
constexpr Scheme kNvfp4{kBFloat16, kFp4, kE4M3, 4};
constexpr std::array kSchemes = {kNvfp4, kInt4Groups, kMxfp4, kFp8Rows, kInt8Groups, kInt8Both};

GemmProblem problem_of(const Scheme& scheme, int m, int n, int k) {
  return {.m = m,
          .n = n,
          .k = k,
          .a = plain_operand(kMemory.data(), scheme.a, m, k * bits_of(scheme.a) / 8),
          .b = preshuffled_operand(kMemory.data(), scheme.b, round_up(n, kTileRows),
                                   ceil_div(k * bits_of(scheme.b), 8 * kChunkBytes)),
          .b_scale = {.data = kMemory.data(),
                      .row_stride = ((k - 1) >> scheme.k_shift) + 1,
                      .k_stride = 1,
                      .format = scheme.scales,
                      .row_shift = 0,
                      .k_shift = scheme.k_shift}};
}

void expect_launchable(const GemmProblem& problem) {
  SCOPED_TRACE(testing::Message() << problem.m << " x " << problem.n << " x " << problem.k);
  const std::vector<Plan> plans = mixed::candidate_plans(problem, kH100);
  ASSERT_FALSE(plans.empty());
  for (const Plan& plan : plans) {
    const Kernel& kernel = kKernels[plan.kernel];
    const int tiles = ceil_div(problem.m, kernel.m) * ceil_div(problem.n, kernel.n);
    EXPECT_EQ(kernel.a, problem.a.format);
    EXPECT_EQ(kernel.b_bits, bits_of(problem.b.format));
    EXPECT_GE(plan.grid.slices, 1);
    EXPECT_LE(plan.grid.slices, lesser(kMaxClusterSize, ceil_div(problem.k, step_k(kernel.a))));
    EXPECT_TRUE(problem.split_k == 0 || plan.grid.slices == problem.split_k);
    EXPECT_TRUE(plan.grid.slices > 1 ? plan.grid.blocks == tiles * plan.grid.slices
                                     : plan.grid.blocks >= 1 && plan.grid.blocks <= tiles);
    EXPECT_TRUE(std::isfinite(plan.microseconds) && plan.microseconds > 0);
  }
}

TEST(MixedPlan, EveryAlignedShapeHasLaunchablePlans) {
  for (const Scheme& scheme : kSchemes) {
    for (const int m : {40, 64, 65, 300, 4096, 70000}) {
      for (const int n : {1, 100, 576, 7168, 131072}) {
        for (const int k : {64, 448, 7168, 65536}) expect_launchable(problem_of(scheme, m, n, k));
      }
    }
  }
}

TEST(MixedPlan, TakesTheCallersSplit) {
  for (const Scheme& scheme : kSchemes) {
    GemmProblem problem = problem_of(scheme, 100, 7168, 2048);
    for (problem.split_k = 1; problem.split_k <= kMaxClusterSize; ++problem.split_k) {
      expect_launchable(problem);
    }
  }
}

// tests/ops/test_gpu_mixed_kernels.py counts on this to reach every kernel.
TEST(MixedPlan, OneWaveOfChannelsTakesTheTileThatHoldsTheTokens) {
  for (const Scheme& scheme : kSchemes) {
    for (int index = 0; index < static_cast<int>(kKernels.size()); ++index) {
      const Kernel& kernel = kKernels[index];
      if (kernel.a != scheme.a || kernel.b_bits != bits_of(scheme.b)) continue;
      const auto plans = mixed::candidate_plans(
          problem_of(scheme, kernel.m - 3, 132 * kernel.n - 16, 1216), kH100);
      EXPECT_EQ(std::ranges::min(plans, {}, &Plan::microseconds).kernel, index);
    }
  }
}

TEST(MixedPlan, NoSliceCanOverflowAnInteger) {
  for (const int k : {(1 << 17) - 256, (1 << 17) - 16, 1 << 17, 1 << 19, 1 << 20}) {
    for (const Plan& plan : mixed::candidate_plans(problem_of(kInt8Both, 128, 128, k), kH100)) {
      const int64_t longest = int64_t{ceil_div(ceil_div(k, 256), plan.grid.slices)} * 256;
      EXPECT_LT(longest * 128 * 128, int64_t{1} << 31);
    }
  }
  EXPECT_FALSE(mixed::candidate_plans(problem_of(kInt8Both, 128, 128, 1 << 19), kH100).empty());
}

TEST(MixedPlan, LeavesToOtherKernelsWhatItCannotRun) {
  const auto is_taken = [](const Scheme& scheme, auto change) {
    GemmProblem problem = problem_of(scheme, 64, 1024, 2048);
    change(problem);
    return !mixed::candidate_plans(problem, kH100).empty();
  };
  using P = GemmProblem;
  for (const Scheme& scheme : kSchemes) {
    EXPECT_TRUE(is_taken(scheme, [](P&) {}));
    EXPECT_FALSE(is_taken(scheme, [](P& p) { p.k = 0; }));
    EXPECT_FALSE(is_taken(scheme, [](P& p) { ++p.a.data; }));
    EXPECT_FALSE(is_taken(scheme, [](P& p) { p.a.row_stride += 2; }));
    EXPECT_FALSE(is_taken(scheme, [](P& p) { p.b.permutation.log2_repeats = 1; }));
    EXPECT_FALSE(is_taken(scheme, [](P& p) { p.split_k = kMaxClusterSize + 1; }));
  }
  EXPECT_FALSE(is_taken(kInt4Groups, [](P& p) { p.a_scale = p.b_scale; }));
  EXPECT_TRUE(is_taken(kNvfp4, [](P& p) { ++p.b_scale.row_stride; }));
  EXPECT_FALSE(is_taken(kInt8Groups, [](P& p) { p.b.format = kE5M2; }));
  EXPECT_FALSE(is_taken(kInt8Groups, [](P& p) { p.b_scale.format = kFloat32; }));
  EXPECT_FALSE(is_taken(kFp8Rows, [](P& p) { p.k -= 8; }));
  EXPECT_FALSE(is_taken(kInt8Both, [](P& p) { p.b_scale.k_shift = 7; }));
}

TEST(MixedPlan, UnderBatchInvarianceTheSplitDoesNotDependOnM) {
  for (const int m : {1, 100, 4096}) {
    GemmProblem problem = problem_of(kInt4Groups, m, 4096, 14336);
    problem.batch_invariant = true;
    const std::vector<Plan> plans = mixed::candidate_plans(problem, kH100);
    EXPECT_GT(plans.size(), 1);
    for (const Plan& plan : plans) EXPECT_EQ(plan.grid.slices, 3);
  }
}

TEST(MixedPlan, RoundsProductsOfBfloat16WithZeroPointsOnlyInShortDitheredGroups) {
  const auto scaling = [](const GemmProblem& problem) {
    return kLoops[mixed::candidate_plans(problem, kH100).at(0).loop].scaling;
  };
  for (const uint8_t k_shift : {5, 6, 7}) {
    GemmProblem problem = problem_of({kBFloat16, kInt4, kBFloat16, k_shift}, 64, 1024, 2048);
    EXPECT_EQ(scaling(problem), Scaling::kFolded);
    problem.b_zero = problem.b_scale;
    EXPECT_EQ(scaling(problem), k_shift < 7 ? Scaling::kDithered : Scaling::kRescaled);
  }
}

}  // namespace
}  // namespace torch_ck::gpu::hopper::mixed
