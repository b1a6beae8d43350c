// NVIDIA's conversions, which lean on its packed 16-bit arithmetic. See convert.h.
#pragma once

#include "gpu/platform/atom.h"
#include "gpu/platform/nvidia/cvt.h"
#include "gpu/platform/nvidia/packed.h"

namespace torch_ck::gpu {

template <uint32_t kSelector>
CK_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high) {
  return prmt(low, high, kSelector);
}

template <Math kMath>
CK_DEVICE uint32_t round_pair(float low, float high) {
  return kMath == Math::kBFloat16 ? cvt_bf16x2_f32(low, high) : cvt_f16x2_f32(low, high);
}

CK_DEVICE float float16_value(uint32_t code) { return cvt_f32_f16(static_cast<uint16_t>(code)); }

inline constexpr uint32_t kBothHalves = 0x00010001U;
inline constexpr uint32_t kFloat16Ones = 0x3C00U * kBothHalves;
inline constexpr uint32_t kBFloat16Ones = 0x3F80U * kBothHalves;
inline constexpr uint32_t kSignBits = 0x8000U * kBothHalves;

// A small integer dropped into the mantissa of these is added to 1024, or to 128.
inline constexpr uint32_t kFloat16Anchor = 0x6400U * kBothHalves;
inline constexpr uint32_t kBFloat16Anchor = 0x4300U * kBothHalves;

// Bits at the bottom of a bfloat16 are a subnormal, which the largest factor leaves this much
// short.
template <Math kMath>
inline constexpr float kNibbleDivisor = kMath == Math::kBFloat16 ? 64 : 1;

template <Math kMath>
inline constexpr bool kNibblesComeInOrder = false;

CK_DEVICE constexpr uint32_t bfloat16_powers(int exponent) {
  return (exponent + 127) * (0x80U * kBothHalves);
}

// The upper nibble of a byte stays where it is, and takes a smaller factor.
template <Math kMath>
CK_DEVICE Words<4> widen_int4(uint32_t codes, uint32_t zero) {
  constexpr uint32_t kLower = 0x0FU * kBothHalves;
  constexpr uint32_t kUpper = 0xF0U * kBothHalves;
  Words<4> pairs;
#pragma unroll
  for (int i = 0; i < 4; i += 2, codes >>= 8) {
    if constexpr (kMath == Math::kFloat16) {
      constexpr uint32_t kSixteenths = 0x2C00U * kBothHalves;
      constexpr uint32_t k960 = 0x6380U * kBothHalves;
      const uint32_t offset = zero * kBothHalves + (kFloat16Anchor | kSignBits);
      pairs[i] = fma_f16x2(lop3_and_or(codes, kLower, kFloat16Anchor), kFloat16Ones, offset);
      pairs[i + 1] = fma_f16x2(lop3_and_or(codes, kUpper, kFloat16Anchor), kSixteenths,
                               fma_f16x2(offset, kFloat16Ones, k960));
    } else {
      // Up to 255, a bfloat16's bits count steps of 2^-133.
      const uint32_t offset =
          fma_bf16x2(zero * kBothHalves + kSignBits, bfloat16_powers(127), kSignBits);
      pairs[i] = fma_bf16x2(codes & kLower, bfloat16_powers(127), offset);
      pairs[i + 1] = fma_bf16x2(codes & kUpper, bfloat16_powers(123), offset);
    }
  }
  return pairs;
}

template <Math kMath>
inline constexpr float kOrderedNibbleDivisor = kMath == Math::kBFloat16 ? 64 : 512;

template <Math kMath>
CK_DEVICE uint32_t fma_pairs(uint32_t x, uint32_t y, uint32_t addend) {
  return kMath == Math::kBFloat16 ? fma_bf16x2(x, y, addend) : fma_f16x2(x, y, addend);
}

template <Math kMath>
inline constexpr uint32_t kLargestPowerOfTwo = kMath == Math::kBFloat16 ? 0x7F00U : 0x7800U;

// A zero point as widen_int4_in_order() takes it.
template <Math kMath>
CK_DEVICE uint32_t int4_addend(uint32_t zero) {
  return fma_pairs<kMath>(zero * kBothHalves + kSignBits, kLargestPowerOfTwo<kMath> * kBothHalves,
                          kSignBits);
}

// One instruction more leaves the eight values in their order, over kOrderedNibbleDivisor. Each
// nibble becomes a subnormal of its own, and a lower nibble's sign supplies the zero bytes.
template <Math kMath>
CK_DEVICE Words<4> widen_int4_in_order(uint32_t codes, uint32_t addend) {
  constexpr uint32_t kSixteenthOfLargest = kMath == Math::kBFloat16 ? 0x7D00U : 0x6800U;
  Words<4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibbles =
        prmt_or_sign(codes & 0x0F0F0F0FU, codes & 0xF0F0F0F0U, 0x8480U + 0x0101U * i);
    pairs[i] =
        fma_pairs<kMath>(nibbles, kSixteenthOfLargest << 16 | kLargestPowerOfTwo<kMath>, addend);
  }
  return pairs;
}

// A code's three low bits, set across the boundary of exponent and mantissa, are its magnitude
// times 2^-14 in float16 and 2^-126 in bfloat16. That holds for the subnormal 0.5 too.
// Each selection parts the signs of two nibbles from their magnitudes.
template <Math kMath>
CK_DEVICE Words<4> tiny_fp4(uint32_t codes) {
  if constexpr (kMath == Math::kFloat16) {
    constexpr uint32_t kKept = 0x8E00U * kBothHalves;
    const uint32_t even = lop3_select(0x80808080U, codes << 4, codes << 1);
    const uint32_t odd = lop3_select(0x80808080U, codes, codes >> 3);
    return {even << 8 & kKept, odd << 8 & kKept, even & kKept, odd & kKept};
  } else {
    constexpr uint32_t kKept = 0x81C0U * kBothHalves;
    const auto rotate_left = [](uint32_t word, int bits) {
      return word << bits | word >> (32 - bits);
    };
    const uint32_t magnitudes = rotate_left(codes, 26);
    const uint32_t low = rotate_left(lop3_select(0x0088U * kBothHalves, codes, magnitudes), 8);
    const uint32_t high = lop3_select(0x8800U * kBothHalves, codes, magnitudes);
    return {low << 4 & kKept, low & kKept, high << 4 & kKept, high & kKept};
  }
}

template <Math kMath>
CK_DEVICE Words<4> times(Words<4> pairs, uint32_t factors) {
#pragma unroll
  for (uint32_t& pair : pairs.word) {
    pair = fma_pairs<kMath>(pair, factors, kSignBits);
  }
  return pairs;
}

template <Math kMath>
CK_DEVICE Words<4> widen_fp4(uint32_t codes) {
  return times<kMath>(tiny_fp4<kMath>(codes),
                      kMath == Math::kFloat16 ? 0x7400U * kBothHalves : bfloat16_powers(120));
}

CK_DEVICE uint32_t pick_e8m0(uint32_t codes, uint32_t index) {
  return prmt(codes, 0, 0x4240U + 0x0101U * index);
}

// For scales up to 8, one factor holds both the scale and the way back from tiny_fp4(). A larger
// scale's code has its top bit set, and 3 or more in the other seven.
CK_DEVICE uint32_t unusual_e8m0(uint32_t scales) {
  return ((scales & 0x7F7F7F7FU) + 0x7D7D7D7DU) & scales & 0x80808080U;
}

template <bool kUsual>
CK_DEVICE Words<4> widen_mxfp4(uint32_t codes, uint32_t scales, int half) {
  constexpr Math kMath = Math::kBFloat16;
  const Words<4> tiny = tiny_fp4<kMath>(codes);
  if constexpr (kUsual)
    return times<kMath>(tiny, mov_half_twice(scales * 0x80U + bfloat16_powers(-3), half));
  const float scale = decode(Format::kE8M0, scales >> 16 * half & 0xFFU);
  return times<kMath>(times<kMath>(tiny, bfloat16_powers(124)),
                      mov_half_twice(bit_cast<uint32_t>(scale), 1));
}

// Holds both the scale and most of the way back from tiny_fp4().
using Nvfp4Factor = uint16_t;
inline constexpr float kNvfp4Divisor = 128;

template <Math kMath>
CK_DEVICE Nvfp4Factor nvfp4_factor(float scale) {
  constexpr float kBack = (kMath == Math::kFloat16 ? 0x1p14F : 0x1p126F) / kNvfp4Divisor;
  return static_cast<uint16_t>(round_pair<kMath>(scale * kBack, 0));
}

template <Math kMath>
CK_DEVICE Words<4> widen_nvfp4(uint32_t codes, Nvfp4Factor factor) {
  return times<kMath>(tiny_fp4<kMath>(codes), mov_half_twice(factor, 0));
}

template <Math kMath>
CK_DEVICE Words<2> widen_int8(uint32_t codes) {
  if constexpr (kMath == Math::kFloat16) {
    constexpr uint32_t kOffset = (kFloat16Anchor | kSignBits) + 128 * kBothHalves;
    const uint32_t biased = codes ^ 0x80808080U;
    return {fma_f16x2(pick_bytes<0x5150>(biased, kFloat16Anchor), kFloat16Ones, kOffset),
            fma_f16x2(pick_bytes<0x5352>(biased, kFloat16Anchor), kFloat16Ones, kOffset)};
  } else {
    // 128 plus the low seven bits, minus 128, or minus 256 where the sign bit is set.
    const auto widen = [](uint32_t spread) {
      return fma_bf16x2(lop3_and_or(spread, 0x7FU * kBothHalves, kBFloat16Anchor), kBFloat16Ones,
                        lop3_and_or(spread, 0x80U * kBothHalves, kBFloat16Anchor | kSignBits));
    };
    return {widen(pick_bytes<0x1100>(codes, 0)), widen(pick_bytes<0x3322>(codes, 0))};
  }
}

template <Math kMath>
CK_DEVICE Words<2> widen_fp8(uint32_t codes) {
  Words<2> pairs;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    pairs[i] = cvt_f16x2_e4m3x2(codes, i);
    if constexpr (kMath == Math::kBFloat16) {
      pairs[i] = pick_bytes<0x7632>(bit_cast<uint32_t>(float16_value(pairs[i])),
                                    bit_cast<uint32_t>(float16_value(pairs[i] >> 16)));
    }
  }
  return pairs;
}

// A permute picks among eight bytes, so the code's top bit chooses between two of them.
CK_DEVICE Words<2> look_up_nibbles(uint32_t codes, const Words<4>& table) {
  const uint32_t index = codes & 0x77777777U;
  const uint32_t choice = lop3_and_or(codes >> 1, 0x44444444U, 0x32103210U);
  const auto look_up = [&](int shift) {
    return prmt(prmt(table[0], table[1], index >> shift), prmt(table[2], table[3], index >> shift),
                choice >> shift);
  };
  return {look_up(0), look_up(16)};
}

CK_DEVICE Chunk in_lookup_order(const Chunk& bytes) { return bytes; }

}  // namespace torch_ck::gpu
