// The host interface of the wgmma kernels. `device` is an sm_90 GPU that is current.
#pragma once

#include "gpu/hopper/plan.h"

namespace torch_ck::gpu::hopper {

// Readies the calling thread, and on the first call for each device the kernels.
const Device& prepared_device(int device);

// Runs a plan on a prepared device. `workspace` has workspace_bytes().
void quant_gemm(const Problem& problem, const Plan& plan, void* workspace, void* stream);

// What the families supply for those.
namespace fp8 {
Device prepare_kernels(int index);
void launch(const Problem& problem, const Plan& plan, void* stream);
}  // namespace fp8

namespace mixed {
void prepare_kernels();
void launch(const Problem& problem, const Plan& plan, void* stream);
}  // namespace mixed

namespace skinny {
void prepare_kernels();
void launch(const Problem& problem, const Plan& plan, void* stream);
}  // namespace skinny

}  // namespace torch_ck::gpu::hopper
