// Estimates the time of a tile kernel, in cycles of one processor. It only has to rank them.
#pragma once

#include "core/problem.h"
#include "gpu/tile/kernels.h"

namespace torch_ck::gpu::tile {

// Rates are for one processor and one cycle. Products are those of 16-bit elements.
struct Costs {
  double memory_bytes;  // a processor's share, when all of them read

  struct DoubleBuffered {
    double cache_bytes;
    double products;
    double widened_weights;
    double stage_cycles;
    double block_cycles;
    double reduction_cycles;
  } double_buffered;

  struct Pipelined {
    double cache_bytes;
    double products;
    double widened_weights;
    double scaled_sums;
    double half_speed_waves;  // with this few on a processor, arithmetic takes twice as long
    double stage_cycles;
    double block_cycles;
    double outputs;
    double reduction_cycles;
  } pipelined;
};

const Costs& costs_of(Architecture architecture);

// As if the problem had `m` tokens.
double estimated_cycles(const GemmProblem& problem, int m, const DeviceInfo& device, Recipe recipe,
                        const TileShape& shape, int slices, const Costs& costs);

}  // namespace torch_ck::gpu::tile
