// Turns the CUDA runtime's failures into exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace torch_ck::gpu {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("torch_ck: CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

}  // namespace torch_ck::gpu
