// Chooses the tile engine's kernel and split for a problem. No GPU is needed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "core/problem.h"
#include "gpu/platform/device.h"
#include "gpu/tile/kernels.h"

namespace torch_ck::gpu::tile {

inline constexpr size_t kWorkspaceLimit = 64'000'000;

// A wave reads a tile's flags at once.
inline constexpr int kMostSlicesInLaunch = 32;

// Panels start on a multiple of this many columns, which every tile and permuteN run divides.
inline constexpr int kPanelColumnUnit = 256;

// The output is computed one panel after another, so that neither the partial sums nor the grid
// grow without bound. Nearly always one panel is all of it. Panels never change a result's bits.
struct TilePlan {
  TileKernel kernel;
  int slices = 1;
  int panel_tokens = 0;
  int panel_columns = 0;
  int flags = 0;  // one for each tile and slice, if a dense launch adds up its own slices

  // Partial sums are [slices, panel_tokens, partial_stride()] in fp32.
  [[nodiscard]] int64_t partial_stride() const { return round_up<int64_t>(panel_columns, 8); }

  [[nodiscard]] size_t partial_bytes() const {
    return slices == 1 ? 0 : sizeof(float) * slices * panel_tokens * partial_stride();
  }

  // The flags follow the partial sums. Within kWorkspaceLimit, unless the caller asks for more than
  // 62,500 slices.
  [[nodiscard]] size_t workspace_bytes() const {
    return partial_bytes() + sizeof(uint64_t) * round_up(flags, 4);
  }
};

// What a slice sets its flag to when it has stored its sums. The workspace is not cleared, so each
// launch draws a value of its own: whatever a flag held, that is taken for it once in 2^63 times. A
// graph replays with the same value, which is safe because a launch leaves all of its flags zero.
uint64_t draw_done_flag();

std::vector<TileKernel> compiled_kernels(Architecture architecture);

// Such as "fp8/128x256".
std::string name_of(TileKernel kernel);

// Whether a kernel that `architecture` has gives this problem's answer.
bool can_run(TileKernel kernel, const GemmProblem& problem, Architecture architecture);

// The kernels that are worth ranking; never none. With batch_invariant they do not depend on M, nor
// on where the activations lie.
std::vector<TileKernel> kernels_for(const GemmProblem& problem, Architecture architecture);

// The cheapest plan that honours the problem's split_k and batch_invariant.
TilePlan plan_tiles(const GemmProblem& problem, const DeviceInfo& device);

// The same for one kernel, which can_run() the problem.
TilePlan plan_tiles(const GemmProblem& problem, const DeviceInfo& device, TileKernel kernel);

}  // namespace torch_ck::gpu::tile
