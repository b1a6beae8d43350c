#include "gpu/queue.h"

#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "gpu/hopper/hopper.h"
#include "gpu/mhc/mhc.h"
#include "gpu/moe/hopper/fused.h"
#include "gpu/plan_cache.h"
#include "gpu/quantize/quantize.h"
#include "gpu/tile/gemm.h"

namespace torch_ck::gpu {
namespace {

#ifdef TORCH_CK_HOPPER
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// Lets an H100 test and time the code that AMD GPUs run.
[[maybe_unused]] bool tile_engine_is_forced() {
  static const bool forced = [] {
    const char* setting = std::getenv("TORCH_CK_ENGINE");
    const std::string engine = setting != nullptr ? setting : "";
    if (engine.empty() || engine == "tile") return !engine.empty();
    throw std::runtime_error("torch_ck: TORCH_CK_ENGINE is '" + engine +
                             "'; expected 'tile' or nothing");
  }();
  return forced;
}

void run_wgmma(const Queue& queue, const hopper::Problem& problem, const hopper::Plan& plan) {
  if constexpr (kHasWgmma) {
    const Scratch workspace = queue.scratch(workspace_bytes(problem.first, plan.pass));
    hopper::quant_gemm(problem, plan, workspace.get(), queue.stream);
  }
}

}  // namespace

Gpu Queue::gpu() const {
  const DeviceInfo& info = device_info(device);
  if constexpr (kHasWgmma) {
    if (info.architecture == Architecture::kSm90 && !tile_engine_is_forced()) {
      return {info, hopper::prepared_device(device)};
    }
  }
  return {info};
}

void Queue::run(const GemmProblem& problem) const {
  const Gpu card = gpu();
  thread_local PlanCache plans;
  const DensePlan& chosen = plans.plan(problem, device, card);
  if (const auto* tiles = std::get_if<tile::TilePlan>(&chosen)) {
    run_plan(*tiles, problem, card.info, scratch(tiles->workspace_bytes()).get(), stream);
  } else {
    run_wgmma(*this, problem, std::get<hopper::Plan>(chosen));
  }
}

void Queue::run(const GroupedProblem& problem) const {
  const Gpu card = gpu();
  const ExpertsPlan chosen = plan(problem, card);
  if (const auto* groups = std::get_if<tile::GroupedPlan>(&chosen)) {
    run_plan(*groups, problem, card.info, scratch(groups->tiles.workspace_bytes()).get(), stream);
  } else {
    run_wgmma(*this, problem, std::get<hopper::Plan>(chosen));
  }
}

void Queue::run(std::span<const GemmProblem> problems) const {
  const Gpu card = gpu();
  std::vector<GemmProblem> together;
  for (const GemmProblem& problem : problems) {
    if (const auto apart = plan_apart(problem, card)) {
      run_wgmma(*this, problem, *apart);
    } else {
      together.push_back(problem);
    }
  }
  if (together.empty()) return;
  const tile::ListPlan chosen = tile::plan_list(together, card.info);
  run_plan(chosen, together, card.info, scratch(workspace_bytes(chosen)).get(), stream);
}

void Queue::run(const MoeProblem& problem) const {
  const Gpu card = gpu();
  const MixturePlan chosen = plan(problem, card);
  if (const auto* decode = std::get_if<moe::DecodePlan>(&chosen)) {
    run_plan(*decode, problem, card.info, scratch(workspace_bytes(problem, *decode)).get(), stream);
  } else if (const auto* sorted = std::get_if<moe::SortedPlan>(&chosen)) {
    run_plan(*sorted, problem, card.info, scratch(workspace_bytes(problem, *sorted)).get(), stream,
             [this](const GroupedProblem& product) { run(product); });
  } else if constexpr (kHasWgmma) {
    if (const auto* fused = std::get_if<moe::FusedPlan>(&chosen)) {
      run_plan(*fused, problem, card.info, scratch(workspace_bytes(problem, *fused)).get(), stream);
    } else {
      const auto& few = std::get<moe::StreamPlan>(chosen);
      run_plan(few, problem, card.info, scratch(workspace_bytes(problem, few)).get(), stream);
    }
  }
}

void Queue::run(const QuantizeProblem& problem) const {
  const DeviceInfo& info = device_info(device);
  quantize(problem, info, scratch(workspace_bytes(problem, info)).get(), stream);
}

void Queue::run(const MhcPreProblem& problem) const {
  const DeviceInfo& info = device_info(device);
  mhc_pre(problem, info, scratch(workspace_bytes(problem, info)).get(), stream);
}

void Queue::run(const MhcPostProblem& problem) const {
  mhc_post(problem, device_info(device), stream);
}

}  // namespace torch_ck::gpu
