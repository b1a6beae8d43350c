// The ops' bodies, which every library registers under its own dispatch key.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ops/tensor.h"

namespace torch_ck::ops {

using OptionalTensor = std::optional<Tensor>;
using Tensors = std::vector<Tensor>;
using OptionalTensors = std::optional<Tensors>;

// Strings arrive as handles, because the 2.10 headers leak each one that they unbox.
inline std::string take_string(StringHandle handle) {
  const char* characters = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &characters));
  std::string string(characters);
  TORCH_ERROR_CODE_CHECK(torch_delete_string(handle));
  return string;
}

inline std::optional<std::string> take_string(std::optional<StringHandle> handle) {
  return handle ? std::optional(take_string(*handle)) : std::nullopt;
}

// The body of `quantize`, for the ops that quantize their own input.
std::tuple<Tensor, Tensor> quantize_as(const Tensor& x, const std::string& dtype_name,
                                       const Shape& block_size, const std::string& scale_dtype,
                                       const OptionalTensor& scale);

// One for each file of ops.
using Library = torch::stable::detail::StableLibrary;
void register_quant_gemm(Library& library);
void register_grouped_quant_gemm(Library& library);
void register_quant_gemm_list(Library& library);
void register_quant_moe(Library& library);
void register_quant_linear(Library& library);
void register_explain(Library& library);
void register_quantize(Library& library);
void register_mhc(Library& library);

inline void register_kernels(Library& library) {
  register_quant_gemm(library);
  register_grouped_quant_gemm(library);
  register_quant_gemm_list(library);
  register_quant_moe(library);
  register_quant_linear(library);
  register_explain(library);
  register_quantize(library);
  register_mhc(library);
}

}  // namespace torch_ck::ops
