// The host interface of the mHC kernels, on the terms of tile.h.
#pragma once

#include <cstddef>

#include "core/device.h"
#include "core/mhc.h"

namespace torch_ck::tile {

size_t workspace_bytes(const MhcPreProblem& problem, const DeviceInfo& device);
void mhc_pre(const MhcPreProblem& problem, const DeviceInfo& device, void* workspace, void* stream);

void mhc_post(const MhcPostProblem& problem, const DeviceInfo& device, void* stream);

}  // namespace torch_ck::tile
