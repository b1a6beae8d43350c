// The ops' bodies, which every library registers under its own dispatch key.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "ops/mhc.h"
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

Tensor quant_gemm(const Tensor& a, const Tensor& b, const OptionalTensor& a_scale,
                  const OptionalTensor& b_scale, const OptionalTensor& bias,
                  const OptionalTensor& b_zero, const std::optional<Shape>& block_size,
                  std::optional<int64_t> n, std::optional<Dtype> out_dtype,
                  std::optional<int64_t> split_k, bool batch_invariant,
                  std::optional<StringHandle> a_format, std::optional<StringHandle> b_format);

void quant_gemm_out(const Tensor& out, const Tensor& a, const Tensor& b,
                    const OptionalTensor& a_scale, const OptionalTensor& b_scale,
                    const OptionalTensor& bias, const OptionalTensor& b_zero,
                    const std::optional<Shape>& block_size, std::optional<int64_t> n,
                    std::optional<int64_t> split_k, bool batch_invariant,
                    std::optional<StringHandle> a_format, std::optional<StringHandle> b_format);

Tensor grouped_quant_gemm(const Tensor& a, const Tensor& b, const Tensor& offsets,
                          const OptionalTensor& a_scale, const OptionalTensor& b_scale,
                          const OptionalTensor& bias, const OptionalTensor& b_zero,
                          const std::optional<Shape>& block_size, std::optional<int64_t> n,
                          std::optional<Dtype> out_dtype, std::optional<int64_t> split_k,
                          bool batch_invariant, std::optional<StringHandle> a_format,
                          std::optional<StringHandle> b_format);

Tensors quant_gemm_list(const Tensors& a, const Tensors& b, const OptionalTensors& a_scale,
                        const OptionalTensors& b_scale, const OptionalTensors& bias,
                        const OptionalTensors& b_zero, const std::optional<Shape>& block_size,
                        const std::optional<Shape>& n, std::optional<Dtype> out_dtype,
                        const std::optional<Shape>& split_k, bool batch_invariant,
                        std::optional<StringHandle> a_format, std::optional<StringHandle> b_format);

std::tuple<Tensor, Tensor> quantize(const Tensor& x, StringHandle dtype, const Shape& block_size,
                                    StringHandle scale_dtype, const OptionalTensor& scale);

inline void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("quant_gemm", TORCH_BOX(&quant_gemm));
  library.impl("quant_gemm_out", TORCH_BOX(&quant_gemm_out));
  library.impl("grouped_quant_gemm", TORCH_BOX(&grouped_quant_gemm));
  library.impl("quant_gemm_list", TORCH_BOX(&quant_gemm_list));
  library.impl("quantize", TORCH_BOX(&quantize));
  library.impl("mhc_pre", TORCH_BOX(&mhc_pre));
  library.impl("mhc_post", TORCH_BOX(&mhc_post));
}

}  // namespace torch_ck::ops
