// The limits within which the wgmma kernels multiply a group's scale into its 16-bit weights.
// `math` is bfloat16 or float16.
#pragma once

#include "core/format.h"

namespace torch_ck::gpu::hopper::mixed {

CK_HOST_DEVICE constexpr int mantissa_bits(Format math) {
  return math == Format::kBFloat16 ? 7 : 10;
}

CK_HOST_DEVICE constexpr int exponent_bias(Format math) {
  return math == Format::kBFloat16 ? 127 : 15;
}

// Codes decode to their value times 2^-shrinkage, which the scale makes up for.
CK_HOST_DEVICE constexpr int shrinkage(Format math, Format weights) {
  if (weights == Format::kE4M3) return 0;
  return weights == Format::kFp4 ? exponent_bias(math) - 1 : mantissa_bits(math) - 1;
}

// A scale is folded if it is zero, or its size is at least 2^lowest and under 2^highest. Times
// 2^gain, the products then neither overflow nor fall far into the subnormals.
struct Window {
  int lowest;
  int highest;
  int gain;
};

constexpr Window window_of(Format math, Format weights) {
  if (math == Format::kBFloat16) {
    return weights == Format::kFp4 ? Window{-127, 2, 0} : Window{-100, 100, 0};
  }
  switch (weights) {
    case Format::kFp4: return {-23, 2, 0};
    case Format::kE4M3: return {-20, -4, 11};
    default: return {-21, 2, 4};
  }
}

// Equal weights under equal scales round the same way, and in bfloat16 that bias can pass the error
// bound. So where a scale takes two parts, even and odd weights are moved apart by this share,
// which is too little to change an exact product.
CK_HOST_DEVICE constexpr float nudge(Format math) {
  return math == Format::kBFloat16 ? 0x1p-10F : 0;
}

}  // namespace torch_ck::gpu::hopper::mixed
