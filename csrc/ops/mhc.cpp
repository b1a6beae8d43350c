// mhc_pre and mhc_post: validate, allocate the results, hand the problem to the backend.
#include "ops/kernels.h"

#include <algorithm>
#include <limits>
#include <sstream>

#include "core/mhc.h"
#include "ops/backend.h"

namespace torch_ck::ops {
namespace {

// The residual's sizes and format. Its address and strides wait for locate().
Residual check_residual(const View& residual) {
  if (residual.dtype != Dtype::kBFloat16 && residual.dtype != Dtype::kFloat16) {
    refuse("residual has dtype ", residual.dtype, "; expected bfloat16 or float16");
  }
  const int64_t streams = residual.rank() < 2 ? 0 : residual.leading().back();
  if (streams < kFewestStreams || streams > kMostStreams) {
    refuse("residual has shape ", residual.sizes, "; expected [..., s, C], with s from ",
           kFewestStreams, " to ", kMostStreams, " streams");
  }
  const int width = checked_extent("C", residual.sizes.back());
  checked_extent("s * C", streams * width);
  return {.format = *format_of(residual.dtype),
          .tokens = checked_extent("the number of tokens",
                                   product(residual.sizes.first(residual.rank() - 2))),
          .streams = static_cast<int>(streams),
          .width = width};
}

// Reads in place where the leading axes merge and the columns are adjacent.
void locate(Residual& residual, const View& view, Copies& copies) {
  if (residual.width == 0) return;
  const auto token_stride = [](const View& source) {
    const int axes = source.rank() - 2;
    return merged_stride(source.sizes.first(axes), source.strides.first(axes), 0);
  };
  const bool in_place = token_stride(view) && (view.strides.back() == 1 || residual.width == 1);
  const View source = in_place ? view : copies.dense(view);
  residual.data = static_cast<const uint8_t*>(source.data);
  residual.token_stride = *token_stride(source) * source.element_bytes;
  residual.stream_stride = source.strides[source.rank() - 2] * source.element_bytes;
}

// The residual's leading axes, and then `last`.
Shape for_each_token(const View& residual, std::initializer_list<int64_t> last) {
  Shape shape(residual.sizes.begin(), residual.sizes.end() - 2);
  shape.insert(shape.end(), last);
  return shape;
}

View checked_view(const char* name, const Tensor& tensor, const View& residual, const Shape& shape,
                  Dtype dtype, bool or_float32 = false) {
  const View view(name, tensor);
  require_same_place(view, residual);
  if (view.dtype != dtype && !(or_float32 && view.dtype == Dtype::kFloat32)) {
    refuse(name, " has dtype ", view.dtype, "; expected ", or_float32 ? "float32 or " : "",
           dtype == residual.dtype ? "the residual's, " : "", dtype);
  }
  if (!std::ranges::equal(view.sizes, shape)) {
    refuse(name, " has shape ", view.sizes, "; for a residual of shape ", residual.sizes,
           " expected ", shape);
  }
  return view;
}

float checked_number(const char* name, double value, bool may_be_negative = false) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  if (value >= (may_be_negative ? -kLargest : 0) && value <= kLargest) {
    return static_cast<float>(value);
  }
  std::ostringstream digits;
  digits << value;
  refuse(name, " is ", digits.str(), "; expected a finite float32",
         may_be_negative ? "" : " that is not negative");
}

const float* dense_floats(const View& view, Copies& copies) {
  return static_cast<const float*>(copies.dense(view).data);
}

std::tuple<Tensor, Tensor, Tensor> mhc_pre(const Tensor& residual, const Tensor& phi,
                                           const Tensor& alpha, const Tensor& bias, double rms_eps,
                                           double pre_eps, double sinkhorn_eps, double post_mult,
                                           int64_t sinkhorn_iters) {
  const View x("residual", residual);
  MhcPreProblem problem{.residual = check_residual(x)};
  const int64_t streams = problem.residual.streams;
  const int64_t width = problem.residual.width;
  const int64_t logits = logit_count(problem.residual.streams);
  const View phi_view =
      checked_view("phi", phi, x, {logits, streams * width}, x.dtype, /*or_float32=*/true);
  const View alpha_view = checked_view("alpha", alpha, x, {3}, Dtype::kFloat32);
  const View bias_view = checked_view("bias", bias, x, {logits}, Dtype::kFloat32);
  problem.rms_eps = checked_number("rms_eps", rms_eps);
  problem.pre_eps = checked_number("pre_eps", pre_eps);
  problem.sinkhorn_eps = checked_number("sinkhorn_eps", sinkhorn_eps);
  problem.post_mult = checked_number("post_mult", post_mult, /*may_be_negative=*/true);
  if (sinkhorn_iters < 1) refuse("sinkhorn_iters is ", sinkhorn_iters, "; expected at least 1");
  problem.sinkhorn_iters = checked_extent("sinkhorn_iters", sinkhorn_iters);
  backend::require_device(x.place);

  Tensor post = empty(for_each_token(x, {streams, 1}), Dtype::kFloat32, x.place);
  Tensor comb = empty(for_each_token(x, {streams, streams}), Dtype::kFloat32, x.place);
  Tensor layer_input = empty(for_each_token(x, {width}), x.dtype, x.place);
  if (problem.residual.tokens == 0) return {post, comb, layer_input};

  Copies copies;
  locate(problem.residual, x, copies);
  const Matrix rows = copies.rows(phi_view);
  problem.phi = static_cast<const uint8_t*>(rows.data);
  problem.phi_format = *format_of(phi_view.dtype);
  problem.phi_stride = rows.row_stride * phi_view.element_bytes;
  problem.alpha = dense_floats(alpha_view, copies);
  problem.bias = dense_floats(bias_view, copies);
  problem.post = static_cast<float*>(post.data_ptr());
  problem.comb = static_cast<float*>(comb.data_ptr());
  problem.layer_input = static_cast<uint8_t*>(layer_input.data_ptr());
  backend::run(&problem, x.place);
  return {post, comb, layer_input};
}

Tensor mhc_post(const Tensor& layer_output, const Tensor& residual, const Tensor& post,
                const Tensor& comb) {
  const View x("residual", residual);
  MhcPostProblem problem{.residual = check_residual(x)};
  const int64_t streams = problem.residual.streams;
  const View y = checked_view("layer_output", layer_output, x,
                              for_each_token(x, {problem.residual.width}), x.dtype);
  const View post_view =
      checked_view("post", post, x, for_each_token(x, {streams, 1}), Dtype::kFloat32);
  const View comb_view =
      checked_view("comb", comb, x, for_each_token(x, {streams, streams}), Dtype::kFloat32);
  backend::require_device(x.place);

  Tensor out = empty(x.sizes, x.dtype, x.place);
  if (x.numel() == 0) return out;

  Copies copies;
  locate(problem.residual, x, copies);
  const Matrix rows = copies.rows(y);
  problem.layer_output = static_cast<const uint8_t*>(rows.data);
  problem.layer_output_stride = rows.row_stride * y.element_bytes;
  problem.post = dense_floats(post_view, copies);
  problem.comb = dense_floats(comb_view, copies);
  problem.out = static_cast<uint8_t*>(out.data_ptr());
  backend::run(&problem, x.place);
  return out;
}

}  // namespace

void register_mhc(Library& library) {
  library.impl("mhc_pre", TORCH_BOX(&mhc_pre));
  library.impl("mhc_post", TORCH_BOX(&mhc_post));
}

}  // namespace torch_ck::ops
