#include "core/hopper_plan.h"

#include <algorithm>
#include <limits>

#include "core/split_k.h"

namespace torch_ck::hopper {
namespace {

// Leaves room to round a coordinate up to a whole tile in 32 bits.
constexpr int kLargestExtent = std::numeric_limits<int>::max() - 1024;
constexpr int64_t kLargestTmaStride = int64_t{1} << 40;
constexpr int kBlockKShift = 7;

bool tma_can_read(const Operand& operand, int k) {
  if (operand.format != Format::kE4M3 || !operand.chunks_are_aligned()) return false;
  // TMA zero-fills past the end of a row, but would read a tile's padding, which may hold NaN.
  if (operand.preshuffled && k % kChunkBytes != 0) return false;
  const int64_t stride = operand.preshuffled ? operand.tile_stride : operand.row_stride;
  return stride >= k && stride < kLargestTmaStride;
}

bool has_32_bit_indices(const BlockValues& values, int rows, int k) {
  return values.index(rows - 1, k - 1) <= kLargestExtent;
}

bool is_supported(const GemmProblem& p) {
  if (p.k == 0 || !has_32_bit_indices(p.a_scale, p.m, p.k) ||
      !has_32_bit_indices(p.b_scale, p.n, p.k) || !has_32_bit_indices(p.bias, p.n, p.k))
    return false;
  return p.k > 0 && std::max({p.m, p.n, p.k}) <= kLargestExtent && !p.batch_invariant &&
         p.split_k <= kMaxClusterSize && tma_can_read(p.a, p.k) && tma_can_read(p.b, p.k) &&
         p.a_scale.k_shift >= kBlockKShift && p.b_scale.k_shift >= kBlockKShift;
}

bool scales_fit(const GemmProblem& p, const Tile& tile) {
  if (tile.scale_span == 1 || !p.b_scale.varies_along_k()) return true;
  const int mixed_rows = p.b.permutation.is_identity() ? 1 : p.b.permutation.run();
  return (int64_t{1} << p.b_scale.row_shift) >= std::max(tile.scale_span, mixed_rows);
}

template <typename Visit>
void for_each_plan(const GemmProblem& p, const Device& device, Visit visit) {
  if (!is_supported(p)) return;
  const int sms = device.clusters[1];
  const int steps = k_blocks(p.k);
  for (int index = 0; index < static_cast<int>(kTiles.size()); ++index) {
    const Tile& tile = kTiles[index];
    if (!scales_fit(p, tile)) continue;
    const int64_t token_tiles = ceil_div(p.m, tile.tokens);
    const int64_t tiles = token_tiles * ceil_div<int64_t>(p.b.stored_rows, tile.channels);
    if (tiles * kMaxClusterSize > kLargestExtent) continue;
    const auto offer = [&](int slices, bool paired, int64_t blocks) {
      Plan plan{
          .tile = index, .slices = slices, .paired = paired, .blocks = static_cast<int>(blocks)};
      const int64_t step_bytes =
          std::max<int64_t>(blocks / token_tiles, 1) * tile.channels * kBlockK;
      plan.prefetch_steps =
          p.m <= 128 ? static_cast<int>(ceil_div<int64_t>(4 << 20, step_bytes)) : 1;
      plan.lead_steps = 2;
      const double waves = static_cast<double>(ceil_div<int64_t>(tiles * slices, sms));
      plan.microseconds = static_cast<float>(
          waves *
          (ceil_div(steps, slices) * std::max(tile.tokens * tile.channels / 32.0,
                                              2.0 * (tile.tokens + tile.channels) + 60) +
           (slices > 1 ? 500 + tile.tokens * tile.channels / 8.0 : 200)) /
          1700);
      visit(plan);
    };
    if (p.split_k <= 1) {
      offer(1, false, std::min<int64_t>(tiles, sms));
      if (tile.blocks_per_sm() == 2 && tiles > sms)
        offer(1, false, std::min<int64_t>(tiles, 2 * sms));
      if (tile.math_groups() == 2 && token_tiles % 2 == 0) {
        offer(1, true, std::min<int64_t>(tiles, 2 * device.clusters[2]));
      }
    }
    for (int slices = 2; slices <= std::min(steps, kMaxClusterSize); ++slices) {
      const bool one_wave = tiles <= int64_t{device.clusters[slices]} * tile.blocks_per_sm();
      if (p.split_k == 0 ? one_wave : p.split_k == slices) offer(slices, false, tiles * slices);
    }
  }
}

}  // namespace

std::vector<Plan> candidate_plans(const GemmProblem& problem, const Device& device) {
  std::vector<Plan> plans;
  for_each_plan(problem, device, [&](const Plan& plan) { plans.push_back(plan); });
  return plans;
}

std::optional<Plan> best_plan(const GemmProblem& problem, const Device& device) {
  std::optional<Plan> best;
  for_each_plan(problem, device, [&](const Plan& plan) {
    if (!best || plan.microseconds < best->microseconds) best = plan;
  });
  return best;
}

}  // namespace torch_ck::hopper
