// The tile engine's kernels, as two tables that the planner and the kernels both read. A kernel is
// a recipe, which says what is multiplied and how it is scaled, and a tile.
//
// Throughout the engine M counts tokens, the rows of the activations, and N the output's columns,
// each of which is one row of the weights.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/layout.h"
#include "gpu/platform/device.h"

namespace torch_ck::gpu::tile {

// A set of enumerators, with one bit for each.
using Set = uint32_t;

constexpr Set set_of(auto... members) { return ((Set{1} << static_cast<int>(members)) | ...); }

inline constexpr Set kSm80 = set_of(Architecture::kSm80);
inline constexpr Set kSm89 = set_of(Architecture::kSm89);
inline constexpr Set kSm90 = set_of(Architecture::kSm90);
inline constexpr Set kGfx90a = set_of(Architecture::kGfx90a);
inline constexpr Set kGfx942 = set_of(Architecture::kGfx942);
inline constexpr Set kGfx950 = set_of(Architecture::kGfx950);
inline constexpr Set kGfx11 = set_of(Architecture::kGfx11);
inline constexpr Set kGfx12 = set_of(Architecture::kGfx12);
inline constexpr Set kGfx1250 = set_of(Architecture::kGfx1250);
inline constexpr Set kNvidia = kSm80 | kSm89 | kSm90;
inline constexpr Set kCdna = kGfx90a | kGfx942 | kGfx950;
inline constexpr Set kRdna = kGfx11 | kGfx12 | kGfx1250;
inline constexpr Set kAll = kNvidia | kCdna | kRdna;

// ---- Recipes

// How the main loop applies scales that vary along K. The others wait for the epilogue.
enum class Scaling : uint8_t {
  kNone,           // none does, and the sums stay in int32
  kTokenAndBlock,  // one for each token, and one for each block of 16 columns or more
  kTokenAndColumn,
  kColumn,    // the activations' scale does not vary
  kHardware,  // E8M0 on both sides, applied by the instruction
  // Applied to FP4 weights as they widen, which is exact: E8M0 for groups of 32, and e4m3 for
  // groups of 16. The activations' scale does not vary, unless they are 4-bit under e4m3 too.
  kFolded,
};

// In the order of preference. W and A give the bits of weights and activations that are widened
// on their way to the instruction. "Fine" recipes take scale groups of 32, and "finest" of 16.
enum class Recipe : uint8_t {
  kFp8,
  kFp8RowGroups,
  kBf8,
  kInt8Rows,
  kInt8,
  kMxFp8,
  kMxFp4,
  kW4Fp8,
  kMxFp4A8,
  kMxFp4Bf16,
  kNvFp4Bf16,
  kNvFp4F16,
  kNvFp4A8,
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
  kW8A8Finest,
  kW4A8Finest,
  kW8Bf16Finest,
  kW8F16Finest,
  kW4Bf16Finest,
  kW4F16Finest,
  kGeneral,  // every problem, in a kernel of its own
};

inline constexpr int kRecipeCount = static_cast<int>(Recipe::kGeneral) + 1;

struct RecipeTraits {
  const char* name;
  Math math;
  int weight_bits;
  int activation_bits;
  Scaling scaling;
  int group;  // the fewest elements of K that a scale may cover
  Set gpus;

  // Composable Kernel's INT4 weights meet 8-bit activations under scales in the GPU's own e4m3, and
  // groups of 16 mostly have such scales.
  [[nodiscard]] constexpr bool takes_fp8_scales() const {
    return (weight_bits == 4 && activation_bits == 8 && group == 128) || group == 16;
  }

  // On NVIDIA, a recipe that widens 8-bit activations takes 4-bit ones too.
  [[nodiscard]] constexpr bool takes_nibbles(Architecture architecture) const {
    return is_nvidia(architecture) && activation_bits < bits_of(math);
  }

  [[nodiscard]] constexpr bool is_nvfp4() const {
    return scaling == Scaling::kFolded && group == 16;
  }

  // Whether the main loop takes the scales' codes as they are.
  [[nodiscard]] constexpr bool is_microscaled() const {
    return scaling == Scaling::kHardware || scaling == Scaling::kFolded;
  }
};

// In the order of Recipe.
inline constexpr auto kRecipes = [] {
  using enum Math;
  using enum Scaling;
  constexpr Set kWithFp8 = kAll & ~(kSm80 | kGfx90a | kGfx11);
  // The MI200's matrix cores flush float16 subnormals.
  constexpr Set kWithFloat16 = kAll & ~kGfx90a;
  // The smallest folded scales give bfloat16 subnormals, which these GPUs are known to keep.
  constexpr Set kWithSubnormals = kNvidia | kGfx942 | kGfx950;
  // clang-format off
  return std::array<RecipeTraits, kRecipeCount>{{
      // name            math        W   A  scaling        group  GPUs
      {"fp8",            kFp8,       8,  8, kTokenAndBlock,  128, kWithFp8},
      {"fp8-row-groups", kFp8,       8,  8, kTokenAndColumn, 128, kWithFp8},
      {"bf8",            kBf8,       8,  8, kTokenAndColumn, 128, kWithFp8},
      {"int8-rows",      kInt8,      8,  8, kNone,           128, kAll},
      {"int8",           kInt8,      8,  8, kTokenAndBlock,  128, kAll},
      {"mxfp8",          kFp8,       8,  8, kHardware,        32, kGfx950 | kGfx1250},
      {"mxfp4",          kFp4,       4,  4, kHardware,        32, kGfx950 | kGfx1250},
      // Hopper's mma.sync has no FP8, so there the weights would be converted twice.
      {"w4-fp8",         kFp8,       4,  8, kTokenAndColumn, 128, kWithFp8 & ~kSm90},
      {"mxfp4-a8",       kBFloat16,  4,  8, kFolded,          32, kWithSubnormals},
      {"mxfp4-bf16",     kBFloat16,  4, 16, kFolded,          32, kWithSubnormals},
      {"nvfp4-bf16",     kBFloat16,  4, 16, kFolded,          16, kAll},
      {"nvfp4-f16",      kFloat16,   4, 16, kFolded,          16, kWithFloat16},
      {"nvfp4-a8",       kFloat16,   4,  8, kFolded,          16, kSm89 | kSm90},
      {"w8-a8",          kBFloat16,  8,  8, kTokenAndColumn, 128, kAll},
      {"w8-a8-fine",     kBFloat16,  8,  8, kTokenAndColumn,  32, kAll},
      {"w4-a8",          kBFloat16,  4,  8, kTokenAndColumn, 128, kAll},
      {"w4-a8-fine",     kBFloat16,  4,  8, kTokenAndColumn,  32, kAll},
      {"w8-bf16",        kBFloat16,  8, 16, kColumn,         128, kAll},
      {"w8-f16",         kFloat16,   8, 16, kColumn,         128, kWithFloat16},
      {"w4-bf16",        kBFloat16,  4, 16, kColumn,         128, kAll},
      {"w4-f16",         kFloat16,   4, 16, kColumn,         128, kWithFloat16},
      {"w4-bf16-fine",   kBFloat16,  4, 16, kColumn,          32, kAll},
      {"w4-f16-fine",    kFloat16,   4, 16, kColumn,          32, kWithFloat16},
      {"w8-a8-finest",   kBFloat16,  8,  8, kTokenAndColumn,  16, kNvidia},
      {"w4-a8-finest",   kBFloat16,  4,  8, kTokenAndColumn,  16, kNvidia},
      {"w8-bf16-finest", kBFloat16,  8, 16, kColumn,          16, kNvidia},
      {"w8-f16-finest",  kFloat16,   8, 16, kColumn,          16, kNvidia},
      {"w4-bf16-finest", kBFloat16,  4, 16, kColumn,          16, kNvidia},
      {"w4-f16-finest",  kFloat16,   4, 16, kColumn,          16, kNvidia},
      {"general",        kBFloat16, 16, 16, kTokenAndColumn,  16, kAll},
  }};
  // clang-format on
}();

constexpr RecipeTraits traits_of(Recipe recipe) { return kRecipes[static_cast<size_t>(recipe)]; }

// ---- Tiles

// The first four run the double-buffered loop, and the rest a pipelined one.
enum class Tile : uint8_t {
  kNarrow,
  kDecode,
  kMedium,
  kPrefill,
  k16x64,
  k16x128,
  k32x128,
  k64x128,
  k96x128,
  k128x128,
  k64x256,
  k96x256,
  k128x256,
  k192x256,
  k256x256
};

inline constexpr std::array kTileNames = {"narrow", "decode", "medium",  "prefill", "16x64",
                                          "16x128", "32x128", "64x128",  "96x128",  "128x128",
                                          "64x256", "96x256", "128x256", "192x256", "256x256"};
inline constexpr int kTileCount = kTileNames.size();

// The fewest columns that a pipelined loop lets a scale of the kind kTokenAndBlock cover.
inline constexpr int kLeastScaleBlock = 32;

struct TileKernel {
  Recipe recipe = Recipe::kGeneral;
  Tile tile = Tile::kMedium;

  bool operator==(const TileKernel&) const = default;
};

// A block computes m x n() outputs, k() elements of K to a stage. Its waves lie side by side along
// N, and along K or M.
struct TileShape {
  int m;
  int fragments_n;  // of 16 columns, for each wave
  int waves_n;
  int waves_k;
  int depth;       // the elements of K that one wave takes in one stage
  int resident;    // the blocks that a processor's registers must hold
  int stages = 0;  // in the ring of a pipelined loop; 0 selects the double-buffered one
  int waves_m = 1;
  int spare_bytes = 0;  // of shared memory that a block holds without using it

  [[nodiscard]] CK_HOST_DEVICE constexpr int n() const { return kTileRows * fragments_n * waves_n; }
  [[nodiscard]] CK_HOST_DEVICE constexpr int k() const { return waves_k * depth; }
  [[nodiscard]] CK_HOST_DEVICE constexpr int waves() const { return waves_m * waves_n * waves_k; }
  [[nodiscard]] CK_HOST_DEVICE constexpr bool is_pipelined() const { return stages != 0; }
};

struct TileEntry {
  Tile tile;
  Set recipes;
  Set gpus;
  TileShape shape;
};

// The first entry that matches counts. Every kernel costs build time on every target, so only the
// common recipes get every tile.
//
// Registers set most shapes: a lane holds two or more stages of its weights, and the fewer lanes
// share a column, the more that is. AMD's 64 KB of LDS set the rest.
inline constexpr auto kTiles = [] {
  using enum Recipe;
  using enum Tile;
  constexpr Set k8Bit = set_of(kFp8, kInt8);
  constexpr Set kMx = set_of(kMxFp8, kMxFp4);
  constexpr Set kNative = k8Bit | kMx | set_of(kFp8RowGroups, kBf8, kW4Fp8);
  constexpr Set kFinest =
      set_of(kW8A8Finest, kW4A8Finest, kW8Bf16Finest, kW8F16Finest, kW4Bf16Finest, kW4F16Finest);
  constexpr Set kWidened = ~kNative & ~kFinest & ~set_of(kInt8Rows, kNvFp4A8, kGeneral);
  constexpr Set kW4A16 = set_of(kW4Bf16, kW4F16);
  constexpr Set kFp4A16 = set_of(kMxFp4Bf16, kNvFp4Bf16, kNvFp4F16);
  constexpr Set k4BitA16 = kW4A16 | kFp4A16;
  constexpr Set kW8A16 = set_of(kW8Bf16, kW8F16);
  constexpr Set kW4 = kW4A16 | set_of(kW4A8);
  constexpr Set kW8 = kW8A16 | set_of(kW8A8);
  constexpr Set kFp8Blocks = set_of(kFp8);
  constexpr Set kInt8Blocks = set_of(kInt8);
  constexpr Set kPipelined8 = set_of(kFp8, kInt8Rows);
  // An H100 would fit three blocks of eight tokens on an SM, and under dependent launch it
  // crowds some SMs with them while others stand idle.
  constexpr int kSpare = 65'000;
  // clang-format off
  return std::to_array<TileEntry>({
      // tile    recipes                         GPUs        M  frag. waves  depth  resident
      //                                                         N     N  K
      {kNarrow,  k8Bit,                          kGfx11,   { 16, 1,    2, 4,  64,   2}},
      {kNarrow,  k8Bit,                          kAll,     { 16, 1,    2, 4, 128,   2}},
      // Only NVIDIA's instructions take as few as eight tokens.
      {kNarrow,  kW4A16 | kFp4A16,               kSm90,    {  8, 2,    4, 1, 256,   2, 0, 1, kSpare}},
      {kNarrow,  kW4A16 | kFp4A16,               kNvidia,  {  8, 2,    4, 1, 256,   2}},

      {kDecode,  kNative,                        kGfx11,   { 16, 2,    2, 2,  64,   3}},
      {kDecode,  kNative,                        kAll,     { 16, 2,    2, 2, 128,   3}},
      {kDecode,  kWidened,                       kCdna,    { 16, 2,    4, 2, 128,   1}},
      {kDecode,  kWidened,                       kRdna,    { 16, 2,    4, 2,  64,   2}},
      {kDecode,  kW8 | set_of(kW8A8Fine),        kNvidia,  { 16, 1,    8, 1, 128,   2}},
      {kDecode,  kFinest,                        kNvidia,  { 16, 1,    8, 1, 128,   2}},
      {kDecode,  kWidened | set_of(kNvFp4A8),    kNvidia,  { 16, 2,    4, 1, 256,   2}},

      // gfx1250 is held to 256 registers; see platform/amd/intrinsics.h.
      {kMedium,  kNative,                        kGfx1250, { 64, 1,    8, 1, 128,   2}},
      {kMedium,  kNative,                        kGfx11,   { 64, 2,    4, 1,  64,   2}},
      {kMedium,  kNative,                        kAll,     { 64, 2,    4, 1, 128,   2}},
      {kMedium,  kW4A16 | kW8A16,                kNvidia,  { 64, 2,    8, 1, 128,   1}},
      {kMedium,  kWidened,                       kNvidia,  { 64, 2,    4, 1, 128,   2}},
      // gfx950 has the LDS for a whole group of 128, whose sums it then scales half as often.
      {kMedium,  kW4 | kW8,                      kGfx950,  { 64, 2,    4, 1, 128,   2}},
      {kMedium,  kWidened,                       kCdna,    { 64, 2,    4, 1,  64,   2}},
      {kMedium,  kWidened,                       kRdna,    { 64, 1,    8, 1,  64,   2}},
      {kMedium,  set_of(kGeneral),               kNvidia,  { 64, 1,    4, 1,  64,   4}},
      {kMedium,  set_of(kGeneral),               kAll,     { 64, 1,    4, 1,  64,   1}},

      {kPrefill, kW8 | set_of(kW4A8),            kGfx950,  {128, 2,    8, 1, 128,   1}},
      {kPrefill, kW8 | set_of(kW4A8),            kCdna,    {128, 2,    8, 1,  64,   1}},
      {kPrefill, set_of(kW4Bf16Fine),            kCdna,    {128, 2,    8, 1,  64,   1}},
      {kPrefill, set_of(kW4A8),                  kRdna,    {128, 1,   16, 1,  64,   1}},
      {kPrefill, kW8,                   kGfx12 | kGfx1250, {128, 1,   16, 1,  64,   1}},

      // The pipelined loops.                                               stages, waves M
      {k16x64,   set_of(kMxFp4),                 kGfx950,  { 16, 2,    2, 1, 256,   4,  4}},
      {k16x64,   kPipelined8 | kMx,              kCdna,    { 16, 2,    2, 1, 128,   4,  4}},
      {k16x128,  k4BitA16,                       kCdna,    { 16, 2,    4, 1, 128,   3,  4}},
      {k32x128,  set_of(kMxFp4),                 kGfx950,  { 32, 2,    4, 1, 256,   2,  4}},
      {k64x128,  set_of(kMxFp4),                 kGfx950,  { 64, 2,    4, 1, 256,   2,  4}},
      {k128x128, set_of(kMxFp4),                 kGfx950,  {128, 2,    4, 1, 256,   2,  2}},
      {k128x256, set_of(kMxFp4),                 kGfx950,  {128, 2,    8, 1, 256,   1,  2}},
      {k256x256, set_of(kMxFp4),                 kGfx950,  {256, 2,    8, 1, 256,   1,  2}},
      {k32x128,  kPipelined8 | kMx,              kCdna,    { 32, 2,    4, 1, 128,   2,  4}},
      {k64x128,  kPipelined8 | kMx,              kCdna,    { 64, 2,    4, 1, 128,   2,  4}},
      {k96x128,  kFp8Blocks,                     kCdna,    { 96, 2,    4, 1, 128,   2,  4}},
      {k128x128, kPipelined8 | kMx,   kGfx942 | kGfx950,   {128, 2,    4, 1, 128,   1,  4}},
      {k128x128, kPipelined8,                    kGfx90a,  {128, 2,    4, 1, 128,   1,  2}},
      {k128x256, kPipelined8 | kMx | kInt8Blocks, kCdna,   {128, 2,    8, 1, 128,   1,  2}},
      {k192x256, kFp8Blocks,                     kGfx950,  {192, 2,    8, 1, 128,   1,  2}},
      {k192x256, kPipelined8,         kGfx90a | kGfx942,   {192, 2,    8, 1, 128,   1,  2}},
      {k256x256, kPipelined8 | kMx,              kGfx950,  {256, 2,    8, 1, 128,   1,  2}},
      {k32x128,  k4BitA16,                       kCdna,    { 32, 2,    4, 1, 128,   2,  4}},
      {k64x256,  k4BitA16,                       kCdna,    { 64, 2,    8, 1, 128,   1,  2}},
      // Two buffers of 128 tokens would take all of 64 KB.
      {k96x256,  k4BitA16,            kGfx90a | kGfx942,   { 96, 2,    8, 1, 128,   1,  2}},
      {k128x128, kW4A16,                         kGfx950,  {128, 1,    8, 1, 128,   1,  2}},
      {k128x256, k4BitA16,                       kGfx950,  {128, 2,    8, 1, 128,   1,  2}},

      {k64x128,  set_of(kMxFp4),                 kGfx1250, { 64, 1,    8, 1, 256,   2,  2}},
      {k128x256, set_of(kMxFp4),                 kGfx1250, {128, 1,   16, 1, 256,   1,  2}},
      {k64x128,  kPipelined8 | kMx | k4BitA16,   kRdna,    { 64, 1,    8, 1, 128,   2,  2}},
      {k96x256,  k4BitA16,                       kRdna,    { 96, 1,   16, 1, 128,   1,  2}},
      {k128x256, set_of(kInt8Rows),      kGfx11 | kGfx12,  {128, 2,    8, 1,  64,   1,  2}},
      {k128x256, kPipelined8 | kMx | kInt8Blocks, kRdna,   {128, 1,   16, 1, 128,   1,  2}},

      // But for the H100, an NVIDIA card may have only 99 KB of shared memory.
      {k32x128,  kPipelined8 | kW4A16,           kNvidia,  { 32, 2,    4, 1, 128,   2,  4}},
      {k64x128,  kPipelined8,                    kSm90,    { 64, 2,    4, 1, 128,   2,  4}},
      {k64x128,  kPipelined8 | kW4A16,           kNvidia,  { 64, 2,    4, 1, 128,   2,  3}},
      {k64x256,  kW4A16,                         kSm90,    { 64, 2,    8, 1, 128,   1,  4}},
      {k64x256,  kW4A16,                         kNvidia,  { 64, 2,    8, 1, 128,   1,  2}},
      {k128x128, set_of(kInt8Rows),              kSm90,    {128, 4,    2, 1, 128,   2,  3, 2}},
      {k128x128, set_of(kInt8Rows),              kNvidia,  {128, 2,    4, 1, 128,   1,  3, 2}},
      {k128x128, kInt8Blocks,                    kSm90,    {128, 4,    2, 1, 128,   1,  4, 4}},
      {k128x128, kFp8Blocks | kInt8Blocks, kSm80 | kSm89,  {128, 4,    2, 1, 128,   1,  2, 4}},
      {k64x256,  kFp8Blocks,                     kSm90,    { 64, 2,    8, 1, 128,   1,  3}},
      {k128x256, kFp8Blocks,                     kSm90,    {128, 2,    8, 1, 128,   1,  3}},
      {k128x256, set_of(kInt8Rows),        kSm80 | kSm89,  {128, 4,    4, 1, 128,   1,  2, 2}},
  });
  // clang-format on
}();

constexpr auto find_entry(Set gpus, TileKernel kernel) {
  gpus &= traits_of(kernel.recipe).gpus;
  return std::ranges::find_if(kTiles, [&](const TileEntry& entry) {
    return entry.tile == kernel.tile && (entry.recipes & set_of(kernel.recipe)) != 0 &&
           (entry.gpus & gpus) != 0;
  });
}

// Whether any of these GPUs has the kernel.
constexpr bool is_compiled(Set gpus, TileKernel kernel) {
  return find_entry(gpus, kernel) != kTiles.end();
}

constexpr bool is_compiled(Architecture architecture, TileKernel kernel) {
  return is_compiled(set_of(architecture), kernel);
}

// A kernel that the GPU lacks is left empty, and gets the first shape for its launch bounds.
constexpr TileShape shape_of(Architecture architecture, TileKernel kernel) {
  const auto entry = find_entry(set_of(architecture), kernel);
  return (entry == kTiles.end() ? kTiles.begin() : entry)->shape;
}

// Whether the last slice of a tile to finish can add them all up, which spares decode a launch. On
// an H100 a second kernel starts early, and costs little. Recipes that widen their activations have
// no scalar register to spare on AMD.
constexpr bool can_reduce_in_launch(Architecture architecture, Recipe recipe, TileShape shape) {
  const RecipeTraits traits = traits_of(recipe);
  return shape.m <= 16 && architecture != Architecture::kSm90 &&
         traits.activation_bits == bits_of(traits.math);
}

// Whether a kernel runs pipelined/widening.h.
constexpr bool widens_once(Architecture architecture, Recipe recipe, TileShape shape) {
  return architecture == Architecture::kSm90 && recipe == Recipe::kFp8 && shape.n() == 256;
}

inline constexpr int kWideningBytes = 200 * 1024;

// NVIDIA's pipelined loops keep their rings there.
constexpr int dynamic_shared_bytes(Architecture architecture, Recipe recipe, TileShape shape) {
  if (widens_once(architecture, recipe, shape)) return kWideningBytes;
  const RecipeTraits traits = traits_of(recipe);
  const int bits = shape.m * traits.activation_bits + shape.n() * traits.weight_bits;
  return shape.spare_bytes + (is_nvidia(architecture) ? shape.stages * shape.k() * bits / 8 : 0);
}

}  // namespace torch_ck::gpu::tile
