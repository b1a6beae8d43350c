// How the GPU's mHC kernels share out their work. Pure functions, so no GPU is needed.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/mhc.h"
#include "gpu/platform/device.h"

namespace torch_ck::gpu::mhc {

// A block of the projection multiplies its tokens by a band of phi's rows, a stage of one stream's
// columns at a time. It has a processor to itself.
inline constexpr int kBandRows = logit_count(4);
inline constexpr int kStageColumns = 128;
inline constexpr int kThreadsPerToken = 2;
inline constexpr int kFewestBlockTokens = 128;

// As many as the registers allow. float16 takes more of them, as it is split in two.
CK_HOST_DEVICE constexpr int most_block_tokens(Architecture architecture, Format format) {
  if (architecture > Architecture::kSm90) return 256;
  return format == Format::kFloat16 ? kFewestBlockTokens : 192;
}

// A line of partial sums starts with this many parts of the sum of squares. Products follow.
inline constexpr int kSquareParts = 4;

struct ProjectionPlan {
  int block_tokens = 0;
  int stream_stages = 0;
  int slices = 0;  // slice i takes stages i, i + slices, and so on
  int bands = 0;

  // Partial sums are [tokens, slices, line()] in fp32.
  [[nodiscard]] CK_HOST_DEVICE int line() const { return kSquareParts + bands * kBandRows; }

  [[nodiscard]] size_t workspace_bytes(int tokens) const {
    return sizeof(float) * tokens * slices * line();
  }
};

ProjectionPlan plan_projection(const Residual& residual, const DeviceInfo& device);

// Gives each of some items a run of blocks along x, and folds onto y what x cannot hold.
struct Fold {
  int item_blocks = 1;
  int row_items = 1;
  int rows = 1;
};

inline constexpr int kMostRowBlocks = 1 << 22;

// `item_blocks` is at most kMostRowBlocks. The last row may run past the last item.
Fold fold_grid(int items, int item_blocks);

}  // namespace torch_ck::gpu::mhc
