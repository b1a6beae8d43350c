// The tile engine's kernels: what each multiplies, in what tiles, and on which GPUs. The planner
// and the kernels read the same tables.
#pragma once

#include <cstdint>

#include "core/base.h"
#include "core/format.h"
#include "core/layout.h"
#include "gpu/platform/device.h"

namespace torch_ck::gpu::tile {

// How scales that vary along K are applied. The others wait for the epilogue.
enum class Scaling : uint8_t {
  kTokenAndTile,  // one for each token, and one for each 16 rows of weights
  kTokenAndRow,
  kRow,       // the activations' scale does not vary
  kHardware,  // E8M0 on both sides, applied by the instruction
  kFolded,    // E8M0 on FP4 weights, applied as they widen; the activations' scale does not vary
};

// In the order of preference. W and A give the bits of weights and activations that are widened
// on their way to the instruction. "Fine" recipes take scale groups of 32.
enum class Recipe : uint8_t {
  kFp8,
  kFp8RowGroups,
  kBf8,
  kInt8,
  kMxFp8,
  kMxFp4,
  kW4Fp8,
  kMxFp4A8,
  kMxFp4Bf16,
  kW8A8,
  kW8A8Fine,
  kW4A8,
  kW4A8Fine,
  kW8Bf16,
  kW8F16,
  kW4Bf16,
  kW4F16,
  kW4Bf16Fine,
  kW4F16Fine,
  kGeneral,  // every problem, in a kernel of its own
};

enum class Tile : uint8_t { kNarrow, kDecode, kMedium, kPrefill };

inline constexpr int kRecipeCount = static_cast<int>(Recipe::kGeneral) + 1;
inline constexpr int kTileCount = static_cast<int>(Tile::kPrefill) + 1;

struct TileKernel {
  Recipe recipe = Recipe::kGeneral;
  Tile tile = Tile::kMedium;

  bool operator==(const TileKernel&) const = default;
};

struct RecipeTraits {
  Math math;
  int weight_bits;
  int activation_bits;
  Scaling scaling;
  int group;  // the fewest elements of K that a scale may cover

  // Composable Kernel's INT4 weights meet 8-bit activations under scales in the GPU's own e4m3.
  [[nodiscard]] CK_HOST_DEVICE constexpr bool takes_fp8_scales() const {
    return weight_bits == 4 && activation_bits == 8 && group == 128;
  }

  // Whether the main loop takes E8M0 codes as they are.
  [[nodiscard]] CK_HOST_DEVICE constexpr bool is_microscaled() const {
    return scaling == Scaling::kHardware || scaling == Scaling::kFolded;
  }
};

CK_HOST_DEVICE constexpr RecipeTraits traits_of(Recipe recipe) {
  switch (recipe) {
    case Recipe::kFp8: return {Math::kFp8, 8, 8, Scaling::kTokenAndTile, 128};
    case Recipe::kFp8RowGroups: return {Math::kFp8, 8, 8, Scaling::kTokenAndRow, 128};
    case Recipe::kBf8: return {Math::kBf8, 8, 8, Scaling::kTokenAndRow, 128};
    case Recipe::kInt8: return {Math::kInt8, 8, 8, Scaling::kTokenAndTile, 128};
    case Recipe::kMxFp8: return {Math::kFp8, 8, 8, Scaling::kHardware, 32};
    case Recipe::kMxFp4: return {Math::kFp4, 4, 4, Scaling::kHardware, 32};
    case Recipe::kW4Fp8: return {Math::kFp8, 4, 8, Scaling::kTokenAndRow, 128};
    case Recipe::kMxFp4A8: return {Math::kBFloat16, 4, 8, Scaling::kFolded, 32};
    case Recipe::kMxFp4Bf16: return {Math::kBFloat16, 4, 16, Scaling::kFolded, 32};
    case Recipe::kW8A8: return {Math::kBFloat16, 8, 8, Scaling::kTokenAndRow, 128};
    case Recipe::kW8A8Fine: return {Math::kBFloat16, 8, 8, Scaling::kTokenAndRow, 32};
    case Recipe::kW4A8: return {Math::kBFloat16, 4, 8, Scaling::kTokenAndRow, 128};
    case Recipe::kW4A8Fine: return {Math::kBFloat16, 4, 8, Scaling::kTokenAndRow, 32};
    case Recipe::kW8Bf16: return {Math::kBFloat16, 8, 16, Scaling::kRow, 128};
    case Recipe::kW8F16: return {Math::kFloat16, 8, 16, Scaling::kRow, 128};
    case Recipe::kW4Bf16: return {Math::kBFloat16, 4, 16, Scaling::kRow, 128};
    case Recipe::kW4F16: return {Math::kFloat16, 4, 16, Scaling::kRow, 128};
    case Recipe::kW4Bf16Fine: return {Math::kBFloat16, 4, 16, Scaling::kRow, 32};
    case Recipe::kW4F16Fine: return {Math::kFloat16, 4, 16, Scaling::kRow, 32};
    case Recipe::kGeneral: break;
  }
  return {Math::kBFloat16, 16, 16, Scaling::kTokenAndRow, 16};
}

CK_HOST_DEVICE constexpr bool has_recipe(Architecture architecture, Recipe recipe) {
  const RecipeTraits traits = traits_of(recipe);
  if (traits.scaling == Scaling::kHardware) {
    return architecture == Architecture::kGfx950 || architecture == Architecture::kGfx1250;
  }
  // Hopper's mma.sync has no FP8, so there the weights would be converted twice.
  if (recipe == Recipe::kW4Fp8 && architecture == Architecture::kSm90) return false;
  // The smallest scales give bfloat16 subnormals, which these GPUs are known to keep.
  if (traits.scaling == Scaling::kFolded) {
    return is_nvidia(architecture) || architecture == Architecture::kGfx942 ||
           architecture == Architecture::kGfx950;
  }
  if (traits.math == Math::kFp8 || traits.math == Math::kBf8) return has_fp8(architecture);
  // The MI200's matrix cores flush float16 subnormals.
  return traits.math != Math::kFloat16 || architecture != Architecture::kGfx90a;
}

// Every kernel costs build time on every target, so only the common recipes get every tile.
CK_HOST_DEVICE constexpr bool is_compiled(Architecture architecture, TileKernel kernel) {
  const Recipe recipe = kernel.recipe;
  if (!has_recipe(architecture, recipe)) return false;
  switch (kernel.tile) {
    case Tile::kNarrow:
      if (recipe == Recipe::kFp8 || recipe == Recipe::kInt8) return true;
      // Only NVIDIA's instructions take as few as eight tokens.
      return is_nvidia(architecture) && (recipe == Recipe::kMxFp4Bf16 ||
                                         recipe == Recipe::kW4Bf16 || recipe == Recipe::kW4F16);
    case Tile::kDecode: return recipe != Recipe::kGeneral;
    case Tile::kMedium: return true;
    case Tile::kPrefill: break;
  }
  const RecipeTraits traits = traits_of(recipe);
  // The rest lack the registers to hold this tile's sums beside widened weights.
  if (bits_of(traits.math) == 16) {
    if (traits.group != 128) {
      return wave_size_of(architecture) == 64 &&
             (recipe == Recipe::kMxFp4Bf16 || recipe == Recipe::kW4Bf16Fine);
    }
    return architecture == Architecture::kGfx11 ? traits.weight_bits == 4
                                                : !is_nvidia(architecture);
  }
  return traits.scaling != Scaling::kTokenAndRow;
}

// A block's waves lie side by side along N and along K, and each takes all of the block's tokens.
struct TileShape {
  int tokens;
  int row_tiles;  // of 16 rows of weights, for each wave
  int waves_n;
  int waves_k;
  int depth;     // the elements of K that one wave takes in one stage
  int resident;  // the blocks that a processor's registers must hold

  [[nodiscard]] CK_HOST_DEVICE constexpr int rows() const {
    return kTileRows * row_tiles * waves_n;
  }
  [[nodiscard]] CK_HOST_DEVICE constexpr int waves() const { return waves_n * waves_k; }
  [[nodiscard]] CK_HOST_DEVICE constexpr int stage_depth() const { return waves_k * depth; }
};

// Registers set most of these: a lane holds two stages of its weights, and the fewer lanes share a
// row, the more that is. The rest is that two blocks should share AMD's 64 KB of LDS.
CK_HOST_DEVICE constexpr TileShape shape_of(Architecture architecture, TileKernel kernel) {
  const bool nvidia = is_nvidia(architecture);
  if (kernel.recipe == Recipe::kGeneral) return {64, 1, 4, 1, 64, nvidia ? 4 : 1};
  const RecipeTraits traits = traits_of(kernel.recipe);
  const bool gfx11 = architecture == Architecture::kGfx11;

  if (bits_of(traits.math) != 16) {
    const int depth = gfx11 ? 64 : 128;
    // It is held to 256 registers; see gpu/platform/amd/intrinsics.h.
    const bool gfx1250 = architecture == Architecture::kGfx1250;
    switch (kernel.tile) {
      case Tile::kNarrow: return {16, 1, 2, 4, depth, 2};
      case Tile::kDecode: return {16, 2, 2, 2, depth, 3};
      case Tile::kMedium:
        return gfx1250 ? TileShape{64, 1, 8, 1, depth, 2} : TileShape{64, 2, 4, 1, depth, 2};
      case Tile::kPrefill: break;
    }
    if (gfx1250) return {128, 1, 16, 1, depth, 1};
    return {128, 2, 8, 1, gfx11 || architecture == Architecture::kGfx12 ? depth / 2 : depth, 1};
  }
  if (kernel.tile == Tile::kNarrow) return {8, 2, 4, 1, 256, 2};
  if (kernel.tile == Tile::kDecode) {
    if (wave_size_of(architecture) == 64) return {16, 2, 4, 2, 128, 1};
    if (!nvidia) return {16, 2, 4, 2, 64, 2};
    if (traits.weight_bits == 8) return {16, 1, 8, 1, 128, 2};
    return {16, 2, 4, 1, 256, 2};
  }
  const bool cdna = wave_size_of(architecture) == 64;
  // gfx950 has the LDS for a whole group of 128, whose sums it then scales half as often.
  const int depth = architecture == Architecture::kGfx950 && traits.group == 128 ? 128 : 64;
  if (kernel.tile == Tile::kPrefill) {
    return cdna ? TileShape{128, 2, 8, 1, depth, 1} : TileShape{128, 1, 16, 1, depth, 1};
  }
  if (nvidia) {
    const bool wide = traits.scaling == Scaling::kRow && traits.group == 128;
    return wide ? TileShape{64, 2, 8, 1, 128, 1} : TileShape{64, 2, 4, 1, 128, 2};
  }
  return cdna ? TileShape{64, 2, 4, 1, depth, 2} : TileShape{64, 1, 8, 1, depth, 2};
}

// Shared memory that a block holds without using it. An H100 would fit three blocks of eight tokens
// on a processor, and under dependent launch it crowds some with them while others stand idle.
constexpr int idle_shared_bytes(Architecture architecture, TileKernel kernel) {
  return architecture == Architecture::kSm90 && shape_of(architecture, kernel).tokens == 8 ? 65'000
                                                                                           : 0;
}

}  // namespace torch_ck::gpu::tile
