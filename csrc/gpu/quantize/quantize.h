// The host interface of `quantize`. The workspace is uninitialized and aligned to 256 bytes.
#pragma once

#include <cstddef>

#include "core/quantize.h"
#include "gpu/platform/device.h"

namespace torch_ck::gpu {

size_t workspace_bytes(const QuantizeProblem& problem, const DeviceInfo& device);
void quantize(const QuantizeProblem& problem, const DeviceInfo& device, void* workspace,
              void* stream);

}  // namespace torch_ck::gpu
