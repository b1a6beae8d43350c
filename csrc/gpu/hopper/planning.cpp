#include "gpu/hopper/planning.h"

#include <algorithm>
#include <cmath>

namespace torch_ck::gpu::hopper {
namespace {

// Enough of B to keep memory busy from one kernel's last load to the next one's first. More would
// only hold up that first load, which queues behind the prefetch.
constexpr int64_t kPrefetchBytes = 4 << 20;

int64_t outer_stride(const Operand& operand) {
  return operand.preshuffled ? operand.tile_stride : operand.row_stride;
}

}  // namespace

int64_t Problem::rows_between_experts() const {
  return strides.b / outer_stride(first.b) * (first.b.preshuffled ? kTileRows : 1);
}

bool tma_can_read(const Operand& operand, int k) {
  constexpr int64_t kLargestStride = int64_t{1} << 40;
  const int64_t bytes = int64_t{k} * bits_of(operand.format) / 8;
  if (!operand.chunks_are_aligned()) return false;
  // TMA zero-fills past the end of a row, but would read a tile's padding, which may hold NaN.
  if (operand.preshuffled && is_fp8(operand.format) && bytes % kChunkBytes != 0) return false;
  return outer_stride(operand) >= bytes && outer_stride(operand) < kLargestStride;
}

bool is_addressable(const Problem& problem) {
  const GemmProblem& p = problem.first;
  if (p.k == 0 || std::max({p.m, p.n, p.k}) > kLargestExtent || !tma_can_read(p.a, p.k) ||
      !tma_can_read(p.b, p.k) || problem.strides.b % outer_stride(p.b) != 0) {
    return false;
  }
  const int64_t last = std::max(problem.experts - 1, 0);
  const auto last_index = [&](const BlockValues& values, int64_t expert_stride) {
    return last * expert_stride + values.index(p.n - 1, p.k - 1);
  };
  return std::max({last * problem.rows_between_experts() + p.b.stored_rows,
                   p.a_scale.index(p.m - 1, p.k - 1),
                   last_index(p.b_scale, problem.strides.b_scale),
                   last_index(p.b_zero, problem.strides.b_zero),
                   last_index(p.outer_scale, problem.strides.outer_scale),
                   last_index(p.bias, problem.strides.bias)}) <= kLargestExtent;
}

Tiling tiling_of(const Problem& problem, int tile_m, int tile_n) {
  const int m = problem.first.m;
  const int experts = problem.experts;
  const int64_t n_tiles = ceil_div<int64_t>(problem.first.b.stored_rows, tile_n);
  const int most_matrices = std::clamp(experts, 1, m);
  const int64_t most_m_tiles = most_matrices + (m - most_matrices) / tile_m;
  double matrices = 1;
  int64_t m_tiles = most_m_tiles;
  if (experts > 1) {
    matrices = std::max(1.0, -experts * std::expm1(-static_cast<double>(m) / experts));
    // An expert's last tile is half empty on average.
    const double likely = std::max(matrices, matrices / 2 + static_cast<double>(m) / tile_m);
    m_tiles = std::min<int64_t>(std::llround(likely), most_m_tiles);
  }
  return {.matrices = matrices,
          .m_tiles = m_tiles,
          .tiles = m_tiles * n_tiles,
          .most_tiles = most_m_tiles * n_tiles};
}

std::vector<Grid> grids_for(const Problem& problem, const Device& device, const Tiling& tiling,
                            int blocks_per_sm, int steps, int step_bytes, int invariant_slices) {
  std::vector<Grid> grids;
  if (tiling.most_tiles > kLargestExtent / kMaxClusterSize) return grids;
  const GemmProblem& p = problem.first;
  const auto offer = [&](int slices, int64_t blocks) {
    const int64_t bytes = ceil_div(blocks, tiling.m_tiles) * step_bytes;
    grids.push_back({slices, static_cast<int>(blocks),
                     p.m <= 128 ? static_cast<int>(ceil_div(kPrefetchBytes, bytes)) : 1});
  };
  const int split = p.batch_invariant && p.split_k == 0 ? invariant_slices : p.split_k;
  const int64_t sms = device.clusters[1];
  if (split <= 1) {
    offer(1, std::min(tiling.most_tiles, sms));
    if (blocks_per_sm == 2 && tiling.most_tiles > sms) {
      offer(1, std::min(tiling.most_tiles, 2 * sms));
    }
  }
  // A split grid is not persistent: it has a cluster for each tile.
  for (int slices = 2; slices <= std::min(steps, kMaxClusterSize); ++slices) {
    const int64_t resident = int64_t{device.clusters[slices]} * blocks_per_sm;
    if (split == 0 ? tiling.tiles <= resident : split == slices && resident > 0) {
      offer(slices, tiling.most_tiles * slices);
    }
  }
  return grids;
}

}  // namespace torch_ck::gpu::hopper
