#include "gpu/hopper/mixed/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace torch_ck::gpu::hopper::mixed {
namespace {

using enum Format;

// A slice stays in the tensor cores' accumulators from start to end. A longer one could overflow
// them for INT8, or break the error bound, as they truncate when they add floats.
constexpr int kLongestSlice = (1 << 17) - 256;

// Equal weights in a group round the same way. Against activations of one sign those errors add up,
// unless the weights are symmetric about zero or the format is float16. So folding takes short
// groups, and in bfloat16 no zero points.
bool may_round_products(const GemmProblem& p) {
  const BlockValues& scale = p.b_scale;
  if (!scale.varies_along_k()) return true;
  // Within its window, float16 holds every scale but a float32 one.
  const bool fits =
      scale.format != kFloat32 && (scale.format != kFloat16 || p.a.format == kFloat16);
  const bool exact = scale.format == kE8M0;
  return exact || (fits && scale.k_shift <= 7 && (p.a.format == kFloat16 || !p.b_zero.present()));
}

bool loop_fits(const Loop& loop, const Problem& problem) {
  const GemmProblem& p = problem.first;
  const BlockValues& scale = p.b_scale;
  const int64_t group = int64_t{1} << std::min(scale.k_shift, p.b_zero.k_shift);
  if (loop.b != (is_fp8(p.b.format) && p.b.format != kE4M3 ? kOtherFp8 : p.b.format)) return false;
  switch (loop.scaling) {
    case Scaling::kNone: return !scale.varies_along_k();
    case Scaling::kFolded: return group >= loop.group && may_round_products(p);
    case Scaling::kRescaled: return group >= loop.group;
    case Scaling::kPacked: break;
  }
  const Format format = loop.b == kInt4 ? p.a.format : loop.group == 16 ? kE4M3 : kE8M0;
  return group == loop.group && scale.format == format && !p.b_zero.present() &&
         has_scales_in_runs(problem, 2);
}

bool is_supported(const Problem& problem) {
  const GemmProblem& p = problem.first;
  const BlockValues& scale = p.b_scale;
  if (p.a_scale.varies_along_k() || !p.b.permutation.is_identity() || !is_addressable(problem)) {
    return false;
  }
  if (p.a.format == kInt8) return p.b.format == kInt8 && !scale.varies_along_k();
  if (p.a.format != kFloat16 || !scale.varies_along_k()) return true;
  // e5m2 takes all of float16's range, which leaves none for a scale.
  if (p.b.format == kE5M2 || p.b.format == kE5M2Fnuz) return false;
  // Sums are kept times the window's gain. Wide scales could make them overflow although the result
  // fits a wide output.
  const bool has_wide_scales = scale.format != kFloat16 && !is_fp8(scale.format);
  const bool result_is_narrow =
      p.out.format == kFloat16 && !p.a_scale.present() && !p.outer_scale.present();
  return window_of(kFloat16, p.b.format).gain == 0 || !has_wide_scales || result_is_narrow;
}

// The time of one call among many in a row.
double predict_microseconds(const GemmProblem& p, const Device& device, const Tiling& tiling,
                            const Plan& plan, const CostModel& c) {
  const double slices = plan.grid.slices;
  const double tasks = static_cast<double>(tiling.tiles) * slices;
  const double blocks = std::min<double>(plan.grid.blocks, tasks);
  const double height = plan.tile_m() / 128.0;
  const double busy = std::min(blocks / device.clusters[1], 1.0);
  const double waves = std::ceil(tasks / blocks);
  const double steps = ceil_div(ceil_div(p.k, step_k(p.a.format)), plan.grid.slices);

  // Blocks on one SM fill some of each other's waits. Large clusters of small blocks often share
  // an SM even where they need not. The clock sinks as more SMs are busy.
  const double room = device.clusters[plan.grid.slices] * slices;
  const double sharing = std::ceil(blocks / room);
  const bool may_share = blocks_per_sm(plan.tile_m()) == 2 && slices > 2 && 2 * blocks > room;
  const double crowding = sharing > 1 ? c.shared_sm * sharing : may_share ? c.large_cluster : 1;
  const CostModel::Step& alone = p.a.format == kInt8 ? c.int8_step : c.step[plan.loop];
  const double step =
      std::hypot(alone.fixed, alone.rows * height) * crowding * (1 + c.clock_sag * busy);
  const double math = waves * (steps * step + c.tile_change * height);

  // Memory reaches its speed only with enough blocks that read different weights.
  const double bytes = tiling.matrices * p.n * p.k * bits_of(p.b.format) / 8;
  const double readers = blocks * tiling.matrices / static_cast<double>(tiling.m_tiles);
  const double memory = bytes / c.bytes_per_microsecond * (1 + c.shallow_memory / readers);

  // Without room beside this kernel, the next one starts late.
  const double start = c.start + (sharing > 1 ? c.start_without_room : 0);
  const double exchange = c.exchange * height * (1 - 1 / slices);

  // Neither hides the other fully.
  const double main_loop =
      std::pow(std::pow(math, c.overlap) + std::pow(memory, c.overlap), 1 / c.overlap);
  return start + main_loop + exchange;
}

}  // namespace

bool has_scales_in_runs(const Problem& problem, int count) {
  const BlockValues& scale = problem.first.b_scale;
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(scale.data));
  const int groups = ((problem.first.k - 1) >> scale.k_shift) + 1;
  return scale.k_stride == 1 && (address / (bits_of(scale.format) / 8) | scale.row_stride |
                                 problem.strides.b_scale | groups) %
                                        count ==
                                    0;
}

std::vector<Plan> candidate_plans(const Problem& problem, const Device& device,
                                  const CostModel& model) {
  std::vector<Plan> plans;
  const GemmProblem& p = problem.first;
  const auto* const family = std::ranges::find_if(kFamilies, [&](const Family& candidate) {
    return candidate.a == p.a.format && candidate.b_bits == bits_of(p.b.format);
  });
  if (family == kFamilies.end() || !is_supported(problem)) return plans;
  const auto* const loop = std::ranges::find_if(
      kLoops, [&](const Loop& candidate) { return loop_fits(candidate, problem); });
  if (loop == kLoops.end()) return plans;
  const int depth = step_k(p.a.format);
  const int steps = ceil_div(p.k, depth);
  // Under batch_invariant one split must serve every M. This one fills the GPU at small M, as far
  // as slices stay long enough for their exchange to cost little at large M.
  int invariant_slices = problem.grouped() ? 1 : std::clamp(steps / 16, 1, 3);
  while (invariant_slices > 1 && device.clusters[invariant_slices] < ceil_div(p.n, kTileN)) {
    --invariant_slices;
  }
  for (int tile = 0; tile < kFamilyTiles; ++tile) {
    const int tile_m = family->tile_m[tile];
    const Tiling tiling = tiling_of(problem, tile_m, kTileN);
    for (const Grid& grid : grids_for(problem, device, tiling, blocks_per_sm(tile_m), steps,
                                      kTileN * depth * family->b_bits / 8, invariant_slices)) {
      if (ceil_div(steps, grid.slices) > kLongestSlice / depth) continue;
      Plan plan{.family = static_cast<int>(family - kFamilies.begin()),
                .tile = tile,
                .loop = static_cast<int>(loop - kLoops.begin()),
                .grid = grid};
      plan.microseconds = predict_microseconds(p, device, tiling, plan, model);
      plans.push_back(plan);
    }
  }
  return plans;
}

}  // namespace torch_ck::gpu::hopper::mixed
