// Compiles the mixed kernels, and turns a plan into their arguments.
#include <array>
#include <cmath>
#include <utility>

#include "gpu/hopper/hopper.h"
#include "gpu/hopper/mixed/kernel.cuh"

namespace torch_ck::gpu::hopper::mixed {
namespace {

// A band runs down N. It is twice the usual height, as a tile of B is much smaller than one of A.
constexpr int kBandTiles = 2 * kBandHeight;

struct Compiled {
  void (*function)(Arguments);
  int threads;
  int shared_bytes;
  int row_bytes;  // of B in a stage
  bool has_boxes;
};

template <size_t kIndex>
Compiled compiled() {
  constexpr Kernel kKernel = kKernels[kIndex];
  using C = Config<kKernel.a, kKernel.b_bits, kKernel.m, kKernel.n>;
  return {mixed_kernel<C>, C::kThreads, sizeof(Storage<C>), C::kRowBytes, Storage<C>::kHasBoxes};
}

const auto kCompiled = []<size_t... kIndices>(std::index_sequence<kIndices...>) {
  return std::array{compiled<kIndices>()...};
}(std::make_index_sequence<kKernels.size()>());

CUtensorMap b_map(const Operand& b, int k, int tile_n, int row_bytes) {
  if (!b.preshuffled) return rows_map(b, k, tile_n, row_bytes);
  constexpr int kTileBytes = kTileRows * kChunkBytes;
  const int chunks = ceil_div(k * bits_of(b.format) / 8, kChunkBytes);
  return encode_map({.data = b.data,
                     .sizes = {kTileBytes, chunks, b.stored_rows / kTileRows},
                     .strides = {b.chunk_stride, b.tile_stride},
                     .box = {kTileBytes, row_bytes / kChunkBytes, tile_n / kTileRows},
                     .swizzle = CU_TENSOR_MAP_SWIZZLE_NONE});
}

Groups groups_for(const Problem& problem, const Loop& loop) {
  const GemmProblem& p = problem.first;
  const bool is_packed = loop.scaling == Scaling::kPacked;
  const int group_shift = lesser(p.b_scale.k_shift, p.b_zero.k_shift);
  const int log2_step_entries = greater(7 - group_shift - (is_packed ? 2 : 0), 0);
  const int table_entries = is_packed ? kPackedEntries : kTableEntries;
  const uint32_t entry_bytes = kRowPairs * (is_packed ? sizeof(uint4) : sizeof(uint2));
  const Window window = window_of(p, loop);
  Groups groups = {
      .scaling = loop.scaling,
      .log2_step_entries = static_cast<uint8_t>(log2_step_entries),
      .in_runs = group_shift <= 7 && has_scales_in_runs(problem, is_packed ? 4 : kTableEntries),
      .table_steps = table_entries >> log2_step_entries,
      .n = p.n,
      .k = p.k,
      .window = window,
      .gain = std::ldexp(1.0F, window.shrinkage + window.gain),
      .step_bytes = entry_bytes << log2_step_entries,
      .scale = of_experts(left_for_main_loop(p.b_scale), problem.strides.b_scale),
      .zero_point = of_experts(p.b_zero, problem.strides.b_zero)};
  for (int i = 0; i < kStepWgmmas; ++i) {
    groups.entry_offsets[i] = (i << log2_step_entries) / kStepWgmmas * entry_bytes;
  }
  return groups;
}

Arguments arguments_for(const Problem& problem, const Plan& plan, const Compiled& compiled) {
  const int row_bytes = compiled.row_bytes;
  const GemmProblem& p = problem.first;
  const Kernel& kernel = kKernels[plan.kernel];
  const Loop& loop = kLoops[plan.loop];
  const Schedule schedule =
      schedule_for(problem, plan.grid, {kernel.m, kernel.n, step_k(p.a.format)}, true, kBandTiles);
  const Epilogue epilogue =
      epilogue_for(problem, plan.grid, kernel.n / kWgmmaRows * kGroupWarps, compiled.has_boxes);
  const Groups groups = groups_for(problem, loop);
  const int shrunk = shrinkage(p.a.format, p.b.format);
  const int unit_exponent = loop.scaling != Scaling::kNone ? -groups.window.gain
                            : is_fp8(p.b.format)           ? 0
                                                           : shrunk;
  Arguments args = {.preshuffled = p.b.preshuffled,
                    .store_pairs = has_aligned_rows(p, 4),
                    .b_format = loop.b,
                    .loop = plan.loop,
                    .schedule = schedule,
                    .groups = groups,
                    .decoder = Fp8Decoder::of(p.b.format),
                    .plain_factor = power_bits(p.a.format, shrunk) * kBothHalves,
                    .sum_unit = p.a.format == Format::kInt8 ? 1 : std::ldexp(1.0F, unit_exponent),
                    .a_scale = p.a_scale,
                    .epilogue = epilogue,
                    .maps = maps_for(p, schedule, epilogue, kernel.m, kBoxM,
                                     b_map(stacked_b(problem), p.k, kernel.n, row_bytes))};
  for (int row = 0; row < 2; ++row) {
    for (int chunk = 0; chunk < row_bytes / kChunkBytes; ++chunk) {
      args.chunk_offsets[row][chunk] = chunk_offset(args.preshuffled, row_bytes, row, chunk);
    }
  }
  return args;
}

}  // namespace

void prepare_kernels() {
  for (const Compiled& kernel : kCompiled)
    allow_shared_memory(kernel.function, kernel.shared_bytes);
}

void launch(const Problem& problem, const Plan& plan, void* stream) {
  const Compiled& kernel = kCompiled[plan.kernel];
  const Launch launch(plan.grid.blocks, kernel.threads,
                      shared_bytes_to_ask(kernel.shared_bytes, plan.alone), plan.grid.slices,
                      stream);
  check(cudaLaunchKernelEx(launch.config(), kernel.function, arguments_for(problem, plan, kernel)),
        "launch a kernel");
}

}  // namespace torch_ck::gpu::hopper::mixed
