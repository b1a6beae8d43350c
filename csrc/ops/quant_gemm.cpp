// quant_gemm and quant_gemm_out: validate, describe the problem, hand it to the backend.
#include <algorithm>

#include "core/problem.h"
#include "ops/backend.h"
#include "ops/gemm_call.h"
#include "ops/kernels.h"
#include "ops/overlap.h"

namespace torch_ck::ops {
namespace {

void run_into(const View& out, GemmProblem& problem) {
  if (out.numel() == 0) return;
  const auto row_stride =
      merged_stride(out.leading(), out.strides.first(out.rank() - 1), problem.n);
  const Format format = float_format(out.name, out.dtype);
  if (row_stride && (out.strides.back() == 1 || problem.n == 1)) {
    problem.out = {.data = out.data, .row_stride = *row_stride, .format = format};
    backend::run(&problem, out.place);
    return;
  }
  const Tensor dense = empty(out.sizes, out.dtype, out.place);
  problem.out = dense_output(View(out.name, dense));
  backend::run(&problem, out.place);
  copy_bits(out, View(out.name, dense));
}

Tensor quant_gemm(const Tensor& a, const Tensor& b, const OptionalTensor& a_scale,
                  const OptionalTensor& b_scale, const OptionalTensor& bias,
                  const OptionalTensor& b_zero, const std::optional<Shape>& block_size,
                  std::optional<int64_t> n, std::optional<Dtype> out_dtype,
                  std::optional<int64_t> split_k, bool batch_invariant,
                  std::optional<StringHandle> a_format, std::optional<StringHandle> b_format,
                  const OptionalTensor& outer_scale) {
  const GemmCall call = gather(a, b, a_scale, b_scale, bias, b_zero, block_size, n, split_k,
                               batch_invariant, a_format, b_format, outer_scale);
  const Dtype dtype = result_dtype(call.a, out_dtype);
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
                    std::optional<StringHandle> a_format, std::optional<StringHandle> b_format,
                    const OptionalTensor& outer_scale) {
  const GemmCall call = gather(a, b, a_scale, b_scale, bias, b_zero, block_size, n, split_k,
                               batch_invariant, a_format, b_format, outer_scale);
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

}  // namespace

void register_quant_gemm(Library& library) {
  library.impl("quant_gemm", TORCH_BOX(&quant_gemm));
  library.impl("quant_gemm_out", TORCH_BOX(&quant_gemm_out));
}

}  // namespace torch_ck::ops
