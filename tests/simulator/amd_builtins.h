// Models of the AMD builtins that the kernels use. To a host compiler these are ordinary names.
#pragma once

#include <cmath>
#include <cstdint>

#include "selftest/numbers.h"
#include "simulator/instructions.h"
#include "simulator/machine.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
// Operands are only bits. On x86, Clang would pass vectors of this type through float and back.
#define __bf16 uint16_t

namespace torch_ck::gpu {
namespace model {

#ifdef __gfx942__
inline constexpr Format kFp8 = Format::kE4M3Fnuz;
inline constexpr Format kBf8 = Format::kE5M2Fnuz;
#else
inline constexpr Format kFp8 = Format::kE4M3;
inline constexpr Format kBf8 = Format::kE5M2;
#endif

inline int pack_pair(Format format, float first, float second, int old, bool high) {
  if (std::fmax(std::fabs(first), std::fabs(second)) > selftest::limit_of(format)) {
    simulator::fail("an FP8 conversion, which does not saturate, got a value out of range");
  }
  const uint32_t pair = selftest::code_of(format, second) << 8 | selftest::code_of(format, first);
  return static_cast<int>(high ? (old & 0xFFFFU) | pair << 16 : (old & 0xFFFF0000U) | pair);
}

template <typename T, int kCount>
using Vector __attribute__((ext_vector_type(kCount))) = T;

// Modifiers would change the instruction, so they must have the values that are modelled.
inline void require(bool modelled) {
  if (!modelled) simulator::fail("a matrix instruction has a modifier that is not modelled");
}

template <simulator::Family kFamily, int kK, Format kFormat, typename Operand, typename Sums>
Sums matrix(const Operand& a, const Operand& b, Sums sums) {
  using simulator::Side;
  require(8 * sizeof(Operand) ==
          static_cast<size_t>(operand_elements(kFamily, Side::kA, kK) * bits_of(kFormat)));
  simulator::multiply_add({kFamily, kK, kFormat, kFormat}, &a, &b, &sums);
  return sums;
}

template <int kK, Format kFormat>
inline constexpr auto kMfma = [](auto a, auto b, auto c, int cbsz, int abid, int blgp) {
  require(cbsz == 0 && abid == 0 && blgp == 0);
  return matrix<simulator::Family::kMfma, kK, kFormat>(a, b, c);
};

template <simulator::Family kFamily, Format kFormat>
inline constexpr auto kWmma =
    [](auto a, auto b, auto c) { return matrix<kFamily, 16, kFormat>(a, b, c); };

template <simulator::Family kFamily, int kK>
inline constexpr auto kWmmaInt8 =
    [](bool a_signed, auto a, bool b_signed, auto b, auto c, auto... flags) {
      require(a_signed && b_signed && !(flags || ...));
      return matrix<kFamily, kK, Format::kInt8>(a, b, c);
    };

template <Format kFormat>
inline constexpr auto kWmmaK32 = [](bool negate_a, auto a, bool negate_b, auto b, int modifier,
                                    auto c, bool /*reuse_a*/, bool /*reuse_b*/) {
  require(!negate_a && !negate_b && modifier == 0);
  return matrix<simulator::Family::kWmmaGfx1250, 32, kFormat>(a, b, c);
};

template <Format kFormat>
inline constexpr auto kWmmaK128 =
    [](auto a, auto b, int modifier, auto c, bool /*reuse_a*/, bool /*reuse_b*/) {
      require(modifier == 0);
      return matrix<simulator::Family::kWmmaGfx1250, 128, kFormat>(a, b, c);
    };

// Widens pair `index` of a word. Scales and results at the edges of the range are not modelled.
template <Format kFrom, Format kTo>
inline constexpr auto kScaledPair = [](uint32_t codes, float scale, int index) {
  constexpr int kBits = bits_of(kFrom);
  const auto widen = [&](int element) {
    const uint32_t code = codes >> kBits * element & ((1U << kBits) - 1);
    const double value = double{simulator::values_of(kFrom)[code]} * scale;
    const int kind = std::fpclassify(static_cast<float>(value));
    if (!std::isnormal(scale) || kind == FP_SUBNORMAL || kind == FP_INFINITE) {
      simulator::fail("a scaled conversion left the normal range");
    }
    return simulator::round_to(kTo, value);
  };
  return widen(2 * index + 1) << 16 | widen(2 * index);
};

inline constexpr auto kWmmaGfx11 = simulator::Family::kWmmaGfx11;
inline constexpr auto kWmmaGfx12 = simulator::Family::kWmmaGfx12;
inline constexpr auto kWmmaGfx1250 = simulator::Family::kWmmaGfx1250;

inline simulator::MatrixInstruction f8f6f4(simulator::Family family, int a_format, int b_format) {
  const auto format = [](int number) {
    require(number == 0 || number == 1 || number == 4);
    return number == 0 ? kFp8 : number == 1 ? kBf8 : Format::kFp4;
  };
  return {family, 128, format(a_format), format(b_format)};
}

}  // namespace model

inline constexpr auto __builtin_amdgcn_mfma_f32_16x16x16bf16_1k =
    model::kMfma<16, Format::kBFloat16>;
inline constexpr auto __builtin_amdgcn_mfma_f32_16x16x16f16 = model::kMfma<16, Format::kFloat16>;
inline constexpr auto __builtin_amdgcn_mfma_i32_16x16x16i8 = model::kMfma<16, Format::kInt8>;
inline constexpr auto __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8 = model::kMfma<32, model::kFp8>;
inline constexpr auto __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8 = model::kMfma<32, model::kBf8>;
inline constexpr auto __builtin_amdgcn_mfma_i32_16x16x32_i8 = model::kMfma<32, Format::kInt8>;
inline constexpr auto __builtin_amdgcn_mfma_f32_16x16x32_bf16 = model::kMfma<32, Format::kBFloat16>;
inline constexpr auto __builtin_amdgcn_mfma_f32_16x16x32_f16 = model::kMfma<32, Format::kFloat16>;
inline constexpr auto __builtin_amdgcn_mfma_i32_16x16x64_i8 = model::kMfma<64, Format::kInt8>;
inline constexpr auto __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 =
    model::kWmma<model::kWmmaGfx11, Format::kBFloat16>;
inline constexpr auto __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 =
    model::kWmma<model::kWmmaGfx11, Format::kFloat16>;
inline constexpr auto __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32 =
    model::kWmmaInt8<model::kWmmaGfx11, 16>;
inline constexpr auto __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 =
    model::kWmma<model::kWmmaGfx12, Format::kBFloat16>;
inline constexpr auto __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 =
    model::kWmma<model::kWmmaGfx12, Format::kFloat16>;
inline constexpr auto __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12 =
    model::kWmmaInt8<model::kWmmaGfx12, 16>;
inline constexpr auto __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12 =
    model::kWmma<model::kWmmaGfx12, model::kFp8>;
inline constexpr auto __builtin_amdgcn_wmma_f32_16x16x16_bf8_bf8_w32_gfx12 =
    model::kWmma<model::kWmmaGfx12, model::kBf8>;
inline constexpr auto __builtin_amdgcn_wmma_f32_16x16x32_bf16 = model::kWmmaK32<Format::kBFloat16>;
inline constexpr auto __builtin_amdgcn_wmma_f32_16x16x32_f16 = model::kWmmaK32<Format::kFloat16>;
inline constexpr auto __builtin_amdgcn_wmma_f32_16x16x128_fp8_fp8 = model::kWmmaK128<model::kFp8>;
inline constexpr auto __builtin_amdgcn_wmma_f32_16x16x128_bf8_bf8 = model::kWmmaK128<model::kBf8>;
inline constexpr auto __builtin_amdgcn_wmma_i32_16x16x64_iu8 =
    model::kWmmaInt8<model::kWmmaGfx1250, 64>;

// Constant zeros for both scales select the instruction without them.
inline model::Vector<float, 4> __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
    model::Vector<int, 8> a, model::Vector<int, 8> b, model::Vector<float, 4> c, int a_format,
    int b_format, int a_byte, uint32_t a_scales, int b_byte, uint32_t b_scales) {
  std::optional<simulator::Scales> scales;
  if ((a_scales | b_scales) != 0) scales = {a_scales >> 8 * a_byte, b_scales >> 8 * b_byte};
  simulator::multiply_add(model::f8f6f4(simulator::Family::kMfma, a_format, b_format), &a, &b, &c,
                          scales);
  return c;
}

inline model::Vector<float, 8> __builtin_amdgcn_wmma_scale_f32_16x16x128_f8f6f4(
    int a_format, const model::Vector<int, 16>& a, int b_format, const model::Vector<int, 16>& b,
    int modifier, model::Vector<float, 8> c, int a_half, int a_scale_format, uint32_t a_scales,
    int b_half, int b_scale_format, uint32_t b_scales, bool /*reuse_a*/, bool /*reuse_b*/) {
  model::require((modifier | a_half | a_scale_format | b_half | b_scale_format) == 0);
  simulator::multiply_add(model::f8f6f4(model::kWmmaGfx1250, a_format, b_format), &a, &b, &c,
                          {{a_scales, b_scales}});
  return c;
}

// Selectors from 8 up give constants, which no kernel uses.
inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selectors) {
  if ((selectors & 0xF8F8F8F8U) != 0) simulator::fail("v_perm_b32 has a selector above 7");
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 32; i += 8) result |= (bytes >> 8 * (selectors >> i & 7) & 0xFF) << i;
  return result;
}

inline model::Vector<float, 2> __builtin_amdgcn_cvt_pk_f32_fp8(int codes, bool high) {
  const float* values = simulator::values_of(model::kFp8);
  const uint32_t pair = static_cast<uint32_t>(codes) >> (high ? 16 : 0);
  return {values[pair & 0xFF], values[pair >> 8 & 0xFF]};
}

inline constexpr auto __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4 =
    model::kScaledPair<Format::kFp4, Format::kBFloat16>;
inline constexpr auto __builtin_amdgcn_cvt_scalef32_pk_f16_fp4 =
    model::kScaledPair<Format::kFp4, Format::kFloat16>;
inline constexpr auto __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8 =
    model::kScaledPair<model::kFp8, Format::kBFloat16>;
inline constexpr auto __builtin_amdgcn_cvt_scalef32_pk_f16_fp8 =
    model::kScaledPair<model::kFp8, Format::kFloat16>;

inline constexpr auto __builtin_amdgcn_ballot_w64 = simulator::ballot;

inline void __builtin_amdgcn_sched_barrier(int /*mask*/) {}

// Rounds toward zero.
inline model::Vector<uint16_t, 2> __builtin_amdgcn_cvt_pkrtz(float first, float second) {
  const auto truncate = [](float value) {
    const uint32_t code = simulator::round_to(Format::kFloat16, value);
    const bool grew = std::fabs(simulator::values_of(Format::kFloat16)[code]) > std::fabs(value);
    return static_cast<uint16_t>(grew ? code - 1 : code);
  };
  return {truncate(first), truncate(second)};
}

inline float __builtin_amdgcn_fmed3f(float x, float y, float z) {
  return std::fmax(std::fmin(x, y), std::fmin(std::fmax(x, y), z));
}

inline int __builtin_amdgcn_cvt_pk_fp8_f32(float first, float second, int old, bool high) {
  return model::pack_pair(model::kFp8, first, second, old, high);
}

inline int __builtin_amdgcn_cvt_pk_bf8_f32(float first, float second, int old, bool high) {
  return model::pack_pair(model::kBf8, first, second, old, high);
}

}  // namespace torch_ck::gpu
// NOLINTEND(bugprone-reserved-identifier)
