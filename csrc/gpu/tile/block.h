// What a block of any GEMM kernel does: it finds a tile and a slice of K, and runs a main loop.
#pragma once

#include <type_traits>

#include "gpu/tile/double_buffered/loop.h"
#include "gpu/tile/general.h"
#include "gpu/tile/pipelined/interleaved.h"
#include "gpu/tile/pipelined/multistage.h"
#include "gpu/tile/pipelined/widening.h"
#include "gpu/tile/reduce.h"
#include "gpu/tile/scheduler.h"

namespace torch_ck::gpu::tile {

template <Recipe kRecipe, TileShape kShape>
inline constexpr bool kWidensOnce = widens_once(kArchitecture, kRecipe, kShape);

template <Recipe kRecipe, TileShape kShape, typename C = Config<kRecipe, kShape>>
using PipelinedLoop = std::conditional_t<
    !is_nvidia(kArchitecture), InterleavedLoop<C>,
    std::conditional_t<kWidensOnce<kRecipe, kShape>, WideningLoop<C>, MultistageLoop<C>>>;

template <Recipe kRecipe, TileShape kShape>
using MainLoop =
    std::conditional_t<kRecipe == Recipe::kGeneral, GeneralLoop<kShape>,
                       std::conditional_t<kShape.is_pipelined(), PipelinedLoop<kRecipe, kShape>,
                                          DoubleBufferedLoop<Config<kRecipe, kShape>>>>;

template <Recipe kRecipe, TileShape kShape>
CK_DEVICE void run_task(const Schedule& schedule, const Task& task) {
  const Job job = Scheduler<kShape>::job_of(schedule, task);
  Work work = work_of(job.problem, job.panel, task.tile, task.slice, kShape.m, kShape.n());
  work.expert = task.expert;
  work.a_rows = schedule.experts.a_rows;
  if (schedule.next.up_rows != 0) {
    work.first_column /= 2;
    work.gap = schedule.next.up_rows - work.half;
  }

  MainLoop<kRecipe, kShape> loop(job.problem, work);
  loop.start();
  if constexpr (is_nvidia(kArchitecture)) {
    loop.run(job.problem, schedule);
  } else {  // AMD lacks the scalar registers to hold all of the problem, so it is read once more
    loop.run(Scheduler<kShape>::job_of(arguments_in_place(schedule), task).problem, schedule);
  }
}

// Outside the kernel, because the bounds check in a new libstdc++'s std::array is host code.
template <Recipe kRecipe, TileShape kShape>
inline constexpr bool kCanReduce = can_reduce_in_launch(kArchitecture, kRecipe, kShape);

// A dense block runs one task, and any other block a series. Compilers would hoist a tile's set-up
// out of a plain loop over tasks, which costs the main loop 20 registers. They hoist nothing out of
// a loop with two entries, hence the jump into its middle.
template <Recipe kRecipe, TileShape kShape>
CK_DEVICE void run_tasks(const Schedule& schedule) {
  Task task = Scheduler<kShape>::dense_task(arguments_in_place(schedule).job.panel);
  uint32_t index = block_id_x();
  if (arguments_in_place(schedule).blocks == 0) {
    if constexpr (kArchitecture == Architecture::kSm90 && kShape.m <= 16) {
      const auto& [problem, panel] = schedule.job;
      MainLoop<kRecipe, kShape>::prefetch(
          problem, work_of(problem, panel, task.tile, task.slice, kShape.m, kShape.n()));
      wave_barrier();  // or ptxas takes the lanes to have parted, and uses no uniform registers
    }
    goto run;
  }
  wait_for_prior_kernel();
find:
  if (!Scheduler<kShape>::find_task(arguments_in_place(schedule), index, task)) return;
run:
  run_task<kRecipe, kShape>(arguments_in_place(schedule), task);
  if (const uint32_t blocks = arguments_in_place(schedule).blocks; blocks != 0) {
    index += blocks;
    goto find;
  }
  if constexpr (kCanReduce<kRecipe, kShape>) {
    const auto& [problem, panel] = arguments_in_place(schedule).job;
    if (panel.flags != nullptr) reduce_if_last<kShape>(problem, panel, block_id_x(), block_id_y());
  }
}

}  // namespace torch_ck::gpu::tile
