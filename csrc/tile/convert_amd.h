// AMD's conversions. It has no packed bfloat16 arithmetic, but converts bytes to fp32 at full rate.
// See convert.h.
#pragma once

#include "tile/atoms/atom.h"

namespace torch_ck::tile {

template <uint32_t kSelector>
CK_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high) {
  constexpr uint32_t kByteSelector = (kSelector & 0xFU) | (kSelector & 0xF0U) << 4 |
                                     (kSelector & 0xF00U) << 8 | (kSelector & 0xF000U) << 12;
  return __builtin_amdgcn_perm(high, low, kByteSelector);
}

template <Math kMath>
CK_DEVICE uint32_t round_pair(float low, float high) {
  if constexpr (kMath == Math::kBFloat16) {
    return encode_bfloat16(low) | encode_bfloat16(high) << 16;
  } else {
    return bit_cast<uint32_t>(
        Vector<_Float16, 2>{static_cast<_Float16>(low), static_cast<_Float16>(high)});
  }
}

CK_DEVICE float float16_value(uint32_t code) {
  return static_cast<float>(bit_cast<_Float16>(static_cast<uint16_t>(code)));
}

// For values that the format holds exactly, truncation is one instruction.
template <Math kMath>
CK_DEVICE uint32_t exact_pair(float low, float high) {
  if constexpr (kMath == Math::kBFloat16) {
    return pick_bytes<0x7632>(bit_cast<uint32_t>(low), bit_cast<uint32_t>(high));
  } else {
    return bit_cast<uint32_t>(__builtin_amdgcn_cvt_pkrtz(low, high));
  }
}

template <Math kMath, bool /*kAnyZero*/>
CK_DEVICE Words<4> widen_int4(uint32_t codes, uint32_t zero) {
  Words<4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kMath == Math::kFloat16) {
      // A small integer dropped into the mantissa of 1024 is added to it.
      using Pair = Vector<_Float16, 2>;
      constexpr uint32_t kAnchor = 0x64006400U;
      pairs[i] = bit_cast<uint32_t>(bit_cast<Pair>((codes >> 4 * i & 0x000F000FU) | kAnchor) -
                                    bit_cast<Pair>(zero << 16 | zero | kAnchor));
    } else {
      // The same in fp32, whose anchor is 2^23.
      constexpr uint32_t kAnchor = 0x4B000000U;
      const uint32_t bytes = codes >> 4 * (i % 2) & 0x0F0F0F0FU;
      const Vector<float, 2> anchored = {
          bit_cast<float>(i < 2 ? pick_bytes<0x7650>(bytes, kAnchor)
                                : pick_bytes<0x7651>(bytes, kAnchor)),
          bit_cast<float>(i < 2 ? pick_bytes<0x7652>(bytes, kAnchor)
                                : pick_bytes<0x7653>(bytes, kAnchor))};
      const Vector<float, 2> values = anchored - bit_cast<float>(zero | kAnchor);
      pairs[i] = exact_pair<kMath>(values[0], values[1]);
    }
  }
  return pairs;
}

// The byte permute looks the eight magnitudes up, high and low bytes apart.
template <Math kMath>
CK_DEVICE Words<4> widen_fp4(uint32_t codes) {
  constexpr bool kBFloat16 = kMath == Math::kBFloat16;
  Words<4> pairs;
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const uint32_t magnitudes = codes >> 4 * odd & 0x07070707U;
    const uint32_t signs = codes << (4 - 4 * odd) & 0x80808080U;
    const uint32_t high =
        signs | (kBFloat16 ? __builtin_amdgcn_perm(0x40404040U, 0x3F3F3F00U, magnitudes)
                           : __builtin_amdgcn_perm(0x46444240U, 0x3E3C3800U, magnitudes));
    const uint32_t low =
        kBFloat16 ? __builtin_amdgcn_perm(0xC0804000U, 0xC0800000U, magnitudes) : 0;
    pairs[odd] = pick_bytes<0x6240>(low, high);
    pairs[odd + 2] = pick_bytes<0x7351>(low, high);
  }
  return pairs;
}

template <Math kMath>
CK_DEVICE Words<2> widen_int8(uint32_t codes) {
  const auto value = [codes](int byte) {
    return static_cast<float>(static_cast<int8_t>(codes >> 8 * byte));
  };
  return {exact_pair<kMath>(value(0), value(1)), exact_pair<kMath>(value(2), value(3))};
}

template <Math kMath>
CK_DEVICE Words<2> widen_fp8(uint32_t codes) {
  const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(static_cast<int>(codes), false);
  const auto high = __builtin_amdgcn_cvt_pk_f32_fp8(static_cast<int>(codes), true);
  return {exact_pair<kMath>(low[0], low[1]), exact_pair<kMath>(high[0], high[1])};
}

// A permute picks among eight bytes, so the code's top bit chooses between two of them.
CK_DEVICE Words<2> look_up_nibbles(uint32_t codes, const Words<4>& table) {
  const auto look_up = [&table](uint32_t nibbles) {
    const uint32_t index = nibbles & 0x07070707U;
    return __builtin_amdgcn_perm(__builtin_amdgcn_perm(table[3], table[2], index),
                                 __builtin_amdgcn_perm(table[1], table[0], index),
                                 (nibbles >> 1 & 0x04040404U) | 0x03020100U);
  };
  return {look_up(codes), look_up(codes >> 4)};
}

// Of every eight elements, the even ones come first.
CK_DEVICE Chunk in_lookup_order(const Chunk& bytes) {
  return {pick_bytes<0x6420>(bytes[0], bytes[1]), pick_bytes<0x7531>(bytes[0], bytes[1]),
          pick_bytes<0x6420>(bytes[2], bytes[3]), pick_bytes<0x7531>(bytes[2], bytes[3])};
}

}  // namespace torch_ck::tile
