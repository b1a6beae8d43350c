// Fragments a given plan. The self-test reaches every kernel through this.
#pragma once

#include <span>

#include "gpu/tile/grouped_plan.h"
#include "gpu/tile/plan.h"

namespace torch_ck::gpu::tile {

// `workspace` has plan.workspace_bytes().
void run_plan(const TilePlan& plan, const GemmProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream);

// `workspace` has plan.tiles.workspace_bytes().
void run_plan(const GroupedPlan& plan, const GroupedProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream);

// A mixture's first product, with one slice.
void run_plan(const GroupedPlan& plan, const GroupedProblem& problem, const NextInput& next,
              const DeviceInfo& device, void* stream);

size_t workspace_bytes(const ListPlan& plan);
void run_plan(const ListPlan& plan, std::span<const GemmProblem> problems, const DeviceInfo& device,
              void* workspace, void* stream);

}  // namespace torch_ck::gpu::tile
