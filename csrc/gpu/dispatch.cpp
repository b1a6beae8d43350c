#include "gpu/dispatch.h"

#include <array>

#include "gpu/tuning.h"

namespace torch_ck::gpu {
namespace {

struct Card {
  std::string_view target;
  Gpu gpu;
};

using enum Architecture;
constexpr hopper::Device kH100{.clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15}};
constexpr std::array<Card, 10> kCards = {{
    {"gfx90a", {{kGfx90a, 104}}},     // MI250
    {"gfx942", {{kGfx942, 304, 8}}},  // MI300X
    {"gfx950", {{kGfx950, 256, 8}}},  // MI355X
    {"gfx1100", {{kGfx11, 48}}},      // RX 7900 XTX
    {"gfx1201", {{kGfx12, 32}}},      // RX 9070 XT
    {"gfx1250", {{kGfx1250, 256}}},   // the count is a guess
    {"sm_80", {{kSm80, 108}}},        // A100
    {"sm_89", {{kSm89, 142}}},        // L40
    {"sm_90", {{kSm90, 132}, kH100}},
    {"sm_120", {{kSm89, 170}}},  // RTX 5090
}};

KernelChoice choice_of(const hopper::Plan& plan) { return {"wgmma", name_of(plan), plan.slices()}; }

KernelChoice choice_of(const tile::TilePlan& plan) {
  return {"tile", name_of(plan.kernel), plan.slices};
}

KernelChoice choice_of(const tile::GroupedPlan& plan) { return choice_of(plan.tiles); }

std::optional<hopper::Plan> wgmma_plan(const hopper::Problem& problem, const Gpu& gpu) {
  return gpu.wgmma ? hopper::best_plan(problem, *gpu.wgmma) : std::nullopt;
}

// With few rows the tile engine's tuned kernels measure faster on 4-bit weights, and need no pass
// over A.
bool tiles_may_be_faster(const hopper::Plan& plan, const hopper::Problem& problem) {
  const GemmProblem& p = problem.first;
  const int64_t few = problem.grouped() ? int64_t{2} * problem.experts : 16;
  return p.m <= few && !p.batch_invariant &&
         (bits_of(p.b.format) == 4 || plan.pass == hopper::Pass::kWiden);
}

bool is_tuned(const tile::TilePlan& plan) { return plan.kernel.recipe != tile::Recipe::kGeneral; }

}  // namespace

std::optional<Gpu> typical_gpu(std::string_view target) {
  for (const Card& card : kCards) {
    if (card.target == target) return card.gpu;
  }
  return std::nullopt;
}

std::string known_targets() {
  std::string names;
  for (const Card& card : kCards) names.append(names.empty() ? "" : ", ").append(card.target);
  return names;
}

DensePlan plan(const GemmProblem& problem, const Gpu& gpu) {
  const auto wgmma = wgmma_plan(problem, gpu);
  if (wgmma && !tiles_may_be_faster(*wgmma, problem)) return *wgmma;
  const tile::TilePlan tiles = tile::tuned_plan(problem, gpu.info);
  if (wgmma && !is_tuned(tiles)) return *wgmma;
  return tiles;
}

ExpertsPlan plan(const GroupedProblem& problem, const Gpu& gpu) {
  const auto wgmma = wgmma_plan(problem, gpu);
  if (wgmma && !tiles_may_be_faster(*wgmma, problem)) return *wgmma;
  const tile::GroupedPlan groups = tile::plan_groups(problem, gpu.info);
  if (wgmma && !is_tuned(groups.tiles)) return *wgmma;
  return groups;
}

std::optional<hopper::Plan> plan_apart(const GemmProblem& problem, const Gpu& gpu) {
  // What the tile engine's tuned kernels reach on an H100. The others are five times slower.
  constexpr double kProductsPerMicrosecond = 125e6;
  const auto wgmma = wgmma_plan(problem, gpu);
  if (!wgmma || problem.batch_invariant) return wgmma;
  // A weight of this size fills the GPU alone, so that only decode tiles gain from company.
  constexpr int64_t kLargeWeight = 8 << 20;
  if (problem.m > 16 && int64_t{problem.n} * problem.k >= kLargeWeight) return wgmma;
  const bool tuned = is_tuned(tile::plan_tiles(problem, gpu.info));
  const double rows = tuned ? problem.m : 5.0 * greater(problem.m, 64);
  const double share_of_launch = rows * problem.n * problem.k / kProductsPerMicrosecond;
  return wgmma->microseconds() < share_of_launch ? wgmma : std::nullopt;
}

MixturePlan plan(const MoeProblem& problem, const Gpu& gpu) {
  const auto fused = gpu.wgmma ? moe::plan_fused(problem) : std::nullopt;
  const bool is_whole = fused && !fused->quantizes_apart;
  // From about this many FP8 weights on, the fused kernel has enough tiles to fill the memory's
  // pipe.
  constexpr double kManyWeights = 100e6;
  const double weights = 3.0 * problem.routing.tokens * problem.routing.choices * problem.hidden() *
                         problem.channels();
  if (is_whole && fused->family == moe::Family::kFp8 && weights > kManyWeights) return *fused;
  if (const auto decode = moe::plan_decode(problem, gpu.info)) {
    const auto stream =
        is_whole ? moe::plan_stream(problem, fused->family, gpu.info) : std::nullopt;
    return stream ? MixturePlan{*stream} : *decode;
  }
  if (fused) return *fused;
  return moe::plan_sorted(problem, gpu.info, gpu.wgmma.has_value());
}

KernelChoice explain(const GemmProblem& problem, const Gpu& gpu) {
  return std::visit([](const auto& chosen) { return choice_of(chosen); }, plan(problem, gpu));
}

KernelChoice explain(const GroupedProblem& problem, const Gpu& gpu) {
  return std::visit([](const auto& chosen) { return choice_of(chosen); }, plan(problem, gpu));
}

}  // namespace torch_ck::gpu
