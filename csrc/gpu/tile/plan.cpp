#include "gpu/tile/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/split_k.h"

namespace torch_ck::gpu::tile {
namespace {

// A batch-invariant call is planned as if it had this many tokens.
constexpr int kInvariantTokens = 64;

// HIP allows 2^32 threads along x.
constexpr int64_t kMostTiles = int64_t{1} << 22;

// The cost model counts one processor's cycles. Its constants were fitted on an H100.
constexpr double kMemoryBytesPerCycle = 13;  // a processor's share, when all of them read
constexpr double kCacheBytesPerCycle = 140;
constexpr double kStageLatency = 900;
constexpr double kBlockOverhead = 4000;
constexpr double kReductionLaunch = 3150;
constexpr double kProductsPerCycle = 770;  // of 16-bit elements
constexpr double kWidenedPerCycle = 120;

// The main loop holds that stride in 32 bits.
bool has_short_k_stride(const BlockValues& values) {
  return !values.varies_along_k() ||
         values.k_stride * bits_of(values.format) / 8 <= std::numeric_limits<uint32_t>::max();
}

// Whether the main loop can apply `scale` while it walks K.
bool fits_main_loop(const BlockValues& scale, const RecipeTraits& traits,
                    Architecture architecture) {
  if (!has_short_k_stride(scale)) return false;
  const bool coarse_enough = scale.k_shift >= std::countr_zero(static_cast<unsigned>(traits.group));
  if (traits.scaling == Scaling::kHardware) {
    return scale.present() && scale.format == Format::kE8M0 && coarse_enough;
  }
  const bool own_e4m3 =
      has_fp8(architecture) && scale.format == format_of(Math::kFp8, architecture);
  const bool decodable = !is_fp8(scale.format) || (traits.takes_fp8_scales() && own_e4m3);
  return !scale.varies_along_k() || (coarse_enough && decodable);
}

bool scales_fit(const GemmProblem& problem, const RecipeTraits& traits, Architecture architecture) {
  const BlockValues& b_scale = problem.b_scale;
  if (!fits_main_loop(problem.a_scale, traits, architecture) ||
      !fits_main_loop(b_scale, traits, architecture) || !has_short_k_stride(problem.b_zero))
    return false;
  if (traits.scaling == Scaling::kFolded) {
    return problem.b.format == Format::kFp4 && b_scale.format == Format::kE8M0 &&
           b_scale.varies_along_k() && !problem.a_scale.varies_along_k() &&
           problem.k <= longest_chain(architecture);
  }
  if (traits.scaling == Scaling::kColumn) return !problem.a_scale.varies_along_k();
  if (traits.scaling != Scaling::kTokenAndBlock || !b_scale.varies_along_k()) return true;
  // Under permuteN the 16 columns of a fragment are spread over 16 * repeats.
  return b_scale.row_shift >= 4 + problem.b.permutation.log2_repeats;
}

bool formats_fit(const GemmProblem& problem, const RecipeTraits& traits,
                 Architecture architecture) {
  const auto fits = [&](Format format, int bits) {
    return bits == bits_of(traits.math) ? format == format_of(traits.math, architecture)
                                        : bits_of(format) == bits;
  };
  // FP8 holds every INT4 value, but not its difference from any zero point.
  if (problem.b_zero.present() && bits_of(traits.math) != 16) return false;
  return fits(problem.a.format, traits.activation_bits) &&
         fits(problem.b.format, traits.weight_bits);
}

double estimated_cycles(const GemmProblem& problem, int tokens, const DeviceInfo& device,
                        TileKernel kernel, int slices) {
  const TileShape shape = shape_of(device.architecture, kernel);
  const int math_bits = bits_of(traits_of(kernel.recipe).math);
  const double weight_bytes = bits_of(problem.b.format) / 8.0;
  const double activation_bytes = bits_of(problem.a.format) / 8.0;
  const double columns = shape.n();

  const double processors = std::max(1, device.processors);

  // What one element of K costs a block, however many others share its processor.
  const double busy = (columns * weight_bytes + shape.m * activation_bytes) / kCacheBytesPerCycle +
                      columns * shape.m * math_bits / 16 / kProductsPerCycle +
                      (math_bits == 16 ? columns / kWidenedPerCycle : 0);
  const double depth = ceil_div(max_split_k(problem.k), slices) * double{kBlockK};
  const double stages = std::ceil(depth / shape.k());

  // Resident blocks wait for memory together.
  const double blocks = std::ceil(problem.n / columns) * ceil_div(tokens, shape.m) * slices;
  const double blocks_each = std::ceil(blocks / processors);
  const double rounds = std::ceil(blocks_each / shape.resident);
  const double processing =
      rounds * (kBlockOverhead + stages * kStageLatency) + blocks_each * stages * shape.k() * busy;

  const double bandwidth = kMemoryBytesPerCycle * processors;
  const double memory = weight_bytes * problem.n * problem.k / bandwidth;
  const double partial_bytes = double{sizeof(float)} * slices * tokens * problem.n;
  const double reduction = slices == 1 ? 0 : kReductionLaunch + partial_bytes / bandwidth;
  // The two limits overlap, but never perfectly.
  return std::hypot(processing, memory) + reduction;
}

struct Candidate {
  TileKernel kernel;
  int slices = 1;
  double cycles = std::numeric_limits<double>::infinity();
};

Candidate cheapest_split(const GemmProblem& problem, const DeviceInfo& device, TileKernel kernel) {
  const int tokens = problem.batch_invariant ? kInvariantTokens : problem.m;
  const auto candidate = [&](int slices) {
    return Candidate{kernel, slices, estimated_cycles(problem, tokens, device, kernel, slices)};
  };
  if (problem.split_k != 0) return candidate(problem.split_k);

  // Slices beyond those that fill the GPU twice only add partial sums.
  const TileShape shape = shape_of(device.architecture, kernel);
  const int64_t tiles = int64_t{ceil_div(tokens, shape.m)} * ceil_div(problem.n, shape.n());
  const int64_t most = std::min<int64_t>(max_split_k(problem.k),
                                         int64_t{2} * shape.resident * device.processors / tiles);
  Candidate best = candidate(1);
  for (int slices = 2; slices <= most; slices += 1 + slices / 8) {
    if (const Candidate next = candidate(slices); next.cycles < best.cycles) best = next;
  }
  return best;
}

TilePlan with_panels(const GemmProblem& problem, Architecture architecture,
                     const Candidate& chosen) {
  const TileShape shape = shape_of(architecture, chosen.kernel);
  const int64_t unit_tiles = kPanelColumnUnit / shape.n();
  // A panel's size, in tokens times units of columns.
  int64_t budget = kMostTiles / unit_tiles * shape.m;
  const int64_t unit_bytes = sizeof(float) * chosen.slices *
                             std::min<int64_t>(kPanelColumnUnit, round_up<int64_t>(problem.n, 8));
  if (chosen.slices > 1) budget = std::min<int64_t>(budget, kWorkspaceLimit / unit_bytes);

  // Give up columns rather than go below one tile of tokens.
  const int64_t units =
      std::clamp<int64_t>(budget / shape.m, 1, ceil_div(problem.n, kPanelColumnUnit));
  int64_t tokens = std::max<int64_t>(1, budget / units);
  if (tokens > shape.m) tokens -= tokens % shape.m;
  return {
      .kernel = chosen.kernel,
      .slices = chosen.slices,
      .panel_tokens = static_cast<int>(std::min<int64_t>(tokens, problem.m)),
      .panel_columns = static_cast<int>(std::min<int64_t>(units * kPanelColumnUnit, problem.n))};
}

}  // namespace

std::vector<TileKernel> compiled_kernels(Architecture architecture) {
  std::vector<TileKernel> kernels;
  for (int recipe = 0; recipe < kRecipeCount; ++recipe) {
    for (int tile = 0; tile < kTileCount; ++tile) {
      const TileKernel kernel{static_cast<Recipe>(recipe), static_cast<Tile>(tile)};
      if (is_compiled(architecture, kernel)) kernels.push_back(kernel);
    }
  }
  return kernels;
}

std::string name_of(TileKernel kernel) {
  return std::string(traits_of(kernel.recipe).name) + "/" +
         kTileNames.at(static_cast<size_t>(kernel.tile));
}

bool can_run(TileKernel kernel, const GemmProblem& problem, Architecture architecture) {
  if (!is_compiled(architecture, kernel)) return false;
  if (kernel.recipe == Recipe::kGeneral) return true;
  const RecipeTraits traits = traits_of(kernel.recipe);
  const bool whole_chunks =
      problem.k > 0 && problem.k % (8 * kChunkBytes / traits.weight_bits) == 0;
  return whole_chunks && problem.b.chunks_are_aligned() &&
         formats_fit(problem, traits, architecture) && scales_fit(problem, traits, architecture);
}

TilePlan plan_tiles(const GemmProblem& problem, const DeviceInfo& device) {
  // The first recipe that fits does the least work, which leaves its tiles to be ranked.
  Candidate best;
  for (int recipe = 0; recipe < kRecipeCount && std::isinf(best.cycles); ++recipe) {
    for (int tile = 0; tile < kTileCount; ++tile) {
      const TileKernel kernel{static_cast<Recipe>(recipe), static_cast<Tile>(tile)};
      if (!can_run(kernel, problem, device.architecture)) continue;
      const Candidate next = cheapest_split(problem, device, kernel);
      if (next.cycles < best.cycles) best = next;
    }
  }
  return with_panels(problem, device.architecture, best);
}

TilePlan plan_tiles(const GemmProblem& problem, const DeviceInfo& device, TileKernel kernel) {
  return with_panels(problem, device.architecture, cheapest_split(problem, device, kernel));
}

}  // namespace torch_ck::gpu::tile
