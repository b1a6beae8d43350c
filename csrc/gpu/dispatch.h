// The one place that asks the planners in turn. Pure functions, so no GPU is needed.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "core/kernel_choice.h"
#include "gpu/hopper/plan.h"
#include "gpu/moe/hopper/plan.h"
#include "gpu/moe/plan.h"
#include "gpu/moe/sorted.h"
#include "gpu/tile/grouped_plan.h"

namespace torch_ck::gpu {

struct Gpu {
  DeviceInfo info;
  std::optional<hopper::Device> wgmma;  // where those kernels may run
};

// A common card of a target such as "gfx942" or "sm_90".
std::optional<Gpu> typical_gpu(std::string_view target);
std::string known_targets();

using DensePlan = std::variant<hopper::Plan, tile::TilePlan>;
using ExpertsPlan = std::variant<hopper::Plan, tile::GroupedPlan>;

// What the wgmma planners decline goes to the tile engine, which runs every problem.
DensePlan plan(const GemmProblem& problem, const Gpu& gpu);
ExpertsPlan plan(const GroupedProblem& problem, const Gpu& gpu);

// For one problem of a list: a plan, if it should not join the others in the tile engine's launch.
std::optional<hopper::Plan> plan_apart(const GemmProblem& problem, const Gpu& gpu);
using MixturePlan = std::variant<moe::DecodePlan, moe::StreamPlan, moe::FusedPlan, moe::SortedPlan>;
MixturePlan plan(const MoeProblem& problem, const Gpu& gpu);

KernelChoice explain(const GemmProblem& problem, const Gpu& gpu);
KernelChoice explain(const GroupedProblem& problem, const Gpu& gpu);

}  // namespace torch_ck::gpu
