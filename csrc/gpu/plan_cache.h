// Remembers the latest dense plans. A search costs the host about as much as a launch, and a model
// repeats a few problems in every layer.
#pragma once

#include <array>
#include <cstdint>

#include "gpu/dispatch.h"
#include "gpu/tuning.h"

namespace torch_ck::gpu {

class PlanCache {
 public:
  // `device` tells the GPUs of one process apart.
  const DensePlan& plan(const GemmProblem& problem, int device, const Gpu& gpu) {
    if (const uint64_t winners = tile::winners_version(); winners != winners_) {
      winners_ = winners;
      entries_ = {};
    }
    GemmProblem key = problem;
    keep_alignment(key.a.data, key.b.data, key.a_scale.data, key.b_scale.data, key.b_zero.data,
                   key.bias.data, key.outer_scale.data, key.out.data);
    for (const Entry& entry : entries_) {
      if (entry.key == key && entry.device == device) return entry.plan;
    }
    tile::require_tuned_card(gpu.info);
    Entry& oldest = entries_[next_++ % entries_.size()];
    oldest = {key, device, gpu::plan(problem, gpu)};
    return oldest.plan;
  }

 private:
  struct Entry {
    GemmProblem key;
    int device = -1;
    DensePlan plan;
  };

  // Of an address, planners read only whether it is null and how it is aligned.
  template <typename... Pointer>
  static void keep_alignment(Pointer&... pointers) {
    constexpr uintptr_t kWidest = 256;
    const auto reduced = [](const void* pointer) {
      return pointer != nullptr ? reinterpret_cast<uintptr_t>(pointer) % kWidest + kWidest : 0;
    };
    // NOLINTNEXTLINE(performance-no-int-to-ptr): compared, never followed
    ((pointers = reinterpret_cast<Pointer>(reduced(pointers))), ...);
  }

  std::array<Entry, 16> entries_;
  size_t next_ = 0;
  uint64_t winners_ = 0;
};

}  // namespace torch_ck::gpu
