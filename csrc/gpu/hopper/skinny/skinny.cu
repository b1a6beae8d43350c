// Compiles the skinny kernels, and turns a plan into their arguments.
#include <array>
#include <bit>
#include <utility>

#include "gpu/hopper/hopper.h"
#include "gpu/hopper/launch.cuh"
#include "gpu/hopper/skinny/kernel.cuh"

namespace torch_ck::gpu::hopper::skinny {
namespace {

struct Compiled {
  void (*function)(Arguments);
  int shared_bytes;
};

template <size_t kIndex>
Compiled compiled() {
  constexpr Kernel kKernel = kKernels[kIndex];
  using C = Config<kKernel.a, kKernel.b_bits, kKernel.m, kKernel.group>;
  return {skinny_kernel<C>, sizeof(Storage<C>)};
}

const auto kCompiled = []<size_t... kIndices>(std::index_sequence<kIndices...>) {
  return std::array{compiled<kIndices>()...};
}(std::make_index_sequence<kKernels.size()>());

Source source_for(const Operand& operand, Side side, int team_warps) {
  const auto narrow = [](int64_t bytes) { return static_cast<uint32_t>(bytes); };
  const uint32_t step_chunks = kStepK * bits_of(operand.format) / 8 / kChunkBytes;
  const int rows = operand.preshuffled ? 0 : kWarpSize / static_cast<int>(step_chunks);
  const int chunks = operand.preshuffled ? kWarpSize / kTileRows : 0;
  return {.data = operand.data,
          .rows = static_cast<int>(operand.stored_rows),
          .row_stride = narrow(operand.row_stride),
          .chunk_stride = narrow(operand.chunk_stride),
          .strip_stride = narrow(operand.tile_stride),
          .turn_stride = narrow(operand.chunk_stride * step_chunks * team_warps),
          .log2_step_chunks = std::countr_zero(step_chunks),
          .preshuffled = operand.preshuffled,
          .round_rows = rows,
          .round_stride = narrow(chunks * operand.chunk_stride + rows * operand.row_stride),
          .round_place = narrow(int64_t{chunks * pitch_of(side) + rows} * kChunkBytes)};
}

GroupSource group_source_for(const BlockValues& values, const void* any_word) {
  if (!values.present()) {
    return {.data = static_cast<const uint8_t*>(any_word), .k_shift = kWholeAxis};
  }
  const uint32_t bytes = bits_of(values.format) / 8;
  const int log2_bytes = std::countr_zero(bytes);
  return {.data = static_cast<const uint8_t*>(values.data),
          .is_used = true,
          .format = values.format,
          .row_stride = static_cast<uint32_t>(values.row_stride * bytes),
          .row_shift = values.row_shift,
          .k_shift = values.k_shift,
          .log2_bytes = static_cast<uint32_t>(log2_bytes),
          .selector = std::array{0x0444U, 0x1044U, 0x3210U}[log2_bytes],
          .selector_step = bytes == 1 ? 0x1000U : 0x1100U};
}

}  // namespace

void prepare_kernels() {
  for (const Compiled& kernel : kCompiled) {
    allow_shared_memory(kernel.function, kernel.shared_bytes);
  }
}

void launch(const Problem& problem, const Plan& plan, void* stream) {
  const GemmProblem& p = problem.first;
  const Compiled& kernel = kCompiled[plan.kernel];
  const int strips = strips_of(p.b);
  const int team_warps = kWarps / plan.teams;
  const Arguments args = {.m = p.m,
                          .steps = p.k / kStepK,
                          .strips = {strips / plan.grid.blocks, strips % plan.grid.blocks},
                          .teams = Divisor::of(plan.teams),
                          .team_warps = Divisor::of(team_warps),
                          .a = source_for(p.a, Side::kA, team_warps),
                          .b = source_for(p.b, Side::kB, team_warps),
                          .a_format = p.a.format,
                          .b_format = p.b.format,
                          .a_scale = group_source_for(left_for_main_loop(p.a_scale), p.a.data),
                          .b_scale = group_source_for(left_for_main_loop(p.b_scale), p.a.data),
                          .b_zero = group_source_for(p.b_zero, p.a.data),
                          .a_row_scale = left_for_epilogue(p.a_scale),
                          .epilogue = epilogue_for(problem, plan.grid, kWarps, false)};
  const Launch launch(plan.grid.blocks, kThreads, kernel.shared_bytes, 1, stream);
  check(cudaLaunchKernelEx(launch.config(), kernel.function, args), "launch a kernel");
}

}  // namespace torch_ck::gpu::hopper::skinny
