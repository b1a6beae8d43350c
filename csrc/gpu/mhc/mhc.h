// The host interface of the mHC kernels. The workspace is uninitialized and aligned to 256 bytes.
#pragma once

#include <cstddef>

#include "core/mhc.h"
#include "gpu/platform/device.h"

namespace torch_ck::gpu {

size_t workspace_bytes(const MhcPreProblem& problem, const DeviceInfo& device);
void mhc_pre(const MhcPreProblem& problem, const DeviceInfo& device, void* workspace, void* stream);

void mhc_post(const MhcPostProblem& problem, const DeviceInfo& device, void* stream);

}  // namespace torch_ck::gpu
