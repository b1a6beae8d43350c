// Plans the tile engine's grouped GEMMs and lists. Pure functions that never see the offsets.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/moe.h"
#include "gpu/tile/plan.h"

namespace torch_ck::gpu::tile {

struct GroupedPlan {
  TilePlan tiles;  // its panels cut across the experts
  int blocks = 0;  // which share out each panel's tiles
};

// As if the tokens were spread evenly. With batch_invariant, the kernel and split of a dense GEMM.
GroupedPlan plan_groups(const GroupedProblem& problem, const DeviceInfo& device);

// The same for one kernel, which can_run() every expert.
GroupedPlan plan_groups(const GroupedProblem& problem, const DeviceInfo& device, TileKernel kernel);

// The one format to which a kernel's epilogue can quantize a NextInput, if it has 8 bits or fewer:
// each format costs every kernel code.
CK_HOST_DEVICE constexpr Format epilogue_format(Math math, int activation_bits,
                                                Architecture architecture) {
  return format_of(activation_bits == bits_of(math) ? math : Math::kFp8, architecture);
}

// Whether the epilogue can apply the activation to this product's sums, and then also quantize.
bool can_activate(const GemmProblem& first, const Activation& activation);
bool can_quantize(TileKernel kernel, Architecture architecture, const Activation& activation,
                  const InputFormat& input);

// Problems that run side by side. They have one kernel and the same formats, and their partial sums
// lie one after another. Each is a single panel, unless it is alone.
struct ListLaunch {
  struct Member {
    size_t index;  // in the list
    TilePlan plan;
  };

  std::vector<Member> members;  // those with the longest slices first
  int most_blocks = 1 << 20;

  [[nodiscard]] size_t partial_bytes() const;
};

// One launch, unless the problems need different kernels or too many partial sums.
using ListPlan = std::vector<ListLaunch>;

ListPlan plan_list(std::span<const GemmProblem> problems, const DeviceInfo& device);

// The same for one kernel, which can_run() every problem.
ListPlan plan_list(std::span<const GemmProblem> problems, const DeviceInfo& device,
                   TileKernel kernel);

}  // namespace torch_ck::gpu::tile
