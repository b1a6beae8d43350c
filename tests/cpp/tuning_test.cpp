#include "gpu/tuning.h"

#include <gtest/gtest.h>

#include "gpu/plan_cache.h"

namespace torch_ck::gpu::tile {
namespace {

constexpr DeviceInfo kMi300{.architecture = Architecture::kGfx942, .processors = 304};
constexpr DeviceInfo kOneDie{.architecture = Architecture::kGfx942, .processors = 38};

class Tuning : public testing::Test {
 protected:
  void TearDown() override { set_winners("", {}); }
};

TEST_F(Tuning, RefusesAnotherCard) {
  EXPECT_NO_THROW(require_tuned_card(kOneDie));
  set_winners(card_of(kMi300), {});
  EXPECT_NO_THROW(require_tuned_card(kMi300));
  EXPECT_THROW(require_tuned_card(kOneDie), std::runtime_error);
}

TEST_F(Tuning, OutdatesCachedPlans) {
  alignas(kChunkBytes) static constexpr std::array<uint8_t, kChunkBytes> kMemory{};
  const GemmProblem problem{.m = 4,
                            .n = 512,
                            .k = 4096,
                            .a = plain_operand(kMemory.data(), Format::kInt8, 4, 4096),
                            .b = plain_operand(kMemory.data(), Format::kInt8, 512, 4096)};
  PlanCache cache;
  const auto planned = [&] { return std::get<TilePlan>(cache.plan(problem, 0, {kMi300})); };
  const TilePlan before = planned();
  const std::string kernel = name_of(before.kernel);
  const Winner winner{4, 512, 4096, before.slices % 7 + 1, kernel.c_str()};
  set_winners(card_of(kMi300), {&winner, 1});
  EXPECT_EQ(planned().slices, winner.slices);
  set_winners("", {});
  EXPECT_EQ(planned().slices, before.slices);
}

}  // namespace
}  // namespace torch_ck::gpu::tile
