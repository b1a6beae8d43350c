// What the launches of dense GEMMs, grouped ones and lists share.
#pragma once

#include "gpu/platform/launch_shape.h"
#include "gpu/tile/plan.h"
#include "gpu/tile/scheduler.h"

namespace torch_ck::gpu::tile {

void launch_gemm(TileKernel kernel, Architecture architecture, const Schedule& schedule, Grid grid,
                 void* stream);

// Every panel has its partial sums at `partials`.
template <typename Use>
void for_each_panel(const TilePlan& plan, const GemmProblem& problem, const DeviceInfo& device,
                    void* partials, Use use) {
  const TileShape shape = shape_of(device.architecture, plan.kernel);
  const auto m = static_cast<uint32_t>(problem.m);
  const auto n = static_cast<uint32_t>(problem.n);
  for (uint32_t column = 0; column < n; column += plan.panel_columns) {
    const auto columns = lesser<uint32_t>(plan.panel_columns, n - column);
    // Under permuteN the last columns are spread over as many tiles as there are repeats.
    const auto walked =
        round_up<uint32_t>(columns, kTileRows << problem.b.permutation.log2_repeats);
    for (uint32_t token = 0; token < m; token += plan.panel_tokens) {
      const auto tokens = lesser<uint32_t>(plan.panel_tokens, m - token);
      use(Panel{.first_token = token,
                .token_end = token + tokens,
                .first_column = column,
                .column_end = column + columns,
                .tiles_m = ceil_div<uint32_t>(tokens, shape.m),
                .tiles_n = ceil_div<uint32_t>(walked, shape.n()),
                .dies = static_cast<uint32_t>(device.dies),
                .slices = plan.slices,
                .partials = static_cast<float*>(partials),
                .partial_token_stride = plan.partial_stride(),
                .partial_slice_stride = plan.partial_stride() * plan.panel_tokens,
                .partial_origin = -(token * plan.partial_stride() + column)});
    }
  }
}

}  // namespace torch_ck::gpu::tile
