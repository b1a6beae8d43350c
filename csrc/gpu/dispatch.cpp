#include "gpu/dispatch.h"

#include <array>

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

std::string tile_name(int m, int n) { return std::to_string(m) + "x" + std::to_string(n); }

KernelChoice choice_of(const hopper::Plan& plan) {
  const hopper::Tile& tile = hopper::kTiles[plan.tile];
  return {"wgmma",
          (tile.decode ? "fp8/decode/" : "fp8/prefill/") + tile_name(tile.tokens, tile.channels),
          plan.slices};
}

KernelChoice choice_of(const hopper::mixed::Plan& plan) {
  return {"wgmma", "mixed/" + tile_name(plan.tokens(), hopper::mixed::kChannels), plan.slices};
}

KernelChoice choice_of(const tile::TilePlan& plan) {
  return {"tile", name_of(plan.kernel), plan.slices};
}

KernelChoice choice_of(const tile::GroupedPlan& plan) { return choice_of(plan.tiles); }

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
  if (gpu.wgmma && !problem.outer_scale.present()) {
    if (const auto fp8 = hopper::best_plan(problem, *gpu.wgmma)) return *fp8;
    if (const auto mixed = hopper::mixed::best_plan(problem, *gpu.wgmma)) return *mixed;
  }
  return tile::plan_tiles(problem, gpu.info);
}

ExpertsPlan plan(const GroupedProblem& problem, const Gpu& gpu) {
  if (gpu.wgmma && !problem.first.outer_scale.present() && problem.a_rows == nullptr) {
    if (const auto fp8 = hopper::best_plan(problem, *gpu.wgmma)) return *fp8;
  }
  return tile::plan_groups(problem, gpu.info);
}

KernelChoice explain(const GemmProblem& problem, const Gpu& gpu) {
  return std::visit([](const auto& chosen) { return choice_of(chosen); }, plan(problem, gpu));
}

KernelChoice explain(const GroupedProblem& problem, const Gpu& gpu) {
  return std::visit([](const auto& chosen) { return choice_of(chosen); }, plan(problem, gpu));
}

}  // namespace torch_ck::gpu
