// Hopper instructions that cuda::ptx lacks, or offers only with a stronger fence or no cache hint.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

namespace torch_ck::gpu::hopper {

namespace ptx = cuda::ptx;

inline constexpr int kWarpSize = 32;
inline constexpr int kGroupWarps = 4;  // in a warp group
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// L2 policies, as createpolicy encodes them.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }

// The block's dynamic shared memory, in the layout of `Storage`.
template <typename Storage>
__device__ Storage& shared_storage() {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  return *reinterpret_cast<Storage*>(shared_memory);
}

// What a block may have of an SM's 228 KB, of which the system takes 1 KB for each block.
__host__ __device__ constexpr int shared_bytes_for(int blocks_per_sm) {
  return (228 / blocks_per_sm - 1) * 1024;
}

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

// Unlike __byte_perm, this fills a byte with its source's sign where a selector's top bit is set.
__device__ inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// (value & mask) ^ flips. With two constants the compiler would take two instructions.
__device__ inline uint32_t lop3_and_xor(uint32_t value, uint32_t mask, uint32_t flips) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(flips));
  return result;
}

// Within one unit of the last place, and exact for 1.
__device__ inline float rcp_approx(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline uint4 ld_shared_v4(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

__device__ inline void ldmatrix_x4(uint32_t (&words)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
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

__device__ inline void tma_store(const CUtensorMap& map, int x, int y, const void* source) {
  const int32_t coordinates[] = {x, y, 0};
  ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, coordinates, source);
}

// Waits until all but the thread's last kPending groups of TMA stores have read their source.
template <int kPending>
__device__ void tma_store_wait() {
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<kPending>{});
}

// The larger size in each half, under either sign. __habs2() would take an instruction of its own.
__device__ inline uint32_t max_abs_bf16x2(uint32_t first, uint32_t second) {
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  return first;
}

__device__ inline uint32_t min_abs_bf16x2(uint32_t first, uint32_t second) {
  asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
  return first;
}

}  // namespace torch_ck::gpu::hopper
