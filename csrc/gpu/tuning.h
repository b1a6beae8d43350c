// Kernels and splits that were measured on the user's card, and take the place of the cost model's.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "gpu/tile/plan.h"

namespace torch_ck::gpu::tile {

// It serves the calls of this N and K whose M is above m / 2 and at most m.
struct Winner {
  int m;
  int n;
  int k;
  int slices;
  const char* kernel;  // as name_of() gives it
};

// Such as "gfx942/304": the family and its processors, which is all that the planner knows.
std::string card_of(const DeviceInfo& device);

// A line for each kernel of each family, with its shape. It tells one build from another.
std::string describe_kernels();

// Replaces all earlier winners. Safe while other threads plan.
void set_winners(const std::string& card, std::span<const Winner> winners);

// Changes with each set_winners(), so that cached plans can be dropped.
uint64_t winners_version();

// Throws if winners are set, and for another card.
void require_tuned_card(const DeviceInfo& device);

// A winner that fits. Calls that fix split_k or batch_invariant take none.
std::optional<TilePlan> winning_plan(const GemmProblem& problem, const DeviceInfo& device);

}  // namespace torch_ck::gpu::tile
