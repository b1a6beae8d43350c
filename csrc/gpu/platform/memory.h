// Loads, and hints about them, for main loops. Each platform supplies:
//
//   pinned(value)                keeps an address or a number in registers through a loop
//   load_streaming<n>(address)   loads n words that will not be needed again
//   prefetch_l2(address, bytes)  may come before wait_for_prior_kernel(); both are multiples of 16
//   offset_from(uniform, offset) the cheapest sum of a wave's address and a lane's offset
//   load_element(uniform, offset, bytes)
//                                an aligned element of 1, 2 or 4 bytes; on AMD without a branch
//   device_fence()               orders this thread's accesses, as the whole GPU sees them
//   device_load(address), device_exchange(address, value)
//                                atomic on 64 bits, for the whole GPU
//
// The functions declared here are one vendor's alone. Both compilers must parse every main loop.
#pragma once

#ifdef __HIP__
#include "gpu/platform/amd/memory.h"

namespace torch_ck::gpu {
__attribute__((device)) void cp_async(void* to, const uint8_t* from, bool wanted);
__attribute__((device)) void cp_async_or_zeros(void* to, const uint8_t* from, bool exists);
__attribute__((device)) void cp_async_commit_group();
template <int kPending>
__attribute__((device)) void cp_async_wait_group();
__attribute__((device)) Words<4> ldmatrix_x4(const void* chunk);
__attribute__((device)) uint32_t shared_offset(const void* pointer);
__attribute__((device)) void wave_barrier();
__attribute__((device)) void barrier_init(uint64_t& barrier, int threads);
__attribute__((device)) void barrier_invalidate(uint64_t& barrier);
__attribute__((device)) void barrier_arrive(uint64_t& barrier);
__attribute__((device)) void barrier_wait(uint64_t& barrier, uint32_t parity);
__attribute__((device)) void fence_schedule();
__attribute__((device)) void read_again(const Chunk& chunk, float (&values)[4]);
}  // namespace torch_ck::gpu
#else
#include "gpu/platform/nvidia/memory.h"

namespace torch_ck::gpu {
template <typename T>
CK_DEVICE void pin_here(T& /*value*/) {}
template <typename T, int kCount>
CK_DEVICE void pin_sums(T (& /*sums*/)[kCount]) {}
}  // namespace torch_ck::gpu
#endif
