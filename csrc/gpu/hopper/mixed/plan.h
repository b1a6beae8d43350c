// Chooses among the wgmma kernels for weight-only quantization and INT8. A pure function of the
// problem and the device.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/problem.h"
#include "gpu/hopper/fp8/plan.h"

namespace torch_ck::gpu::hopper::mixed {

// Tokens are rows of the output and channels are its columns. Tiles differ only in their tokens.
inline constexpr int kChannels = 128;
inline constexpr int kFamilyTiles = 5;

// Small blocks share an SM, with each other or with the next kernel.
CK_HOST_DEVICE constexpr int blocks_per_sm(int tile_tokens) { return tile_tokens <= 64 ? 2 : 1; }

// K is dealt out in steps of 256 bytes of each token.
CK_HOST_DEVICE constexpr int step_depth(Format tokens) { return 2048 / bits_of(tokens); }

struct Family {
  Format tokens;
  int weight_bits;
  // For one step with the SM to itself: what any tile takes, and what each 128 tokens take.
  float step_microseconds;
  float token_microseconds;

  // The tile engine measures faster on 4-bit weights with 16 tokens or fewer.
  [[nodiscard]] constexpr int least_tokens() const { return weight_bits == 4 ? 17 : 1; }

  [[nodiscard]] constexpr std::array<int, kFamilyTiles> tile_tokens() const {
    if (weight_bits == 4) return {32, 64, 128, 192, 256};
    return {16, 32, 64, 128, 256};
  }
};

inline constexpr std::array<Family, 6> kFamilies = {{
    {Format::kBFloat16, 4, 0.46F, 0.44F},
    {Format::kFloat16, 4, 0.46F, 0.44F},
    {Format::kBFloat16, 8, 0.38F, 0.46F},
    {Format::kFloat16, 8, 0.38F, 0.46F},
    {Format::kInt8, 8, 0.51F, 0.43F},
    {Format::kE4M3, 4, 1.16F, 1.03F},
}};

struct Plan {
  int family = 0;          // index into kFamilies
  int tile = 0;            // index into its tile_tokens()
  int slices = 1;          // of K; the blocks of a cluster take one each
  int blocks = 0;          // in the grid
  int prefetch_steps = 0;  // of weights that a block pulls into L2 before it may read
  int lead_steps = 0;      // still to load when a block lets the next kernel start
  float microseconds = 0;  // predicted

  [[nodiscard]] constexpr int tokens() const { return kFamilies[family].tile_tokens()[tile]; }
};

// Every plan that can run the problem; none if it belongs to another kernel.
std::vector<Plan> candidate_plans(const GemmProblem& problem, const Device& device);

std::optional<Plan> best_plan(const GemmProblem& problem, const Device& device);

}  // namespace torch_ck::gpu::hopper::mixed
