#include "gpu/hopper/fp8/plan.h"

#include <algorithm>
#include <cmath>

#include "core/split_k.h"

namespace torch_ck::gpu::hopper::fp8 {
namespace {

constexpr int kBlockKShift = 7;

bool is_supported(const Problem& problem) {
  const GemmProblem& p = problem.first;
  return p.a.format == Format::kE4M3 && p.b.format == Format::kE4M3 &&
         p.a_scale.k_shift >= kBlockKShift && p.b_scale.k_shift >= kBlockKShift &&
         is_addressable(problem);
}

bool scales_fit(const GemmProblem& p, const Tile& tile) {
  if (tile.scale_span == 1 || !p.b_scale.varies_along_k()) return true;
  const int mixed_rows = p.b.permutation.is_identity() ? 1 : p.b.permutation.run();
  return (int64_t{1} << p.b_scale.row_shift) >= std::max(tile.scale_span, mixed_rows);
}

// The time of one call among many in a row.
double predict_microseconds(const GemmProblem& p, const Device& device, const Tiling& tiling,
                            const Plan& plan, const CostModel& c) {
  const Tile& tile = kTiles[plan.tile];
  const double sms = device.clusters[1];
  const double slices = plan.grid.slices;
  const double tasks = static_cast<double>(tiling.tiles) * slices;
  const double blocks = std::min<double>(plan.grid.blocks, tasks);
  const double room = device.clusters[plan.grid.slices] * slices;
  const double sharing = std::ceil(blocks / room);  // blocks on the fullest SM
  const double waves = std::ceil(tasks / blocks);
  const double busy_sms = std::min(blocks, sms);
  const double evenness = tasks / (waves * std::ceil(blocks / sms) * busy_sms);
  const double fill = evenness * busy_sms / sms;
  const double area = tile.m * tile.n / (128.0 * 64);
  const double stage_rows = tile.m + tile.n;

  // Blocks on one SM share its intake, and the clock sinks as more tensor cores are busy.
  double step = std::max(c.step[plan.tile], sharing > 1 ? c.shared_intake * stage_rows : 0) +
                c.clock_sag * area * fill;
  // Blocks that start early land on whichever SM is free, away from those that share their lines.
  if (plan.starts_next_early && tiling.matrices == 1 && tiling.m_tiles > 1) {
    step += c.scatter * fill * std::max(0.0, stage_rows / 1000 - c.scatter_hidden * step);
  }
  const double steps = ceil_div(k_blocks(p.k), plan.grid.slices);
  const double math = waves * (steps * step + c.tile_change * area) * (plan.paired ? c.paired : 1);

  // Memory reaches its speed only with enough of B on its way, spread evenly over the SMs.
  const double bytes = (tiling.matrices * p.n + p.m) * p.k + c.output_bytes * p.m * p.n;
  const double megabytes_in_flight = blocks * tiling.matrices /
                                     static_cast<double>(tiling.m_tiles) * 0.2 /
                                     tile.blocks_per_sm * tile.n / stage_rows;
  const double memory =
      bytes / c.bytes_per_microsecond *
      (1 + c.uneven_memory * (1 / evenness - 1) + c.shallow_memory / megabytes_in_flight);

  const bool leaves_room = !plan.alone && 2 * blocks <= room * tile.blocks_per_sm;
  const double start = c.start + (leaves_room ? 0 : c.start_without_room) +
                       (plan.starts_next_early ? 0 : c.late_start);
  const double store = c.store * area * sharing / slices;
  const double sent = (c.exchange_area + c.exchange_traffic * blocks / sms) * area;
  const double exchange = slices > 1 ? c.exchange + sent * (1 - 1 / slices) : 0;

  // Neither hides the other fully.
  return start + std::sqrt(math * math + memory * memory) + store + exchange;
}

}  // namespace

std::vector<Plan> candidate_plans(const Problem& problem, const Device& device,
                                  const CostModel& model) {
  std::vector<Plan> plans;
  if (!is_supported(problem)) return plans;
  const GemmProblem& p = problem.first;
  const int64_t sms = device.clusters[1];
  for (int index = 0; index < static_cast<int>(kTiles.size()); ++index) {
    const Tile& tile = kTiles[index];
    if (!scales_fit(p, tile) || (problem.grouped() && !tile.also_grouped)) continue;
    const Tiling tiling = tiling_of(problem, tile.m, tile.n);
    const auto offer = [&](Plan plan) {
      plan.microseconds = predict_microseconds(p, device, tiling, plan, model);
      plans.push_back(plan);
    };
    for (const Grid& grid :
         grids_for(problem, device, tiling, tile.blocks_per_sm, k_blocks(p.k), tile.n * kBlockK)) {
      const bool fills_the_gpu = int64_t{2} * grid.blocks > sms;
      // A grid that starts early may put two blocks on one SM and none on another. Only a decode
      // block with one tile gains more from the overlap than it loses by that.
      const bool may_crowd =
          tile.blocks_per_sm == 2 && grid.slices == 1 && fills_the_gpu && grid.blocks <= sms;
      // Neighbouring blocks run on neighbouring SMs, whose requests for one line are merged on
      // their way to L2. Low bands make the most of that. Over many waves, tall ones save traffic.
      const bool has_low_bands = tiling.m_tiles > 5 && tiling.tiles <= 3 * sms;
      Plan plan{
          .tile = index,
          .grid = grid,
          .alone = may_crowd && (tile.kernel == Kernel::kPrefill || tiling.tiles > grid.blocks),
          .band_height = has_low_bands ? 2 : 16};
      offer(plan);
      if (problem.grouped()) continue;
      if (tiling.m_tiles > 1 && tiling.tiles * grid.slices == grid.blocks && fills_the_gpu) {
        Plan late = plan;
        late.starts_next_early = false;
        offer(late);
      }
      if (tile.may_pair() && grid.slices == 1 && tiling.m_tiles % 2 == 0 &&
          device.clusters[2] > 0) {
        plan.paired = true;
        plan.grid.blocks = std::min(grid.blocks, 2 * device.clusters[2]);
        offer(plan);
      }
    }
  }
  return plans;
}

}  // namespace torch_ck::gpu::hopper::fp8
