// Chooses among the wgmma kernels for weight-only quantization and INT8. A pure function of the
// problem and the device.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/hopper_plan.h"
#include "core/problem.h"

namespace torch_ck::hopper::mixed {

// Tokens are rows of the output and channels are its columns. Each family is compiled for each
// height of tile.
inline constexpr int kChannels = 128;
inline constexpr std::array<int, 5> kTileTokens = {16, 32, 64, 128, 256};

// Small blocks share an SM, with each other or with the next kernel.
CK_HOST_DEVICE constexpr int blocks_per_sm(int tile_tokens) { return tile_tokens <= 64 ? 2 : 1; }

struct Family {
  Format tokens;
  int weight_bits;

  // K is dealt out in steps of 256 bytes of each token.
  [[nodiscard]] CK_HOST_DEVICE constexpr int step_depth() const { return 2048 / bits_of(tokens); }
};

inline constexpr std::array<Family, 6> kFamilies = {{
    {Format::kBFloat16, 4},
    {Format::kFloat16, 4},
    {Format::kBFloat16, 8},
    {Format::kFloat16, 8},
    {Format::kInt8, 8},
    {Format::kE4M3, 4},
}};

struct Plan {
  int family = 0;          // index into kFamilies
  int tile = 0;            // index into kTileTokens
  int slices = 1;          // of K; the blocks of a cluster take one each
  int blocks = 0;          // in the grid
  int prefetch_steps = 0;  // of weights that a block pulls into L2 before it may read
  int lead_steps = 0;      // still to load when a block lets the next kernel start
  float microseconds = 0;  // predicted
};

// Every plan that can run the problem; none if it belongs to another kernel.
std::vector<Plan> candidate_plans(const GemmProblem& problem, const Device& device);

std::optional<Plan> best_plan(const GemmProblem& problem, const Device& device);

}  // namespace torch_ck::hopper::mixed
