// The GEMM kernels, and the launches that carry out a plan.
#include "gpu/tile/gemm.h"

#include <array>
#include <type_traits>
#include <utility>

#include "gpu/platform/runtime.h"
#include "gpu/tile/double_buffered/loop.h"
#include "gpu/tile/general.h"
#include "gpu/tile/launches.h"
#include "gpu/tile/reduce.h"
#include "gpu/tile/tile.h"

namespace torch_ck::gpu::tile {
namespace {

constexpr int kMostSlicesInALaunch = 65535;
constexpr bool kIsNvidia = is_nvidia(kArchitecture);

template <Recipe kRecipe, Tile kTile>
struct OnThisGpu {
  static constexpr bool kCompiled = is_compiled(kArchitecture, {kRecipe, kTile});
  static constexpr TileShape kShape = shape_of(kArchitecture, {kRecipe, kTile});
  static constexpr int kThreads = kShape.waves() * kWaveSize;
  static constexpr int kResident = kShape.resident;
};

template <Recipe kRecipe, TileShape kShape>
using MainLoop = std::conditional_t<kRecipe == Recipe::kGeneral, GeneralLoop<kShape>,
                                    DoubleBufferedLoop<Config<kRecipe, kShape>>>;

template <Recipe kRecipe, TileShape kShape>
CK_DEVICE void run_task(const Schedule& schedule, const Task& task) {
  const Job job = Scheduler<kShape>::job_of(schedule, task);
  Work work = work_of(job.problem, job.panel, task.tile, task.slice, kShape.m, kShape.n());
  work.a_rows = schedule.experts.a_rows;

  MainLoop<kRecipe, kShape> loop(job.problem, work);
  loop.start();
  // AMD lacks the scalar registers to hold all of the problem, so it is read once more.
  loop.run(Scheduler<kShape>::job_of(arguments_in_place(schedule), task).problem);
}

// A dense block runs one task, and any other block a series. Compilers would hoist a tile's set-up
// out of a plain loop over tasks, which costs the main loop 20 registers. They hoist nothing out of
// a loop with two entries, hence the jump into its middle.
template <Recipe kRecipe, TileShape kShape>
CK_DEVICE void run_tasks(const Schedule& schedule) {
  Task task = Scheduler<kShape>::dense_task(arguments_in_place(schedule).job.panel);
  uint32_t index = block_id_x();
  if (arguments_in_place(schedule).blocks == 0) goto run;
  wait_for_prior_kernel();
find:
  if (!Scheduler<kShape>::find_task(arguments_in_place(schedule), index, task)) return;
run:
  run_task<kRecipe, kShape>(arguments_in_place(schedule), task);
  if (const uint32_t blocks = arguments_in_place(schedule).blocks; blocks != 0) {
    index += blocks;
    goto find;
  }
}

// One library may serve several GPUs, so a kernel that this one lacks exists, but is empty.
template <Recipe kRecipe, Tile kTile>
CK_KERNEL((OnThisGpu<kRecipe, kTile>::kThreads), (OnThisGpu<kRecipe, kTile>::kResident))
void gemm_kernel([[maybe_unused]] const Schedule schedule) {
  using Kernel = OnThisGpu<kRecipe, kTile>;
  if constexpr (kCompilingForDevice && Kernel::kCompiled) {
    run_tasks<kRecipe, Kernel::kShape>(schedule);
  }
}

CK_KERNEL(kReduceThreads, 1)
void reduce_kernel(const Panel panel, const BlockValues bias, const Output out) {
  release_next_kernel();
  const ReducePlace place = reduce_place(panel, block_id_x());
  wait_for_prior_kernel();
  reduce(panel, bias, out, place);
}

using GemmKernel = void (*)(Schedule);

template <size_t kIndex>
GemmKernel kernel_at() {
  constexpr auto kRecipe = static_cast<Recipe>(kIndex / kTileCount);
  constexpr auto kTile = static_cast<Tile>(kIndex % kTileCount);
  if constexpr (is_compiled(kIsNvidia ? kNvidia : ~kNvidia, {kRecipe, kTile})) {
    return gemm_kernel<kRecipe, kTile>;
  }
  return nullptr;
}

template <size_t... kIndices>
GemmKernel find_kernel(TileKernel kernel, std::index_sequence<kIndices...> /*indices*/) {
  static const std::array kernels = {kernel_at<kIndices>()...};
  return kernels.at(static_cast<size_t>(kernel.recipe) * kTileCount +
                    static_cast<size_t>(kernel.tile));
}

}  // namespace

void launch_gemm(TileKernel kernel, Architecture architecture, const Schedule& schedule, Grid grid,
                 void* stream) {
  const TileShape shape = shape_of(architecture, kernel);
  launch(find_kernel(kernel, std::make_index_sequence<size_t{kRecipeCount} * kTileCount>()),
         {.grid = grid,
          .threads = shape.waves() * wave_size_of(architecture),
          .shared_bytes = shape.shared_bytes,
          .stream = stream,
          .dependent = true},
         schedule);
}

void run_plan(const TilePlan& plan, const GemmProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream) {
  for_each_panel(plan, problem, device.architecture, workspace, [&](Panel panel) {
    for (; panel.first_slice < panel.slices; panel.first_slice += kMostSlicesInALaunch) {
      const Grid grid{.x = static_cast<int>(panel.tiles_m * panel.tiles_n),
                      .y = lesser(panel.slices - panel.first_slice, kMostSlicesInALaunch)};
      launch_gemm(plan.kernel, device.architecture, {.job = {problem, panel}}, grid, stream);
    }
    if (panel.slices == 1) return;
    launch(reduce_kernel, reduce_launch(reduce_blocks(panel), stream), panel, problem.bias,
           problem.out);
  });
}

size_t workspace_bytes(const GemmProblem& problem, const DeviceInfo& device) {
  return plan_tiles(problem, device).workspace_bytes();
}

void quant_gemm(const GemmProblem& problem, const DeviceInfo& device, void* workspace,
                void* stream) {
  run_plan(plan_tiles(problem, device), problem, device, workspace, stream);
}

}  // namespace torch_ck::gpu::tile
