// NVIDIA's conversions, which lean on its packed 16-bit arithmetic. See convert.h.
#pragma once

#include "tile/atoms/atom.h"
#include "tile/cuda/cvt.h"
#include "tile/cuda/packed.h"

namespace torch_ck::tile {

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

template <Math kMath, bool kAnyZero>
CK_DEVICE Words<4> widen_int4(uint32_t codes, uint32_t zero) {
  constexpr uint32_t kNibbles = 0xFU * kBothHalves;
  Words<4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kMath == Math::kFloat16) {
      const uint32_t offset = zero * kBothHalves + (kFloat16Anchor | kSignBits);
      const uint32_t anchored = lop3_and_or(codes >> 4 * i, kNibbles, kFloat16Anchor);
      pairs[i] = fma_f16x2(anchored, kFloat16Ones, offset);
    } else {
      // 128 + zero may need nine bits, so the zero point's top bit is subtracted apart.
      const uint32_t offset = (zero & 0x7FU) * kBothHalves + (kBFloat16Anchor | kSignBits);
      [[maybe_unused]] const uint32_t top = (zero >> 7) * (kBFloat16Anchor | kSignBits);
      const uint32_t anchored = lop3_and_or(codes >> 4 * i, kNibbles, kBFloat16Anchor);
      pairs[i] = fma_bf16x2(anchored, kBFloat16Ones, offset);
      if constexpr (kAnyZero) pairs[i] = fma_bf16x2(pairs[i], kBFloat16Ones, top);
    }
  }
  return pairs;
}

// A code's three low bits, set across the boundary of exponent and mantissa, are its magnitude
// times a power of two. That holds for the subnormal 0.5 too.
template <Math kMath>
CK_DEVICE Words<4> widen_fp4(uint32_t codes) {
  constexpr int kPlace = kMath == Math::kFloat16 ? 9 : 6;
  Words<4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t placed = 4 * i < kPlace ? codes << (kPlace - 4 * i) : codes >> (4 * i - kPlace);
    const uint32_t tiny =
        lop3_and_or(placed, (7U << kPlace) * kBothHalves, codes << (12 - 4 * i) & kSignBits);
    pairs[i] = kMath == Math::kFloat16 ? fma_f16x2(tiny, 0x7400U * kBothHalves, kSignBits)
                                       : fma_bf16x2(tiny, 0x7E80U * kBothHalves, kSignBits);
  }
  return pairs;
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

}  // namespace torch_ck::tile
