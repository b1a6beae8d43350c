// Compiles the mixed kernels, and turns a plan into their arguments.
#include <array>
#include <cmath>
#include <utility>

#include "gpu/hopper/hopper.h"
#include "gpu/hopper/mixed/kernel.cuh"

namespace torch_ck::gpu::hopper::mixed {
namespace {

struct Compiled {
  void (*function)(Arguments);
  int shared_bytes;
  int row_bytes;  // of B in a stage
};

template <size_t kIndex>
Compiled compiled() {
  constexpr Family kFamily = kFamilies[kIndex / kFamilyTiles];
  using C = Config<kFamily.a, kFamily.b_bits, kFamily.tile_m[kIndex % kFamilyTiles]>;
  return {mixed_kernel<C>, sizeof(Storage<C>), C::kRowBytes};
}

const auto kKernels = []<size_t... kIndices>(std::index_sequence<kIndices...>) {
  return std::array{compiled<kIndices>()...};
}(std::make_index_sequence<kFamilies.size() * kFamilyTiles>());

CUtensorMap b_map(const Operand& b, int k, int row_bytes) {
  if (!b.preshuffled) return rows_map(b, k, kTileN, row_bytes);
  constexpr int kTileBytes = kTileRows * kChunkBytes;
  const int chunks = ceil_div(k * bits_of(b.format) / 8, kChunkBytes);
  return encode_map({.data = b.data,
                     .sizes = {kTileBytes, chunks, b.stored_rows / kTileRows},
                     .strides = {b.chunk_stride, b.tile_stride},
                     .box = {kTileBytes, row_bytes / kChunkBytes, kTileN / kTileRows},
                     .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE});
}

Groups groups_for(const Problem& problem, const Loop& loop) {
  const GemmProblem& p = problem.first;
  const bool is_packed = loop.scaling == Scaling::kPacked;
  const int entry_shift = lesser(p.b_scale.k_shift, p.b_zero.k_shift) + (is_packed ? 2 : 0);
  const Window window =
      is_packed && loop.group == 16 ? kNvfp4Window : window_of(p.a.format, p.b.format);
  return {.scaling = loop.scaling,
          .log2_step_entries = static_cast<uint8_t>(greater(7 - entry_shift, 0)),
          .in_words = has_scales_in_runs(problem, 4),
          .n = p.n,
          .k = p.k,
          .window = window,
          .gain = std::ldexp(1.0F, shrinkage(p.a.format, p.b.format) + window.gain),
          .scale = of_experts(left_for_main_loop(p.b_scale), problem.strides.b_scale),
          .zero_point = of_experts(p.b_zero, problem.strides.b_zero)};
}

Arguments arguments_for(const Problem& problem, const Plan& plan, int row_bytes) {
  const GemmProblem& p = problem.first;
  const int tile_m = plan.tile_m();
  const Loop& loop = kLoops[plan.loop];
  const Schedule schedule =
      schedule_for(problem, plan.grid, {tile_m, kTileN, step_k(p.a.format)}, true);
  const Epilogue epilogue =
      epilogue_for(problem, plan.grid, kMathGroups * kGroupWarps, blocks_per_sm(tile_m) == 1);
  const Groups groups = groups_for(problem, loop);
  const int unit_exponent =
      loop.scaling == Scaling::kNone ? shrinkage(p.a.format, p.b.format) : -groups.window.gain;
  Arguments args = {
      .preshuffled = p.b.preshuffled,
      .store_pairs = has_aligned_rows(p, 4),
      .takes_turns = p.a.format != Format::kInt8 && takes_turns(loop.scaling, loop.group),
      .b_format = loop.b,
      .loop = plan.loop,
      .schedule = schedule,
      .groups = groups,
      .decoder = Fp8Decoder::of(p.b.format),
      .sum_unit = p.a.format == Format::kInt8 ? 1 : std::ldexp(1.0F, unit_exponent),
      .a_scale = p.a_scale,
      .epilogue = epilogue,
      .maps = maps_for(p, schedule, epilogue, tile_m, kBoxM,
                       b_map(stacked_b(problem), p.k, row_bytes))};
  for (int row = 0; row < 2; ++row) {
    for (int chunk = 0; chunk < row_bytes / kChunkBytes; ++chunk) {
      args.chunk_offsets[row][chunk] = chunk_offset(args.preshuffled, row_bytes, row, chunk);
    }
  }
  return args;
}

}  // namespace

void prepare_kernels() {
  for (const Compiled& kernel : kKernels) allow_shared_memory(kernel.function, kernel.shared_bytes);
}

void launch(const Problem& problem, const Plan& plan, void* stream) {
  const Compiled& kernel = kKernels[plan.family * kFamilyTiles + plan.tile];
  const Launch launch(plan.grid.blocks, kThreads,
                      shared_bytes_to_ask(kernel.shared_bytes, plan.alone), plan.grid.slices,
                      stream);
  check(cudaLaunchKernelEx(launch.config(), kernel.function,
                           arguments_for(problem, plan, kernel.row_bytes)),
        "launch a kernel");
}

}  // namespace torch_ck::gpu::hopper::mixed
