#include "gpu/tile/grouped_plan.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>

#include "core/split_k.h"

namespace torch_ck::gpu::tile {
namespace {

constexpr double kLargestSize = std::numeric_limits<int>::max();

// A grouped GEMM launches at most this many times the blocks that are sure to be resident. On AMD
// more than those often fit, and a last round that is part empty costs less when rounds are short.
int most_rounds(Architecture architecture) { return is_nvidia(architecture) ? 2 : 8; }

// Task numbers have 32 bits.
constexpr int64_t kMostTasks = int64_t{1} << 30;

// At least as many as there are: permuteN may spread the last columns over further tiles.
int64_t tiles_n(int columns, const TileShape& shape) {
  return round_up<int64_t>(columns, kPanelColumnUnit) / shape.n();
}

// ---- Experts

int most_active_experts(const GroupedProblem& problem) {
  return std::min(problem.experts, problem.first.m);
}

// A dense problem of the same cost: the active experts side by side, each with its share of the
// tokens. Its weights are aligned only if all experts' are.
GemmProblem dense_equivalent(const GroupedProblem& problem) {
  const bool second_decides = problem.experts > 1 && problem.first.b.chunks_are_aligned();
  GemmProblem dense = problem.with_expert(second_decides ? 1 : 0);
  if (dense.batch_invariant) return dense;
  const int active = most_active_experts(problem);
  dense.m = ceil_div(dense.m, active);
  dense.n = static_cast<int>(std::min(static_cast<double>(dense.n) * active, kLargestSize));
  return dense;
}

TilePlan with_split(GemmProblem problem, const DeviceInfo& device, TileKernel kernel, int slices) {
  problem.split_k = slices;
  return plan_tiles(problem, device, kernel);
}

GroupedPlan grouped_like(const TilePlan& dense, const GroupedProblem& problem,
                         const DeviceInfo& device) {
  const TilePlan tiles = with_split(problem.first, device, dense.kernel, dense.slices);
  const TileShape shape = shape_of(device.architecture, tiles.kernel);
  // Each active expert may end in a tile of one token.
  const int64_t active = std::min(most_active_experts(problem), tiles.panel_tokens);
  const int64_t tiles_m = active + (tiles.panel_tokens - active) / shape.m;
  const int64_t tasks = tiles_m * ceil_div(tiles.panel_columns, shape.n()) * tiles.slices;
  const int64_t most =
      most_rounds(device.architecture) * shape.resident * std::max(1, device.processors);
  return {.tiles = tiles, .blocks = static_cast<int>(std::min(tasks, most))};
}

// ---- Lists

using Indices = std::vector<size_t>;
using Members = std::vector<ListLaunch::Member>;

// A medium tile takes all that its recipe does.
bool takes(Recipe recipe, const GemmProblem& problem, const DeviceInfo& device) {
  return can_run({recipe, Tile::kMedium}, problem, device.architecture);
}

Recipe own_recipe(const GemmProblem& problem, const DeviceInfo& device) {
  int recipe = 0;
  while (!takes(static_cast<Recipe>(recipe), problem, device)) ++recipe;
  return static_cast<Recipe>(recipe);
}

// The problems of each recipe. Where one problem's scales happen to suit a narrower recipe than the
// others', as when K is a single group, it goes with the others.
std::map<Recipe, Indices> by_recipe(std::span<const GemmProblem> problems,
                                    const DeviceInfo& device) {
  std::vector<Recipe> own;
  Recipe widest{};
  for (const GemmProblem& problem : problems) {
    own.push_back(own_recipe(problem, device));
    if (own.back() != Recipe::kGeneral) widest = std::max(widest, own.back());
  }
  std::map<Recipe, Indices> groups;
  for (size_t i = 0; i < problems.size(); ++i) {
    Indices& group = groups[takes(widest, problems[i], device) ? widest : own[i]];
    group.push_back(i);
    if (own[i] == widest) std::swap(group.front(), group.back());  // see common_kernel()
  }
  return groups;
}

// The kernel for a dense problem that costs as much as the group does, and that has the tokens and
// the depth at which the group spends its median moment. The first problem supplies the recipe.
TileKernel common_kernel(std::span<const GemmProblem> problems, Indices group,
                         const DeviceInfo& device) {
  // With fewer tokens than this, the time is that of reading the weights.
  constexpr int kFreeTokens = 32;
  const auto column_cost = [](const GemmProblem& problem) {
    return static_cast<double>(greater(problem.m, kFreeTokens)) * greater(problem.k, 1);
  };
  const auto cost = [&](size_t i) { return column_cost(problems[i]) * problems[i].n; };
  const GemmProblem& first = problems[group.front()];
  const double total = std::transform_reduce(group.begin(), group.end(), 0.0, std::plus(), cost);
  std::ranges::sort(group, {}, [&](size_t i) { return std::pair(problems[i].m, i); });
  auto median = group.begin();
  for (double so_far = cost(*median); so_far < total / 2;) so_far += cost(*++median);

  GemmProblem dense = first;
  dense.m = problems[*median].m;
  dense.k = problems[*median].k;
  if (own_recipe(dense, device) != own_recipe(first, device)) dense.k = first.k;
  dense.n = static_cast<int>(std::clamp(total / column_cost(dense), 1.0, kLargestSize));
  dense.split_k = 0;
  const TileKernel kernel = plan_tiles(dense, device).kernel;
  const auto runs = [&](size_t i) { return can_run(kernel, problems[i], device.architecture); };
  return std::ranges::all_of(group, runs) ? kernel
                                          : TileKernel{own_recipe(first, device), Tile::kMedium};
}

int64_t tiles_of(const GemmProblem& problem, const TileShape& shape) {
  return ceil_div(problem.m, shape.m) * tiles_n(problem.n, shape);
}

// A problem is split no more than it would be alone, and only where its tiles are longer than a
// resident block's share of the whole group.
void add_members(std::span<const GemmProblem> problems, const Indices& group,
                 const DeviceInfo& device, TileKernel kernel, Members& members) {
  const TileShape shape = shape_of(device.architecture, kernel);
  double total = 0;
  for (const size_t i : group) {
    total += static_cast<double>(ceil_div(problems[i].m, shape.m)) *
             ceil_div(problems[i].n, shape.n()) * max_split_k(problems[i].k);
  }
  const double share = total / shape.resident / std::max(1, device.processors);
  for (const size_t i : group) {
    const GemmProblem& problem = problems[i];
    TilePlan plan = plan_tiles(problem, device, kernel);
    const double useful = std::max(1.0, max_split_k(problem.k) / share);
    if (problem.split_k == 0 && !problem.batch_invariant && useful < plan.slices) {
      plan = with_split(problem, device, kernel, static_cast<int>(useful));
    }
    members.push_back({i, plan});
  }
}

ListPlan pack(std::span<const GemmProblem> problems, Members members, const DeviceInfo& device) {
  const auto is_one_panel = [&](const ListLaunch::Member& member) {
    const GemmProblem& problem = problems[member.index];
    return member.plan.panel_tokens == problem.m && member.plan.panel_columns == problem.n;
  };
  const auto kind = [&](const ListLaunch::Member& member) {
    const GemmProblem& problem = problems[member.index];
    return std::tuple(is_one_panel(member), member.plan.kernel.recipe, member.plan.kernel.tile,
                      problem.a.format, problem.b.format, problem.a_scale.format,
                      problem.b_scale.format);
  };
  // Long tasks start first, so that short ones fill the gaps at the end.
  std::ranges::sort(members, {}, [&](const ListLaunch::Member& member) {
    return std::tuple(kind(member), -problems[member.index].k / member.plan.slices, member.index);
  });

  ListPlan launches;
  size_t bytes = 0;
  int64_t tasks = 0;
  for (const ListLaunch::Member& member : members) {
    const TilePlan& plan = member.plan;
    const TileShape shape = shape_of(device.architecture, plan.kernel);
    const int64_t own_tasks =
        is_one_panel(member) ? tiles_of(problems[member.index], shape) * plan.slices : kMostTasks;
    bytes += plan.workspace_bytes();
    tasks += own_tasks;
    if (launches.empty() || kind(member) != kind(launches.back().members.front()) ||
        bytes > kWorkspaceLimit || tasks > kMostTasks) {
      launches.emplace_back();
      bytes = plan.workspace_bytes();
      tasks = own_tasks;
    }
    launches.back().members.push_back(member);
  }
  return launches;
}

}  // namespace

GroupedPlan plan_groups(const GroupedProblem& problem, const DeviceInfo& device) {
  return grouped_like(plan_tiles(dense_equivalent(problem), device), problem, device);
}

GroupedPlan plan_groups(const GroupedProblem& problem, const DeviceInfo& device,
                        TileKernel kernel) {
  return grouped_like(plan_tiles(dense_equivalent(problem), device, kernel), problem, device);
}

bool can_activate(const GemmProblem& first, const Activation& activation) {
  // The columns that a main loop gives one scale must lie in one block, among the up rows too.
  return first.b.permutation.is_identity() &&
         (!activation.has_halves() || first.n / 2 % kLeastScaleBlock == 0);
}

bool can_quantize(TileKernel kernel, Architecture architecture, const Activation& activation,
                  const InputFormat& input) {
  const RecipeTraits traits = traits_of(kernel.recipe);
  const int channels = shape_of(architecture, kernel).n() / (activation.gated ? 2 : 1);
  const bool has_whole_groups =
      input.k_shift == kWholeAxis ? !input.needs_whole_row() : 1 << input.k_shift <= channels;
  return input.format == epilogue_format(traits.math, traits.activation_bits, architecture) &&
         (input.scale_format == Format::kFloat32 || input.scale_format == Format::kE8M0) &&
         has_whole_groups;
}

size_t ListLaunch::partial_bytes() const {
  size_t bytes = 0;
  for (const Member& member : members) bytes += member.plan.workspace_bytes();
  return bytes;
}

ListPlan plan_list(std::span<const GemmProblem> problems, const DeviceInfo& device) {
  Members members;
  if (problems.size() == 1 || std::ranges::any_of(problems, &GemmProblem::batch_invariant)) {
    for (size_t i = 0; i < problems.size(); ++i) {
      members.push_back({i, plan_tiles(problems[i], device)});
    }
  } else {
    for (const auto& [recipe, group] : by_recipe(problems, device)) {
      add_members(problems, group, device, common_kernel(problems, group, device), members);
    }
  }
  return pack(problems, std::move(members), device);
}

ListPlan plan_list(std::span<const GemmProblem> problems, const DeviceInfo& device,
                   TileKernel kernel) {
  Indices all(problems.size());
  std::iota(all.begin(), all.end(), size_t{0});
  Members members;
  add_members(problems, all, device, kernel, members);
  return pack(problems, std::move(members), device);
}

}  // namespace torch_ck::gpu::tile
