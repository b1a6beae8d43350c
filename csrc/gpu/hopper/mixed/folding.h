// How the mixed kernel applies B's group scales. It folds them, or their powers of two, into the
// 16-bit weights. `math` is bfloat16 or float16.
#pragma once

#include <cstdint>

#include "core/format.h"

namespace torch_ck::gpu::hopper::mixed {

enum class Scaling : uint8_t {
  kNone,
  // The scale is a 16-bit number, and its product with each weight is rounded once.
  kFolded,
  // Only the scale's sign and power of two are folded, which is exact. The sums are kept in units
  // of its mantissa, and are rescaled in fp32 from one group to the next.
  kRescaled,
  // Folded too, but contiguous along K and without zero points, so that four are handled as one.
  // The products of E8M0 scales, and of NVFP4's, are exact.
  kPacked,
};

CK_HOST_DEVICE constexpr int mantissa_bits(Format math) {
  return math == Format::kBFloat16 ? 7 : 10;
}

CK_HOST_DEVICE constexpr int exponent_bias(Format math) {
  return math == Format::kBFloat16 ? 127 : 15;
}

// Codes are converted to their value times 2^-shrinkage, which the scale makes up for.
CK_HOST_DEVICE constexpr int shrinkage(Format math, Format b) {
  if (is_fp8(b)) return 0;
  return b == Format::kFp4 ? exponent_bias(math) - 1 : mantissa_bits(math) - 1;
}

// A scale is folded if it is zero, or its size is at least 2^lowest and under 2^highest. Times
// 2^gain, the products then neither overflow nor fall far into the subnormals.
struct Window {
  int lowest;
  int highest;
  int gain;
};

// Holds every e4m3 scale.
inline constexpr Window kNvfp4Window = {-9, 9, -7};

constexpr Window window_of(Format math, Format b) {
  if (math == Format::kBFloat16)
    return b == Format::kFp4 ? Window{-127, 2, 0} : Window{-100, 100, 0};
  if (b == Format::kFp4) return {-23, 2, 0};
  return is_fp8(b) ? Window{-20, -4, 11} : Window{-21, 2, 4};
}

}  // namespace torch_ck::gpu::hopper::mixed
