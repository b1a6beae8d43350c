#include "ops/gemm_call.h"

#include <algorithm>

#include "core/split_k.h"
#include "ops/backend.h"
#include "ops/operands.h"
#include "ops/scales.h"

namespace torch_ck::ops {
namespace {

int checked_split_k(std::optional<int64_t> split_k, int k) {
  if (split_k && (*split_k < 1 || *split_k > max_split_k(k))) {
    refuse("split_k is ", *split_k, "; with K = ", k, " expected 1 to ", max_split_k(k),
           ", so that no slice of 128 elements or more is empty");
  }
  return static_cast<int>(split_k.value_or(0));
}

BlockValues bias_values(const View& bias, int n) {
  const Format format = float_format(bias.name, bias.dtype);
  if (bias.rank() != 1 || bias.sizes[0] != n) {
    refuse("bias has shape ", bias.sizes, "; expected [", n, "]");
  }
  return {.data = bias.data,
          .row_stride = bias.strides[0],
          .format = format,
          .row_shift = canonical_shift(n, 0)};
}

BlockValues outer_scale_values(const View& scale, int n) {
  if (scale.dtype != Dtype::kFloat32) {
    refuse("outer_scale has dtype ", scale.dtype, "; expected float32");
  }
  if (scale.numel() == 1) return {.data = scale.data};
  if (scale.rank() > 2 || scale.sizes[0] != n || scale.numel() != n) {
    refuse("outer_scale has shape ", scale.sizes, "; expected one element, or [", n, "]");
  }
  return {.data = scale.data, .row_stride = scale.strides[0], .row_shift = 0};
}

// torch._scaled_mm takes row scales as [1, N], which is also the grid of 128 x 128 blocks where N
// is K / 128. Its callers have a scale for each row of `a`, or one in all.
void refuse_transposed_rows(const View& b_scale, const GemmProblem& problem) {
  if (!problem.b_scale.varies_along_k()) return;
  if (!problem.a_scale.present() || problem.a_scale.varies_along_k()) return;
  if (b_scale.rank() == 2 && b_scale.sizes[0] == 1 && b_scale.sizes[1] == problem.n) {
    refuse("b_scale has shape ", b_scale.sizes,
           ", which could be a scale for each output column "
           "or one block of 128 rows; expected ",
           Shape{problem.n, 1},
           " for the first, or "
           "block_size=(128, 128) for the second");
  }
}

// shuffle_bq's result has the shape of a stack of experts' scales. It is taken as such only where
// its tiles have a depth that Composable Kernel uses, and `a` does not suggest row scales.
void refuse_stack(const View& b_scale, const GemmProblem& problem) {
  if (b_scale.rank() != 3 || b_scale.sizes[0] <= 1 || problem.k == 0) return;
  const int64_t tile_depth = b_scale.sizes[2] << problem.b_scale.k_shift;
  const bool by_row = problem.a_scale.present() && !problem.a_scale.varies_along_k();
  if (tile_depth >= 128 && tile_depth <= 512 && !(by_row && b_scale.sizes[2] == 1)) return;
  refuse("b_scale has shape ", b_scale.sizes,
         ", like the scales of a stack of experts; expected "
         "one expert's, or block_size with the result of shuffle_bq");
}

void check_zero_points(const View& b_zero, const std::optional<View>& b_scale, Format b_format) {
  if (b_format != Format::kInt4) refuse("b_zero was given, but b is not INT4; expected None");
  if (b_zero.dtype != Dtype::kUInt8) refuse("b_zero has dtype ", b_zero.dtype, "; expected uint8");
  if (!b_scale) refuse("b_zero was given without b_scale; expected a b_scale of the same shape");
  if (!std::ranges::equal(b_zero.sizes, b_scale->sizes)) {
    refuse("b_zero has shape ", b_zero.sizes, "; expected ", b_scale->sizes, ", like b_scale");
  }
}

}  // namespace

GemmCall gather(const Tensor& a, const Tensor& b, const OptionalTensor& a_scale,
                const OptionalTensor& b_scale, const OptionalTensor& bias,
                const OptionalTensor& b_zero, const std::optional<Shape>& block_size,
                std::optional<int64_t> n, std::optional<int64_t> split_k, bool batch_invariant,
                std::optional<StringHandle> a_format, std::optional<StringHandle> b_format,
                const OptionalTensor& outer_scale) {
  return {take_string(a_format),
          take_string(b_format),
          View("a", a),
          View("b", b),
          view_if_present("a_scale", a_scale),
          view_if_present("b_scale", b_scale),
          view_if_present("bias", bias),
          view_if_present("b_zero", b_zero),
          view_if_present("outer_scale", outer_scale),
          block_size,
          n,
          split_k,
          batch_invariant};
}

GemmProblem describe_all_but_weight(const GemmCall& call, Copies& copies) {
  call.for_each_tensor([&](const View& view) { require_same_place(view, call.a); });
  backend::require_device(call.a.place);
  const Format a_format = operand_format(call.a, call.a_scale, call.a_format);
  const Format b_format = operand_format(call.b, call.b_scale, call.b_format);

  GemmProblem problem;
  const int k = problem.k = depth_of(call.a, a_format);
  const int n = problem.n = weight_rows(call.b, b_format, k, call.n);
  problem.m = checked_extent("M", product(call.a.leading()));
  problem.split_k = checked_split_k(call.split_k, k);
  problem.batch_invariant = call.batch_invariant;
  if (call.bias) problem.bias = bias_values(*call.bias, n);
  if (call.outer_scale) problem.outer_scale = outer_scale_values(*call.outer_scale, n);
  if (call.b_zero) check_zero_points(*call.b_zero, call.b_scale, b_format);

  std::optional<Blocking> named;
  if (call.block_size) named = named_blocking(*call.block_size, n, k);
  if (call.a_scale) problem.a_scale = a_scale_values(*call.a_scale, call.a, k, named, copies);
  if (call.b_scale) {
    const Format format = scale_format("b_scale", call.b_scale->dtype);
    problem.b_scale = b_scale_values(*call.b_scale, format, n, k, named, copies);
    if (!named) {
      refuse_transposed_rows(*call.b_scale, problem);
      refuse_stack(*call.b_scale, problem);
    }
  }
  if (call.b_zero) {
    problem.b_zero = b_scale_values(*call.b_zero, Format::kUInt8, n, k, named, copies);
  }
  // An empty sum is zero even under a NaN scale.
  if (k == 0) problem.a_scale = problem.b_scale = problem.b_zero = problem.outer_scale = {};

  problem.a = plain_rows(call.a, a_format, copies);
  problem.b.format = b_format;
  return problem;
}

GemmProblem describe(const GemmCall& call, Copies& copies) {
  GemmProblem problem = describe_all_but_weight(call, copies);
  problem.b = weight_operand(call.b, problem.b.format, copies);
  return problem;
}

Dtype result_dtype(const View& a, std::optional<Dtype> out_dtype) {
  const Dtype dtype =
      out_dtype.value_or(a.dtype == Dtype::kFloat16 ? Dtype::kFloat16 : Dtype::kBFloat16);
  float_format("out_dtype", dtype);
  return dtype;
}

Shape result_shape(const View& a, int n) {
  Shape shape(a.sizes.begin(), a.sizes.end());
  shape.back() = n;
  return shape;
}

Output dense_output(const View& out) {
  return {.data = out.data,
          .row_stride = out.sizes.back(),
          .format = float_format(out.name, out.dtype)};
}

}  // namespace torch_ck::ops
