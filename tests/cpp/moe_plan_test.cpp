// Each documented mixture reaches its kernels, and their plans fit the hardware.
#include <gtest/gtest.h>

#include <array>

#include "gpu/dispatch.h"

namespace torch_ck::gpu::moe {
namespace {

using enum Format;

// The planners look at addresses, never through them.
alignas(kChunkBytes) constexpr std::array<uint8_t, kChunkBytes> kMemory{};

struct Scheme {
  Format weights;
  Format scales;
  uint8_t row_shift;
  uint8_t k_shift;
  InputFormat input;
};

constexpr Scheme kFp8Block = {kE4M3, kFloat32, 7, 7, {.format = kE4M3, .k_shift = 7}};
constexpr Scheme kInt4Groups = {kInt4, kBFloat16, 0, 7};
constexpr Scheme kInt8ByRow = {kInt8, kFloat32, 0, kWholeAxis, {.format = kInt8}};
constexpr Scheme kInt4By32 = {kInt4, kBFloat16, 0, 5};
constexpr Scheme kInt4By64 = {kInt4, kFloat16, 0, 6};
constexpr Scheme kFp8Weights = {kE4M3, kFloat32, 7, 7};
constexpr Scheme kInt8Weights = {kInt8, kBFloat16, 0, kWholeAxis};
constexpr Scheme kMxFp4 = {kFp4, kE8M0, 0, 5};
constexpr Scheme kNvFp4 = {kFp4, kE4M3, 0, 4};

MoeProblem mixture(const Scheme& scheme, int tokens, int hidden = 2048, int channels = 768) {
  constexpr int kExperts = 128;
  const auto product = [&](int n, int k) {
    const Operand b =
        preshuffled_operand(kMemory.data(), scheme.weights, n, k * bits_of(scheme.weights) / 128);
    const BlockValues scale = {
        kMemory.data(), ((k - 1) >> scheme.k_shift) + 1, 1, scheme.scales, scheme.row_shift,
        scheme.k_shift};
    return MoeProduct{{.first = {.n = n, .k = k, .b = b, .b_scale = scale},
                       .experts = kExperts,
                       .strides = {.b = n / kTileRows * b.tile_stride}},
                      scheme.input};
  };
  return {.routing = {.tokens = tokens, .choices = 8, .experts = kExperts},
          .first = product(2 * channels, hidden),
          .second = product(hidden, channels)};
}

TEST(MoePlan, OneTokenDecodesOnEveryTarget) {
  for (const char* target :
       {"gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201", "gfx1250", "sm_80", "sm_89", "sm_90"}) {
    for (const Scheme& scheme : {kFp8Block, kInt4Groups, kMxFp4, kNvFp4}) {
      const Gpu card = *typical_gpu(target);
      const MixturePlan chosen = plan(mixture(scheme, 1, 2880, 704), card);
      if (card.wgmma) {
        // A block of each product must fit an SM, with 16 KB of its own beside this.
        const auto& stream = std::get<StreamPlan>(chosen);
        EXPECT_LE(stream.first.shared_bytes + stream.second.shared_bytes, 196 << 10);
        continue;
      }
      ASSERT_TRUE(std::holds_alternative<DecodePlan>(chosen)) << target;
      for (const DecodeShape& shape :
           {std::get<DecodePlan>(chosen).first, std::get<DecodePlan>(chosen).second}) {
        EXPECT_LE(shape.shared_bytes(), is_nvidia(card.info.architecture) ? 97 << 10 : 62 << 10);
      }
    }
  }
}

TEST(MoePlan, FormatsThatCannotStreamDecode) {
  for (const Scheme& scheme : {kInt4By32, kFp8Weights}) {
    EXPECT_TRUE(
        std::holds_alternative<DecodePlan>(plan(mixture(scheme, 1), *typical_gpu("sm_90"))));
  }
}

TEST(MoePlan, AShortRowWithSeveralScalesIsNotFused) {
  MoeProblem problem = mixture(kInt4Groups, 64, 2048, 128);
  BlockValues& scale = problem.second.weights.first.b_scale;
  scale.k_shift = kWholeAxis;
  EXPECT_TRUE(plan_fused(problem).has_value());
  scale.k_shift = 5;
  EXPECT_FALSE(plan_fused(problem).has_value());
}

TEST(MoePlan, WideTilesNeedOneScaleForEachSpanOfRows) {
  EXPECT_EQ(plan_fused(mixture(kFp8Block, 8192, 2048, 704)).value_or(FusedPlan{}).tile_m, 128);
  EXPECT_EQ(plan_fused(mixture(kFp8Block, 8192, 2048, 208)).value_or(FusedPlan{}).tile_m, 64);
}

TEST(MoePlan, MoreTokensAreFusedOnWgmmaAndSortedElsewhere) {
  for (const Scheme& scheme : {kFp8Block, kInt8ByRow, kInt4Groups, kInt4By32, kInt4By64,
                               kFp8Weights, kInt8Weights, kMxFp4, kNvFp4}) {
    for (const int tokens : {16, 128, 8192}) {
      EXPECT_TRUE(
          std::holds_alternative<FusedPlan>(plan(mixture(scheme, tokens), *typical_gpu("sm_90"))));
      EXPECT_TRUE(std::holds_alternative<SortedPlan>(
          plan(mixture(scheme, tokens), *typical_gpu("gfx950"))));
    }
  }
}

TEST(MoePlan, TheEpilogueQuantizesWhereATileHoldsAGroup) {
  const DeviceInfo device = typical_gpu("gfx950")->info;
  const auto epilogue = [&](const Scheme& scheme, tile::Recipe recipe, tile::Tile tile) {
    return plan_sorted(mixture(scheme, 512), device, false, {{recipe, tile}}).epilogue;
  };
  using enum tile::Recipe;
  using enum tile::Tile;
  EXPECT_EQ(epilogue(kFp8Block, kFp8, k128x256), Epilogue::kNextInput);
  EXPECT_EQ(epilogue(kFp8Block, kFp8, k64x128), Epilogue::kActivations);
  EXPECT_EQ(epilogue(kInt8ByRow, kInt8Rows, k128x256), Epilogue::kActivations);
  EXPECT_EQ(epilogue(kInt4Groups, kW4Bf16, k32x128), Epilogue::kNextInput);
  EXPECT_EQ(plan_sorted(mixture(kFp8Block, 512, 2048, 80), device).epilogue, Epilogue::kSums);
}

TEST(MoePlan, TheSortedWayStaysWithinItsScratchAndCopiesNoPairs) {
  for (const char* target : {"gfx942", "gfx1100", "sm_90"}) {
    for (const Scheme& scheme : {kFp8Block, kInt4Groups, kMxFp4, kInt8ByRow}) {
      for (const auto& [hidden, channels] : {std::pair{7168, 256}, {4096, 14336}, {32, 32}}) {
        for (const int tokens : {1, 100, 2048, 8192, 52'430, INT32_MAX}) {
          MoeProblem problem = mixture(scheme, tokens, hidden, channels);
          const SortedPlan chosen = plan_sorted(problem, typical_gpu(target)->info);
          EXPECT_LE(workspace_bytes(problem, chosen), kSortedScratchBytes);
          if (channels < 1000 && tokens <= 8192) {
            EXPECT_EQ(chosen.tokens, tokens);
            EXPECT_GE(chosen.columns * (tokens < 8192 ? 1 : 2), hidden);
          }
          problem.routing.tokens = chosen.tokens;
          EXPECT_EQ(SortedBuffers(problem, chosen).input.rows, chosen.tokens);
        }
      }
    }
  }
}

TEST(MoePlan, BatchInvarianceKeepsOneKernelForAnyTokens) {
  for (const int tokens : {1, 2, 64}) {
    MoeProblem problem = mixture(kInt4Groups, tokens);
    problem.first.weights.first.batch_invariant = true;
    EXPECT_TRUE(std::holds_alternative<FusedPlan>(plan(problem, *typical_gpu("sm_90"))));
    EXPECT_TRUE(std::holds_alternative<SortedPlan>(plan(problem, *typical_gpu("gfx942"))));
  }
}

TEST(MoePlan, ChunksCoverTheTokensWithinTheLimit) {
  const MoeProblem problem = mixture(kFp8Block, 52'430);
  int tokens = 0;
  problem.in_chunks(1'000'000, 999, [&](const MoeProblem& chunk) {
    EXPECT_LE(chunk.routing.tokens * 999, 1'000'000);
    tokens += chunk.routing.tokens;
  });
  EXPECT_EQ(tokens, 52'430);
}

}  // namespace
}  // namespace torch_ck::gpu::moe
