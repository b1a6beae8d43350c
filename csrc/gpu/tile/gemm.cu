// The GEMM kernels, and the launches that carry out a plan.
#include "gpu/tile/gemm.h"

#include <array>
#include <utility>

#include "gpu/platform/runtime.h"
#include "gpu/tile/block.h"
#include "gpu/tile/launches.h"
#include "gpu/tile/reduce.h"
#include "gpu/tile/tile.h"

namespace torch_ck::gpu::tile {
namespace {

constexpr int kLongestGridY = 65535;
constexpr bool kIsNvidia = is_nvidia(kArchitecture);

template <Recipe kRecipe, Tile kTile>
struct OnThisGpu {
  static constexpr bool kCompiled = is_compiled(kArchitecture, {kRecipe, kTile});
  static constexpr TileShape kShape = shape_of(kArchitecture, {kRecipe, kTile});
  static constexpr int kThreads = kShape.waves() * kWaveSize;
  static constexpr int kResident = kShape.resident;
};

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
          .shared_bytes = dynamic_shared_bytes(architecture, kernel.recipe, shape),
          .stream = stream,
          .dependent = true},
         schedule);
}

void run_plan(const TilePlan& plan, const GemmProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream) {
  for_each_panel(plan, problem, device, workspace, [&](Panel panel) {
    if (plan.flags != 0) {
      panel.flags =
          reinterpret_cast<uint64_t*>(static_cast<uint8_t*>(workspace) + plan.partial_bytes());
      panel.done = draw_done_flag();
    }
    for (; panel.first_slice < panel.slices; panel.first_slice += kLongestGridY) {
      const Grid grid{.x = static_cast<int>(panel.tiles_m * panel.tiles_n),
                      .y = lesser(panel.slices - panel.first_slice, kLongestGridY)};
      launch_gemm(plan.kernel, device.architecture, {.job = {problem, panel}}, grid, stream);
    }
    if (panel.slices == 1 || panel.flags != nullptr) return;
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
