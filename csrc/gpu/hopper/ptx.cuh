// Hopper instructions that cuda::ptx lacks, or offers only with a stronger fence or no cache hint.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

namespace torch_ck::gpu::hopper {

namespace ptx = cuda::ptx;

inline constexpr int kWarpSize = 32;
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// L2 policies, as createpolicy encodes them.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// The shuffle tells the compiler that the value is the same in all lanes, and stops it from
// computing the value anew in every turn of a loop.
template <typename T>
__device__ T uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

// The same, for a value that differs between lanes.
template <typename T>
__device__ T pinned(T value) {
  return __shfl_sync(kAllLanes, value, lane_index());
}

// The value must be computed by this point of the program.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }

__device__ inline int warp_index() { return uniform(static_cast<int>(threadIdx.x / kWarpSize)); }

// True in the same single lane every time.
__device__ inline bool elect_sync() {
  int elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ inline void bar_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void bar_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The address of `local` in another block of the cluster.
__device__ inline uint32_t mapa(const void* local, int rank) {
  uint32_t remote = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(remote)
      : "r"(shared_address(local)), "r"(rank));
  return remote;
}

__device__ inline void mbarrier_wait(uint64_t* barrier, uint32_t parity) {
  while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {
  }
}

__device__ inline void mbarrier_arrive_expect_tx(uint64_t* barrier, uint32_t bytes) {
  ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, barrier,
                                 bytes);
}

// Publishes no writes, and so needs none of the cluster-wide fence that cuda::ptx would add.
__device__ inline void mbarrier_arrive_cluster(uint32_t remote_barrier, uint32_t if_nonzero) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
          "r"(remote_barrier),
      "r"(if_nonzero)
      : "memory");
}

__device__ inline void st_async(uint32_t remote, float4 values, uint32_t remote_barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(remote),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(remote_barrier)
      : "memory");
}

__device__ inline void stmatrix_x4(uint32_t row_address, const uint32_t (&pairs)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

__device__ inline void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ inline void prefetch_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline void prefetch_tensormap(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline void cp_async_bulk_prefetch_tensor(const CUtensorMap& map, int3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z));
}

__device__ inline void cp_async_bulk_tensor(void* target, const CUtensorMap& map, int3 at,
                                            uint64_t* barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

}  // namespace torch_ck::gpu::hopper
