// The hints of platform/memory.h on NVIDIA.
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

// Does nothing before sm_90.
CK_DEVICE void prefetch_l2([[maybe_unused]] const void* address, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace torch_ck::gpu
