// From the tensors `a` and `b` to their formats, sizes and layouts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/layout.h"
#include "ops/tensor.h"

namespace torch_ck::ops {

// `named` is the operand's a_format or b_format.
Format operand_format(const View& operand, const std::optional<View>& scale,
                      const std::optional<std::string>& named);

// The K of activations, in elements.
int depth_of(const View& a, Format format);

// Checks the weight's shape against K and the caller's `n`, and returns N.
int weight_rows(const View& b, Format format, int k, std::optional<int64_t> n);

Operand plain_rows(const View& operand, Format format, Copies& copies);

// Both are for a weight that weight_rows() has accepted.
bool is_read_in_place(const View& b);
Operand weight_operand(const View& b, Format format, Copies& copies);

}  // namespace torch_ck::ops
