#include "gpu/tuning.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>

#include "core/split_k.h"

namespace torch_ck::gpu::tile {
namespace {

// In the order of Architecture.
constexpr std::array kFamilies = {"sm_80",  "sm_89", "sm_90", "gfx90a", "gfx942",
                                  "gfx950", "gfx11", "gfx12", "gfx1250"};
static_assert(kFamilies.size() == static_cast<size_t>(Architecture::kGfx1250) + 1);

struct Choice {
  std::string kernel;
  int slices;
};

struct Table {
  std::mutex mutex;
  std::atomic<uint64_t> version = 0;
  std::string card;
  std::multimap<std::array<int, 3>, Choice> choices;  // by N, K and M
};

Table& table() {
  static Table only;
  return only;
}

// The kernels that can run a problem, up to the first recipe that is whole. Later ones do more
// work, so their winners were measured on other formats.
std::vector<TileKernel> rivals(const GemmProblem& problem, Architecture architecture) {
  std::vector<TileKernel> kernels = compiled_kernels(architecture);
  std::erase_if(kernels, [&](TileKernel one) { return !can_run(one, problem, architecture); });
  Recipe last = Recipe::kGeneral;
  for (const TileKernel kernel : kernels) {
    if (kernel.tile == Tile::kMedium) last = std::min(last, kernel.recipe);
  }
  std::erase_if(kernels, [last](TileKernel kernel) { return kernel.recipe > last; });
  return kernels;
}

}  // namespace

std::string card_of(const DeviceInfo& device) {
  return std::string(kFamilies[static_cast<size_t>(device.architecture)]) + '/' +
         std::to_string(device.processors);
}

std::string describe_kernels() {
  std::ostringstream lines;
  for (size_t family = 0; family < kFamilies.size(); ++family) {
    const auto architecture = static_cast<Architecture>(family);
    for (const TileKernel kernel : compiled_kernels(architecture)) {
      const TileShape shape = shape_of(architecture, kernel);
      lines << kFamilies[family] << ' ' << name_of(kernel) << ' ' << shape.m << ' ' << shape.n()
            << ' ' << shape.k() << ' ' << shape.resident << ' ' << shape.waves() << ' '
            << shape.stages << '\n';
    }
  }
  return lines.str();
}

void set_winners(const std::string& card, std::span<const Winner> winners) {
  Table& tuned = table();
  const std::scoped_lock lock(tuned.mutex);
  tuned.card = card;
  tuned.choices.clear();
  for (const Winner& winner : winners) {
    tuned.choices.insert({{winner.n, winner.k, winner.m}, {winner.kernel, winner.slices}});
  }
  ++tuned.version;
}

uint64_t winners_version() { return table().version; }

void require_tuned_card(const DeviceInfo& device) {
  Table& tuned = table();
  const std::scoped_lock lock(tuned.mutex);
  if (tuned.card.empty() || tuned.card == card_of(device)) return;
  throw std::runtime_error("torch_ck: the file in TORCH_CK_TUNING is for a " + tuned.card +
                           " (family/processors), but this GPU is a " + card_of(device) +
                           "; unset the variable, or run `torch-ck tune` on this GPU");
}

std::optional<TilePlan> winning_plan(const GemmProblem& problem, const DeviceInfo& device) {
  Table& tuned = table();
  const std::scoped_lock lock(tuned.mutex);
  if (problem.split_k != 0 || problem.batch_invariant || tuned.card != card_of(device)) {
    return std::nullopt;
  }
  const auto twice = static_cast<int>(lesser<int64_t>(int64_t{2} * problem.m, INT32_MAX));
  const auto end = tuned.choices.lower_bound({problem.n, problem.k, twice});
  for (auto entry = tuned.choices.lower_bound({problem.n, problem.k, problem.m}); entry != end;
       ++entry) {
    const Choice& choice = entry->second;
    if (choice.slices < 1 || choice.slices > k_blocks(problem.k)) continue;
    for (const TileKernel kernel : rivals(problem, device.architecture)) {
      if (name_of(kernel) != choice.kernel) continue;
      GemmProblem sliced = problem;
      sliced.split_k = choice.slices;
      return plan_tiles(sliced, device, kernel);
    }
  }
  return std::nullopt;
}

}  // namespace torch_ck::gpu::tile
