// The primitives of gpu/platform/primitives.h on AMD. They use compiler builtins alone, so the
// build needs none of ROCm's device libraries.
#pragma once

#include <cstddef>
#include <cstdint>

// The compiler's kernel stubs need this declared. HIP's own header would define __device__, upon
// which Clang's <new> asks for the device libraries' malloc.
struct dim3 {
  uint32_t x, y, z;
};
extern "C" int hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, void* stream);

#define CK_KERNEL(threads, blocks)                                  \
  __attribute__((global, amdgpu_flat_work_group_size(1, (threads)), \
                 amdgpu_waves_per_eu(least_waves((threads), (blocks)))))
#define CK_DEVICE __attribute__((device, always_inline)) inline

namespace torch_ck::gpu {

#ifdef __GFX9__
inline constexpr int kWaveSize = 64;
#else
inline constexpr int kWaveSize = 32;
#endif

// For each SIMD. A processor is a CU on CDNA and a pair of them on RDNA: four SIMDs either way.
constexpr int least_waves(int threads, int blocks) {
  const int waves = (threads * blocks - 1) / (4 * kWaveSize) + 1;
#ifdef __gfx1250__
  // Four keep a kernel to 256 registers. Beyond those, Clang 22 can put the switch between register
  // banks one instruction early at a barrier, which gives wrong results.
  return waves < 4 ? 4 : waves;
#else
  return waves;
#endif
}

CK_DEVICE int thread_id() { return static_cast<int>(__builtin_amdgcn_workitem_id_x()); }
CK_DEVICE int block_id_x() { return static_cast<int>(__builtin_amdgcn_workgroup_id_x()); }
CK_DEVICE int block_id_y() { return static_cast<int>(__builtin_amdgcn_workgroup_id_y()); }
CK_DEVICE int block_id_z() { return static_cast<int>(__builtin_amdgcn_workgroup_id_z()); }

template <typename T>
CK_DEVICE T& shared() {
  __attribute__((shared)) T storage;
  return storage;
}

CK_DEVICE uint8_t* dynamic_shared() {
  extern __attribute__((shared, aligned(128))) uint8_t dynamic_storage[];
  return dynamic_storage;
}

CK_DEVICE void block_barrier() {
#if __clang_major__ >= 19
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
#else  // a fence cannot yet name its address space
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
#endif
}

CK_DEVICE uint32_t shuffle_bits(uint32_t bits, int lane) {
  return __builtin_amdgcn_ds_bpermute(lane * 4, static_cast<int>(bits));
}

CK_DEVICE int wave_uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// The constant address space selects scalar loads, and marks the pointers in a T as global. The asm
// keeps the compiler from loading earlier, and then holding all of T in registers.
template <typename T>
CK_DEVICE const T& read_uniform(const T* address) {
  using Constant = const __attribute__((address_space(4))) T*;
  auto constant = reinterpret_cast<Constant>(reinterpret_cast<uintptr_t>(address));
  asm volatile("" : "+s"(constant));
  return *(const T*)constant;
}

template <typename T>
CK_DEVICE const T& arguments_in_place(const T& /*first*/) {
  return read_uniform((const T*)__builtin_amdgcn_kernarg_segment_ptr());
}

CK_DEVICE void* in_global_memory(void* address) {
  using Global = __attribute__((address_space(1))) void*;
  return (void*)reinterpret_cast<Global>(reinterpret_cast<uintptr_t>(address));
}

// Kernels on one stream never overlap here.
CK_DEVICE void wait_for_prior_kernel() {}
CK_DEVICE void release_next_kernel() {}

}  // namespace torch_ck::gpu
