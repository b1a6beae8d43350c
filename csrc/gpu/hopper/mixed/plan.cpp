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
bool may_fold(const GemmProblem& p) {
  const BlockValues& scale = p.b_scale;
  if (!scale.varies_along_k() || scale.format == kE8M0) return true;
  if (scale.k_shift > 7) return false;
  return p.a.format == kFloat16 ? scale.format != kFloat32
                                : scale.format == kBFloat16 && !p.b_zero.present();
}

bool loop_fits(const Loop& loop, const Problem& problem) {
  const GemmProblem& p = problem.first;
  const BlockValues& scale = p.b_scale;
  const int64_t group = int64_t{1} << std::min(scale.k_shift, p.b_zero.k_shift);
  const Format b = p.b.format == kE5M2 ? kE4M3 : p.b.format == kE5M2Fnuz ? kE4M3Fnuz : p.b.format;
  if (loop.b != b || group < loop.group) return false;
  switch (loop.scaling) {
    case Scaling::kNone: return !scale.varies_along_k();
    case Scaling::kFolded: return may_fold(p);
    case Scaling::kPacked:
      return group == loop.group && scale.format == (group == 16 ? kE4M3 : kE8M0) &&
             has_scales_in_runs(problem, 2);
    default: return true;
  }
}

bool is_supported(const Problem& problem) {
  const GemmProblem& p = problem.first;
  if (p.a_scale.varies_along_k() || !p.b.permutation.is_identity() || !is_addressable(problem)) {
    return false;
  }
  if (p.a.format == kInt8) return p.b.format == kInt8 && !p.b_scale.varies_along_k();
  return converts(p.a.format, p.b.format);
}

// Sums are kept times the window's gain. Wide scales could then make them overflow although the
// result fits a wide output.
bool sums_may_overflow(const GemmProblem& p, const Loop& loop) {
  const Format scales = p.b_scale.format;
  const bool has_wide_scales = p.b_scale.varies_along_k() && scales != kFloat16 && !is_fp8(scales);
  const bool result_is_narrow =
      p.out.format == kFloat16 && !p.a_scale.present() && !p.outer_scale.present();
  return has_wide_scales && !result_is_narrow && window_of(p, loop).gain > 0;
}

// The time of one call among many in a row.
double predict_microseconds(const GemmProblem& p, const Device& device, const Tiling& tiling,
                            const Plan& plan, const CostModel& c) {
  const Kernel& kernel = kKernels[plan.kernel];
  const double slices = plan.grid.slices;
  const double tasks = static_cast<double>(tiling.tiles) * slices;
  const double blocks = std::min<double>(plan.grid.blocks, tasks);
  const double height = kernel.m / 128.0;
  const double area = height * kernel.n / 128;
  const double busy = std::min(blocks / device.clusters[1], 1.0);
  const double waves = std::ceil(tasks / blocks);
  const double steps = ceil_div(ceil_div(p.k, step_k(p.a.format)), plan.grid.slices);

  // Blocks on one SM fill some of each other's waits. Large clusters of small blocks often share
  // an SM even where they need not. The clock sinks as more SMs are busy.
  const double room = device.clusters[plan.grid.slices] * slices;
  const double sharing = std::ceil(blocks / room);
  const bool may_share = kernel.blocks_per_sm() == 2 && slices > 2 && 2 * blocks > room;
  const double crowding = sharing > 1 ? c.shared_sm * sharing : may_share ? c.large_cluster : 1;
  const CostModel::Step& alone = p.a.format == kInt8 ? c.int8_step : c.step[plan.loop];
  const bool is_largest = is_largest_tile(kernel.m, kernel.n);
  const CostModel::Step wider = is_largest       ? c.largest_tile
                                : kernel.n > 128 ? c.third_group
                                                 : CostModel::Step{1, 1};
  const bool is_packed = kLoops[plan.loop].scaling == Scaling::kPacked;
  const double tables = is_packed ? 0 : std::ldexp(16, -p.b_scale.k_shift);
  const double step = std::hypot((alone.fixed + tables * c.table.fixed) * wider.fixed,
                                 (alone.rows + tables * c.table.rows) * wider.rows * height) *
                      crowding * (1 + c.clock_sag * busy);
  const double change = is_largest ? c.largest_tile_change : c.tile_change;
  const double math = waves * (steps * step + change * area);

  // Memory reaches its speed only with enough blocks that read different weights.
  const double bytes = tiling.matrices * p.n * p.k * bits_of(p.b.format) / 8;
  const double readers = blocks * tiling.matrices / static_cast<double>(tiling.m_tiles);
  const double memory = bytes / c.bytes_per_microsecond * (1 + c.shallow_memory / readers);

  // Without room beside this kernel, the next one starts late.
  const double start = c.start + (sharing > 1 ? c.start_without_room : 0);
  const double exchange = c.exchange * area * (1 - 1 / slices);

  // Neither hides the other fully.
  const double main_loop =
      std::pow(std::pow(math, c.overlap) + std::pow(memory, c.overlap), 1 / c.overlap);
  return start + main_loop + exchange;
}

}  // namespace

Window window_of(const GemmProblem& p, const Loop& loop) {
  const Format scales = p.b_scale.varies_along_k() ? p.b_scale.format : kE8M0;
  return window_of(p.a.format, p.b.format, scales, loop.scaling);
}

bool has_scales_in_runs(const Problem& problem, int count) {
  const GemmProblem& p = problem.first;
  const auto in_runs = [&](const BlockValues& values, int64_t expert_stride) {
    const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(values.data));
    const int64_t first = address / (bits_of(values.format) / 8);
    const int groups = ((p.k - 1) >> values.k_shift) + 1;
    return values.k_stride == 1 &&
           (first | values.row_stride | expert_stride | groups) % count == 0;
  };
  return in_runs(p.b_scale, problem.strides.b_scale) &&
         (!p.b_zero.present() || in_runs(p.b_zero, problem.strides.b_zero));
}

std::vector<Plan> candidate_plans(const Problem& problem, const Device& device,
                                  const CostModel& model) {
  std::vector<Plan> plans;
  const GemmProblem& p = problem.first;
  if (bits_of(p.a.format) < 16 && p.a.format != kInt8) return plans;
  if (!is_supported(problem)) return plans;
  const auto* const loop = std::ranges::find_if(
      kLoops, [&](const Loop& candidate) { return loop_fits(candidate, problem); });
  if (loop == kLoops.end() || sums_may_overflow(p, *loop)) return plans;
  const int depth = step_k(p.a.format);
  const int steps = ceil_div(p.k, depth);
  // Under batch_invariant one split must serve every M. This one fills the GPU at small M, as far
  // as slices stay long enough for their exchange to cost little at large M.
  int invariant_slices = problem.grouped() ? 1 : std::clamp(steps / 16, 1, 3);
  while (invariant_slices > 1 && device.clusters[invariant_slices] < ceil_div(p.n, 128)) {
    --invariant_slices;
  }
  for (int index = 0; index < static_cast<int>(kKernels.size()); ++index) {
    const Kernel& kernel = kKernels[index];
    if (kernel.a != p.a.format || kernel.b_bits != bits_of(p.b.format)) continue;
    const Tiling tiling = tiling_of(problem, kernel.m, kernel.n);
    for (const Grid& grid : grids_for(problem, device, tiling, kernel.blocks_per_sm(), steps,
                                      kernel.n * depth * kernel.b_bits / 8, invariant_slices)) {
      if (ceil_div(steps, grid.slices) > kLongestSlice / depth) continue;
      Plan plan{.kernel = index, .loop = static_cast<int>(loop - kLoops.begin()), .grid = grid};
      // Conversion sets the pace of 4-bit weights, so their first step must not queue behind more.
      if (kernel.b_bits == 4) plan.grid.prefetch_steps = 1;
      plan.microseconds = predict_microseconds(p, device, tiling, plan, model);
      plans.push_back(plan);
    }
  }
  return plans;
}

}  // namespace torch_ck::gpu::hopper::mixed
