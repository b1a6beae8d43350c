// The functions of platform/memory.h on NVIDIA.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/platform/words.h"

namespace torch_ck::gpu {

// Keeps an address in registers. The compiler would work it out anew in every round of a loop.
CK_DEVICE const uint8_t* pinned(const uint8_t* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// The same for a number, which then also stays 32 bits wide.
CK_DEVICE uint32_t pinned(uint32_t value) {
  asm("" : "+r"(value));
  return value;
}

// ld.global.cs: what it loads is the first to leave the caches.
template <int kCount>
CK_DEVICE Words<kCount> load_streaming(const uint8_t* address) {
  using Vector =
      std::conditional_t<kCount == 1, uint32_t, std::conditional_t<kCount == 2, uint2, uint4>>;
  return bit_cast<Words<kCount>>(__ldcs(reinterpret_cast<const Vector*>(address)));
}

CK_DEVICE void device_fence() { asm volatile("fence.sc.gpu;" ::: "memory"); }

CK_DEVICE uint64_t device_load(const uint64_t* address) {
  uint64_t value = 0;
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

CK_DEVICE uint64_t device_exchange(uint64_t* address, uint64_t value) {
  return atomicExch(reinterpret_cast<unsigned long long*>(address), value);
}

// Does nothing before sm_90.
CK_DEVICE void prefetch_l2([[maybe_unused]] const void* address, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

CK_DEVICE const uint8_t* offset_from(const uint8_t* uniform, uint32_t offset) {
  __builtin_assume(__isGlobal(uniform));
  return uniform + offset;
}

CK_DEVICE LoadedElement load_element(const uint8_t* uniform, uint32_t offset, int bytes) {
  const uint8_t* address = offset_from(uniform, offset);
  if (bytes == 4) return {*reinterpret_cast<const uint32_t*>(address), 0};
  if (bytes == 2) return {*reinterpret_cast<const uint16_t*>(address), 0};
  return {*address, 0};
}

CK_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// From the start of dynamic_shared().
CK_DEVICE uint32_t shared_offset(const void* pointer) {
  return shared_address(pointer) - shared_address(dynamic_shared());
}

// Starts to copy a chunk to shared memory, past the L1 cache, if `wanted`.
CK_DEVICE void cp_async(void* to, const uint8_t* from, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          shared_address(to)),
      "l"(from), "r"(static_cast<int>(wanted)));
}

// The same, but writes zeros unless `exists`.
CK_DEVICE void cp_async_or_zeros(void* to, const uint8_t* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 16 : 0));
}

CK_DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;"); }

// Until at most kPending of this thread's groups are still on their way.
template <int kPending>
CK_DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Orders the shared memory of one warp.
CK_DEVICE void wave_barrier() { __syncwarp(); }

// A barrier in shared memory, at which threads arrive without waiting. From sm_90 on.
CK_DEVICE void barrier_init(uint64_t& barrier, int threads) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(threads)
               : "memory");
}

CK_DEVICE void barrier_invalidate(uint64_t& barrier) {
  asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

CK_DEVICE void barrier_arrive(uint64_t& barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Until all threads have arrived in the round with this parity.
CK_DEVICE void barrier_wait(uint64_t& barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; wait: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra wait; }" ::
          "r"(shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

// ptxas moves no instruction across this. It signals a profiler's counter, and takes two cycles.
CK_DEVICE void fence_schedule() { asm volatile("pmevent 0;"); }

// From shared memory into four consecutive registers, even if the same has just been read.
CK_DEVICE void read_again(const Chunk& chunk, float (&values)[4]) {
  asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(values[0]), "=f"(values[1]), "=f"(values[2]), "=f"(values[3])
               : "r"(shared_address(&chunk)));
}

// Word i of lane l is word l % 4 of the chunk that lane 8 i + l / 4 names.
CK_DEVICE Words<4> ldmatrix_x4(const void* chunk) {
  Words<4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(chunk)));
  return words;
}

}  // namespace torch_ck::gpu
