// The host interface of the wgmma kernels for weight-only quantization and INT8.
#pragma once

#include "core/problem.h"
#include "gpu/hopper/mixed/plan.h"

namespace torch_ck::gpu::hopper::mixed {

// Runs one of the planner's plans, on a device that prepared_device() has readied.
void quant_gemm(const GemmProblem& problem, const Plan& plan, int device, void* stream);

}  // namespace torch_ck::gpu::hopper::mixed
