// A layer's `quantize` and `quant_gemm` in one call. Outside a graph, decoding waits for the host,
// and each trip through the dispatcher costs it as much as a launch.
#include <algorithm>
#include <bit>

#include "ops/backend.h"
#include "ops/gemm_call.h"
#include "ops/kernels.h"

namespace torch_ck::ops {
namespace {

// Each argument costs the dispatcher time, so a layer packs these into one, from the lowest byte
// up.
struct Settings {
  int8_t log2_block_rows;  // each of these four is -1 for the whole axis
  int8_t log2_block_columns;
  int8_t log2_input_rows;
  int8_t log2_input_columns;
  int8_t is_fp4;
  int8_t batch_invariant;
  int16_t unused;
};

int64_t block_of(int8_t log2) { return log2 < 0 ? -1 : int64_t{1} << std::min<int>(log2, 62); }

Tensor quant_linear(const Tensor& x, const Tensor& b, const Tensor& b_scale,
                    const OptionalTensor& bias, const OptionalTensor& b_zero,
                    const OptionalTensor& outer_scale, const OptionalTensor& input_scale, int64_t n,
                    int64_t packed_settings, std::optional<StringHandle> input_dtype,
                    std::optional<StringHandle> input_scale_dtype) {
  const auto settings = std::bit_cast<Settings>(packed_settings);
  const std::optional<std::string> dtype_name = take_string(input_dtype);
  const std::string scale_dtype_name = take_string(input_scale_dtype).value_or("float32");
  OptionalTensor quantized;
  OptionalTensor a_scale;
  if (dtype_name) {
    const Shape blocks = {block_of(settings.log2_input_rows),
                          block_of(settings.log2_input_columns)};
    std::tie(quantized, a_scale) =
        quantize_as(x, *dtype_name, blocks, scale_dtype_name, input_scale);
  }
  const std::optional<Shape> block_size =
      Shape{block_of(settings.log2_block_rows), block_of(settings.log2_block_columns)};
  const GemmCall call{
      .b_format = settings.is_fp4 != 0 ? std::optional<std::string>("fp4") : std::nullopt,
      .a = View("x", quantized ? *quantized : x),
      .b = View("weight", b),
      .a_scale = view_if_present("input_scale", a_scale),
      .b_scale = View("weight_scale", b_scale),
      .bias = view_if_present("bias", bias),
      .b_zero = view_if_present("weight_zero", b_zero),
      .outer_scale = view_if_present("outer_scale", outer_scale),
      .block_size = block_size,
      .n = n,
      .batch_invariant = settings.batch_invariant != 0};
  const Dtype dtype = quantized ? View("x", x).dtype : call.a.dtype;
  const Format format = float_format("x", dtype);
  Copies copies;
  GemmProblem problem = describe(call, copies);
  Tensor out = empty(result_shape(call.a, problem.n), dtype, call.a.place);
  problem.out = {.data = out.data_ptr(), .row_stride = problem.n, .format = format};
  if (problem.m != 0 && problem.n != 0) backend::run(&problem, call.a.place);
  return out;
}

}  // namespace

void register_quant_linear(Library& library) {
  library.impl("_quant_linear", TORCH_BOX(&quant_linear));
}

}  // namespace torch_ck::ops
