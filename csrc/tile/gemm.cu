// The GEMM kernels, and the launches that carry out a plan.
#include "tile/gemm.h"

#include <array>
#include <utility>

#include "tile/general.h"
#include "tile/pipeline.h"
#include "tile/runtime.h"
#include "tile/tile.h"

namespace torch_ck::tile {
namespace {

constexpr int kReduceThreads = 128;
constexpr int kReduceColumns = 4;  // for each thread
constexpr int kMostSlicesInALaunch = 65535;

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
void gemm_kernel([[maybe_unused]] const GemmProblem problem, [[maybe_unused]] const Panel panel) {
#if defined(__HIP_DEVICE_COMPILE__) || defined(__CUDA_ARCH__)
  using Kernel = OnThisGpu<kRecipe, kTile>;
  if constexpr (Kernel::kCompiled) {
    constexpr TileShape kShape = Kernel::kShape;
    const Work work = work_of_block(problem, panel, kShape.tokens, kShape.rows());
    if constexpr (kRecipe == Recipe::kGeneral) {
      GeneralKernel<Kernel::kShape>::run(problem, work);
    } else {
      Pipeline<Config<kRecipe, Kernel::kShape>>(problem, work).run();
    }
  }
#endif
}

// Adds the slices in order, then the bias, and rounds once.
CK_KERNEL(kReduceThreads, 1)
void reduce_kernel(const Panel panel, const BlockValues bias, const Output out) {
  constexpr int kBatch = 8;  // loads in flight
  using Partials = Words<kReduceColumns>;
  release_next_kernel();
  const auto row_threads =
      ceil_div<uint32_t>(panel.column_end - panel.first_column, kReduceColumns);
  const uint32_t index = block_id_x() * kReduceThreads + thread_id();
  const uint32_t token = index / row_threads;
  const uint32_t column = index % row_threads * kReduceColumns;
  wait_for_prior_kernel();
  if (panel.first_token + token >= panel.token_end) return;

  const float* partials = panel.partials + token * panel.partial_row_stride + column;
  float sums[kReduceColumns] = {};
  for (int first = 0; first < panel.slices; first += kBatch) {
    Partials batch[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= panel.slices) break;
      batch[i] =
          *reinterpret_cast<const Partials*>(partials + (first + i) * panel.partial_slice_stride);
    }
#pragma unroll
    for (int i = 0; i < kBatch * kReduceColumns; ++i) {
      sums[i % kReduceColumns] += bit_cast<float>(batch[i / kReduceColumns][i % kReduceColumns]);
    }
  }

  // Columns past the last hold whatever the workspace did.
  const uint32_t first = panel.first_column + column;
#pragma unroll
  for (int i = 0; i < kReduceColumns; ++i) {
    sums[i] += bias.at(static_cast<int>(lesser(first + i, panel.column_end - 1)), 0, 0);
  }
#pragma unroll
  for (int i = 0; i < kReduceColumns; ++i) {
    if (first + i < panel.column_end) out.store(panel.first_token + token, first + i, sums[i]);
  }
}

using GemmKernel = void (*)(GemmProblem, Panel);

template <size_t kIndex>
GemmKernel kernel_at() {
  constexpr auto kRecipe = static_cast<Recipe>(kIndex / kTileCount);
  constexpr auto kTile = static_cast<Tile>(kIndex % kTileCount);
  // gfx950 has every kernel that any GPU has.
  if constexpr (is_compiled(Architecture::kGfx950, {kRecipe, kTile})) {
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

void run_panel(TileKernel kernel, const GemmProblem& problem, Architecture architecture,
               Panel panel, void* stream) {
  const TileShape shape = shape_of(architecture, kernel);
  const uint32_t tokens = panel.token_end - panel.first_token;
  const uint32_t columns = panel.column_end - panel.first_column;
  // Under permuteN the last columns are spread over as many tiles as there are repeats.
  const auto rows = round_up<uint32_t>(columns, kTileRows << problem.b.permutation.log2_repeats);
  panel.token_tiles = ceil_div<uint32_t>(tokens, shape.tokens);
  panel.row_tiles = ceil_div<uint32_t>(rows, shape.rows());

  const GemmKernel function =
      find_kernel(kernel, std::make_index_sequence<size_t{kRecipeCount} * kTileCount>());
  for (; panel.first_slice < panel.slices; panel.first_slice += kMostSlicesInALaunch) {
    const Grid grid{.x = static_cast<int>(panel.token_tiles * panel.row_tiles),
                    .y = lesser(panel.slices - panel.first_slice, kMostSlicesInALaunch)};
    const int threads = shape.waves() * wave_size_of(architecture);
    launch(function, {.grid = grid, .threads = threads, .stream = stream, .dependent = true},
           problem, panel);
  }
  if (panel.slices == 1) return;
  const uint32_t threads = tokens * ceil_div<uint32_t>(columns, kReduceColumns);
  const Grid grid{.x = static_cast<int>(ceil_div<uint32_t>(threads, kReduceThreads))};
  launch(reduce_kernel,
         {.grid = grid, .threads = kReduceThreads, .stream = stream, .dependent = true}, panel,
         problem.bias, problem.out);
}

}  // namespace

void run_plan(const TilePlan& plan, const GemmProblem& problem, const DeviceInfo& device,
              void* workspace, void* stream) {
  const auto m = static_cast<uint32_t>(problem.m);
  const auto n = static_cast<uint32_t>(problem.n);
  for (uint32_t column = 0; column < n; column += plan.panel_columns) {
    for (uint32_t token = 0; token < m; token += plan.panel_tokens) {
      const Panel panel{.first_token = token,
                        .token_end = lesser(token + plan.panel_tokens, m),
                        .first_column = column,
                        .column_end = lesser(column + plan.panel_columns, n),
                        .slices = plan.slices,
                        .partials = static_cast<float*>(workspace),
                        .partial_row_stride = plan.partial_stride(),
                        .partial_slice_stride = plan.partial_stride() * plan.panel_tokens};
      run_panel(plan.kernel, problem, device.architecture, panel, stream);
    }
  }
}

size_t workspace_bytes(const GemmProblem& problem, const DeviceInfo& device) {
  return plan_tiles(problem, device).workspace_bytes();
}

void quant_gemm(const GemmProblem& problem, const DeviceInfo& device, void* workspace,
                void* stream) {
  run_plan(plan_tiles(problem, device), problem, device, workspace, stream);
}

}  // namespace torch_ck::tile
