#include "gpu/tile/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <random>

#include "core/split_k.h"
#include "gpu/tile/cost_model.h"

namespace torch_ck::gpu::tile {
namespace {

// A batch-invariant call is planned as if it had this many tokens.
constexpr int kInvariantTokens = 64;

// Up to this many, only tiles of no more tokens are worth ranking.
constexpr int kMostDecodeTokens = 16;

// HIP allows 2^32 threads along x.
constexpr int64_t kMostTiles = int64_t{1} << 22;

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
  const bool decodable =
      !is_fp8(scale.format) || traits.is_nvfp4() || (traits.takes_fp8_scales() && own_e4m3);
  return !scale.varies_along_k() || (coarse_enough && decodable);
}

bool scales_fit(const GemmProblem& problem, const RecipeTraits& traits, Architecture architecture) {
  const BlockValues& b_scale = problem.b_scale;
  if (!fits_main_loop(problem.a_scale, traits, architecture) ||
      !fits_main_loop(b_scale, traits, architecture) || !has_short_k_stride(problem.b_zero))
    return false;
  if (traits.scaling == Scaling::kFolded) {
    const bool is_e4m3 = b_scale.format == Format::kE4M3 || b_scale.format == Format::kE4M3Fnuz;
    const bool folds_tokens = traits.is_nvfp4() && bits_of(problem.a.format) == 4 &&
                              problem.a_scale.format == Format::kE4M3;
    return problem.b.format == Format::kFp4 &&
           (traits.is_nvfp4() ? is_e4m3 : b_scale.format == Format::kE8M0) &&
           b_scale.varies_along_k() && (folds_tokens || !problem.a_scale.varies_along_k()) &&
           problem.k <= longest_chain(architecture);
  }
  if (traits.scaling == Scaling::kNone) {
    // Beyond this, K products of -128 by -128 overflow int32.
    return !problem.a_scale.varies_along_k() && !b_scale.varies_along_k() && problem.k < 1 << 17;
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
  const bool nibbles_fit = traits.takes_nibbles(architecture) && bits_of(problem.a.format) == 4;
  return (nibbles_fit || fits(problem.a.format, traits.activation_bits)) &&
         fits(problem.b.format, traits.weight_bits);
}

bool fits_recipe(Recipe recipe, const GemmProblem& problem, Architecture architecture) {
  if (recipe == Recipe::kGeneral) return true;
  const RecipeTraits traits = traits_of(recipe);
  const bool whole_chunks =
      problem.k > 0 && problem.k % (8 * kChunkBytes / traits.weight_bits) == 0;
  return whole_chunks && problem.b.chunks_are_aligned() &&
         formats_fit(problem, traits, architecture) && scales_fit(problem, traits, architecture);
}

// The pipelined loops address each tensor with offsets of 32 bits.
bool has_short_offsets(const GemmProblem& problem) {
  constexpr double kLimit = 0x1p32;
  const auto operand_fits = [&](const Operand& operand) {
    const double tiles = std::ceil(static_cast<double>(operand.stored_rows) / kTileRows);
    return tiles * static_cast<double>(operand.tile_stride) + 2.0 * problem.k < kLimit;
  };
  const auto values_fit = [&](const BlockValues& values, const Operand& of) {
    const auto last = values.index(static_cast<int>(of.stored_rows - 1), problem.k - 1);
    return 4 * static_cast<double>(last + 1) < kLimit;
  };
  return operand_fits(problem.a) && operand_fits(problem.b) &&
         values_fit(problem.a_scale, problem.a) && values_fit(problem.b_scale, problem.b) &&
         values_fit(problem.b_zero, problem.b);
}

// What a pipelined loop asks beyond its recipe, so that it needs no branch.
bool fits_pipelined_loop(const GemmProblem& problem, const RecipeTraits& traits,
                         const TileShape& shape, Architecture architecture) {
  if (problem.k < shape.k() || !has_short_offsets(problem)) return false;
  if (is_nvidia(architecture) && !problem.a.chunks_are_aligned()) return false;
  const auto comes_in_words = [&](const BlockValues& codes) {
    return int64_t{1} << codes.k_shift == traits.group && codes.k_stride == 1;
  };
  switch (traits.scaling) {
    case Scaling::kTokenAndBlock:
      return !problem.b_scale.varies_along_k() ||
             int64_t{1} << problem.b_scale.row_shift >= kLeastScaleBlock;
    case Scaling::kColumn: return problem.b.format == Format::kInt4;
    case Scaling::kFolded: return comes_in_words(problem.b_scale);
    case Scaling::kHardware:
      return comes_in_words(problem.a_scale) && comes_in_words(problem.b_scale);
    default: return true;
  }
}

struct Candidate {
  TileKernel kernel;
  int slices = 1;
  double cycles = std::numeric_limits<double>::infinity();
};

Candidate cheapest_split(const GemmProblem& problem, const DeviceInfo& device, TileKernel kernel) {
  const int tokens = problem.batch_invariant ? kInvariantTokens : problem.m;
  const TileShape shape = shape_of(device.architecture, kernel);
  const Costs& costs = costs_of(device.architecture);
  const auto candidate = [&](int slices) {
    return Candidate{
        kernel, slices,
        estimated_cycles(problem, tokens, device, kernel.recipe, shape, slices, costs)};
  };
  if (problem.split_k != 0) return candidate(problem.split_k);

  // Slices beyond those that fill the GPU twice only add partial sums.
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
  TilePlan plan{
      .kernel = chosen.kernel,
      .slices = chosen.slices,
      .panel_tokens = static_cast<int>(std::min<int64_t>(tokens, problem.m)),
      .panel_columns = static_cast<int>(std::min<int64_t>(units * kPanelColumnUnit, problem.n))};

  // Under permuteN a tile's columns are consecutive only if it has all their repeats.
  const bool has_all_repeats = kTileRows << problem.b.permutation.log2_repeats <= shape.n();
  if (can_reduce_in_launch(architecture, chosen.kernel.recipe, shape) && has_all_repeats &&
      plan.slices > 1 && plan.slices <= kMostSlicesInLaunch &&
      plan.workspace_bytes() <= kWorkspaceLimit / 2) {
    plan.flags = ceil_div(plan.panel_tokens, shape.m) * ceil_div(plan.panel_columns, shape.n()) *
                 plan.slices;
  }
  return plan;
}

}  // namespace

uint64_t draw_done_flag() {
  thread_local std::mt19937_64 generator = [] {
    std::random_device device;
    std::seed_seq seed{device(), device(), device(), device()};
    return std::mt19937_64(seed);
  }();
  return generator() | 1;
}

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
  if (!fits_recipe(kernel.recipe, problem, architecture) || !is_compiled(architecture, kernel))
    return false;
  const TileShape shape = shape_of(architecture, kernel);
  return !shape.is_pipelined() ||
         fits_pipelined_loop(problem, traits_of(kernel.recipe), shape, architecture);
}

std::vector<TileKernel> kernels_for(const GemmProblem& problem, Architecture architecture) {
  std::vector<TileKernel> kernels;
  for (int index = 0; index < kRecipeCount; ++index) {
    const auto recipe = static_cast<Recipe>(index);
    if (!fits_recipe(recipe, problem, architecture)) continue;
    for (int tile = 0; tile < kTileCount; ++tile) {
      const TileKernel kernel{recipe, static_cast<Tile>(tile)};
      const TileShape shape = shape_of(architecture, kernel);
      // Whether a pipelined loop can run depends on the activations, and so would the bits.
      if (shape.is_pipelined() && problem.batch_invariant) continue;
      if (shape.is_pipelined() && problem.m <= kMostDecodeTokens && shape.m > kMostDecodeTokens)
        continue;
      if (can_run(kernel, problem, architecture)) kernels.push_back(kernel);
    }
    // Later recipes do more work. One that lacks this tile only adds to the next.
    if (is_compiled(architecture, {recipe, Tile::kDecode})) break;
  }
  const auto m_of = [&](TileKernel kernel, bool pipelined) {
    const TileShape shape = shape_of(architecture, kernel);
    return shape.is_pipelined() == pipelined ? shape.m : 0;
  };
  // A pipelined loop beats a double-buffered one of its size, whatever their two models say.
  if (std::ranges::any_of(kernels, [&](TileKernel kernel) { return m_of(kernel, true) == 64; })) {
    std::erase_if(kernels, [&](TileKernel kernel) { return m_of(kernel, false) >= 64; });
  }
  return kernels;
}

TilePlan plan_tiles(const GemmProblem& problem, const DeviceInfo& device) {
  Candidate best;
  for (const TileKernel kernel : kernels_for(problem, device.architecture)) {
    const Candidate next = cheapest_split(problem, device, kernel);
    if (next.cycles < best.cycles) best = next;
  }
  return with_panels(problem, device.architecture, best);
}

TilePlan plan_tiles(const GemmProblem& problem, const DeviceInfo& device, TileKernel kernel) {
  return with_panels(problem, device.architecture, cheapest_split(problem, device, kernel));
}

}  // namespace torch_ck::gpu::tile
