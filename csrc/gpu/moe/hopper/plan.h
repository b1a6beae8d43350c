// Plans a mixture on the fused wgmma kernel. A pure function that never sees the routing.
#pragma once

#include <optional>

#include "core/moe.h"

namespace torch_ck::gpu::moe {

enum class Family : uint8_t {
  kFp8,    // e4m3 x e4m3, with inputs in groups of 128
  kInt4,   // x bfloat16 or float16, under 16-bit scales for 128
  kMxFp4,  // x bfloat16, under E8M0 scales for 32
  kNvFp4,  // x bfloat16, under e4m3 scales for 16
};

// A tile is 256 weight rows by up to this many tokens. INT4 needs registers for widened weights.
CK_HOST_DEVICE constexpr int most_tile_m(Family family) {
  return family == Family::kInt4 ? 112 : 128;
}
inline constexpr int kTileN = 256;
inline constexpr int kUnitM = 16;
// Widening sets the pace of short tiles of 4-bit weights, and needs the warps of two blocks to an
// SM.
inline constexpr int kShortTileM = 32;

// The elements of K under one scale of 4-bit weights, as a shift.
CK_HOST_DEVICE constexpr uint8_t group_shift(Family family) {
  return family == Family::kInt4 ? 7 : family == Family::kMxFp4 ? 5 : 4;
}

struct FusedPlan {
  Family family = Family::kFp8;
  int tile_m = 0;  // a multiple of kUnitM; shorter tiles leave room for more stages
  bool claims_places =
      false;  // which costs a trip to L2, and gains nothing if memory sets the pace

  [[nodiscard]] bool is_short() const { return family != Family::kFp8 && tile_m <= kShortTileM; }
};

// Nothing if the formats, layouts or activation are not for that kernel. That never depends on the
// tokens, and nor do a token's bits.
std::optional<FusedPlan> plan_fused(const MoeProblem& problem);

// Rows from one expert's weights to the next one's.
int64_t rows_between_experts(const MoeProduct& product);

}  // namespace torch_ck::gpu::moe
