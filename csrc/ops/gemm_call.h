// The validation that every GEMM op shares: from one product's arguments to its problem.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/grouped.h"
#include "ops/kernels.h"
#include "ops/tensor.h"

namespace torch_ck::ops {

// Borrows from the arguments.
struct GemmCall {
  std::optional<std::string> a_format;
  std::optional<std::string> b_format;
  View a;
  View b;
  std::optional<View> a_scale;
  std::optional<View> b_scale;
  std::optional<View> bias;
  std::optional<View> b_zero;
  std::optional<View> outer_scale;
  const std::optional<Shape>& block_size;
  std::optional<int64_t> n;
  std::optional<int64_t> split_k;
  bool batch_invariant;

  template <typename Visit>
  void for_each_tensor(Visit visit) const {
    visit(a);
    visit(b);
    for (const auto* view : {&a_scale, &b_scale, &bias, &b_zero, &outer_scale}) {
      if (*view) visit(**view);
    }
  }
};

GemmCall gather(const Tensor& a, const Tensor& b, const OptionalTensor& a_scale,
                const OptionalTensor& b_scale, const OptionalTensor& bias,
                const OptionalTensor& b_zero, const std::optional<Shape>& block_size,
                std::optional<int64_t> n, std::optional<int64_t> split_k, bool batch_invariant,
                std::optional<StringHandle> a_format, std::optional<StringHandle> b_format,
                const OptionalTensor& outer_scale);

// Everything but the output. M and N may still be 0 here.
GemmProblem describe(const GemmCall& call, Copies& copies);

// The same checks, but the weight is not copied, and of `b` only the format is set.
GemmProblem describe_all_but_weight(const GemmCall& call, Copies& copies);

// The same for a call whose `b`, with its scales and bias, has a leading axis of experts.
GroupedProblem describe_experts(const GemmCall& stacks, const std::optional<View>& offsets,
                                Copies& copies);

Dtype result_dtype(const View& a, std::optional<Dtype> out_dtype);
Shape result_shape(const View& a, int n);

// For a contiguous result.
Output dense_output(const View& out);

}  // namespace torch_ck::ops
