// Turns the HIP runtime's failures into exceptions.
#pragma once

#include <hip/hip_runtime_api.h>

#include <stdexcept>
#include <string>

namespace torch_ck::gpu {

inline void check(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  throw std::runtime_error(std::string("torch_ck: HIP could not ") + action + ": " +
                           hipGetErrorString(status));
}

}  // namespace torch_ck::gpu
