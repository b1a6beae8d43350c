// Turns a plan into tensor maps and a launch.
#include <array>
#include <utility>

#include "hopper/decode.cuh"
#include "hopper/hopper.h"
#include "hopper/launch.cuh"
#include "hopper/prefill.cuh"
#include "tile/per_device.h"

namespace torch_ck::hopper {
namespace {

struct Kernel {
  void (*function)(Arguments);
  int threads;
  int shared_bytes;
};

template <size_t kIndex>
Kernel kernel_for_tile() {
  constexpr Tile kTile = kTiles[kIndex];
  if constexpr (kTile.decode) {
    using Config = DecodeConfig<kTile.tokens, kTile.channels, kTile.scale_span>;
    return {decode_kernel<Config>, Pipeline<Config>::kThreads, sizeof(Pipeline<Config>)};
  } else {
    using Config = PrefillConfig<kTile.tokens, kTile.channels, kTile.scale_span>;
    return {prefill_kernel<Config>, Pipeline<Config>::kThreads, sizeof(Pipeline<Config>)};
  }
}

template <size_t... kIndices>
std::array<Kernel, sizeof...(kIndices)> kernels_for_tiles(
    std::index_sequence<kIndices...> /*all*/) {
  return {kernel_for_tile<kIndices>()...};
}

const auto kKernels = kernels_for_tiles(std::make_index_sequence<kTiles.size()>());

Device prepare(int index) {
  for (const Kernel& kernel : kKernels) {
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kernel.shared_bytes),
          "give a kernel its shared memory");
  }
  Device device;
  check(cudaDeviceGetAttribute(&device.clusters[1], cudaDevAttrMultiProcessorCount, index),
        "count the SMs");
  static_assert(kTiles.back().blocks_per_sm() == 1);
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
  if (!operand.preshuffled) {
    return encode_map({.data = operand.data,
                       .sizes = {k, operand.stored_rows, 1},
                       .strides = {operand.row_stride, operand.row_stride},
                       .box = {kBlockK, rows / pieces, 1}});
  }
  constexpr int kTileBytes = kTileRows * kChunkBytes;
  return encode_map({.data = operand.data,
                     .sizes = {kTileBytes, operand.stored_rows / kTileRows, k / kChunkBytes},
                     .strides = {operand.tile_stride, operand.chunk_stride},
                     .box = {kTileBytes, rows / kTileRows, kBlockK / kChunkBytes / pieces},
                     .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE});
}

// TMA writes whole 16-byte chunks, so rows must end on one as well as start on one.
bool tma_can_write(const GemmProblem& problem) {
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(problem.out.data));
  return bits_of(problem.out.format) == 16 && problem.b.permutation.is_identity() &&
         (address | problem.out.row_stride * 2 | int64_t{problem.n} * 2) % kChunkBytes == 0;
}

Arguments arguments_for(const GemmProblem& problem, const Plan& plan) {
  const Tile& tile = kTiles[plan.tile];
  const bool once_per_channel =
      !problem.b_scale.varies_along_k() && problem.b_scale.row_shift != kWholeAxis;
  const int token_tiles = ceil_div(problem.m, tile.tokens);
  const int channel_tiles = ceil_div(static_cast<int>(problem.b.stored_rows), tile.channels);
  Arguments args = {
      .preshuffled = problem.b.preshuffled,
      .paired = plan.paired,
      .store_by_tma = !tile.decode && tma_can_write(problem),
      .weights_are_read_once = token_tiles == 1,
      .slices = plan.slices,
      .tiles = token_tiles * channel_tiles,
      .steps = k_blocks(problem.k),
      .prefetch_steps = plan.prefetch_steps,
      .lead_steps = plan.lead_steps,
      .bands = Bands::of(token_tiles, channel_tiles),
      .m = problem.m,
      .n = problem.n,
      .run = Divisor::of(run_of_pairs(tile.math_groups() * kGroupWarps, plan.slices)),
      .permutation = problem.b.permutation,
      .weight_layout = problem.b.preshuffled ? chunk_columns(tile.channels) : swizzled_rows(),
      .token_scale = problem.a_scale,
      .weight_scale = once_per_channel ? BlockValues{} : problem.b_scale,
      .channel_scale = once_per_channel ? problem.b_scale : BlockValues{},
      .bias = problem.bias,
      .out = problem.out,
      .weights = operand_map(problem.b, problem.k, tile.channels, plan.paired ? 2 : 1)};
  if (problem.m >= tile.tokens) args.tokens = operand_map(problem.a, problem.k, tile.tokens, 1);
  if (const int rows = problem.m % tile.tokens; rows != 0) {
    args.last_tokens = operand_map(problem.a, problem.k, rows, 1);
  }
  for (int slice = 0; slice < plan.slices; ++slice) {
    args.slice_starts[slice + 1] = k_slice(args.steps, plan.slices, slice).end;
  }
  if (args.store_by_tma) {
    const int64_t row_bytes = problem.out.row_stride * 2;
    args.results = encode_map({.data = problem.out.data,
                               .type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                               .sizes = {problem.n, problem.m, 1},
                               .strides = {row_bytes, row_bytes},
                               .box = {kBoxChannels, kBoxTokens, 1}});
  }
  return args;
}

}  // namespace

const Device& prepared_device(int device) {
  // Encoding a tensor map is a driver call, and needs a context that a new thread does not have
  // yet.
  check(cudaSetDevice(device), "select the device");
  return tile::per_device<prepare>(device);
}

void quant_gemm(const GemmProblem& problem, const Plan& plan, void* stream) {
  const Kernel& kernel = kKernels[plan.tile];
  const Launch launch(plan.blocks, kernel.threads, kernel.shared_bytes,
                      plan.paired ? 2 : plan.slices, stream);
  check(cudaLaunchKernelEx(launch.config(), kernel.function, arguments_for(problem, plan)),
        "launch a kernel");
}

}  // namespace torch_ck::hopper
