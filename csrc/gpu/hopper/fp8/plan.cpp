#include "gpu/hopper/fp8/plan.h"

#include <algorithm>
#include <cmath>

#include "core/split_k.h"
#include "gpu/hopper/limits.h"

namespace torch_ck::gpu::hopper {
namespace {

constexpr int kBlockKShift = 7;

bool is_supported(const GemmProblem& p) {
  if (p.a.format != Format::kE4M3 || p.b.format != Format::kE4M3) return false;
  if (p.k == 0 || !has_32_bit_indices(p.a_scale, p.m, p.k) ||
      !has_32_bit_indices(p.b_scale, p.n, p.k) || !has_32_bit_indices(p.bias, p.n, p.k))
    return false;
  return std::max({p.m, p.n, p.k}) <= kLargestExtent && !p.batch_invariant &&
         p.split_k <= kMaxClusterSize && tma_can_read(p.a, p.k) && tma_can_read(p.b, p.k) &&
         p.a_scale.k_shift >= kBlockKShift && p.b_scale.k_shift >= kBlockKShift;
}

// The kernel reads the experts' weights as one tall matrix.
bool is_supported(const GroupedProblem& grouped) {
  const GemmProblem& p = grouped.first;
  if (!is_supported(p)) return false;
  const int64_t last = grouped.experts - 1;
  const int64_t unit = p.b.preshuffled ? p.b.tile_stride : p.b.row_stride;
  return grouped.strides.b % unit == 0 &&
         last * rows_between_experts(grouped) + p.b.stored_rows <= kLargestExtent &&
         last * grouped.strides.b_scale + p.b_scale.index(p.n - 1, p.k - 1) <= kLargestExtent &&
         last * grouped.strides.bias + p.bias.index(p.n - 1, 0) <= kLargestExtent;
}

// The experts that have rows, were each row to choose one at random.
double likely_experts(int rows, int experts) {
  return std::max(1.0, -experts * std::expm1(-static_cast<double>(rows) / experts));
}

bool scales_fit(const GemmProblem& p, const Tile& tile) {
  if (tile.scale_span == 1 || !p.b_scale.varies_along_k()) return true;
  const int mixed_rows = p.b.permutation.is_identity() ? 1 : p.b.permutation.run();
  return (int64_t{1} << p.b_scale.row_shift) >= std::max(tile.scale_span, mixed_rows);
}

// How many tiles a problem has. With experts that can only be estimated and bounded.
struct Tiling {
  double matrices;  // of weights that are read
  int64_t token_tiles;
  int64_t tiles;
  int64_t most_tiles;
};

Tiling tiling_of(const GemmProblem& p, const Tile& tile, int experts, double matrices) {
  const int most_matrices = std::clamp(experts, 1, p.m);
  const int64_t channel_tiles = ceil_div<int64_t>(p.b.stored_rows, tile.channels);
  const int64_t most_token_tiles = most_matrices + (p.m - most_matrices) / tile.tokens;
  // An expert's last tile is half empty on average.
  const double likely = std::max(matrices, matrices / 2 + static_cast<double>(p.m) / tile.tokens);
  const int64_t token_tiles =
      std::min<int64_t>(experts > 1 ? std::llround(likely) : p.m, most_token_tiles);
  return {.matrices = matrices,
          .token_tiles = token_tiles,
          .tiles = token_tiles * channel_tiles,
          .most_tiles = most_token_tiles * channel_tiles};
}

// The time of one call among many in a row. The constants here and in kTiles are fitted to
// benchmarks/hopper_plans.cu on an H100 SXM, with most weight on choosing the fastest plan.
float predict_microseconds(const GemmProblem& p, const Device& device, const Tiling& tiling,
                           const Plan& plan) {
  const Tile& tile = kTiles[plan.tile];
  const double sms = device.clusters[1];
  const double slices = plan.slices;
  const double tasks = static_cast<double>(tiling.tiles) * slices;
  const double blocks = std::min<double>(plan.blocks, tasks);
  const double room = device.clusters[plan.slices] * slices;
  const double sharing = std::ceil(blocks / room);  // blocks on the fullest SM
  const double waves = std::ceil(tasks / blocks);
  const double busy_sms = std::min(blocks, sms);
  const double evenness = tasks / (waves * std::ceil(blocks / sms) * busy_sms);
  const double fill = evenness * busy_sms / sms;
  const double area = tile.tokens * tile.channels / (128.0 * 64);
  const double rows = tile.tokens + tile.channels;

  // Blocks on one SM share its intake, and the clock sinks as more tensor cores are busy.
  double step = std::max<double>(tile.step_microseconds, sharing > 1 ? 0.0025 * rows : 0) +
                0.016 * area * fill;
  // Blocks that start early land on whichever SM is free, away from those that share their lines.
  if (plan.starts_next_early && tiling.matrices == 1 && tiling.token_tiles > 1) {
    step += 0.431 * fill * std::max(0.0, rows / 1000 - 0.279 * step);
  }
  const double math = waves * (ceil_div(k_blocks(p.k), plan.slices) * step + 0.0857 * area) *
                      (plan.paired ? 0.972 : 1);

  // Memory reaches its speed only with enough weights on their way, spread evenly over the SMs.
  const double bytes = (tiling.matrices * p.n + p.m) * p.k + 1.31 * p.m * p.n;
  const double megabytes_in_flight = blocks * tiling.matrices /
                                     static_cast<double>(tiling.token_tiles) * 0.2 /
                                     tile.blocks_per_sm * tile.channels / rows;
  const double memory =
      bytes / 4.19e6 * (1 + 0.179 * (1 / evenness - 1) + 0.352 / megabytes_in_flight);

  const bool leaves_room = !plan.alone && 2 * blocks <= room * tile.blocks_per_sm;
  const double start = 1.05 + (leaves_room ? 0 : 0.275) + (plan.starts_next_early ? 0 : 2.06);
  const double store = 0.334 * area * sharing / slices;
  const double exchange =
      plan.slices > 1 ? 0.517 + (0.265 + 2.3 * blocks / sms) * area * (1 - 1 / slices) : 0;

  // Neither hides the other fully.
  const double main_loop = std::sqrt(math * math + memory * memory);
  return static_cast<float>(start + main_loop + store + exchange);
}

Plan plan_for(const GemmProblem& p, int64_t sms, const Tiling& tiling, int index, int slices,
              int64_t blocks) {
  const Tile& tile = kTiles[index];
  const int64_t step_bytes = ceil_div(blocks, tiling.token_tiles) * tile.channels * kBlockK;
  // A grid that starts early may put two blocks on one SM and none on another. Only a decode block
  // with one tile gains more from the overlap than it loses by that.
  const bool may_crowd =
      tile.blocks_per_sm == 2 && slices == 1 && 2 * blocks > sms && blocks <= sms;
  // Neighbouring blocks run on neighbouring SMs, whose requests for one line are merged on their
  // way to L2. Low bands make the most of that. Over many waves, tall ones save memory traffic.
  const bool has_low_bands = tiling.token_tiles > 5 && tiling.tiles <= 3 * sms;
  return {
      .tile = index,
      .slices = slices,
      .alone = may_crowd && (!tile.decode || tiling.tiles > blocks),
      .blocks = static_cast<int>(blocks),
      .band_height = has_low_bands ? 2 : 16,
      .prefetch_steps = p.m <= 128 ? static_cast<int>(ceil_div(kPrefetchBytes, step_bytes)) : 1};
}

// `experts` is 0 for a dense problem.
template <typename Visit>
void for_each_plan(const GemmProblem& p, int experts, const Device& device, Visit visit) {
  const int64_t sms = device.clusters[1];
  const double matrices = experts > 1 ? likely_experts(p.m, experts) : 1;
  for (int index = 0; index < static_cast<int>(kTiles.size()); ++index) {
    const Tile& tile = kTiles[index];
    if (!scales_fit(p, tile) || (experts > 0 && !tile.also_grouped)) continue;
    const Tiling tiling = tiling_of(p, tile, experts, matrices);
    if (tiling.most_tiles > kLargestExtent / kMaxClusterSize) continue;
    const auto offer = [&](int slices, bool paired, int64_t blocks) {
      Plan plan = plan_for(p, sms, tiling, index, slices, blocks);
      plan.paired = paired;
      plan.microseconds = predict_microseconds(p, device, tiling, plan);
      visit(plan);
      if (experts == 0 && !paired && tiling.token_tiles > 1 && tiling.tiles * slices == blocks &&
          2 * blocks > sms) {
        plan.starts_next_early = false;
        plan.microseconds = predict_microseconds(p, device, tiling, plan);
        visit(plan);
      }
    };
    if (p.split_k <= 1) {
      offer(1, false, std::min(tiling.most_tiles, sms));
      if (tile.blocks_per_sm == 2 && tiling.most_tiles > sms) {
        offer(1, false, std::min(tiling.most_tiles, 2 * sms));
      }
      if (may_pair(tile.tokens, tile.channels) && experts == 0 && tiling.token_tiles % 2 == 0 &&
          device.clusters[2] > 0) {
        offer(1, true, std::min(tiling.tiles, int64_t{2} * device.clusters[2]));
      }
    }
    for (int slices = 2; slices <= std::min(k_blocks(p.k), kMaxClusterSize); ++slices) {
      const int64_t resident = int64_t{device.clusters[slices]} * tile.blocks_per_sm;
      if (p.split_k == 0 ? tiling.tiles <= resident : p.split_k == slices && resident > 0) {
        offer(slices, false, tiling.most_tiles * slices);
      }
    }
  }
}

template <typename Visit>
void for_each_plan(const GemmProblem& problem, const Device& device, Visit visit) {
  if (is_supported(problem)) for_each_plan(problem, 0, device, visit);
}

template <typename Visit>
void for_each_plan(const GroupedProblem& problem, const Device& device, Visit visit) {
  if (is_supported(problem)) for_each_plan(problem.first, problem.experts, device, visit);
}

template <typename Problem>
std::vector<Plan> all_plans(const Problem& problem, const Device& device) {
  std::vector<Plan> plans;
  for_each_plan(problem, device, [&](const Plan& plan) { plans.push_back(plan); });
  return plans;
}

template <typename Problem>
std::optional<Plan> fastest_plan(const Problem& problem, const Device& device) {
  std::optional<Plan> best;
  for_each_plan(problem, device, [&](const Plan& plan) {
    if (!best || plan.microseconds < best->microseconds) best = plan;
  });
  return best;
}

}  // namespace

std::vector<Plan> candidate_plans(const GemmProblem& problem, const Device& device) {
  return all_plans(problem, device);
}

std::vector<Plan> candidate_plans(const GroupedProblem& problem, const Device& device) {
  return all_plans(problem, device);
}

std::optional<Plan> best_plan(const GemmProblem& problem, const Device& device) {
  return fastest_plan(problem, device);
}

std::optional<Plan> best_plan(const GroupedProblem& problem, const Device& device) {
  return fastest_plan(problem, device);
}

int64_t rows_between_experts(const GroupedProblem& problem) {
  const Operand& b = problem.first.b;
  return b.preshuffled ? problem.strides.b / b.tile_stride * kTileRows
                       : problem.strides.b / b.row_stride;
}

}  // namespace torch_ck::gpu::hopper
