#include "ops/operands.h"

#include <bit>

namespace torch_ck::ops {
namespace {

constexpr int64_t kLongestRun = 256;

bool is_power_of_two(int64_t value) { return std::has_single_bit(static_cast<uint64_t>(value)); }

uint8_t log2_of(int64_t value) {
  return static_cast<uint8_t>(std::countr_zero(static_cast<uint64_t>(value)));
}

// The rows that a preshuffled weight is padded to a multiple of.
int64_t run_of(const View& b) {
  return b.rank() == 6 ? kTileRows * b.sizes[1] * b.sizes[2] : kTileRows;
}

bool has_preshuffled_shape(const View& b) {
  if (b.rank() != 4 && b.rank() != 6) return false;
  if (b.sizes.back() != kChunkBytes || b.leading().back() != kTileRows) return false;
  return b.rank() == 4 ||
         (is_power_of_two(b.sizes[1]) && is_power_of_two(b.sizes[2]) && run_of(b) <= kLongestRun);
}

int plain_weight_rows(const View& b, Format format, int k, std::optional<int64_t> n) {
  const int64_t columns = bits_of(format) == 4 ? k / 2 : k;
  if (b.sizes[1] != columns) {
    refuse("b has shape ", b.sizes, "; with K = ", k, " from a, expected [N, ", columns, "]");
  }
  if (n && *n != b.sizes[0]) refuse("n is ", *n, "; expected ", b.sizes[0], ", the rows of b");
  return checked_extent("N", b.sizes[0]);
}

int preshuffled_weight_rows(const View& b, Format format, int k, std::optional<int64_t> n) {
  if (bits_of(format) > 8) {
    refuse("b is preshuffled and has dtype ", b.dtype,
           "; expected 8-bit or packed 4-bit elements, or a plain [N, K] weight");
  }
  const int64_t chunks = ceil_div<int64_t>(bits_of(format) == 4 ? k / 2 : k, kChunkBytes);
  if (b.sizes[b.rank() - 3] != chunks) {
    refuse("b has shape ", b.sizes, "; with K = ", k, " from a, expected ", chunks,
           " chunks of 16 bytes on its third axis from the end");
  }
  const int64_t stored = b.sizes[0] * run_of(b);
  const int64_t fewest = greater<int64_t>(stored - run_of(b) + 1, 0);
  if (n && (*n < fewest || *n > stored)) {
    refuse("n is ", *n, "; for b of shape ", b.sizes, " expected ", fewest, " to ", stored);
  }
  return checked_extent("N", n.value_or(stored));
}

}  // namespace

Format operand_format(const View& operand, const std::optional<View>& scale,
                      const std::optional<std::string>& named) {
  const std::optional<Format> format = format_of(operand.dtype);
  if (!format || format == Format::kFloat32 || format == Format::kE8M0) {
    refuse(operand.name, " has dtype ", operand.dtype,
           "; expected an FP8 type, int8, bfloat16, float16, float4_e2m1fn_x2, or uint8 for packed "
           "4-bit elements");
  }
  if (named) {
    if (named != "int4" && named != "fp4") {
      refuse(operand.name, "_format is '", *named, "'; expected 'int4' or 'fp4'");
    }
    const Format packed = named == "int4" ? Format::kInt4 : Format::kFp4;
    if (format != Format::kUInt8 && format != packed) {
      refuse(operand.name, "_format is '", *named, "' but ", operand.name, " has dtype ",
             operand.dtype, "; expected uint8");
    }
    return packed;
  }
  if (format != Format::kUInt8) return *format;
  const bool microscaled = scale && (scale->dtype == Dtype::kE8M0 || scale->dtype == Dtype::kUInt8);
  return microscaled ? Format::kFp4 : Format::kInt4;
}

int depth_of(const View& a, Format format) {
  if (a.rank() == 0) refuse("a has shape []; expected [..., K]");
  return checked_extent("K", a.sizes.back() * (bits_of(format) == 4 ? 2 : 1));
}

int weight_rows(const View& b, Format format, int k, std::optional<int64_t> n) {
  if (bits_of(format) == 4 && k % 2 != 0) {
    refuse("a has K = ", k, "; expected an even K, since b packs two elements in a byte");
  }
  if (b.rank() == 2) return plain_weight_rows(b, format, k, n);
  if (has_preshuffled_shape(b)) return preshuffled_weight_rows(b, format, k, n);
  refuse("b has shape ", b.sizes,
         "; expected [N, K], or [N/16, K/16, 16, 16] or [N/NT, NR, NW, K/16, 16, 16] from "
         "torch_ck.preshuffle. Convert Composable Kernel's other layouts with "
         "torch_ck.layouts.unshuffle_b or torch_ck.layouts.unshuffle_b_permuteN");
}

Operand plain_rows(const View& operand, Format format, Copies& copies) {
  const Matrix matrix = copies.rows(operand);
  const int64_t stride = matrix.row_stride * operand.element_bytes;
  // A single row's stride is never used, and must not keep it from the aligned kernels.
  return plain_operand(matrix.data, format, matrix.rows,
                       matrix.rows == 1 ? round_up<int64_t>(stride, kChunkBytes) : stride);
}

// Slices of a preshuffled weight along N or K keep their tiles whole.
bool is_read_in_place(const View& b) {
  if (b.rank() == 2) return has_dense_rows(b);
  const int chunk_axis = b.rank() - 3;
  return merged_stride(b.sizes.first(chunk_axis), b.strides.first(chunk_axis), 0) &&
         merged_stride(b.sizes.subspan(chunk_axis), b.strides.subspan(chunk_axis), 1) == 1;
}

Operand weight_operand(const View& b, Format format, Copies& copies) {
  if (b.rank() == 2) return plain_rows(b, format, copies);
  const View tiles = is_read_in_place(b) ? b : copies.dense(b);
  const int chunk_axis = b.rank() - 3;
  RowPermutation permutation;
  if (b.rank() == 6) permutation = {log2_of(b.sizes[1]), log2_of(b.sizes[2])};
  Operand operand = preshuffled_operand(tiles.data, format, b.sizes[0] * run_of(b),
                                        b.sizes[chunk_axis], permutation);
  if (const auto stride = merged_stride(tiles.sizes.first(chunk_axis),
                                        tiles.strides.first(chunk_axis), operand.tile_stride)) {
    operand.tile_stride = *stride;
  }
  return operand;
}

}  // namespace torch_ck::ops
