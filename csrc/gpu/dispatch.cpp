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

// The skinny kernel starts and ends quickest. The others have leaner main loops, which make up for
// that in a long call. These are the lines between them, as measured on an H100.
bool skinny_is_faster(const hopper::skinny::Plan& skinny, const GemmProblem& p,
                      const hopper::Plan& wgmma, const DeviceInfo& device) {
  if (std::holds_alternative<hopper::fp8::Plan>(wgmma.kernel)) return false;
  // The mixed kernel is as quick at INT8 x INT8, and its integer sums are exact.
  if (p.a.format == Format::kInt8 && wgmma.pass != hopper::Pass::kWiden) return false;
  if (skinny.turns <= 2) return true;
  const tile::Recipe recipe = tile::plan_tiles(p, device).kernel.recipe;
  const tile::RecipeTraits traits = traits_of(recipe);
  if (traits.is_microscaled()) return false;
  const bool has_bytes = bits_of(p.b.format) == 8;
  if (has_bytes && wgmma.pass == hopper::Pass::kNone && p.b_scale.k_shift > 4) {
    return skinny.microseconds < wgmma.microseconds();
  }
  if (traits.group == 16 || (has_bytes && p.m <= 8)) return true;
  if (skinny.turns > 8) return false;
  const bool is_w4a16 = recipe == tile::Recipe::kW4Bf16 || recipe == tile::Recipe::kW4F16;
  return p.m <= 8 ? !is_w4a16 || !p.b_zero.present() : !is_w4a16 && skinny.teams <= 4;
}

std::optional<hopper::Plan> skinny_plan(const GemmProblem& problem, const Gpu& gpu,
                                        const std::optional<hopper::Plan>& wgmma) {
  const auto skinny = wgmma ? hopper::skinny::plan_for(problem, *gpu.wgmma) : std::nullopt;
  if (!skinny || !skinny_is_faster(*skinny, problem, *wgmma, gpu.info)) return std::nullopt;
  return hopper::Plan{.kernel = *skinny};
}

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
  const auto skinny = skinny_plan(problem, gpu, wgmma);
  if (wgmma && !tiles_may_be_faster(*wgmma, problem)) return skinny.value_or(*wgmma);
  if (const auto winner = tile::winning_plan(problem, gpu.info)) return *winner;
  if (skinny) return *skinny;
  const tile::TilePlan tiles = tile::plan_tiles(problem, gpu.info);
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
  // A weight of this size fills the GPU alone, so that only the tile engine's decode gains
  // from company.
  constexpr int64_t kLargeWeight = 8 << 20;
  if (int64_t{problem.n} * problem.k >= kLargeWeight) {
    if (problem.m > 16) return wgmma;
    if (const auto skinny = skinny_plan(problem, gpu, wgmma)) return skinny;
  }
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
