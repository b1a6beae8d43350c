// The wgmma kernels' host interface.
#pragma once

#include "core/problem.h"

namespace torch_ck::hopper {

// Runs on `device`, an sm_90 GPU that is current. Returns false, having done nothing, for a
// problem that belongs to the tile engine.
bool try_quant_gemm(const GemmProblem& problem, int device, void* stream);

}  // namespace torch_ck::hopper
