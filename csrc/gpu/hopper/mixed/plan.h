// Plans for the mixed kernel: 16-bit A against 8- or 4-bit B, and INT8 x INT8. Pure functions of
// the problem and the device.
#pragma once

#include <array>
#include <vector>

#include "gpu/hopper/mixed/kernels.h"
#include "gpu/hopper/planning.h"

namespace torch_ck::gpu::hopper::mixed {

// Fitted by benchmarks/plans.cu on an H100 SXM. Times are in microseconds.
struct CostModel {
  // One step with the SM to itself: what any tile takes, and what each 128 rows of A take.
  struct Step {
    double fixed;
    double rows;
  };
  std::array<Step, kLoops.size()> step = {{
      {0.385, 0.443},
      {0.533, 0.45},
      {0.36, 0.417},
      {0.543, 0.444},
      {0.525, 0.407},
      {0.525, 0.406},
      {0.553, 0.42},
      {0.501, 0.407},
      {0.59, 0.466},
      {0.507, 0.456},
      {0.565, 0.429},
      {0.584, 0.441},
      {0.576, 0.435},
      {0.581, 0.414},
      {0.518, 0.432},
      {0.554, 0.447},
  }};
  Step int8_step = {0.493, 0.427};
  Step third_group = {1.34, 1.26};  // factors
  Step largest_tile = {1.41, 1.47};
  Step table = {0.185, 0.00545};  // for each table of scales
  double shared_sm = 0.892;
  double large_cluster = 1.25;
  double clock_sag = 0.175;
  double tile_change = 2.89;
  double largest_tile_change = 2.47;
  double bytes_per_microsecond = 4.03e6;
  double shallow_memory = 44.8;
  double start = 0.801;
  double start_without_room = 1.87;
  double exchange = 2.59;
  double overlap = 34.1;
};

struct Plan {
  int kernel = 0;  // index into kKernels
  int loop = 0;    // index into kLoops
  Grid grid;
  bool alone = false;       // a block that could share its SM asks for all of it
  double microseconds = 0;  // predicted
};

// Every plan that can run the problem.
std::vector<Plan> candidate_plans(const Problem& problem, const Device& device,
                                  const CostModel& model = {});

Window window_of(const GemmProblem& problem, const Loop& loop);

// Whether, in every row of every expert, B's scales and zero points lie in aligned runs of `count`.
bool has_scales_in_runs(const Problem& problem, int count);

}  // namespace torch_ck::gpu::hopper::mixed
