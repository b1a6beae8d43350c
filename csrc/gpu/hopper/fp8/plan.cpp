#include "gpu/hopper/fp8/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <tuple>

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
  const double room = device.clusters[plan.grid.slices] * slices;
  const double blocks = std::min({1.0 * plan.grid.blocks, tasks, room * tile.blocks_per_sm});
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
  // Wide tiles ask less of L2, and lose no more by that than by a late start.
  const double steps = ceil_div(k_blocks(p.k), plan.grid.slices);
  if (plan.starts_next_early && tiling.matrices == 1 && tiling.m_tiles > 1) {
    const double loss =
        c.scatter * fill * std::max(0.0, stage_rows / 1000 - c.scatter_hidden * step);
    step +=
        tile.n >= 128 && slices == 1 && waves == 1 ? std::min(loss, c.late_start / steps) : loss;
  }
  const double slice_change =
      c.slice_change + (tile.has_registers_for_totals() ? 0 : c.totals_in_memory * area);
  const double changes = c.tile_change * area + slice_change * (plan.serial_slices - 1);
  const double math = waves * (steps * step + changes) * (plan.paired ? c.paired : 1);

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

  // Neither hides the other fully. A split grid is not persistent, and starts anew in each wave.
  const double ends = (store + exchange) * (slices > 1 ? waves : 1);
  return start + std::sqrt(math * math + memory * memory) + ends +
         (slices > 1 ? c.late_start * (waves - 1) : 0);
}

// A split is met by clusters or, where a tile has the registers, by one block slice after slice.
std::vector<Grid> grids_of(const Tile& tile, Problem problem, const Device& device,
                           const Tiling& tiling, int split) {
  const auto with_split = [&](int slices) {
    problem.first.split_k = slices;
    return grids_for(problem, device, tiling, tile.blocks_per_sm, k_blocks(problem.first.k),
                     tile.n * kBlockK);
  };
  const bool may_be_serial =
      split > 1 && split <= kMaxClusterSize && tile.may_be_serial() && !problem.grouped();
  // Clusters of large blocks in several waves take up to a fifth longer than predicted.
  const bool has_waves =
      may_be_serial && tile.blocks_per_sm == 1 && tiling.tiles > device.clusters[split];
  std::vector<Grid> grids;
  if ((tile.may_cluster() && !has_waves) || split <= 1) {
    grids = with_split(tile.may_cluster() ? split : 1);
  }
  if (may_be_serial) std::ranges::copy(with_split(1), std::back_inserter(grids));
  return grids;
}

// A `split` of 0 is any.
std::vector<Plan> plans_with_split(const Problem& problem, const Device& device,
                                   const CostModel& model, int split) {
  std::vector<Plan> plans;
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
    for (const Grid& grid : grids_of(tile, problem, device, tiling, split)) {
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
          .serial_slices = std::max(split / grid.slices, 1),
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

// Under batch_invariant one split must serve every M. Few rows gain from a split and many lose by
// it, so this is the one that loses least at its worst M.
int invariant_split(const GemmProblem& problem, const Device& device) {
  constexpr std::array kRows = {1, 128, 512, 4096};
  // With few rows, losses measure larger than predicted.
  constexpr std::array kWeights = {1.5, 1.5, 1.0, 1.0};
  constexpr double kSmallLoss = 1.1;
  GemmProblem p = {.n = problem.n, .k = problem.k, .b_scale = problem.b_scale};
  p.b.stored_rows = p.n;
  const auto fastest = [&](int m, int split) {
    p.m = m;
    double time = std::numeric_limits<double>::infinity();
    for (const Plan& plan : plans_with_split(p, device, {}, split)) {
      time = std::min(time, plan.microseconds);
    }
    return time;
  };
  std::array<double, kRows.size()> unbound{};
  std::ranges::transform(kRows, unbound.begin(), [&](int m) { return fastest(m, 0); });
  int best = 1;
  double least = std::numeric_limits<double>::infinity();
  for (int split = 1; split <= std::min(k_blocks(p.k), kMaxClusterSize) && least > kSmallLoss;
       ++split) {
    double loss = 1;
    for (size_t i = 0; i < kRows.size() && loss < least; ++i) {
      loss = std::max(loss, 1 + kWeights[i] * (fastest(kRows[i], split) / unbound[i] - 1));
    }
    if (loss < least) best = split;
    least = std::min(least, loss);
  }
  return best;
}

// That search takes the host ten times as long as a call, and a model has few weight shapes.
int remembered_invariant_split(const GemmProblem& p, const Device& device) {
  constexpr size_t kMostShapes = 1024;
  auto key = std::tuple{p.n, p.k, p.b_scale.row_shift, p.b_scale.k_shift, device.clusters};
  thread_local std::map<decltype(key), int> splits;
  if (splits.size() > kMostShapes) splits.clear();
  int& split = splits[key];
  if (split == 0) split = invariant_split(p, device);
  return split;
}

}  // namespace

std::vector<Plan> candidate_plans(const Problem& problem, const Device& device,
                                  const CostModel& model) {
  if (!is_supported(problem)) return {};
  const GemmProblem& p = problem.first;
  int split = p.split_k;
  if (p.batch_invariant && split == 0) {
    split = problem.grouped() ? 1 : remembered_invariant_split(p, device);
  }
  return plans_with_split(problem, device, model, split);
}

}  // namespace torch_ck::gpu::hopper::fp8
