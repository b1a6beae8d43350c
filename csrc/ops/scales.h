// From the shapes of scales to their blocking.
#pragma once

#include <cstdint>
#include <optional>

#include "core/layout.h"
#include "ops/tensor.h"

namespace torch_ck::ops {

// Block extents as in BlockValues.
struct Blocking {
  uint8_t row_shift = kWholeAxis;
  uint8_t k_shift = kWholeAxis;
};

// Checks a caller's `block_size` for a matrix of `rows` by `k`.
Blocking named_blocking(const Shape& block_size, int64_t rows, int64_t k);

int64_t block_count(int64_t extent, uint8_t shift);

// kWholeAxis if one block covers the extent.
uint8_t canonical_shift(int64_t extent, uint8_t shift);

// Refuses a dtype that no scale has. uint8 is E8M0.
Format scale_format(const char* argument, Dtype dtype);

BlockValues a_scale_values(const View& scale, const View& a, int k,
                           const std::optional<Blocking>& named, Copies& copies);

// Also serves b_zero, which is shaped like b_scale.
BlockValues b_scale_values(const View& scale, Format format, int n, int k,
                           const std::optional<Blocking>& named, Copies& copies);

}  // namespace torch_ck::ops
