// The wgmma kernels' host interface. `device` is an sm_90 GPU that is current.
#pragma once

#include "core/problem.h"
#include "gpu/hopper/fp8/plan.h"

namespace torch_ck::gpu::hopper {

// Readies the calling thread, and on the first call for each device the kernels.
const Device& prepared_device(int device);

// Runs one of the planner's plans, on a prepared device.
void quant_gemm(const GemmProblem& problem, const Plan& plan, void* stream);
void quant_gemm(const GroupedProblem& problem, const Plan& plan, void* stream);

}  // namespace torch_ck::gpu::hopper
