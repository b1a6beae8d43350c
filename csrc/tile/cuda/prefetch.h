// Asks the L2 cache for memory. Only a hint, so it may come before wait_for_prior_kernel().
#pragma once

#include <cstdint>

#include "tile/primitives.h"

namespace torch_ck::tile {

// `address` and `bytes` are multiples of 16. Does nothing before sm_90.
CK_DEVICE void prefetch_l2([[maybe_unused]] const void* address, [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace torch_ck::tile
