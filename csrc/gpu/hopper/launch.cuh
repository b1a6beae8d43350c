// The host's side of a launch: its attributes, tensor maps, and the arguments that kernels share.
#pragma once

#include <cudaTypedefs.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "gpu/hopper/epilogue.cuh"
#include "gpu/hopper/reduce.cuh"
#include "gpu/platform/nvidia/check.h"

namespace torch_ck::gpu::hopper {

// A launch that may overlap the end of the kernel before it.
class Launch {
 public:
  Launch(int blocks, int threads, int shared_bytes, int cluster_size, void* stream) {
    attributes_[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes_[0].val.programmaticStreamSerializationAllowed = 1;
    attributes_[1].id = cudaLaunchAttributeClusterDimension;
    attributes_[1].val.clusterDim = {static_cast<unsigned>(cluster_size), 1, 1};
    config_ = {.gridDim = dim3(blocks),
               .blockDim = dim3(threads),
               .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
               .stream = static_cast<cudaStream_t>(stream),
               .attrs = attributes_.data(),
               .numAttrs = cluster_size > 1 ? 2U : 1U};
  }
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  [[nodiscard]] const cudaLaunchConfig_t* config() const { return &config_; }

 private:
  std::array<cudaLaunchAttribute, 2> attributes_{};
  cudaLaunchConfig_t config_{};
};

// A tensor as TMA sees it, innermost axis first. Strides are in bytes, for the outer two axes.
struct Boxes {
  const void* data;
  CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT8;
  std::array<int64_t, 3> sizes;
  std::array<int64_t, 2> strides;
  std::array<int, 3> box;
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B;
};

inline CUtensorMap encode_map(const Boxes& boxes) {
  // Looked up at run time, so that the library loads on a machine without a driver.
  static const auto encode_tiled = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "find cuTensorMapEncodeTiled");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  constexpr std::array<cuuint32_t, 3> kEveryElement = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode_tiled(&map, boxes.type, 3, const_cast<void*>(boxes.data),
                   reinterpret_cast<const cuuint64_t*>(boxes.sizes.data()),
                   reinterpret_cast<const cuuint64_t*>(boxes.strides.data()),
                   reinterpret_cast<const cuuint32_t*>(boxes.box.data()), kEveryElement.data(),
                   CU_TENSOR_MAP_INTERLEAVE_NONE, boxes.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("torch_ck: cuTensorMapEncodeTiled failed with error " +
                             std::to_string(status));
  }
  return map;
}

// Boxes of `row_bytes` from each of `rows` plain rows, under the swizzle of that width.
inline CUtensorMap rows_map(const Operand& operand, int k, int rows, int row_bytes) {
  return encode_map({.data = operand.data,
                     .sizes = {int64_t{k} * bits_of(operand.format) / 8, operand.stored_rows, 1},
                     .strides = {operand.row_stride, operand.row_stride},
                     .box = {row_bytes, rows, 1},
                     .swizzle = row_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                                : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                  : CU_TENSOR_MAP_SWIZZLE_128B});
}

// Whether the output has 16 bits, and its rows start and end on multiples of `bytes`.
inline bool has_aligned_rows(const GemmProblem& problem, int bytes) {
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(problem.out.data));
  return bits_of(problem.out.format) == 16 &&
         (address | problem.out.row_stride * 2 | int64_t{problem.n} * 2) % bytes == 0;
}

inline ExpertValues of_experts(const BlockValues& values, int64_t expert_stride) {
  return {values, static_cast<uint32_t>(expert_stride)};
}

// The part of a scale that left_for_epilogue() does not take.
inline BlockValues left_for_main_loop(const BlockValues& scale) {
  return scale.varies_along_k() ? scale : BlockValues{};
}

struct TileShape {
  int m;
  int n;
  int k;  // of one step of the main loop
};

inline Schedule schedule_for(const Problem& problem, const Grid& grid, TileShape tile,
                             bool bands_run_down_n, int band_height = kBandHeight) {
  const GemmProblem& p = problem.first;
  const int m_tiles = ceil_div(p.m, tile.m);
  const int n_tiles = ceil_div(static_cast<int>(p.b.stored_rows), tile.n);
  Schedule schedule = {.m = p.m,
                       .short_m = problem.grouped() ? lesser(p.m, tile.m / 4) : p.m % tile.m,
                       .tiles = m_tiles * n_tiles,
                       .experts = problem.experts,
                       .slices = Divisor::of(grid.slices),
                       .bands = bands_run_down_n ? Bands::of(n_tiles, m_tiles, band_height)
                                                 : Bands::of(m_tiles, n_tiles, band_height),
                       .prefetch_steps = grid.prefetch_steps,
                       .n_tiles = n_tiles,
                       .rows_between_experts = static_cast<int>(problem.rows_between_experts()),
                       .offsets = problem.offsets};
  for (int slice = 0; slice < grid.slices; ++slice) {
    schedule.slice_starts[slice + 1] = k_slice(ceil_div(p.k, tile.k), grid.slices, slice).end;
  }
  return schedule;
}

inline Epilogue epilogue_for(const Problem& problem, const Grid& grid, int math_warps,
                             bool has_boxes) {
  const GemmProblem& p = problem.first;
  // TMA writes whole 16-byte chunks.
  return {.n = p.n,
          .permutation = p.b.permutation,
          .store_by_tma =
              has_boxes && p.b.permutation.is_identity() && has_aligned_rows(p, kChunkBytes),
          .run = Divisor::of(run_of_pairs(math_warps, grid.slices)),
          .out = p.out,
          .scale = of_experts(left_for_epilogue(p.b_scale), problem.strides.b_scale),
          .outer_scale = of_experts(p.outer_scale, problem.strides.outer_scale),
          .bias = of_experts(p.bias, problem.strides.bias)};
}

// The experts' weights, as one tall matrix.
inline Operand stacked_b(const Problem& problem) {
  Operand b = problem.first.b;
  if (problem.grouped()) b.stored_rows += (problem.experts - 1) * problem.rows_between_experts();
  return b;
}

// A kernel's argument. TMA fills rows past the end of A with zeros, and more slowly than it loads
// real ones. So a tile of few rows has a shorter box; what its other rows hold is never stored.
struct TensorMaps {
  CUtensorMap a;        // valid if m > short_m
  CUtensorMap short_a;  // valid if short_m > 0
  CUtensorMap b;
  CUtensorMap out;  // valid if store_by_tma

  // All but B's.
  __device__ void prefetch(const Schedule& schedule, const Epilogue& epilogue) const {
    if (schedule.m > schedule.short_m) prefetch_tensormap(a);
    if (schedule.short_m > 0) prefetch_tensormap(short_a);
    if (epilogue.store_by_tma) prefetch_tensormap(out);
  }
};

// Boxes of a 16-bit output. Those narrower than kBoxN are not swizzled.
inline CUtensorMap out_map(const GemmProblem& p, int rows, int columns) {
  return encode_map(
      {.data = p.out.data,
       .type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
       .sizes = {p.n, p.m, 1},
       .strides = {p.out.row_stride * 2, p.out.row_stride * 2},
       .box = {columns, rows, 1},
       .swizzle = columns == kBoxN ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE});
}

inline TensorMaps maps_for(const GemmProblem& p, const Schedule& schedule, const Epilogue& epilogue,
                           int tile_m, int box_m, const CUtensorMap& b) {
  TensorMaps maps = {.b = b};
  if (p.m > schedule.short_m) maps.a = rows_map(p.a, p.k, tile_m, kBlockBytes);
  if (schedule.short_m > 0) maps.short_a = rows_map(p.a, p.k, schedule.short_m, kBlockBytes);
  if (epilogue.store_by_tma) maps.out = out_map(p, box_m, kBoxN);
  return maps;
}

// A block that is to be alone on its SM asks for more than half of the shared memory.
inline int shared_bytes_to_ask(int needed, bool alone) {
  return alone ? greater(needed, 116 << 10) : needed;
}

template <typename Arguments>
void allow_shared_memory(void (*kernel)(Arguments), int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shared_bytes_to_ask(bytes, true)),
        "give a kernel its shared memory");
}

}  // namespace torch_ck::gpu::hopper
