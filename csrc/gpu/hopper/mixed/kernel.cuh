// The kernel. It computes the transposed product, because only wgmma's left operand may come from
// registers: each of two math warpgroups converts 64 rows of weights there, and tokens stay in
// shared memory. A third warpgroup loads.
#pragma once

#include "gpu/hopper/mixed/direct_loops.cuh"
#include "gpu/hopper/mixed/epilogue.cuh"
#include "gpu/hopper/mixed/fp8_loop.cuh"
#include "gpu/hopper/mixed/pipeline.cuh"

namespace torch_ck::gpu::hopper::mixed {

template <typename Shape>
__device__ void multiply(const Arguments& args, Pipeline<Shape>& pipeline, int warp) {
  const Work work(args);
  const int steps = work.steps.end - work.steps.begin;
  Consumer<Shape> consumer(args, pipeline, warp);
  uint32_t phase = 0;
  for (int tile = work.first; tile < args.tiles; tile += work.stride, phase ^= 1) {
    typename Shape::Sum sums[Shape::kTokens / 2] = {};
    if constexpr (Shape::kMath == Format::kInt8) {
      multiply_int8(consumer, sums, steps);
    } else if constexpr (Shape::kMath == Format::kE4M3) {
      multiply_fp8(args, consumer, pipeline.token_pages, sums, steps);
    } else {
      multiply_widening(args, consumer, sums, steps);
    }
    // Unless pinned here, the addresses of the stores would take registers from the main loop.
    const uint32_t thread = pinned(warp * kWarpSize + lane_index());
    float results[1][Shape::kTokens / 2];
    const Origin origin =
        finish_sums(args, pipeline.finish, phase, work.slice == 0, thread, sums, results[0]);
    if (args.slices > 1) {
      reduce_and_store(args, pipeline, work.slice, origin, warp, results);
      return;
    }
    store_tile(args, pipeline, origin, thread, results);
  }
  // Shared memory must outlive the copies that read it.
  if constexpr (Pipeline<Shape>::kHasBoxes) ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
}

template <typename Shape>
__global__ void __launch_bounds__(kThreads, Shape::kBlocksPerSm)
    mixed_kernel(const __grid_constant__ Arguments args) {
  constexpr bool kIsAlone = Shape::kBlocksPerSm == 1;
  auto& pipeline = Pipeline<Shape>::of_this_block();
  const int warp = warp_index();
  if (warp < kGroupWarps) {
    setmaxnreg_dec<kIsAlone ? 56 : 48>();
    if (warp == 0) {
      pipeline.fill_stages(args);
    } else if (warp == 1) {
      fill_finish(args, pipeline.finish, pipeline.token_pages);
    } else if constexpr (Shape::kHasGroups) {
      fill_pages<Shape>(args, pipeline.pages[warp - 2], warp - 2);
    } else {
      wait_for_set_up(args);
    }
  } else {
    pipeline.set_up(args, warp - kGroupWarps);
    setmaxnreg_inc<kIsAlone ? 224 : 96>();
    multiply(args, pipeline, warp - kGroupWarps);
  }
}

}  // namespace torch_ck::gpu::hopper::mixed
