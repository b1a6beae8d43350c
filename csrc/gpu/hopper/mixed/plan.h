// Plans for the mixed kernel: 16-bit A against 8- or 4-bit B, and INT8 x INT8. Pure functions of
// the problem and the device.
#pragma once

#include <array>
#include <vector>

#include "gpu/hopper/mixed/folding.h"
#include "gpu/hopper/planning.h"

namespace torch_ck::gpu::hopper::mixed {

inline constexpr int kTileN = 128;

// Small blocks share an SM, with each other or with the next kernel.
CK_HOST_DEVICE constexpr int blocks_per_sm(int tile_m) { return tile_m <= 64 ? 2 : 1; }

// The main loop walks K in steps of 256 bytes of A.
CK_HOST_DEVICE constexpr int step_k(Format a) { return 2048 / bits_of(a); }

// One kernel is compiled for each tile of each family.
inline constexpr int kFamilyTiles = 5;

struct Family {
  Format a;
  int b_bits;
  std::array<int, kFamilyTiles> tile_m;
};

inline constexpr std::array<Family, 5> kFamilies = {{
    {Format::kBFloat16, 4, {32, 64, 128, 192, 256}},
    {Format::kFloat16, 4, {32, 64, 128, 192, 256}},
    {Format::kBFloat16, 8, {16, 32, 64, 128, 256}},
    {Format::kFloat16, 8, {16, 32, 64, 128, 256}},
    {Format::kInt8, 8, {16, 32, 64, 128, 256}},
}};

// Stands for e5m2 and the two FNUZ formats, which share a conversion.
inline constexpr Format kOtherFp8 = Format::kE5M2;

// A kernel for 16-bit A holds all the main loops for its width of B. A call takes the first that
// fits it.
struct Loop {
  Format b;
  Scaling scaling;
  int group;  // the fewest elements of K that a scale may cover; for kPacked, exactly so many
};

inline constexpr std::array<Loop, 17> kLoops = {{
    {Format::kInt4, Scaling::kFolded, 128},
    {Format::kInt4, Scaling::kPacked, 32},
    {Format::kInt4, Scaling::kFolded, 32},
    {Format::kInt4, Scaling::kRescaled, 128},
    {Format::kInt4, Scaling::kRescaled, 32},
    {Format::kFp4, Scaling::kPacked, 32},
    {Format::kFp4, Scaling::kPacked, 16},
    {Format::kFp4, Scaling::kRescaled, 32},
    {Format::kInt8, Scaling::kNone, 128},
    {Format::kInt8, Scaling::kRescaled, 128},
    {Format::kInt8, Scaling::kRescaled, 32},
    {Format::kE4M3, Scaling::kNone, 128},
    {Format::kE4M3, Scaling::kPacked, 32},
    {Format::kE4M3, Scaling::kRescaled, 128},
    {Format::kE4M3, Scaling::kRescaled, 32},
    {kOtherFp8, Scaling::kNone, 128},
    {kOtherFp8, Scaling::kRescaled, 32},
}};

// Fitted by benchmarks/plans.cu on an H100 SXM. Times are in microseconds.
struct CostModel {
  // One step with the SM to itself: what any tile takes, and what each 128 rows of A take.
  struct Step {
    double fixed;
    double rows;
  };
  std::array<Step, kLoops.size()> step = {{
      {0.483, 0.37},
      {0.504, 0.422},
      {0.509, 0.409},
      {0.389, 0.54},
      {0.822, 0.702},
      {0.522, 0.388},
      {0.567, 0.405},
      {0.805, 0.737},
      {0.413, 0.48},
      {0.493, 0.508},
      {0.863, 0.769},
      {0.478, 0.381},
      {0.543, 0.412},
      {0.562, 0.467},
      {0.766, 0.598},
      {0.524, 0.418},
      {0.721, 0.522},
  }};
  Step int8_step = {0.586, 0.301};
  double shared_sm = 0.76;
  double large_cluster = 1.08;
  double clock_sag = 0.278;
  double tile_change = 2.79;
  double bytes_per_microsecond = 4.9e6;
  double shallow_memory = 27;
  double start = 1.31;
  double start_without_room = 2.41;
  double exchange = 2.67;
  double overlap = 3.5;
};

struct Plan {
  int family = 0;  // index into kFamilies
  int tile = 0;    // index into its tile_m
  int loop = 0;    // index into kLoops
  Grid grid;
  bool alone = false;       // a block that could share its SM asks for all of it
  double microseconds = 0;  // predicted

  [[nodiscard]] constexpr int tile_m() const { return kFamilies[family].tile_m[tile]; }
};

// Every plan that can run the problem.
std::vector<Plan> candidate_plans(const Problem& problem, const Device& device,
                                  const CostModel& model = {});

// Whether, in every row of every expert, B's scales can be read in aligned runs of `count`.
bool has_scales_in_runs(const Problem& problem, int count);

}  // namespace torch_ck::gpu::hopper::mixed
