// Plans for the skinny kernel: a few rows of A against quantized B. Pure functions of the
// problem and the device.
#pragma once

#include <array>
#include <optional>

#include "gpu/hopper/planning.h"

namespace torch_ck::gpu::hopper::skinny {

inline constexpr int kMostRows = 16;  // of A
inline constexpr int kStepK = 64;
inline constexpr int kWarps = 16;
inline constexpr int kTeamStrips = 3;  // at most; a strip is 16 rows of B
inline constexpr int kBlockStrips = kWarps / 2 * kTeamStrips;

inline constexpr Format kNarrow = Format::kE4M3;  // stands for all formats of 8 or 4 bits

struct Kernel {
  Format a;
  int b_bits;
  int m;      // of the tile
  int group;  // the fewest elements of K that a scale may cover

  bool operator==(const Kernel&) const = default;
};

inline constexpr auto kKernels = [] {
  std::array<Kernel, 24> kernels{};
  Kernel* next = kernels.data();
  for (const Format a : {Format::kBFloat16, Format::kFloat16, kNarrow}) {
    for (const int b_bits : {4, 8}) {
      for (const int m : {8, 16}) {
        for (const int group : {16, 32}) *next++ = {a, b_bits, m, group};
      }
    }
  }
  return kernels;
}();

inline int strips_of(const Operand& operand) {
  return static_cast<int>(ceil_div<int64_t>(operand.stored_rows, kTileRows));
}

struct Plan {
  int kernel = 0;  // index into kKernels
  int strips = 0;  // of a block, at most
  int teams = 0;
  int turns = 0;  // the steps that one warp takes, in all waves of blocks
  Grid grid;
  double microseconds = 0;  // predicted, for 8-bit B
};

// None if the kernel cannot run the problem, or would leave much of the GPU idle.
std::optional<Plan> plan_for(const GemmProblem& problem, const Device& device);

}  // namespace torch_ck::gpu::hopper::skinny
