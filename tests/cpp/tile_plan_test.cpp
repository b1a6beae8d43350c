#include "gpu/tile/plan.h"

#include <gtest/gtest.h>

#include <array>
#include <limits>
#include <set>
#include <thread>
#include <utility>

#include "core/split_k.h"

namespace torch_ck::gpu::tile {
namespace {

constexpr int kLargest = std::numeric_limits<int>::max();
constexpr DeviceInfo kH100{.architecture = Architecture::kSm90, .processors = 132};
constexpr DeviceInfo kMi300{.architecture = Architecture::kGfx942, .processors = 304};
constexpr DeviceInfo kMi355{.architecture = Architecture::kGfx950, .processors = 256};
constexpr DeviceInfo kMi250{.architecture = Architecture::kGfx90a, .processors = 104};
constexpr DeviceInfo kRdna3{.architecture = Architecture::kGfx11, .processors = 48};
constexpr std::array kDevices = {kH100,
                                 kMi300,
                                 kMi355,
                                 kMi250,
                                 kRdna3,
                                 DeviceInfo{Architecture::kSm80, 108},
                                 DeviceInfo{Architecture::kSm89, 128},
                                 DeviceInfo{Architecture::kGfx12, 32},
                                 DeviceInfo{Architecture::kGfx1250, 256}};

// The planner looks at addresses, never through them.
alignas(kChunkBytes) constexpr std::array<uint8_t, kChunkBytes> kMemory{};

GemmProblem gemm(int m, int n, int k, Format a = Format::kE4M3, Format b = Format::kE4M3) {
  const auto operand = [k](Format format, int rows) {
    return plain_operand(kMemory.data(), format, rows, int64_t{k} * bits_of(format) / 8);
  };
  return {.m = m, .n = n, .k = k, .a = operand(a, m), .b = operand(b, n)};
}

BlockValues scale(uint8_t row_shift, uint8_t k_shift, Format format = Format::kFloat32) {
  return {.data = kMemory.data(), .format = format, .row_shift = row_shift, .k_shift = k_shift};
}

Recipe recipe_for(const GemmProblem& problem, const DeviceInfo& device) {
  return plan_tiles(problem, device).kernel.recipe;
}

void expect_launchable(const GemmProblem& problem, const DeviceInfo& device) {
  const TilePlan plan = plan_tiles(problem, device);
  SCOPED_TRACE(testing::Message() << problem.m << " x " << problem.n << " x " << problem.k
                                  << ", split " << problem.split_k << ", " << name_of(plan.kernel));
  EXPECT_TRUE(can_run(plan.kernel, problem, device.architecture));
  EXPECT_TRUE(plan.slices >= 1 && plan.slices <= max_split_k(problem.k));
  EXPECT_TRUE(problem.split_k == 0 || plan.slices == problem.split_k);
  EXPECT_TRUE(plan.panel_tokens >= 1 && plan.panel_tokens <= problem.m);
  EXPECT_TRUE(plan.panel_columns == problem.n || plan.panel_columns % kPanelColumnUnit == 0);
  EXPECT_TRUE(plan.slices > 62'500 || plan.workspace_bytes() <= kWorkspaceLimit);
  const TileShape shape = shape_of(device.architecture, plan.kernel);
  const int64_t tiles = ceil_div<int64_t>(plan.panel_tokens, shape.m) *
                        (round_up<int64_t>(plan.panel_columns, kPanelColumnUnit) / shape.n());
  EXPECT_LT(tiles * shape.waves() * wave_size_of(device.architecture), int64_t{1} << 32);
}

TEST(TilePlan, EverySizeAndSplitCanBeLaunched) {
  for (const DeviceInfo& device : kDevices) {
    for (const int m : {1, 17, 4096, kLargest}) {
      for (const int n : {1, 576, 32768, kLargest}) {
        for (const int k : {0, 1, 7168, 1 << 30, kLargest}) {
          GemmProblem problem = gemm(m, n, k);
          for (const int split_k : {0, 1, lesser(56, max_split_k(k)), max_split_k(k)}) {
            problem.split_k = split_k;
            expect_launchable(problem, device);
          }
        }
      }
    }
  }
}

TEST(TilePlan, Fp8IsNativeOnlyInTheGpusOwnEncoding) {
  const GemmProblem ocp = gemm(16, 4096, 4096);
  const GemmProblem fnuz = gemm(16, 4096, 4096, Format::kE4M3Fnuz, Format::kE4M3Fnuz);
  EXPECT_EQ(recipe_for(ocp, kMi355), Recipe::kFp8);
  EXPECT_EQ(recipe_for(fnuz, kMi355), Recipe::kW8A8);
  EXPECT_EQ(recipe_for(ocp, kMi300), Recipe::kW8A8);
  EXPECT_EQ(recipe_for(fnuz, kMi300), Recipe::kFp8);
  EXPECT_EQ(recipe_for(ocp, kRdna3), Recipe::kW8A8);
}

TEST(TilePlan, ScalesChooseTheRecipe) {
  GemmProblem problem = gemm(16, 4096, 4096);
  problem.a_scale = scale(0, 7);
  problem.b_scale = scale(4, 7);
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kFp8);
  problem.b.permutation = {.log2_repeats = 1};  // a tile now spans two blocks of scales
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kFp8RowGroups);
  problem.a_scale = problem.b_scale = scale(0, 5, Format::kE8M0);
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kW8A8Fine);
  EXPECT_EQ(recipe_for(problem, kMi355), Recipe::kMxFp8);
  problem.b_scale = scale(0, 4);
  EXPECT_EQ(recipe_for(problem, kMi355), Recipe::kGeneral);
}

TEST(TilePlan, NvidiaDecodesGroupsOf16AndNibbles) {
  GemmProblem problem = gemm(16, 4096, 4096, Format::kFp4, Format::kFp4);
  problem.a_scale = problem.b_scale = scale(0, 5, Format::kE8M0);
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kW4A8Fine);
  EXPECT_EQ(recipe_for(problem, kMi300), Recipe::kGeneral);
  problem.a_scale = problem.b_scale = scale(0, 4, Format::kE4M3);
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kNvFp4A8);
  problem.a_scale.format = Format::kBFloat16;  // its products would be rounded
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kW4A8Finest);
  problem = gemm(16, 4096, 4096, Format::kFloat16, Format::kInt8);
  problem.b_scale = scale(0, 4, Format::kBFloat16);
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kW8F16Finest);
}

TEST(TilePlan, OnlyE8M0ScalesAreFoldedIntoFp4) {
  GemmProblem problem = gemm(16, 4096, 4096, Format::kBFloat16, Format::kFp4);
  problem.b_scale = scale(0, 5, Format::kE8M0);
  EXPECT_EQ(recipe_for(problem, kMi300), Recipe::kMxFp4Bf16);
  EXPECT_EQ(recipe_for(problem, kMi250), Recipe::kW4Bf16Fine);  // it flushes subnormals
  problem.a.format = Format::kE4M3;
  problem.a_scale = scale(0, kWholeAxis);
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kMxFp4A8);
  problem.a_scale = scale(0, 7);
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kW4A8Fine);
  problem.a.format = Format::kBFloat16;
  problem.a_scale = {};
  problem.b.format = Format::kInt4;
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kW4Bf16Fine);
  problem.b.format = Format::kFp4;
  problem.b_scale = scale(0, 5, Format::kBFloat16);
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kW4Bf16Fine);
}

TEST(TilePlan, Nvfp4HasRecipesOfItsOwn) {
  for (const DeviceInfo& device : kDevices) {
    GemmProblem problem = gemm(16, 4096, 4096, Format::kBFloat16, Format::kFp4);
    problem.b_scale = scale(0, 4, Format::kE4M3);
    EXPECT_EQ(recipe_for(problem, device), Recipe::kNvFp4Bf16);
    problem.b_scale.format = Format::kE5M2;  // its products would not all fit
    EXPECT_EQ(recipe_for(problem, device), Recipe::kGeneral);
  }
}

TEST(TilePlan, DecodeAddsUpItsSlicesInOneLaunch) {
  GemmProblem problem = gemm(4, 4096, 7168, Format::kInt8, Format::kInt8);
  problem.split_k = 4;
  EXPECT_GT(plan_tiles(problem, kMi300).flags, 0);
  EXPECT_EQ(plan_tiles(problem, kH100).flags, 0);
  problem.split_k = kMostSlicesInLaunch + 1;
  EXPECT_EQ(plan_tiles(problem, kMi300).flags, 0);
}

// Else what an interrupted launch has left, or any fixed content of memory, could pass for a flag.
TEST(TilePlan, NoTwoLaunchesOrThreadsShareAFlag) {
  std::set<uint64_t> values;
  for (int thread = 0; thread < 4; ++thread) {
    std::thread([&] {
      for (int launch = 0; launch < 1000; ++launch) values.insert(draw_done_flag());
    }).join();
  }
  EXPECT_EQ(values.size(), 4000U);
  EXPECT_FALSE(values.contains(0));
}

TEST(TilePlan, Mxfp8AndMxfp4UseTheHardwaresScales) {
  for (const auto& [format, recipe] :
       {std::pair{Format::kE4M3, Recipe::kMxFp8}, std::pair{Format::kFp4, Recipe::kMxFp4}}) {
    GemmProblem problem = gemm(16, 4096, 4096, format, format);
    problem.a_scale = problem.b_scale = scale(0, 5, Format::kE8M0);
    EXPECT_EQ(recipe_for(problem, kMi355), recipe);
    EXPECT_EQ(recipe_for(problem, {Architecture::kGfx1250, 256}), recipe);
  }
}

TEST(TilePlan, ZeroPointsKeepInt4FromTheFp8Instructions) {
  GemmProblem problem = gemm(16, 4096, 4096, Format::kE4M3Fnuz, Format::kInt4);
  problem.b_scale = scale(0, 7);
  EXPECT_EQ(recipe_for(problem, kMi300), Recipe::kW4Fp8);
  problem.b_zero = scale(0, 7, Format::kUInt8);
  EXPECT_EQ(recipe_for(problem, kMi300), Recipe::kW4A8);
}

TEST(TilePlan, Float16AvoidsTheMi200sFlushedSubnormals) {
  const GemmProblem problem = gemm(1, 4096, 4096, Format::kFloat16, Format::kInt4);
  EXPECT_EQ(recipe_for(problem, kMi300), Recipe::kW4F16);
  EXPECT_EQ(recipe_for(problem, kMi250), Recipe::kGeneral);
}

TEST(TilePlan, RaggedOrUnalignedWeightsTakeTheGeneralKernel) {
  EXPECT_EQ(recipe_for(gemm(16, 4096, 4104), kH100), Recipe::kGeneral);
  EXPECT_EQ(recipe_for(gemm(16, 4096, 0), kH100), Recipe::kGeneral);
  GemmProblem problem = gemm(16, 4096, 4096);
  problem.b.data += 1;
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kGeneral);
}

TEST(TilePlan, ScalesGigabytesApartTakeTheGeneralKernel) {
  GemmProblem problem = gemm(16, 4096, 4096);
  problem.b_scale = scale(7, 7);
  problem.b_scale.k_stride = (int64_t{1} << 30) - 1;
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kFp8);
  ++problem.b_scale.k_stride;
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kGeneral);
}

TEST(TilePlan, NvidiaAddsLongSumsOutsideItsTensorCores) {
  GemmProblem problem = gemm(16, 4096, 1 << 17, Format::kBFloat16, Format::kFp4);
  problem.b_scale = scale(0, 5, Format::kE8M0);
  EXPECT_EQ(recipe_for(problem, kH100), Recipe::kW4Bf16Fine);
  EXPECT_EQ(recipe_for(problem, kMi355), Recipe::kMxFp4Bf16);
}

TEST(TilePlan, TileAndSplitFollowTheShape) {
  const TilePlan decode = plan_tiles(gemm(1, 7168, 16384), kH100);
  EXPECT_EQ(shape_of(kH100.architecture, decode.kernel).m, 16);
  const TilePlan prefill =
      plan_tiles(gemm(4096, 7168, 16384, Format::kE4M3Fnuz, Format::kE4M3Fnuz), kMi300);
  EXPECT_EQ(shape_of(kMi300.architecture, prefill.kernel).n(), 256);
  EXPECT_EQ(prefill.workspace_bytes(), 0U);
  EXPECT_GT(plan_tiles(gemm(1, 64, 1 << 20), kH100).slices, 16);
}

TEST(TilePlan, NvidiaDecodesFewColumnsInFewSlices) {
  const TilePlan plan = plan_tiles(gemm(1, 576, 7168), kH100);
  EXPECT_EQ(plan.kernel.tile, Tile::kNarrow);
  EXPECT_LE(plan.slices, 16);
}

bool is_pipelined(const GemmProblem& problem, const DeviceInfo& device) {
  return shape_of(device.architecture, plan_tiles(problem, device).kernel).is_pipelined();
}

TEST(TilePlan, PrefillIsPipelinedOnEveryGpu) {
  for (const DeviceInfo& device : kDevices) {
    for (const int m : {64, 512, 4096}) {
      SCOPED_TRACE(testing::Message() << static_cast<int>(device.architecture) << ", M = " << m);
      EXPECT_TRUE(is_pipelined(gemm(m, 4096, 7168, Format::kInt8, Format::kInt8), device));
      GemmProblem int4 = gemm(m, 4096, 7168, Format::kBFloat16, Format::kInt4);
      int4.b_scale = scale(0, 7);
      EXPECT_TRUE(is_pipelined(int4, device));
      if (!has_fp8(device.architecture)) continue;
      const Format own = format_of(Math::kFp8, device.architecture);
      GemmProblem fp8 = gemm(m, 4096, 7168, own, own);
      fp8.a_scale = scale(0, 7);
      fp8.b_scale = scale(7, 7);
      EXPECT_TRUE(is_pipelined(fp8, device));
    }
  }
}

TEST(TilePlan, Nvfp4PrefillIsPipelinedOnAmd) {
  for (const DeviceInfo& device : kDevices) {
    if (is_nvidia(device.architecture)) continue;
    for (const int m : {64, 512, 4096}) {
      GemmProblem problem = gemm(m, 4096, 7168, Format::kBFloat16, Format::kFp4);
      problem.b_scale = scale(0, 4, Format::kE4M3);
      problem.b_scale.k_stride = 1;
      EXPECT_TRUE(is_pipelined(problem, device));
      problem.b_scale.k_stride = 4096;  // that loop loads four codes at a time
      EXPECT_FALSE(is_pipelined(problem, device));
    }
  }
}

TEST(TilePlan, PipelinedLoopsLeaveWhatTheyCannotAddress) {
  const GemmProblem usual = gemm(4096, 4096, 4096, Format::kInt8, Format::kInt8);
  GemmProblem problem = usual;
  problem.a.data += 1;
  EXPECT_FALSE(is_pipelined(problem, kH100));
  EXPECT_TRUE(is_pipelined(problem, kMi300));
  problem = usual;
  problem.a = plain_operand(kMemory.data(), Format::kInt8, 4096, 1 << 20);
  EXPECT_FALSE(is_pipelined(problem, kMi300));
  problem = usual;
  problem.b_scale = scale(0, kWholeAxis);
  problem.b_scale.row_stride = 1 << 20;
  EXPECT_FALSE(is_pipelined(problem, kMi300));
  EXPECT_FALSE(is_pipelined(gemm(4096, 4096, 112, Format::kInt8, Format::kInt8), kMi300));
}

TEST(TilePlan, Int8SumsStayInInt32OnlyWhileTheyCannotOverflow) {
  const auto recipe_at = [](int k) {
    return recipe_for(gemm(4096, 4096, k, Format::kInt8, Format::kInt8), kMi355);
  };
  EXPECT_EQ(recipe_at((1 << 17) - 16), Recipe::kInt8Rows);
  EXPECT_EQ(recipe_at(1 << 17), Recipe::kInt8);
}

TEST(TilePlan, BatchInvariantIgnoresTheActivations) {
  for (const DeviceInfo& device : kDevices) {
    GemmProblem problem = gemm(1, 512, 7168);
    problem.batch_invariant = true;
    const TilePlan first = plan_tiles(problem, device);
    for (const int m : {17, 64, 513, 1 << 20}) {
      problem.m = m;
      problem.a.data += 1;
      const TilePlan plan = plan_tiles(problem, device);
      EXPECT_EQ(plan.kernel, first.kernel);
      EXPECT_EQ(plan.slices, first.slices);
      EXPECT_LE(plan.workspace_bytes(), kWorkspaceLimit);
    }
  }
}

TEST(TilePlan, KernelsHaveDistinctNamesAndDivideAPanel) {
  for (const DeviceInfo& device : kDevices) {
    std::set<std::string> names;
    for (const TileKernel kernel : compiled_kernels(device.architecture)) {
      EXPECT_TRUE(names.insert(name_of(kernel)).second);
      EXPECT_EQ(kPanelColumnUnit % shape_of(device.architecture, kernel).n(), 0);
    }
  }
}

}  // namespace
}  // namespace torch_ck::gpu::tile
