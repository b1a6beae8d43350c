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
  // For scales of one byte that lie side by side, so that four are handled as one. The products of
  // E8M0 scales, and of NVFP4's, are exact.
  kPacked,
  // For any scale. bfloat16 takes it as the sum of two numbers, so that a product is still rounded
  // only once, and dithers that rounding. float16 has three more bits, and needs neither.
  kDithered,
  // Only the scale's sign and power of two are folded, which is exact. The sums are kept in units
  // of its mantissa, and are rescaled in fp32 from one group to the next.
  kRescaled,
};

// Equal codes would all round the same way, and on data of one sign those errors add up. So element
// k of A is first multiplied by 1 + dither(k), and element k of B by 1 - dither(k). That is less
// than half a bfloat16 step, and leaves exact products alone. Where both round, the two cancel.
CK_HOST_DEVICE constexpr float dither(int k) {
  return static_cast<float>(k % 8 * 2 - 7) * 0x1p-12F;
}

CK_HOST_DEVICE constexpr int mantissa_bits(Format math) {
  return math == Format::kBFloat16 ? 7 : 10;
}

CK_HOST_DEVICE constexpr int exponent_bias(Format format) {
  switch (format) {
    case Format::kBFloat16: return 127;
    case Format::kE4M3: return 7;
    case Format::kE4M3Fnuz: return 8;
    case Format::kE5M2Fnuz: return 16;
    default: return 15;
  }
}

// Codes are converted to their value times 2^-shrinkage, which the scale makes up for.
CK_HOST_DEVICE constexpr int shrinkage(Format math, Format b) {
  if (is_fp8(b)) return math == Format::kBFloat16 ? exponent_bias(math) - exponent_bias(b) : 0;
  return b == Format::kFp4 ? exponent_bias(math) - 1 : mantissa_bits(math) - 1;
}

// bfloat16 has the range to take a bare nibble as that many least subnormals. One multiply-add then
// scales it and takes its zero point off.
CK_HOST_DEVICE constexpr bool scales_bare_nibbles(Format math, Scaling scaling) {
  return math == Format::kBFloat16 && scaling == Scaling::kFolded;
}

// A scale is folded if it is zero, or its size is at least 2^lowest and under 2^highest. Times
// 2^gain, the products then neither overflow nor fall far into the subnormals.
struct Window {
  int lowest;
  int highest;
  int gain;
  int shrinkage;  // of the codes that the scales meet
};

constexpr Window window_of(Format math, Format b, Format scales, Scaling scaling) {
  if (scales_bare_nibbles(math, scaling)) return {-100, 2, -7, 133};
  const int shrunk = shrinkage(math, b);
  if (scales == Format::kE4M3 && bits_of(b) == 4) return {-9, 9, -7, shrunk};  // holds them all
  if (math == Format::kBFloat16) {
    const bool is_mxfp4 = b == Format::kFp4 && scaling == Scaling::kPacked;
    return {is_mxfp4 ? -127 : -100, lesser(128 - shrunk, 100), 0, shrunk};
  }
  // A float32 scale just under 4 would round to an infinite factor.
  const int highest = scales == Format::kFloat32 ? 1 : 2;
  if (b == Format::kFp4) return {scales == Format::kE8M0 ? -23 : -15, highest, 0, shrunk};
  return is_fp8(b) ? Window{-20, -4, 11, shrunk} : Window{-21, 2, 4, shrunk};
}

}  // namespace torch_ck::gpu::hopper::mixed
