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
      {0.391, 0.472},
      {0.571, 0.567},
      {0.551, 0.429},
      {0.819, 0.355},
      {0.473, 0.455},
      {0.511, 0.45},
      {0.707, 0.438},
      {0.455, 0.467},
      {0.55, 0.49},
      {0.879, 0.336},
      {0.527, 0.466},
      {0.526, 0.544},
      {0.576, 0.559},
      {0.619, 0.463},
      {0.473, 0.493},
      {0.632, 0.463},
  }};
  Step int8_step = {0.586, 0.301};
  Step third_group = {1.47, 1.15};  // factors
  double shared_sm = 0.821;
  double large_cluster = 1.29;
  double clock_sag = 0.174;
  double tile_change = 2.25;
  double bytes_per_microsecond = 5.59e6;
  double shallow_memory = 16.2;
  double start = 1.27;
  double start_without_room = 2.3;
  double exchange = 2.94;
  double overlap = 3.33;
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
