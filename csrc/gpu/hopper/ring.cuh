// Walking a ring of stages in shared memory.
#pragma once

#include <cstdint>

namespace torch_ck::gpu::hopper {

// A position in the ring.
template <int kStages>
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;

  [[nodiscard]] __device__ Cursor next() const {
    Cursor following = *this;
    following.advance();
    return following;
  }

  [[nodiscard]] __device__ Cursor after(uint32_t steps) const {
    const uint32_t total = stage + steps;
    return {static_cast<int>(total % kStages), phase ^ (total / kStages % 2)};
  }

  __device__ void advance(int stages = kStages) {
    if (++stage == stages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

}  // namespace torch_ck::gpu::hopper
