// The library's kernels, loaded for one device at a time.
#pragma once

#include <hip/hip_runtime_api.h>

namespace torch_ck::gpu {

// The code of a kernel, named by its host address, on the current device.
hipFunction_t loaded_kernel(const void* kernel);

}  // namespace torch_ck::gpu
