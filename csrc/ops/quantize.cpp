// quantize: validate, allocate the pair, hand the problem to the backend.
#include "core/quantize.h"

#include <algorithm>

#include "ops/backend.h"
#include "ops/kernels.h"
#include "ops/scales.h"

namespace torch_ck::ops {
namespace {

struct Target {
  Format format;
  Dtype dtype;
};

// Picks the dtype under which quant_gemm reads the result back as the same format.
Target target_named(const std::string& name, Format scale_format) {
  const bool microscaled = scale_format == Format::kE8M0;
  if (name == "fp4") return {Format::kFp4, microscaled ? Dtype::kUInt8 : Dtype::kFp4Pairs};
  if (name == "int4") {
    if (microscaled) {
      refuse(
          "dtype is 'int4' with E8M0 scales, a pair that would be read back as FP4; expected "
          "another scale_dtype");
    }
    return {Format::kInt4, Dtype::kUInt8};
  }
  if (const auto dtype = dtype_named(name)) {
    const auto format = format_of(*dtype);
    if (format && (is_fp8(*format) || format == Format::kInt8)) return {*format, *dtype};
  }
  refuse("dtype is '", name,
         "'; expected float8_e4m3fn, float8_e4m3fnuz, float8_e5m2, float8_e5m2fnuz, int8, 'int4' "
         "or 'fp4'");
}

Dtype scale_dtype_named(const std::string& name) {
  if (const auto dtype = dtype_named(name)) return *dtype;
  refuse("scale_dtype is '", name,
         "'; expected float32, bfloat16, float16, an FP8 type, float8_e8m0fnu or uint8");
}

int64_t matrix_rows(const View& x) { return x.rank() > 1 ? x.leading().back() : 1; }

// Blocks of several rows stay inside one matrix of a stack; the whole axis spans the stack.
Shape grid_shape(const View& x, Blocking blocking) {
  Shape shape(x.sizes.begin(), x.sizes.end());
  if (blocking.row_shift == kWholeAxis) {
    std::ranges::fill(shape, 1);
  } else if (x.rank() > 1) {
    shape[x.rank() - 2] = block_count(matrix_rows(x), blocking.row_shift);
  }
  shape.back() = block_count(x.sizes.back(), blocking.k_shift);
  return shape;
}

void check_given_scale(const View& given, const View& x, const Shape& grid) {
  const bool row_list = given.rank() == 1 && grid.back() == 1 && given.numel() == product(grid);
  if (given.numel() != 1 && !row_list && !std::ranges::equal(given.sizes, grid)) {
    refuse("scale has shape ", given.sizes, "; for x of shape ", x.sizes,
           " and the given block_size expected ", grid, " or one element");
  }
}

std::tuple<Tensor, Tensor> quantize(const Tensor& x, StringHandle dtype, const Shape& block_size,
                                    StringHandle scale_dtype, const OptionalTensor& scale) {
  return quantize_as(x, take_string(dtype), block_size, take_string(scale_dtype), scale);
}

}  // namespace

std::tuple<Tensor, Tensor> quantize_as(const Tensor& x, const std::string& dtype_name,
                                       const Shape& block_size, const std::string& scale_dtype,
                                       const OptionalTensor& scale) {
  const Dtype named_scale_dtype = scale_dtype_named(scale_dtype);
  const View input("x", x);
  const std::optional<View> given = view_if_present("scale", scale);
  if (given) require_same_place(*given, input);
  backend::require_device(input.place);
  if (input.rank() == 0) refuse("x has shape []; expected [..., K]");

  QuantizeProblem problem;
  problem.x_format = float_format(input.name, input.dtype);
  problem.k = checked_extent("K", input.sizes.back());
  const int all_rows = checked_extent("M", product(input.leading()));
  const Dtype stored_scale_dtype = given ? given->dtype : named_scale_dtype;
  problem.scale_format = scale_format(given ? "scale" : "scale_dtype", stored_scale_dtype);
  const Target target = target_named(dtype_name, problem.scale_format);
  problem.format = target.format;

  Shape q_shape(input.sizes.begin(), input.sizes.end());
  if (bits_of(target.format) == 4) {
    if (problem.k % 2 != 0) refuse("x has K = ", problem.k, "; expected an even K for 4 bits");
    q_shape.back() /= 2;
  }
  Blocking blocking = named_blocking(block_size, matrix_rows(input), problem.k);
  // Naming the rows of a stack's matrices, rather than -1, keeps the matrices apart.
  if (blocking.row_shift == kWholeAxis && block_size[0] != -1) blocking.row_shift = kWholeAxis - 1;
  const Shape grid = grid_shape(input, blocking);
  if (given) check_given_scale(*given, input, grid);
  if (given && given->numel() == 1) blocking = {};

  Tensor q = empty(q_shape, target.dtype, input.place);
  Tensor scales = empty(given ? given->sizes : Dims(grid), stored_scale_dtype, input.place);
  if (input.numel() == 0) {
    const View unused("scale", scales);
    given ? copy_bits(unused, *given) : fill_bits(unused, encode(problem.scale_format, 1.0F));
    return {q, scales};
  }

  const bool stacked = blocking.row_shift != 0 && blocking.row_shift != kWholeAxis;
  problem.rows = stacked ? static_cast<int>(matrix_rows(input)) : all_rows;
  problem.matrices = all_rows / problem.rows;
  // One row to a block is the hot path, also when there is only one row.
  problem.row_shift = problem.rows == 1 ? 0 : canonical_shift(problem.rows, blocking.row_shift);
  problem.k_shift = canonical_shift(problem.k, blocking.k_shift);
  Copies copies;
  const Matrix rows = copies.rows(input);
  problem.x = rows.data;
  problem.x_row_stride = rows.row_stride;
  problem.q = static_cast<uint8_t*>(q.data_ptr());
  problem.scale = scales.data_ptr();
  if (given) problem.given_scale = copies.dense(*given).data;
  backend::run(&problem, input.place);
  return {q, scales};
}

void register_quantize(Library& library) { library.impl("quantize", TORCH_BOX(&quantize)); }

}  // namespace torch_ck::ops
