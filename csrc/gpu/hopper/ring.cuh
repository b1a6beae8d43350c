// Walking a ring of stages in shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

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

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// How many later products may still be under way when one is finished.
template <int kCount>
using Pending = std::integral_constant<int, kCount>;

// Runs `steps` K blocks with two products, so that each is started before the last is finished.
// `meanwhile` runs while the first is under way.
template <typename Product, typename Position, typename Start, typename Finish, typename Meanwhile>
__device__ void overlap_steps(int steps, Position& at, Start start, Finish finish,
                              Meanwhile meanwhile) {
  Product even;
  Product odd;
  const auto hand_over = [&](Product& older, Product& newer) {
    const Position older_at = at;
    at.advance();
    start(newer, at);
    finish(older, older_at, Pending<1>{});
  };
  start(even, at);
  meanwhile();
#pragma unroll 1
  for (; steps > 2; steps -= 2) {
    hand_over(even, odd);
    hand_over(odd, even);
  }
  if (steps == 2) {
    hand_over(even, odd);
    finish(odd, at, Pending<0>{});
  } else {
    finish(even, at, Pending<0>{});
  }
  at.advance();
}

}  // namespace torch_ck::gpu::hopper
