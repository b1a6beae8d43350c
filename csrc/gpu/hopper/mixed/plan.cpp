#include "gpu/hopper/mixed/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "gpu/hopper/limits.h"

namespace torch_ck::gpu::hopper::mixed {
namespace {

// A slice stays in the tensor cores' accumulators from start to end. A longer one could overflow
// them for INT8, or break the error bound, as they truncate when they add floats.
constexpr int kLongestSlice = (1 << 17) - 256;

// The kernels read E8M0 scales at least two at a time.
bool is_mxfp4_scale(const BlockValues& scale, int k) {
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(scale.data));
  return scale.format == Format::kE8M0 && scale.k_shift == 5 && scale.k_stride == 1 &&
         (address | scale.row_stride | ceil_div(k, 32)) % 2 == 0;
}

// Whether a scale is constant along K, or a float in groups whose shifts are within these limits.
bool has_groups(const BlockValues& scale, int least_shift, int most_shift) {
  return !scale.varies_along_k() || (bits_of(scale.format) >= 16 && scale.k_shift >= least_shift &&
                                     scale.k_shift <= most_shift);
}

bool weights_fit(const GemmProblem& p) {
  const BlockValues& scale = p.b_scale;
  if (p.b.format == Format::kFp4) return is_mxfp4_scale(scale, p.k);
  if (p.a.format == Format::kInt8) return p.b.format == Format::kInt8 && !scale.varies_along_k();
  if (p.a.format == Format::kE4M3) return !p.b_zero.present() && has_groups(scale, 7, kWholeAxis);
  // Against float16, sums are kept times a gain. Wide scales could make them overflow although the
  // result fits a wide output.
  if (p.a.format == Format::kFloat16 && scale.varies_along_k() &&
      scale.format != Format::kFloat16 && p.out.format != Format::kFloat16) {
    return false;
  }
  // These scales are multiplied into the weights. The roundings of one group lean the same way, so
  // groups must be short.
  if (p.b.format == Format::kInt4) return has_groups(scale, 5, 7);
  return (p.b.format == Format::kE4M3 || p.b.format == Format::kInt8) && has_groups(scale, 7, 7);
}

bool token_scale_fits(const GemmProblem& p) {
  if (p.a.format == Format::kE4M3) return p.a_scale.k_shift >= 7;
  return p.a.format == Format::kInt8 ? !p.a_scale.varies_along_k() : !p.a_scale.present();
}

bool is_supported(const GemmProblem& p) {
  return p.k > 0 && std::max(p.m, p.n) <= kLargestExtent && !p.batch_invariant &&
         p.b.permutation.is_identity() && tma_can_read(p.a, p.k) && tma_can_read(p.b, p.k) &&
         token_scale_fits(p) && weights_fit(p) && has_32_bit_indices(p.a_scale, p.m, p.k) &&
         has_32_bit_indices(p.b_scale, p.n, p.k) && has_32_bit_indices(p.b_zero, p.n, p.k) &&
         has_32_bit_indices(p.bias, p.n, p.k);
}

// The time of one call among many in a row. The constants here and in kFamilies are fitted to
// benchmarks/mixed_plans.cu on an H100 SXM, with most weight on choosing the fastest plan.
float predict_microseconds(const GemmProblem& p, const Device& device, const Plan& plan,
                           int64_t tiles) {
  const Family& family = kFamilies[plan.family];
  const double blocks = plan.blocks;
  const double slices = plan.slices;
  const double height = plan.tokens() / 128.0;
  const double busy = std::min(blocks / device.clusters[1], 1.0);
  const double waves = std::ceil(static_cast<double>(tiles) * slices / blocks);
  const double steps = ceil_div(ceil_div(p.k, step_depth(p.a.format)), plan.slices);

  // Blocks on one SM fill some of each other's waits. Large clusters of small blocks often share
  // an SM even where they need not. The clock sinks as more SMs are busy.
  const double room = device.clusters[plan.slices] * slices;
  const double sharing = std::ceil(blocks / room);
  const bool may_share = blocks_per_sm(plan.tokens()) == 2 && slices > 2 && 2 * blocks > room;
  const double crowding = sharing > 1 ? 0.76 * sharing : may_share ? 1.19 : 1;
  const double step = std::hypot(family.step_microseconds, family.token_microseconds * height) *
                      crowding * (1 + 0.30 * busy);
  const double math = waves * (steps * step + 1.36 * height);

  // Memory reaches its speed only with enough blocks that read different weights.
  const double bytes = static_cast<double>(p.n) * p.k * family.weight_bits / 8;
  const double memory = bytes / 3.09e6 * (1 + 16.43 * ceil_div(p.m, plan.tokens()) / blocks);

  // Without room beside this kernel, the next one starts late.
  const double start = 0.80 + (sharing > 1 ? 1.41 : 0);
  const double exchange = 3.92 * height * (1 - 1 / slices);

  // Neither hides the other fully.
  constexpr double kOverlap = 4.92;
  const double main_loop =
      std::pow(std::pow(math, kOverlap) + std::pow(memory, kOverlap), 1 / kOverlap);
  return static_cast<float>(start + main_loop + exchange);
}

constexpr int kLeadSteps = 2;

template <typename Visit>
void for_each_plan(const GemmProblem& p, const Device& device, Visit visit) {
  const auto* const family = std::ranges::find_if(kFamilies, [&](const Family& candidate) {
    return candidate.tokens == p.a.format && candidate.weight_bits == bits_of(p.b.format);
  });
  if (family == kFamilies.end() || p.m < family->least_tokens() || !is_supported(p)) return;
  const int64_t sms = device.clusters[1];
  const int depth = step_depth(p.a.format);
  const int steps = ceil_div(p.k, depth);
  const int64_t channel_tiles = ceil_div(p.n, kChannels);
  for (int index = 0; index < kFamilyTiles; ++index) {
    const int tokens = family->tile_tokens()[index];
    const int64_t token_tiles = ceil_div(p.m, tokens);
    const int64_t tiles = token_tiles * channel_tiles;
    if (std::max(tiles, token_tiles * 2) * kMaxClusterSize > kLargestExtent) continue;
    const auto offer = [&](int slices, int64_t blocks) {
      if (ceil_div(steps, slices) > kLongestSlice / depth) return;
      const int64_t step_bytes =
          ceil_div(blocks, token_tiles) * kChannels * depth * family->weight_bits / 8;
      Plan plan{
          .family = static_cast<int>(family - kFamilies.begin()),
          .tile = index,
          .slices = slices,
          .blocks = static_cast<int>(blocks),
          .prefetch_steps = p.m <= 128 ? static_cast<int>(ceil_div(kPrefetchBytes, step_bytes)) : 1,
          .lead_steps = kLeadSteps};
      plan.microseconds = predict_microseconds(p, device, plan, tiles);
      visit(plan);
    };
    const int sharing = blocks_per_sm(tokens);
    if (p.split_k <= 1) {
      offer(1, std::min(tiles, sms));
      if (sharing == 2 && tiles > sms) offer(1, std::min(tiles, 2 * sms));
    }
    for (int slices = 2; slices <= std::min(steps, kMaxClusterSize); ++slices) {
      const int64_t resident = int64_t{device.clusters[slices]} * sharing;
      if (p.split_k == 0 ? tiles <= resident : p.split_k == slices && resident > 0) {
        offer(slices, tiles * slices);
      }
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

}  // namespace torch_ck::gpu::hopper::mixed
