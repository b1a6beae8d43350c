// The FP8 kernels' entry point, and how a plan becomes their arguments.
#include <array>
#include <utility>

#include "gpu/hopper/fp8/decode.cuh"
#include "gpu/hopper/fp8/fp8.h"
#include "gpu/hopper/fp8/loads.cuh"
#include "gpu/hopper/fp8/prefill.cuh"
#include "gpu/hopper/launch.cuh"
#include "gpu/platform/per_device.h"

namespace torch_ck::gpu::hopper {
namespace {

template <typename Config>
__global__ void __launch_bounds__(Pipeline<Config>::kThreads, Config::kBlocksPerSm)
    fp8_kernel(const __grid_constant__ Arguments args) {
  auto& pipeline = Pipeline<Config>::of_this_block();
  const int warp = warp_index();
  if (warp < kGroupWarps) {
    if constexpr (Pipeline<Config>::kMovesRegisters)
      setmaxnreg_dec<Pipeline<Config>::kLoadRegisters>();
    load(args, pipeline, warp);
  } else {
    if (warp == kGroupWarps + 3) pipeline.set_up(args);
    prefetch<Config>(args, warp - kGroupWarps);
    pipeline.wait_for_set_up(args);
    if constexpr (Pipeline<Config>::kMovesRegisters)
      setmaxnreg_inc<Pipeline<Config>::kMathRegisters>();
    pipeline.wait_for_cluster(args);
    multiply(args, pipeline, warp - kGroupWarps);
  }
}

// More than half of an SM's shared memory.
constexpr int kBytesToBeAlone = 116 << 10;

struct Kernel {
  void (*function)(Arguments);  // null if the tile has none
  int threads;
  int shared_bytes;
};

template <bool kGrouped, size_t kIndex>
Kernel kernel_for_tile() {
  constexpr Tile kTile = kTiles[kIndex];
  using Config = std::conditional_t<
      kTile.decode, DecodeConfig<kTile.tokens, kTile.channels, kTile.scale_span>,
      PrefillConfig<kTile.tokens, kTile.channels, kTile.scale_span, kTile.blocks_per_sm, kGrouped>>;
  if constexpr (kGrouped && !kTile.also_grouped) {
    return {};
  } else {
    return {fp8_kernel<Config>, Pipeline<Config>::kThreads, sizeof(Pipeline<Config>)};
  }
}

template <bool kGrouped, size_t... kIndices>
std::array<Kernel, sizeof...(kIndices)> kernels_for_tiles(
    std::index_sequence<kIndices...> /*all*/) {
  return {kernel_for_tile<kGrouped, kIndices>()...};
}

const auto kKernels = kernels_for_tiles<false>(std::make_index_sequence<kTiles.size()>());
const auto kGroupedKernels = kernels_for_tiles<true>(std::make_index_sequence<kTiles.size()>());

Device prepare(int index) {
  for (const auto& kernels : {kKernels, kGroupedKernels}) {
    for (const Kernel& kernel : kernels) {
      if (kernel.function == nullptr) continue;
      check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 greater(kernel.shared_bytes, kBytesToBeAlone)),
            "give a kernel its shared memory");
    }
  }
  Device device;
  check(cudaDeviceGetAttribute(&device.clusters[1], cudaDevAttrMultiProcessorCount, index),
        "count the SMs");
  static_assert(kTiles.back().blocks_per_sm == 1);
  for (int size = 2; size <= kMaxClusterSize; ++size) {
    const Launch launch(size, kKernels.back().threads, kKernels.back().shared_bytes, size, nullptr);
    check(cudaOccupancyMaxActiveClusters(&device.clusters[size], kKernels.back().function,
                                         launch.config()),
          "count the clusters that fit");
  }
  return device;
}

// The map for boxes of one K block of `rows` rows, each cut into `pieces`.
CUtensorMap operand_map(const Operand& operand, int k, int rows, int pieces) {
  if (!operand.preshuffled) return rows_map(operand, k, rows / pieces, kBlockK);
  constexpr int kTileBytes = kTileRows * kChunkBytes;
  return encode_map({.data = operand.data,
                     .sizes = {kTileBytes, operand.stored_rows / kTileRows, k / kChunkBytes},
                     .strides = {operand.tile_stride, operand.chunk_stride},
                     .box = {kTileBytes, rows / kTileRows, kBlockK / kChunkBytes / pieces},
                     .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE});
}

ByteRange bytes_of(const BlockValues& values, const GemmProblem& problem) {
  const int64_t count = values.present() ? values.index(problem.n - 1, problem.k - 1) + 1 : 0;
  return {static_cast<const uint8_t*>(values.data), count * bits_of(values.format) / 8};
}

// `stack` holds the weights of all experts, and is null for a dense problem.
Arguments arguments_for(const GemmProblem& problem, const Plan& plan, const Operand* stack) {
  const Tile& tile = kTiles[plan.tile];
  const bool grouped = stack != nullptr;
  const int short_rows = grouped ? lesser(problem.m, tile.tokens / 4) : problem.m % tile.tokens;
  const bool once_per_channel =
      !problem.b_scale.varies_along_k() && problem.b_scale.row_shift != kWholeAxis;
  const int token_tiles = ceil_div(problem.m, tile.tokens);
  const int channel_tiles = ceil_div(static_cast<int>(problem.b.stored_rows), tile.channels);
  const bool store_by_tma =
      !tile.decode && problem.b.permutation.is_identity() && has_aligned_rows(problem, kChunkBytes);
  Arguments args = {
      .preshuffled = problem.b.preshuffled,
      .paired = plan.paired,
      .in_cluster = plan.paired || plan.slices > 1,
      .weights_are_read_once = token_tiles == 1,
      .starts_next_early = plan.starts_next_early && !grouped,
      .store_by_tma = store_by_tma,
      .store_is_plain = store_by_tma && problem.out.format == Format::kBFloat16 &&
                        !once_per_channel && !problem.bias.present(),
      .m = problem.m,
      .short_rows = short_rows,
      .tiles = token_tiles * channel_tiles,
      .slices = Divisor::of(plan.slices),
      .bands = Bands::of(token_tiles, channel_tiles, plan.band_height),
      .n = problem.n,
      .prefetch_steps = plan.prefetch_steps,
      .run = Divisor::of(run_of_pairs(tile.math_groups() * kGroupWarps, plan.slices)),
      .permutation = problem.b.permutation,
      .token_scale = problem.a_scale,
      .weight_scale = once_per_channel ? BlockValues{} : problem.b_scale,
      .channel_scale = once_per_channel ? problem.b_scale : BlockValues{},
      .bias = problem.bias,
      .weight_layout = problem.b.preshuffled ? chunk_columns(tile.channels) : swizzled_rows(),
      .out = problem.out,
      .prefetched = {bytes_of(problem.b_scale, problem), bytes_of(problem.bias, problem)},
      .experts = {.channel_tiles = channel_tiles},
      .weights =
          operand_map(grouped ? *stack : problem.b, problem.k, tile.channels, plan.paired ? 2 : 1)};
  if (problem.a_scale.row_shift == kWholeAxis) args.token_scale.row_stride = 0;
  if (problem.m > short_rows) args.tokens = operand_map(problem.a, problem.k, tile.tokens, 1);
  if (short_rows > 0) args.short_tokens = operand_map(problem.a, problem.k, short_rows, 1);
  for (int slice = 0; slice < plan.slices; ++slice) {
    args.slice_starts[slice + 1] = k_slice(k_blocks(problem.k), plan.slices, slice).end;
  }
  if (args.store_by_tma) args.results = results_map(problem, kBoxChannels, kBoxTokens);
  return args;
}

void launch(const Kernel& kernel, const Plan& plan, const Arguments& args, void* stream) {
  const Launch launch(plan.blocks, kernel.threads,
                      plan.alone ? kBytesToBeAlone : kernel.shared_bytes,
                      plan.paired ? 2 : plan.slices, stream);
  check(cudaLaunchKernelEx(launch.config(), kernel.function, args), "launch a kernel");
}

}  // namespace

const Device& prepared_device(int device) {
  // Encoding a tensor map is a driver call, and needs a context that a new thread does not have
  // yet.
  check(cudaSetDevice(device), "select the device");
  return per_device<prepare>(device);
}

void quant_gemm(const GemmProblem& problem, const Plan& plan, void* stream) {
  launch(kKernels[plan.tile], plan, arguments_for(problem, plan, nullptr), stream);
}

void quant_gemm(const GroupedProblem& problem, const Plan& plan, void* stream) {
  const GemmProblem& first = problem.first;
  const int64_t weight_rows = rows_between_experts(problem);
  Operand weights = first.b;
  weights.stored_rows += (problem.experts - 1) * weight_rows;
  Arguments args = arguments_for(first, plan, &weights);
  args.prefetched[0] = args.prefetched[1] = {};
  args.experts = {.offsets = problem.offsets,
                  .count = problem.experts,
                  .channel_tiles = args.experts.channel_tiles,
                  .weight_rows = static_cast<int>(weight_rows),
                  .scale_stride = static_cast<uint32_t>(problem.strides.b_scale),
                  .bias_stride = static_cast<uint32_t>(problem.strides.bias)};
  launch(kGroupedKernels[plan.tile], plan, args, stream);
}

}  // namespace torch_ck::gpu::hopper
