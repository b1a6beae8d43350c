// Hints about global memory. None changes a result.
#pragma once

#include <cstdint>

#include "tile/primitives.h"

namespace torch_ck::tile {

// Keeps an address in registers. The compiler would work it out anew in every round of a loop.
CK_DEVICE const uint8_t* pinned(const uint8_t* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

// Safe before wait_for_prior_kernel(). `address` and `bytes` are multiples of 16. Does nothing
// before sm_90.
CK_DEVICE void prefetch_l2([[maybe_unused]] const void* address, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace torch_ck::tile
