// quant_gemm and quant_gemm_out: validate, describe the problem, hand it to the backend.
#include <algorithm>

#include "core/problem.h"
#include "core/split_k.h"
#include "ops/backend.h"
#include "ops/kernels.h"
#include "ops/operands.h"
#include "ops/overlap.h"
#include "ops/scales.h"

namespace torch_ck::ops {
namespace {

// The arguments that both ops share.
struct Arguments {
  std::optional<std::string> a_format;
  std::optional<std::string> b_format;
  View a;
  View b;
  std::optional<View> a_scale;
  std::optional<View> b_scale;
  std::optional<View> bias;
  std::optional<View> b_zero;
  const std::optional<Shape>& block_size;
  std::optional<int64_t> n;
  std::optional<int64_t> split_k;
  bool batch_invariant;

  template <typename Visit>
  void for_each_tensor(Visit visit) const {
    visit(a);
    visit(b);
    for (const auto* view : {&a_scale, &b_scale, &bias, &b_zero}) {
      if (*view) visit(**view);
    }
  }
};

Arguments gather(const Tensor& a, const Tensor& b, const OptionalTensor& a_scale,
                 const OptionalTensor& b_scale, const OptionalTensor& bias,
                 const OptionalTensor& b_zero, const std::optional<Shape>& block_size,
                 std::optional<int64_t> n, std::optional<int64_t> split_k, bool batch_invariant,
                 std::optional<StringHandle> a_format, std::optional<StringHandle> b_format) {
  const auto take = [](std::optional<StringHandle> handle) {
    return handle ? std::optional(take_string(*handle)) : std::nullopt;
  };
  return {take(a_format),
          take(b_format),
          View("a", a),
          View("b", b),
          view_if_present("a_scale", a_scale),
          view_if_present("b_scale", b_scale),
          view_if_present("bias", bias),
          view_if_present("b_zero", b_zero),
          block_size,
          n,
          split_k,
          batch_invariant};
}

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

void check_zero_points(const View& b_zero, const std::optional<View>& b_scale, Format b_format) {
  if (b_format != Format::kInt4) refuse("b_zero was given, but b is not INT4; expected None");
  if (b_zero.dtype != Dtype::kUInt8) refuse("b_zero has dtype ", b_zero.dtype, "; expected uint8");
  if (!b_scale) refuse("b_zero was given without b_scale; expected a b_scale of the same shape");
  if (!std::ranges::equal(b_zero.sizes, b_scale->sizes)) {
    refuse("b_zero has shape ", b_zero.sizes, "; expected ", b_scale->sizes, ", like b_scale");
  }
}

// Everything but the output. M and N may still be 0 here.
GemmProblem describe(const Arguments& call, Copies& copies) {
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
  if (call.b_zero) check_zero_points(*call.b_zero, call.b_scale, b_format);

  std::optional<Blocking> named;
  if (call.block_size) named = named_blocking(*call.block_size, n, k);
  if (call.a_scale) problem.a_scale = a_scale_values(*call.a_scale, call.a, k, named, copies);
  if (call.b_scale) {
    const Format format = scale_format("b_scale", call.b_scale->dtype);
    problem.b_scale = b_scale_values(*call.b_scale, format, n, k, named, copies);
  }
  if (call.b_zero) {
    problem.b_zero = b_scale_values(*call.b_zero, Format::kUInt8, n, k, named, copies);
  }
  // An empty sum is zero even under a NaN scale.
  if (k == 0) problem.a_scale = problem.b_scale = problem.b_zero = {};

  problem.a = plain_rows(call.a, a_format, copies);
  problem.b = weight_operand(call.b, b_format, copies);
  return problem;
}

Shape result_shape(const View& a, int n) {
  Shape shape(a.sizes.begin(), a.sizes.end());
  shape.back() = n;
  return shape;
}

void run_into(const View& out, GemmProblem& problem) {
  if (out.numel() == 0) return;
  const auto row_stride =
      merged_stride(out.leading(), out.strides.first(out.rank() - 1), problem.n);
  const Format format = float_format(out.name, out.dtype);
  if (row_stride && (out.strides.back() == 1 || problem.n == 1)) {
    problem.out = {.data = out.data, .row_stride = *row_stride, .format = format};
    backend::run(problem, out.place);
    return;
  }
  const Tensor dense = empty(out.sizes, out.dtype, out.place);
  problem.out = {.data = dense.data_ptr(), .row_stride = problem.n, .format = format};
  backend::run(problem, out.place);
  copy_bits(out, View(out.name, dense));
}

}  // namespace

Tensor quant_gemm(const Tensor& a, const Tensor& b, const OptionalTensor& a_scale,
                  const OptionalTensor& b_scale, const OptionalTensor& bias,
                  const OptionalTensor& b_zero, const std::optional<Shape>& block_size,
                  std::optional<int64_t> n, std::optional<Dtype> out_dtype,
                  std::optional<int64_t> split_k, bool batch_invariant,
                  std::optional<StringHandle> a_format, std::optional<StringHandle> b_format) {
  const Arguments call = gather(a, b, a_scale, b_scale, bias, b_zero, block_size, n, split_k,
                                batch_invariant, a_format, b_format);
  const Dtype dtype =
      out_dtype.value_or(call.a.dtype == Dtype::kFloat16 ? Dtype::kFloat16 : Dtype::kBFloat16);
  float_format("out_dtype", dtype);
  Copies copies;
  GemmProblem problem = describe(call, copies);
  Tensor out = empty(result_shape(call.a, problem.n), dtype, call.a.place);
  run_into(View("out", out), problem);
  return out;
}

void quant_gemm_out(const Tensor& out, const Tensor& a, const Tensor& b,
                    const OptionalTensor& a_scale, const OptionalTensor& b_scale,
                    const OptionalTensor& bias, const OptionalTensor& b_zero,
                    const std::optional<Shape>& block_size, std::optional<int64_t> n,
                    std::optional<int64_t> split_k, bool batch_invariant,
                    std::optional<StringHandle> a_format, std::optional<StringHandle> b_format) {
  const Arguments call = gather(a, b, a_scale, b_scale, bias, b_zero, block_size, n, split_k,
                                batch_invariant, a_format, b_format);
  const View target("out", out);
  require_same_place(target, call.a);
  float_format(target.name, target.dtype);
  Copies copies;
  GemmProblem problem = describe(call, copies);
  const Shape expected = result_shape(call.a, problem.n);
  if (!std::ranges::equal(target.sizes, expected)) {
    refuse("out has shape ", target.sizes, "; expected ", expected);
  }
  if (overlaps_itself(target)) {
    refuse("out overlaps itself, with strides ", target.strides, "; expected distinct elements");
  }
  call.for_each_tensor([&](const View& input) {
    if (overlap(target, input)) refuse("out overlaps ", input.name, "; expected separate memory");
  });
  run_into(target, problem);
}

}  // namespace torch_ck::ops
