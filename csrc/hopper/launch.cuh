// The host's side of a launch: its attributes, and tensor maps.
#pragma once

#include <cudaTypedefs.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "tile/cuda/check.h"

namespace torch_ck::hopper {

using tile::check;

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

}  // namespace torch_ck::hopper
