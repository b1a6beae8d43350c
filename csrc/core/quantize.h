// A validated quantize call, and the arithmetic that fixes its bytes on every backend.
#pragma once

#include <cstdint>

#include "core/format.h"
#include "core/layout.h"

namespace torch_ck {

// `x` is `matrices` stacked matrices of `rows` by `k`, none of them 0; no block crosses from one
// matrix into the next. Each element becomes quantize_element() under its block's scale.
struct QuantizeProblem {
  int64_t matrices = 1;
  int rows = 0;
  int k = 0;
  uint8_t row_shift = 0;  // blocks are 2^row_shift by 2^k_shift, as in BlockValues
  uint8_t k_shift = kWholeAxis;

  const void* x = nullptr;
  int64_t x_row_stride = 0;  // in elements, over the rows of all matrices
  Format x_format = Format::kBFloat16;

  uint8_t* q = nullptr;  // dense
  Format format = Format::kE4M3;

  // Both are dense, [matrices, row_blocks(), k_groups()]. `scale` is always written.
  void* scale = nullptr;
  const void* given_scale = nullptr;
  Format scale_format = Format::kFloat32;

  [[nodiscard]] CK_HOST_DEVICE int row_blocks() const { return ((rows - 1) >> row_shift) + 1; }
  [[nodiscard]] CK_HOST_DEVICE int k_groups() const { return ((k - 1) >> k_shift) + 1; }

  // FP8 under a given scale needs no look at the block: its elements can say NaN themselves.
  [[nodiscard]] CK_HOST_DEVICE bool needs_largest() const {
    return given_scale == nullptr || !is_fp8(format);
  }

  // The code to store in scale[block]. `largest` is the greatest magnitude_bits() in the block,
  // which order NaN above infinity above every finite value. It is ignored unless needs_largest().
  [[nodiscard]] CK_HOST_DEVICE uint32_t scale_code(int64_t block, uint32_t largest) const {
    const auto magnitude = bit_cast<float>(largest);
    // Only the scale can carry a NaN for INT8, INT4 and FP4.
    if (needs_largest() && !is_finite(magnitude)) return encode(scale_format, quiet_nan());
    if (given_scale != nullptr) return load_code(given_scale, scale_format, block);
    // The scale stays finite and above zero, whatever the range of its format.
    const float ideal = largest == 0 ? 1.0F : magnitude / largest_value(format);
    const uint32_t code = encode(scale_format, lesser(ideal, largest_value(scale_format)));
    return code == 0 && scale_format != Format::kE8M0 ? 1 : code;
  }
};

// An infinity must not saturate into a finite code.
CK_HOST_DEVICE uint32_t quantize_element(float x, float scale, Format format) {
  return encode(format, is_finite(x) ? x / scale : quiet_nan());
}

}  // namespace torch_ck
