// Runs problems on one stream of the current device. Throws std::runtime_error if the runtime
// fails.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "core/mhc.h"
#include "core/quantize.h"
#include "gpu/dispatch.h"

namespace torch_ck::gpu {

// Uninitialized device memory, aligned to 256 bytes. It may be dropped once its kernels are queued.
using Scratch = std::shared_ptr<void>;

struct Queue {
  int device;
  void* stream;  // the runtime's handle
  Scratch (*allocate)(size_t bytes, int device);

  [[nodiscard]] Gpu gpu() const;
  [[nodiscard]] Scratch scratch(size_t bytes) const {
    return bytes == 0 ? nullptr : allocate(bytes, device);
  }

  void run(const GemmProblem& problem) const;
  void run(const GroupedProblem& problem) const;
  void run(std::span<const GemmProblem> problems) const;
  void run(const MoeProblem& problem) const;
  void run(const QuantizeProblem& problem) const;
  void run(const MhcPreProblem& problem) const;
  void run(const MhcPostProblem& problem) const;
};

}  // namespace torch_ck::gpu
