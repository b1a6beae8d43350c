// Runs a given plan. The self-test reaches every kernel through this.
#pragma once

#include "core/tile_plan.h"

namespace torch_ck::tile {

// `workspace` has plan.workspace_bytes().
void run_plan(const TilePlan& plan, const GemmProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream);

}  // namespace torch_ck::tile
