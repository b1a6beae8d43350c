// Turns a plan into tensor maps and a launch.
#include <array>
#include <cmath>
#include <utility>

#include "gpu/hopper/launch.cuh"
#include "gpu/hopper/mixed/kernel.cuh"
#include "gpu/hopper/mixed/mixed.h"
#include "gpu/platform/per_device.h"

namespace torch_ck::gpu::hopper::mixed {
namespace {

struct Kernel {
  void (*function)(Arguments);
  int shared_bytes;
  int row_bytes;  // of weights in a stage
};

template <size_t kIndex>
Kernel kernel_at() {
  constexpr Family kFamily = kFamilies[kIndex / kFamilyTiles];
  using Own =
      Shape<kFamily.tokens, kFamily.weight_bits, kFamily.tile_tokens()[kIndex % kFamilyTiles]>;
  return {mixed_kernel<Own>, sizeof(Pipeline<Own>), Own::kRowBytes};
}

template <size_t... kIndices>
std::array<Kernel, sizeof...(kIndices)> kernels_at(std::index_sequence<kIndices...> /*all*/) {
  return {kernel_at<kIndices>()...};
}

const auto kKernels = kernels_at(std::make_index_sequence<kFamilies.size() * kFamilyTiles>());

bool allow_shared_memory(int /*device*/) {
  for (const Kernel& kernel : kKernels) {
    check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kernel.shared_bytes),
          "raise a kernel's shared memory");
  }
  return true;
}

CUtensorMap weight_map(const Operand& weights, int k, int row_bytes) {
  if (!weights.preshuffled) return rows_map(weights, k, kChannels, row_bytes);
  constexpr int kTileBytes = kTileRows * kChunkBytes;
  const int chunks = ceil_div(k * bits_of(weights.format) / 8, kChunkBytes);
  return encode_map({.data = weights.data,
                     .sizes = {kTileBytes, chunks, weights.stored_rows / kTileRows},
                     .strides = {weights.chunk_stride, weights.tile_stride},
                     .box = {kTileBytes, row_bytes / kChunkBytes, kChannels / kTileRows},
                     .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE});
}

bool has_scales_in_words(const GemmProblem& problem) {
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(problem.b_scale.data));
  return (address | problem.b_scale.row_stride | ceil_div(problem.k, kSlabDepth)) % 4 == 0;
}

Folding folding_for(const GemmProblem& problem) {
  const BlockValues& scale = problem.b_scale;
  if (bits_of(problem.b.format) == 8) {
    return scale.varies_along_k() ? Folding::kSplit : Folding::kNone;
  }
  // Within the window, float16 holds every bfloat16.
  const bool exact = !scale.varies_along_k() || scale.format == problem.a.format ||
                     scale.format == Format::kBFloat16 || scale.format == Format::kE8M0;
  return exact ? Folding::kWhole : Folding::kSplit;
}

uint8_t log2_step_groups(const GemmProblem& problem) {
  if (problem.a.format == Format::kE4M3) return 1;
  return problem.b.format == Format::kInt4 ? greater(7 - problem.b_scale.k_shift, 0) : 0;
}

Arguments arguments_for(const GemmProblem& problem, const Plan& plan, int row_bytes) {
  const int tokens = plan.tokens();
  const int token_tiles = ceil_div(problem.m, tokens);
  const int channel_tiles = ceil_div(problem.n, kChannels);
  const Format math = problem.a.format;
  const Format weights = problem.b.format;
  const BlockValues& scale = problem.b_scale;
  const Folding folding = folding_for(problem);
  const Window window = window_of(math, weights);
  const int unit_exponent = bits_of(math) == 8          ? 0
                            : folding == Folding::kNone ? shrinkage(math, weights)
                                                        : -window.gain;
  Arguments args = {
      .preshuffled = problem.b.preshuffled,
      .weights_are_read_once = token_tiles == 1,
      .store_pairs = has_aligned_rows(problem, 4),
      .store_by_tma = blocks_per_sm(tokens) == 1 && has_aligned_rows(problem, kChunkBytes),
      .scales_in_words = has_scales_in_words(problem),
      .weight_format = weights,
      .folding = folding,
      .log2_step_groups = log2_step_groups(problem),
      .slices = plan.slices,
      .tiles = token_tiles * channel_tiles,
      .prefetch_steps = plan.prefetch_steps,
      .lead_steps = plan.lead_steps,
      .bands = Bands::of(channel_tiles, token_tiles),
      .m = problem.m,
      .n = problem.n,
      .k = problem.k,
      .window = window,
      .sum_unit = std::ldexp(1.0F, unit_exponent),
      .run = Divisor::of(run_of_pairs(kMathWarps, plan.slices)),
      .group_scale = scale.varies_along_k() ? scale : BlockValues{},
      .zero_point = problem.b_zero,
      .token_group_scale = problem.a_scale.varies_along_k() ? problem.a_scale : BlockValues{},
      .channel_scale = scale.varies_along_k() ? BlockValues{} : scale,
      .token_scale = problem.a_scale.varies_along_k() ? BlockValues{} : problem.a_scale,
      .bias = problem.bias,
      .out = problem.out,
      .weights = weight_map(problem.b, problem.k, row_bytes)};
  const int steps = ceil_div(problem.k, step_depth(math));
  for (int slice = 0; slice < plan.slices; ++slice) {
    args.slice_starts[slice + 1] = k_slice(steps, plan.slices, slice).end;
  }
  for (int row = 0; row < 2; ++row) {
    for (int chunk = 0; chunk < row_bytes / kChunkBytes; ++chunk) {
      args.chunk_offsets[row][chunk] = chunk_offset(args.preshuffled, row_bytes, row, chunk);
    }
  }
  if (problem.m >= tokens) {
    args.tokens = rows_map(problem.a, problem.k, tokens, kBatchBytes);
  }
  if (const int rows = problem.m % tokens; rows != 0) {
    args.last_tokens = rows_map(problem.a, problem.k, rows, kBatchBytes);
  }
  if (args.store_by_tma) args.results = results_map(problem, kWgmmaRows, kBoxTokens);
  return args;
}

}  // namespace

void quant_gemm(const GemmProblem& problem, const Plan& plan, int device, void* stream) {
  per_device<allow_shared_memory>(device);
  const Kernel& kernel = kKernels[plan.family * kFamilyTiles + plan.tile];
  const Launch launch(plan.blocks, kThreads, kernel.shared_bytes, plan.slices, stream);
  check(cudaLaunchKernelEx(launch.config(), kernel.function,
                           arguments_for(problem, plan, kernel.row_bytes)),
        "launch a kernel");
}

}  // namespace torch_ck::gpu::hopper::mixed
