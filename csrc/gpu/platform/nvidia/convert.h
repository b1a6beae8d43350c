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

// From float16, for values that bfloat16 holds exactly.
template <Math kMath>
CK_DEVICE uint32_t from_float16(uint32_t pair) {
  if constexpr (kMath == Math::kFloat16) return pair;
  return pick_bytes<0x7632>(bit_cast<uint32_t>(float16_value(pair)),
                            bit_cast<uint32_t>(float16_value(pair >> 16)));
}

template <Math kMath>
CK_DEVICE Words<2> widen_fp8(uint32_t codes) {
  return {from_float16<kMath>(cvt_f16x2_e4m3x2(codes, 0)),
          from_float16<kMath>(cvt_f16x2_e4m3x2(codes, 1))};
}

// The same as float16, each byte being an upper half.
CK_DEVICE Words<2> as_upper_bytes(uint32_t bytes) {
  return {pick_bytes<0x1404>(bytes, 0), pick_bytes<0x3424>(bytes, 0)};
}

// A zero, or NaN if one of the four codes is. `pairs` has their bits, moved to the wider format.
template <Math kMath, Format kFormat>
CK_DEVICE uint32_t zero_or_nan(uint32_t codes, const Words<2>& pairs) {
  if constexpr (kArchitecture == Architecture::kSm90 && kFormat != Format::kE4M3) {
    // FNUZ's NaN is now a negative zero, the least integer. One less is NaN, but only for that.
    const uint32_t least = min3_s16x2(pairs[0], pairs[1], kFloat16Ones | kSignBits);
    return fma_pairs<kMath>(least - kBothHalves, 0, kSignBits);
  }
  const uint32_t magnitudes = codes & 0x7F7F7F7FU;
  const uint32_t nans =
      kFormat == Format::kE4M3 ? magnitudes + 0x01010101U : codes & ~(magnitudes + 0x7F7F7F7FU);
  return (nans & 0x80808080U) == 0 ? 0 : 0x7FFFU;
}

// For FNUZ, and for e4m3 where no instruction converts it. A NaN spoils another of the four, which
// goes into the same sums.
template <Math kMath, Format kFormat>
CK_DEVICE Words<2> widen_by_shifting(uint32_t codes) {
  constexpr bool kIsHalf = kMath == Math::kFloat16;
  Words<2> pairs;
  Words<2> factors;
  if constexpr (kIsHalf && kFormat == Format::kE5M2Fnuz) {
    // Half of e5m2, whose last exponent is not finite. So large codes lose one of theirs instead.
    const uint32_t ones = codes >> 4 & 0x04040404U;
    pairs = as_upper_bytes(codes - ones);
    factors = as_upper_bytes(ones | 0x38383838U);
  } else {
    // At the bottom of the wider exponent, a code is its value over a power of two.
    constexpr int kShift = (kIsHalf ? 10 : 7) - (kFormat == Format::kE5M2Fnuz ? 2 : 3);
    constexpr int kBias = kFormat == Format::kE4M3 ? 7 : kFormat == Format::kE4M3Fnuz ? 8 : 16;
    constexpr uint32_t kKept = (0x8000U | 0x7FU << kShift) * kBothHalves;
    constexpr uint32_t kFactors =
        kIsHalf ? (30 - kBias) * (0x400U * kBothHalves) : bfloat16_powers(127 - kBias);
    pairs = {prmt_or_sign(codes, 0, 0x9180U) << kShift & kKept,
             prmt_or_sign(codes, 0, 0xB3A2U) << kShift & kKept};
    factors = {kFactors, kFactors};
  }
  return {fma_pairs<kMath>(pairs[0], factors[0], zero_or_nan<kMath, kFormat>(codes, pairs)),
          fma_pairs<kMath>(pairs[1], factors[1], kSignBits)};
}

// As with_byte_widener(), but with no table, whose bank conflicts would hold decode up.
template <Math kMath, typename Use>
CK_DEVICE void with_computing_widener(Format format, Use use) {
  if (format == Format::kE4M3) {
    use([](uint32_t codes) {
      if constexpr (has_fp8(kArchitecture))
        return widen_fp8<kMath>(codes);
      else
        return widen_by_shifting<kMath, Format::kE4M3>(codes);
    });
  } else if (format == Format::kInt8) {
    use([](uint32_t codes) { return widen_int8<kMath>(codes); });
  } else if (format == Format::kE5M2) {
    use([](uint32_t codes) {
      const Words<2> pairs = as_upper_bytes(codes);
      return Words<2>{from_float16<kMath>(pairs[0]), from_float16<kMath>(pairs[1])};
    });
  } else if (format == Format::kE4M3Fnuz) {
    use([](uint32_t codes) { return widen_by_shifting<kMath, Format::kE4M3Fnuz>(codes); });
  } else {
    use([](uint32_t codes) { return widen_by_shifting<kMath, Format::kE5M2Fnuz>(codes); });
  }
}

// For scale groups of 16. Four lanes have eight codes each of 32 in a row. Each is left with four
// of the first 16, and then four of the second; ActivationBuffer::write() says which.
template <int kWords>
CK_DEVICE Words<kWords> part_groups(const Words<kWords>& codes) {
  const bool has_second = Lanes::group() >= 2;
  if constexpr (kWords == 1) {
    return {prmt(codes[0], shuffle_xor(codes[0], 2), has_second ? 0x3715U : 0x6240U)};
  } else {
    const uint32_t other = shuffle_xor(has_second ? codes[0] : codes[1], 2);
    return {has_second ? other : codes[0], has_second ? codes[1] : other};
  }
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
