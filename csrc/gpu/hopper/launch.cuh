// The host's side of a launch: its attributes, and tensor maps.
#pragma once

#include <cudaTypedefs.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "core/problem.h"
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

// TMA writes whole 16-byte chunks, so the output's rows must be aligned to those.
inline CUtensorMap results_map(const GemmProblem& problem, int box_channels, int box_tokens) {
  const int64_t row_bytes = problem.out.row_stride * 2;
  return encode_map({.data = problem.out.data,
                     .type = CU_TENSOR_MAP_DATA_TYPE_UINT16,
                     .sizes = {problem.n, problem.m, 1},
                     .strides = {row_bytes, row_bytes},
                     .box = {box_channels, box_tokens, 1}});
}

}  // namespace torch_ck::gpu::hopper
