// The order in which the pipelined loops walk a slice of K.
#pragma once

#include "gpu/tile/work.h"

namespace torch_ck::gpu::tile {

// The slice's last stage, which alone may be short, goes first. The prologue loads it with care for
// the end of K, and the main loop then needs none.
template <int kTileK>
class StageOrder {
 public:
  CK_DEVICE explicit StageOrder(const Work& work)
      : count_((work.k_end - work.k_begin + kTileK - 1) / kTileK),
        k_begin_(work.k_begin),
        k_last_(count_ > 1 ? first_k() - kTileK : 0) {}

  [[nodiscard]] CK_DEVICE uint32_t count() const { return count_; }
  [[nodiscard]] CK_DEVICE uint32_t first_k() const { return k_begin_ + (count_ - 1) * kTileK; }

  // For stages from 1 on. One past the end gets a whole stage that is safe to load, as the planner
  // has seen to it that K has one.
  [[nodiscard]] CK_DEVICE uint32_t k_of(uint32_t stage) const {
    return lesser(k_begin_ + (stage - 1) * kTileK, k_last_);
  }

 private:
  uint32_t count_;
  uint32_t k_begin_;
  uint32_t k_last_;
};

}  // namespace torch_ck::gpu::tile
