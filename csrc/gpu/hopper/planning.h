// What the planners of the wgmma kernels share: limits, tile counts, and the grids to choose from.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include "core/grouped.h"

namespace torch_ck::gpu::hopper {

inline constexpr int kMaxClusterSize = 8;

// Leaves room to round a coordinate up to a whole tile in 32 bits.
inline constexpr int kLargestExtent = std::numeric_limits<int>::max() - 1024;

struct Device {
  // How many clusters of each size fit at one block to an SM. Entry 1 is the number of SMs.
  std::array<int, kMaxClusterSize + 1> clusters{};
};

// A dense problem is a grouped one with no experts.
struct Problem : GroupedProblem {
  // NOLINTBEGIN(google-explicit-constructor)
  Problem(const GemmProblem& dense) : GroupedProblem{.first = dense} {}
  Problem(const GroupedProblem& grouped) : GroupedProblem(grouped) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] bool grouped() const { return experts > 0; }

  // TMA reads the experts' weights as one tall matrix, in which they lie this many rows apart.
  [[nodiscard]] int64_t rows_between_experts() const;
};

bool tma_can_read(const Operand& operand, int k);

// Whether TMA can read both operands, and 32 bits can index everything else.
bool is_addressable(const Problem& problem);

// With experts the host cannot see the routing, and takes it to be random.
struct Tiling {
  double matrices;  // of weights that are read
  int64_t m_tiles;
  int64_t tiles;
  int64_t most_tiles;  // under the worst routing
};

Tiling tiling_of(const Problem& problem, int tile_m, int tile_n);

struct Grid {
  int slices = 1;  // of K; the blocks of a cluster take one each
  int blocks = 0;
  int prefetch_steps = 0;  // of B, which a block pulls into L2 before it may read
};

// The grids worth trying for a kernel that walks K in `steps` steps of `step_bytes` of B each.
// A result's bits depend on the split, but on neither the tile nor the grid. So batch_invariant
// only fixes the split: at the caller's, or else at `invariant_slices`.
std::vector<Grid> grids_for(const Problem& problem, const Device& device, const Tiling& tiling,
                            int blocks_per_sm, int steps, int step_bytes, int invariant_slices = 1);

}  // namespace torch_ck::gpu::hopper
