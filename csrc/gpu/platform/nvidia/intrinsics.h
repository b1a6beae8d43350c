// The primitives of gpu/platform/primitives.h on NVIDIA.
#pragma once

#include <cstdint>

#define CK_KERNEL(threads, blocks) __global__ __launch_bounds__((threads), (blocks))
#define CK_DEVICE __device__ __forceinline__

namespace torch_ck::gpu {

inline constexpr int kWaveSize = 32;

// Unless told, nvcc allows for a negative number in every division.
CK_DEVICE int thread_id() {
  const auto thread = static_cast<int>(threadIdx.x);
  __builtin_assume(thread >= 0);
  return thread;
}

CK_DEVICE int block_id_x() { return static_cast<int>(blockIdx.x); }
CK_DEVICE int block_id_y() { return static_cast<int>(blockIdx.y); }
CK_DEVICE int block_id_z() { return static_cast<int>(blockIdx.z); }

template <typename T>
CK_DEVICE T& shared() {
  __shared__ T storage;
  return storage;
}

CK_DEVICE uint8_t* dynamic_shared() {
  extern __shared__ __align__(128) uint8_t dynamic_storage[];
  return dynamic_storage;
}

CK_DEVICE void block_barrier() { __syncthreads(); }

CK_DEVICE uint32_t shuffle_bits(uint32_t bits, int lane) { return __shfl_sync(~0U, bits, lane); }

CK_DEVICE int wave_uniform(int value) { return value; }

template <typename T>
CK_DEVICE const T& arguments_in_place(const T& first) {
  return first;  // NOLINT(bugprone-return-const-ref-from-parameter): it is a kernel's parameter
}

template <typename T>
CK_DEVICE const T& read_uniform(const T* address) {
  return *address;
}

CK_DEVICE void* in_global_memory(void* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

CK_DEVICE void wait_for_prior_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

CK_DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace torch_ck::gpu
