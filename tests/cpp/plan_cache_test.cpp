// A remembered plan is the one that the planners would give.
#include "gpu/plan_cache.h"

#include <gtest/gtest.h>

#include <array>

namespace torch_ck::gpu {
namespace {

// Planners look at addresses, never through them.
alignas(256) constexpr std::array<uint8_t, 512> kMemory{};

GemmProblem problem_at(const uint8_t* a, int m) {
  constexpr int kSide = 4096;
  return {.m = m,
          .n = kSide,
          .k = kSide,
          .a = plain_operand(a, Format::kE4M3, m, kSide),
          .b = plain_operand(kMemory.data(), Format::kE4M3, kSide, kSide),
          .out = {.row_stride = kSide}};
}

std::pair<std::string, int> describe(const DensePlan& chosen) {
  if (const auto* wgmma = std::get_if<hopper::Plan>(&chosen)) {
    return {name_of(*wgmma), wgmma->slices()};
  }
  const auto& tiles = std::get<tile::TilePlan>(chosen);
  return {name_of(tiles.kernel), tiles.slices};
}

TEST(PlanCache, TellsSizesAlignmentsAndDevicesApart) {
  const std::array cards = {typical_gpu("sm_90").value_or(Gpu{}),
                            typical_gpu("gfx942").value_or(Gpu{})};
  PlanCache cache;
  for (int m = 1; m <= 2048; m *= 2) {  // more problems than it holds
    for (const int offset : {0, 1, 256, 0}) {
      for (const int device : {0, 1}) {
        const GemmProblem problem = problem_at(kMemory.data() + offset, m);
        const DensePlan& found = cache.plan(problem, device, cards[device]);
        const DensePlan expected = plan(problem, cards[device]);
        EXPECT_EQ(found.index(), expected.index()) << m << " rows at " << offset;
        EXPECT_EQ(describe(found), describe(expected));
      }
    }
  }
}

TEST(PlanCache, FindsAProblemAgainAtAnotherAddress) {
  const Gpu card = typical_gpu("sm_90").value_or(Gpu{});
  PlanCache cache;
  const DensePlan* first = &cache.plan(problem_at(kMemory.data(), 1), 0, card);
  EXPECT_EQ(&cache.plan(problem_at(&kMemory[256], 1), 0, card), first);
  EXPECT_NE(&cache.plan(problem_at(&kMemory[1], 1), 0, card), first);
}

}  // namespace
}  // namespace torch_ck::gpu
