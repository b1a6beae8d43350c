// Counting, in shared memory and in a word.
#pragma once

#include "gpu/platform/primitives.h"

namespace torch_ck::gpu {

// Returns the count before. It orders no other access.
CK_DEVICE int increment_shared(int* count) {
#ifdef __CUDACC__
  return atomicAdd(count, 1);
#else
  return __atomic_fetch_add(count, 1, __ATOMIC_RELAXED);
#endif
}

CK_DEVICE int count_bits(uint32_t word) {
#ifdef __CUDACC__
  return __popc(word);
#else
  return __builtin_popcount(word);
#endif
}

}  // namespace torch_ck::gpu
