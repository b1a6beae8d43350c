// The host interface of the fused wgmma kernel and the streaming one, on a prepared sm_90 device.
#pragma once

#include "gpu/moe/hopper/plan.h"
#include "gpu/moe/steps.h"

namespace torch_ck::gpu::moe {

size_t workspace_bytes(const MoeProblem& problem, const FusedPlan& plan);
void run_plan(const FusedPlan& plan, const MoeProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream);

size_t workspace_bytes(const MoeProblem& problem, const StreamPlan& plan);
void run_plan(const StreamPlan& plan, const MoeProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream);

}  // namespace torch_ck::gpu::moe
