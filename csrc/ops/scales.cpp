#include "ops/scales.h"

#include <algorithm>
#include <bit>

namespace torch_ck::ops {
namespace {

constexpr uint8_t kShift128 = 7;
constexpr int64_t kSmallestGroup = 16;

std::optional<uint8_t> shift_of(int64_t block, int64_t smallest) {
  const auto bits = static_cast<uint64_t>(block);
  if (block < smallest || !std::has_single_bit(bits)) return std::nullopt;
  return static_cast<uint8_t>(std::min<int>(std::countr_zero(bits), kWholeAxis));
}

std::optional<uint8_t> named_shift(int64_t block, int64_t extent, int64_t smallest) {
  if (const auto shift = shift_of(block, smallest)) return shift;
  if (block == -1 || (block == extent && block > 0)) return kWholeAxis;
  return std::nullopt;
}

// Reads the group size of a per-row scale from its column count, where only one reading is sane.
std::optional<uint8_t> inferred_k_shift(int64_t groups, int64_t k) {
  if (groups == 1) return kWholeAxis;
  if (groups == block_count(k, kShift128)) return kShift128;
  if (groups == 0 || k % groups != 0) return std::nullopt;
  return shift_of(k / groups, kSmallestGroup);
}

BlockValues values_of(const Matrix& grid, Format format, Blocking blocking) {
  return {.data = grid.data,
          .row_stride = grid.row_stride,
          .k_stride = grid.column_stride,
          .format = format,
          .row_shift = grid.rows == 1 ? kWholeAxis : blocking.row_shift,
          .k_shift = grid.columns == 1 ? kWholeAxis : blocking.k_shift};
}

// shuffle_aq and shuffle_bq store [rows, groups] as [groups / c, rows, c].
Matrix unshuffled_groups(const View& scale, Copies& copies) {
  return copies.matrix(scale, 1, {1, 0, 2});
}

std::optional<Matrix> a_scale_grid(const View& scale, const View& a, Copies& copies) {
  const int64_t m = product(a.leading());
  if (scale.rank() == 0) return std::nullopt;
  if (std::ranges::equal(scale.leading(), a.leading())) {
    return copies.matrix(scale, scale.rank() - 1);
  }
  if (scale.rank() <= 2 && scale.sizes[0] == m) return copies.matrix(scale, 1);
  if (scale.rank() == 3 && a.rank() == 2 && scale.sizes[1] == m) {
    return unshuffled_groups(scale, copies);
  }
  return std::nullopt;
}

std::optional<Matrix> b_scale_grid(const View& scale, int n, Copies& copies) {
  if (scale.numel() == 1) return Matrix{scale.data, 1, 1, 0, 0};
  if (scale.rank() == 2) return copies.matrix(scale, 1);
  if (scale.rank() == 3) return unshuffled_groups(scale, copies);
  std::optional<Matrix> per_row;
  if (scale.rank() == 1) per_row = copies.matrix(scale, 1);
  // bq_permuteN stores rows as [runs, repeats, waves, lanes].
  if (scale.rank() == 5) per_row = copies.matrix(scale, 4, {0, 2, 3, 1, 4});
  if (scale.rank() == 6) per_row = copies.matrix(scale, 4, {1, 3, 4, 2, 0, 5});
  return per_row && per_row->rows == n ? per_row : std::nullopt;
}

std::optional<Blocking> inferred_blocking(const Matrix& grid, int n, int k) {
  if (grid.rows == 1 && grid.columns == 1) return Blocking{};
  if (const auto k_shift = inferred_k_shift(grid.columns, k); k_shift && grid.rows == n) {
    return Blocking{.row_shift = 0, .k_shift = *k_shift};
  }
  if (grid.rows == block_count(n, kShift128) && grid.columns == block_count(k, kShift128)) {
    return Blocking{.row_shift = kShift128, .k_shift = kShift128};
  }
  return std::nullopt;
}

}  // namespace

Blocking named_blocking(const Shape& block_size, int64_t rows, int64_t k) {
  if (block_size.size() == 2) {
    const auto row_shift = named_shift(block_size[0], rows, 1);
    const auto k_shift = named_shift(block_size[1], k, kSmallestGroup);
    if (row_shift && k_shift) return {.row_shift = *row_shift, .k_shift = *k_shift};
  }
  refuse("block_size is ", block_size,
         "; expected (gn, gk), where gn is a power of two, gk is a power of two from 16 up, and -1 "
         "stands for the whole axis");
}

int64_t block_count(int64_t extent, uint8_t shift) {
  return shift == kWholeAxis ? 1 : ceil_div(extent, int64_t{1} << shift);
}

uint8_t canonical_shift(int64_t extent, uint8_t shift) {
  return block_count(extent, shift) == 1 ? kWholeAxis : shift;
}

Format scale_format(const char* argument, Dtype dtype) {
  const std::optional<Format> format = format_of(dtype);
  if (format == Format::kUInt8) return Format::kE8M0;
  if (format && format != Format::kInt8 && format != Format::kFp4) return *format;
  refuse(argument, " has dtype ", dtype,
         "; expected float32, bfloat16, float16, an FP8 type, or E8M0 as float8_e8m0fnu or uint8");
}

BlockValues a_scale_values(const View& scale, const View& a, int k,
                           const std::optional<Blocking>& named, Copies& copies) {
  const Format format = scale_format(scale.name, scale.dtype);
  if (scale.numel() == 1) return {.data = scale.data, .format = format};
  if (const auto grid = a_scale_grid(scale, a, copies)) {
    const bool named_fits = named && grid->columns == block_count(k, named->k_shift);
    if (const auto k_shift = named_fits ? named->k_shift : inferred_k_shift(grid->columns, k)) {
      return values_of(*grid, format, {.row_shift = 0, .k_shift = *k_shift});
    }
  }
  const auto with_groups = [&](int64_t groups) {
    Shape shape(a.leading().begin(), a.leading().end());
    shape.push_back(groups);
    return shape;
  };
  refuse("a_scale has shape ", scale.sizes, "; with K = ", k, " expected one element, ",
         with_groups(1), " or [", product(a.leading()), "] for rows, ",
         with_groups(block_count(k, kShift128)),
         " for groups of 128, or a column for each group of a power of two from 16 up that divides "
         "K. Other groups must be those of b_scale, named with block_size");
}

BlockValues b_scale_values(const View& scale, Format format, int n, int k,
                           const std::optional<Blocking>& named, Copies& copies) {
  const std::optional<Matrix> grid = b_scale_grid(scale, n, copies);
  if (named) {
    const Shape expected = {block_count(n, named->row_shift), block_count(k, named->k_shift)};
    if (!grid || grid->rows != expected[0] || grid->columns != expected[1]) {
      refuse(scale.name, " has shape ", scale.sizes, "; with N = ", n, ", K = ", k,
             " and the given block_size expected ", expected);
    }
    return values_of(*grid, format, *named);
  }
  if (const auto blocking = grid ? inferred_blocking(*grid, n, k) : std::nullopt) {
    return values_of(*grid, format, *blocking);
  }
  const int64_t groups = block_count(k, kShift128);
  refuse(scale.name, " has shape ", scale.sizes, "; with N = ", n, " and K = ", k,
         " expected one element, ", Shape{n, 1}, " or [", n, "] for rows, ", Shape{n, groups},
         " for groups of 128, ", Shape{block_count(n, kShift128), groups},
         " for 128 x 128 blocks, or N rows with a column for each group of a power of two from 16 "
         "up that divides K. Name any other blocking with block_size");
}

}  // namespace torch_ck::ops
