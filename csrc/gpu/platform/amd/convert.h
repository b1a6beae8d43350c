// AMD's conversions. It has no packed bfloat16 arithmetic, but converts bytes to fp32 at full rate.
// See convert.h.
#pragma once

#include "gpu/platform/amd/memory.h"
#include "gpu/platform/atom.h"

namespace torch_ck::gpu {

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

template <Math kMath>
inline constexpr float kNibbleDivisor = 1;

// The order of gfx950's own conversion. Its float16 keeps the other, which is quicker for INT4.
template <Math kMath>
inline constexpr bool kNibblesComeInOrder =
    kArchitecture == Architecture::kGfx950 && kMath == Math::kBFloat16;

// Nibble `index` less `zero`, in fp32. Nibbles drop into the mantissa of a float16 2048, in steps
// of 2 or 32. v_fma_mix_f32 reads either half of a word, and can run beside an MFMA.
CK_DEVICE uint32_t int4_value(uint32_t codes, int index, uint32_t zero) {
  // Clang would apply a known mask to each half apart.
  const uint32_t mask = in_scalar_register(index % 2 == 0 ? 0x000F000FU : 0x00F000F0U);
  const float step = index % 2 == 0 ? 2 : 32;
  const uint32_t anchored = (codes >> index / 2 % 2 * 8 & mask) | in_vector_register(0x68006800U);
  const float value = bit_cast<Vector<_Float16, 2>>(anchored)[index / 4];
  return bit_cast<uint32_t>(
      __builtin_fmaf(value, 1 / step, -(static_cast<float>(zero) + 2048 / step)));
}

// Pair `index` of widen_int4() in two halves of work, which the interleaved loop sets apart.
template <Math kMath>
CK_DEVICE Words<2> begin_int4_pair(uint32_t codes, int index, uint32_t zero) {
  if constexpr (kMath == Math::kFloat16) {
    // Nibbles drop into the mantissa of 1024. A byte's upper one stays put, and counts 16-fold.
    using Pair = Vector<_Float16, 2>;
    constexpr uint32_t kAnchor = 0x64006400U;
    const uint32_t mask = index % 2 == 0 ? 0x000F000FU : 0x00F000F0U;
    const auto nibbles =
        bit_cast<Pair>((codes >> index / 2 * 8 & mask) | in_vector_register(kAnchor));
    const auto offset = bit_cast<Pair>(zero << 16 | zero | kAnchor);
    return {bit_cast<uint32_t>(
        index % 2 == 0 ? nibbles - offset : nibbles * _Float16{0.0625} + (_Float16{960} - offset))};
  } else if constexpr (kNibblesComeInOrder<kMath>) {
    return {int4_value(codes, 2 * index, zero), int4_value(codes, 2 * index + 1, zero)};
  } else {
    return {int4_value(codes, index, zero), int4_value(codes, index + 4, zero)};
  }
}

template <Math kMath>
CK_DEVICE uint32_t finish_int4_pair(const Words<2>& begun) {
  return kMath == Math::kFloat16 ? begun[0] : pick_bytes<0x7632>(begun[0], begun[1]);
}

template <Math kMath>
CK_DEVICE Words<4> widen_int4(uint32_t codes, uint32_t zero) {
  Words<4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = finish_int4_pair<kMath>(begin_int4_pair<kMath>(codes, i, zero));
  }
  return pairs;
}

// The byte permute looks the eight magnitudes up: their low bytes, and then their high ones.
CK_DEVICE Words<4> look_up_fp4(uint32_t codes, const Chunk& table) {
  Words<4> pairs;
#pragma unroll
  for (int odd = 0; odd < 2; ++odd) {
    const uint32_t magnitudes = codes >> 4 * odd & 0x07070707U;
    const uint32_t signs = codes << (4 - 4 * odd) & 0x80808080U;
    const uint32_t low = __builtin_amdgcn_perm(table[1], table[0], magnitudes);
    const uint32_t high = __builtin_amdgcn_perm(table[3], table[2], magnitudes) ^ signs;
    pairs[odd] = pick_bytes<0x6240>(low, high);
    pairs[odd + 2] = pick_bytes<0x7351>(low, high);
  }
  return pairs;
}

// NVIDIA's alone.
template <Math kMath>
extern const float kOrderedNibbleDivisor;
template <Math kMath>
uint32_t int4_addend(uint32_t zero);
template <Math kMath>
Words<4> widen_int4_in_order(uint32_t codes, uint32_t addend);

#ifdef __gfx950__

// The values times 2^(exponent - 127).
template <Math kMath>
CK_DEVICE Words<4> scaled_fp4(uint32_t codes, uint32_t exponent) {
  const auto scale = bit_cast<float>(exponent << 23);
  if constexpr (kMath == Math::kBFloat16) {
    return {bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, scale, 0)),
            bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, scale, 1)),
            bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, scale, 2)),
            bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, scale, 3))};
  } else {
    // Nibbles 1 and 3 change places with 4 and 6.
    const uint32_t differing = (codes ^ codes >> 12) & 0x0000F0F0U;
    codes ^= differing | differing << 12;
    return {bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp4(codes, scale, 0)),
            bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp4(codes, scale, 2)),
            bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp4(codes, scale, 1)),
            bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp4(codes, scale, 3))};
  }
}

#else

// The same by a table. Only bfloat16 takes an exponent other than 127.
template <Math kMath>
CK_DEVICE Words<4> scaled_fp4(uint32_t codes, uint32_t exponent) {
  constexpr bool kBFloat16 = kMath == Math::kBFloat16;
  constexpr uint32_t kDouble = 0x00800080U;
  const uint32_t zero_and_half = kBFloat16 ? (exponent - 1) << 23 : 0x38000000U;
  const uint32_t from_one = kBFloat16 ? exponent * kDouble + 0x00400000U : 0x3E003C00U;
  const uint32_t from_two = kBFloat16 ? from_one + kDouble : 0x42004000U;
  const uint32_t from_four = kBFloat16 ? from_two + kDouble : 0x46004400U;
  return look_up_fp4(
      codes,
      {pick_bytes<0x6420>(zero_and_half, from_one), pick_bytes<0x6420>(from_two, from_four),
       pick_bytes<0x7531>(zero_and_half, from_one), pick_bytes<0x7531>(from_two, from_four)});
}

#endif

template <Math kMath>
CK_DEVICE Words<4> widen_fp4(uint32_t codes) {
  return scaled_fp4<kMath>(codes, 127);
}

CK_DEVICE uint32_t pick_e8m0(uint32_t codes, uint32_t index) { return codes >> 8 * index & 0xFFU; }

// Scales from 2^-63 to 2^64 keep clear of subnormals and NaN.
CK_DEVICE uint32_t unusual_e8m0(uint32_t scales) { return ~(scales ^ scales << 1) & 0x80808080U; }

template <bool kUsual>
CK_DEVICE Words<4> widen_mxfp4(uint32_t codes, uint32_t scale, int /*half*/) {
  constexpr Math kMath = Math::kBFloat16;
  Words<4> pairs = scaled_fp4<kMath>(codes, (kUsual ? scale : 127) - 2);
  if constexpr (!kUsual) {
    const float factor = decode(Format::kE8M0, scale);
#pragma unroll
    for (uint32_t& pair : pairs.word) {
      pair = exact_pair<kMath>(bit_cast<float>(pair << 16) * factor,
                               bit_cast<float>(pair & 0xFFFF0000U) * factor);
    }
  }
  return pairs;
}

// The scale's products with FP4's eight magnitudes: their low bytes, and then their high ones.
using Nvfp4Factor = Chunk;
inline constexpr float kNvfp4Divisor = 1;

template <Math kMath>
CK_DEVICE Nvfp4Factor nvfp4_factor(float scale) {
  const auto pair = [scale](float low, float high) {
    return exact_pair<kMath>(low * scale, high * scale);
  };
  const Chunk pairs = {pair(0, 0.5F), pair(1, 1.5F), pair(2, 3), pair(4, 6)};
  return {pick_bytes<0x6420>(pairs[0], pairs[1]), pick_bytes<0x6420>(pairs[2], pairs[3]),
          pick_bytes<0x7531>(pairs[0], pairs[1]), pick_bytes<0x7531>(pairs[2], pairs[3])};
}

template <Math kMath>
CK_DEVICE Words<4> widen_nvfp4(uint32_t codes, const Nvfp4Factor& factor) {
  return look_up_fp4(codes, read_chunk(factor));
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
#ifdef __gfx950__
  if constexpr (kMath == Math::kBFloat16) {
    return {bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes, 1.0F, false)),
            bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(codes, 1.0F, true))};
  } else {
    return {bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(codes, 1.0F, false)),
            bit_cast<uint32_t>(__builtin_amdgcn_cvt_scalef32_pk_f16_fp8(codes, 1.0F, true))};
  }
#else
  const auto low = __builtin_amdgcn_cvt_pk_f32_fp8(static_cast<int>(codes), false);
  const auto high = __builtin_amdgcn_cvt_pk_f32_fp8(static_cast<int>(codes), true);
  return {exact_pair<kMath>(low[0], low[1]), exact_pair<kMath>(high[0], high[1])};
#endif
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

}  // namespace torch_ck::gpu
