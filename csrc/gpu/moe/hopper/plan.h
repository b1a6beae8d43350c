// Plans a mixture on the fused or the streaming kernel. Pure functions that never see the routing.
#pragma once

#include <optional>

#include "core/moe.h"
#include "gpu/platform/device.h"

namespace torch_ck::gpu::moe {

enum class Family : uint8_t {
  kFp8,       // e4m3 x e4m3, or INT8 x INT8 on the same loops; inputs by 128 or by row
  kInt4,      // x bfloat16 or float16, under 16-bit scales for 128
  kMxFp4,     // x bfloat16, under E8M0 scales for 32
  kNvFp4,     // x bfloat16, under e4m3 scales for 16
  kFineInt4,  // as kInt4, under scales for 32 or 64
  kW8,        // e4m3 or INT8 x bfloat16 or float16, under float32 scales for 128 or none along K
};

// A tile is 256 weight rows by up to this many tokens. Some need registers for a second set of
// sums.
CK_HOST_DEVICE constexpr int most_tile_m(Family family) {
  if (family == Family::kW8) return 96;
  return family == Family::kInt4 || family == Family::kFineInt4 ? 112 : 128;
}
inline constexpr int kTileN = 256;
inline constexpr int kUnitM = 16;
// Longer FP8 tiles are *wide*, and take one scale for so many weight rows.
inline constexpr int kMostTransposedFp8M = 64;
inline constexpr int kWideScaleRows = 64;
// Widening sets the pace of short tiles of 4-bit weights, and needs the warps of two blocks to an
// SM.
inline constexpr int kShortTileM = 32;

CK_HOST_DEVICE constexpr bool has_nibbles(Family family) {
  return family != Family::kFp8 && family != Family::kW8;
}

// The elements of K under one scale of kInt4, kMxFp4 or kNvFp4, as a shift.
CK_HOST_DEVICE constexpr uint8_t group_shift(Family family) {
  return family == Family::kInt4 ? 7 : family == Family::kMxFp4 ? 5 : 4;
}

struct FusedPlan {
  Family family = Family::kFp8;
  int tile_m = 0;          // a multiple of kUnitM; shorter tiles leave room for more stages
  int warming_blocks = 0;  // that bring weights into L2 while the pairs are sorted
  // Kernels of their own quantize both inputs, unless those are e4m3 under dynamic scales for 128.
  bool quantizes_apart = false;

  [[nodiscard]] bool is_short() const { return has_nibbles(family) && tile_m <= kShortTileM; }
};

// Nothing if the formats, layouts or activation are not for that kernel. That never depends on the
// tokens, and nor do a token's bits.
std::optional<FusedPlan> plan_fused(const MoeProblem& problem);

inline constexpr int kStreamWarps = 16;
inline constexpr int kStreamDepth = 4;  // of a warp's ring, in steps
inline constexpr int kMostStrips = 2 * kStreamWarps;
inline constexpr int kStepRowBytes = 64;
inline constexpr int kStepBytes = kTileRows * kStepRowBytes;

// How stream.cu runs one product, and where its parts lie in shared memory.
struct StreamShape {
  int tiles = 0;   // a block's results, in sixteens
  int strips = 0;  // a tile has two in the first product, and one for each choice in the second
  int chunks = 0;  // of a weight row
  int steps = 0;   // of a strip
  int share = 0;   // a warp's steps
  int inputs = 0;  // rows that a block reads
  int input_steps = 0;  // a whole number of scale groups
  int scale_bytes = 0;  // of a weight row
  int scale_pitch = 0;
  int inputs_at = 0;
  int input_scales_at = 0;
  int scales_at = 0;
  int shared_bytes = 0;
};

struct StreamPlan {
  Family family = Family::kFp8;
  StreamShape first;
  StreamShape second;
};

// For a problem that both the fused and the decode kernel could run.
std::optional<StreamPlan> plan_stream(const MoeProblem& problem, Family family,
                                      const DeviceInfo& device);

// Rows from one expert's weights to the next one's.
int64_t rows_between_experts(const MoeProduct& product);

}  // namespace torch_ck::gpu::moe
