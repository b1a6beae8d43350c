// Compiles the FP8 kernels, and turns a plan into their arguments.
#include <array>
#include <type_traits>
#include <utility>

#include "gpu/hopper/fp8/decode.cuh"
#include "gpu/hopper/fp8/prefill.cuh"
#include "gpu/hopper/hopper.h"

namespace torch_ck::gpu::hopper::fp8 {
namespace {

struct Compiled {
  void (*function)(Arguments);  // null if the tile has none
  int threads;
  int shared_bytes;
};

template <size_t kIndex, bool kGrouped>
Compiled compiled() {
  constexpr Tile kTile = kTiles[kIndex];
  using Config = std::conditional_t<kTile.kernel == Kernel::kDecode, DecodeConfig<kIndex>,
                                    PrefillConfig<kIndex, kGrouped>>;
  if constexpr (kGrouped && !kTile.also_grouped) {
    return {};
  } else {
    return {fp8_kernel<Config>, Config::kThreads, sizeof(Pipeline<Config>)};
  }
}

// For each tile, the dense kernel and the grouped one.
const auto kKernels = []<size_t... kIndices>(std::index_sequence<kIndices...>) {
  return std::array{std::array{compiled<kIndices, false>(), compiled<kIndices, true>()}...};
}(std::make_index_sequence<kTiles.size()>());

// Boxes of one K block of `rows` rows, each cut into `pieces`.
CUtensorMap b_map(const Operand& b, int k, int rows, int pieces) {
  if (!b.preshuffled) return rows_map(b, k, rows / pieces, kBlockK);
  constexpr int kTileBytes = kTileRows * kChunkBytes;
  return encode_map({.data = b.data,
                     .sizes = {kTileBytes, b.stored_rows / kTileRows, k / kChunkBytes},
                     .strides = {b.tile_stride, b.chunk_stride},
                     .box = {kTileBytes, rows / kTileRows, kBlockK / kChunkBytes / pieces},
                     .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE});
}

ByteRange bytes_to_prefetch(const BlockValues& values, const Problem& problem) {
  if (!values.present() || problem.grouped()) return {};
  const int64_t count = values.index(problem.first.n - 1, problem.first.k - 1) + 1;
  return {static_cast<const uint8_t*>(values.data), count * bits_of(values.format) / 8};
}

Arguments arguments_for(const Problem& problem, const Plan& plan) {
  const GemmProblem& p = problem.first;
  const Tile& tile = kTiles[plan.tile];
  const Schedule schedule =
      schedule_for(problem, plan.grid, {tile.m, tile.n, kBlockK}, false, plan.band_height);
  Epilogue epilogue = epilogue_for(problem, plan.grid, tile.math_groups() * kGroupWarps,
                                   tile.kernel == Kernel::kPrefill);
  // A tensor's scale costs the main loop nothing, and leaves the store plain.
  if (p.b_scale.row_shift == kWholeAxis) epilogue.scale = {};
  Arguments args = {
      .preshuffled = p.b.preshuffled,
      .paired = plan.paired,
      .in_cluster = plan.paired || plan.grid.slices > 1,
      .starts_next_early = plan.starts_next_early && !problem.grouped(),
      .has_terms = epilogue.scale.present() || p.outer_scale.present() || p.bias.present(),
      .store_is_plain = epilogue.store_by_tma && p.out.format == Format::kBFloat16,
      .serial_slices = static_cast<uint8_t>(plan.serial_slices),
      .longer_slices = static_cast<uint8_t>(k_blocks(p.k) % plan.serial_slices),
      .serial_steps = k_blocks(p.k) / plan.serial_slices,
      .schedule = schedule,
      .a_scale = p.a_scale,
      .b_scale =
          of_experts(epilogue.scale.present() ? BlockValues{} : p.b_scale, problem.strides.b_scale),
      .b_layout = p.b.preshuffled ? chunk_columns(tile.n) : swizzled_rows(),
      .epilogue = epilogue,
      .prefetched = {bytes_to_prefetch(p.b_scale, problem), bytes_to_prefetch(p.bias, problem)},
      .maps = maps_for(p, schedule, epilogue, tile.m, kBoxM,
                       b_map(stacked_b(problem), p.k, tile.n, plan.paired ? 2 : 1))};
  if (const int columns = tile.n / tile.parts() % kBoxN; columns > 0 && epilogue.store_by_tma) {
    args.narrow_out = out_map(p, kBoxM, columns);
  }
  if (p.a_scale.row_shift == kWholeAxis) args.a_scale.row_stride = 0;
  return args;
}

}  // namespace

Device prepare_kernels(int index) {
  for (const auto& both : kKernels) {
    for (const Compiled& kernel : both) {
      if (kernel.function == nullptr) continue;
      allow_shared_memory(kernel.function, kernel.shared_bytes);
    }
  }
  Device device;
  check(cudaDeviceGetAttribute(&device.clusters[1], cudaDevAttrMultiProcessorCount, index),
        "count the SMs");
  static_assert(kTiles.back().blocks_per_sm == 1);
  const Compiled& widest = kKernels.back()[0];
  for (int size = 2; size <= kMaxClusterSize; ++size) {
    const Launch launch(size, widest.threads, widest.shared_bytes, size, nullptr);
    check(cudaOccupancyMaxActiveClusters(&device.clusters[size], widest.function, launch.config()),
          "count the clusters that fit");
  }
  return device;
}

void launch(const Problem& problem, const Plan& plan, void* stream) {
  const Compiled& kernel = kKernels[plan.tile][problem.grouped() ? 1 : 0];
  const Launch launch(plan.grid.blocks, kernel.threads,
                      shared_bytes_to_ask(kernel.shared_bytes, plan.alone),
                      plan.paired ? 2 : plan.grid.slices, stream);
  check(cudaLaunchKernelEx(launch.config(), kernel.function, arguments_for(problem, plan)),
        "launch a kernel");
}

}  // namespace torch_ck::gpu::hopper::fp8
