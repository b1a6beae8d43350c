// Chooses among the wgmma kernels. A pure function of the problem and the device.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/grouped.h"
#include "core/problem.h"

namespace torch_ck::gpu::hopper {

inline constexpr int kMaxClusterSize = 8;

// Sharing weights by multicast pays on wide tiles, and slows the main loop of narrow ones.
constexpr bool may_pair(int tokens, int channels) { return tokens == 128 && channels >= 192; }

// A compiled kernel. Tokens are rows of the output and channels are its columns.
struct Tile {
  int tokens;
  int channels;
  bool decode;              // weights take wgmma's 64-row side and tokens its flexible side
  int scale_span;           // channels that must share a scale that varies along K
  float step_microseconds;  // for one K block, with the SM to itself
  int blocks_per_sm;        // 2 leaves half of the SM free for the next kernel to start in
  bool also_grouped = false;

  [[nodiscard]] constexpr int math_groups() const { return decode ? 1 : tokens / 64; }
};

inline constexpr std::array<Tile, 18> kTiles = {{
    {8, 64, true, 64, 0.133F, 2},
    {16, 64, true, 64, 0.114F, 2},
    {32, 64, true, 64, 0.144F, 2},
    {64, 64, true, 1, 0.3F, 2},
    {64, 32, false, 32, 0.101F, 2},
    {64, 48, false, 16, 0.113F, 2},
    {64, 64, false, 64, 0.129F, 2, true},
    {64, 80, false, 16, 0.159F, 1},
    {64, 128, false, 128, 0.268F, 1, true},
    {128, 64, false, 64, 0.174F, 1},
    {128, 80, false, 16, 0.199F, 1},
    {128, 96, false, 32, 0.236F, 1},
    {128, 128, false, 128, 0.26F, 1, true},
    {128, 144, false, 16, 0.315F, 1},
    {128, 160, false, 32, 0.34F, 1},
    {128, 192, false, 64, 0.406F, 1},
    {128, 224, false, 32, 0.48F, 1},
    {128, 256, false, 128, 0.519F, 1, true},
}};

struct Device {
  // How many clusters of each size fit at one block to an SM. Entry 1 is the number of SMs.
  std::array<int, kMaxClusterSize + 1> clusters{};
};

struct Plan {
  int tile = 0;                   // index into kTiles
  int slices = 1;                 // of K; the blocks of a cluster take one each
  bool paired = false;            // two blocks share each weight tile by multicast; needs one slice
  bool alone = false;             // a block that could share its SM asks for all of it
  bool starts_next_early = true;  // lets the next kernel start before this one ends
  int blocks = 0;                 // in the grid
  int band_height = 16;           // token tiles that the grid runs down before it moves along
  int prefetch_steps = 0;  // K blocks of weights that a block pulls into L2 before it may read
  float microseconds = 0;  // predicted
};

// Every plan that can run the problem; none if it belongs to the tile engine.
std::vector<Plan> candidate_plans(const GemmProblem& problem, const Device& device);
std::vector<Plan> candidate_plans(const GroupedProblem& problem, const Device& device);

std::optional<Plan> best_plan(const GemmProblem& problem, const Device& device);
std::optional<Plan> best_plan(const GroupedProblem& problem, const Device& device);

// Rows from one expert's weights to the next one's, for a problem that has a plan.
int64_t rows_between_experts(const GroupedProblem& problem);

}  // namespace torch_ck::gpu::hopper
