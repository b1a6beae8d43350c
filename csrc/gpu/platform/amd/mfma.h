// CDNA's 16x16 MFMA instructions, for waves of 64. See atom.h.
#pragma once

#include "gpu/platform/amd/matrix.h"

namespace torch_ck::gpu {

#ifdef __gfx950__
inline constexpr Architecture kArchitecture = Architecture::kGfx950;
#elif defined(__gfx942__)
inline constexpr Architecture kArchitecture = Architecture::kGfx942;
#else
inline constexpr Architecture kArchitecture = Architecture::kGfx90a;
#endif

struct Lanes {
  static constexpr int kTokens = 16;
  static constexpr int kGroups = 4;
  static constexpr int kOperandRows = 1;
  static constexpr int kRun = 4;
  static constexpr int kResultTokens = 1;
  static constexpr int kBankChunks = kArchitecture == Architecture::kGfx950 ? 16 : 8;

  static CK_DEVICE int group() { return lane_id() / 16; }
  static CK_DEVICE int operand_row() { return lane_id() % 16; }
  static CK_DEVICE int operand_token() { return lane_id() % 16; }
  static CK_DEVICE int result_row() { return group() * kRun; }
  static CK_DEVICE int result_token() { return lane_id() % 16; }

  template <int kRowChunks>
  static CK_DEVICE int swizzle(int token, int chunk) {
    return swizzle_by_token<kRowChunks, kBankChunks>(token, chunk);
  }
};

template <Math kMath>
struct Atom {
  using Sum = SumOf<kMath>;
  using Sums = Vector<Sum, 4>;

#ifdef __gfx950__
  static constexpr int kWords = kMath == Math::kFp8 || kMath == Math::kBf8 ? 8 : 4;

  static CK_DEVICE Sums mfma(const Words<kWords>& a, const Words<kWords>& b, Sums c) {
    if constexpr (kMath == Math::kBFloat16) {
      return __builtin_amdgcn_mfma_f32_16x16x32_bf16(as_vector<__bf16>(a), as_vector<__bf16>(b), c,
                                                     0, 0, 0);
    } else if constexpr (kMath == Math::kFloat16) {
      return __builtin_amdgcn_mfma_f32_16x16x32_f16(as_vector<_Float16>(a), as_vector<_Float16>(b),
                                                    c, 0, 0, 0);
    } else if constexpr (kMath == Math::kInt8) {
      return __builtin_amdgcn_mfma_i32_16x16x64_i8(as_vector<int>(a), as_vector<int>(b), c, 0, 0,
                                                   0);
    } else {
      // Scales that are the constant 0 select the instruction without scales.
      return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(as_vector<int>(a), as_vector<int>(b),
                                                              c, kFormatCode<kMath>,
                                                              kFormatCode<kMath>, 0, 0, 0, 0);
    }
  }
#else
  static constexpr int kWords =
      kMath == Math::kInt8 && kArchitecture == Architecture::kGfx90a ? 1 : 2;

  static CK_DEVICE Sums mfma(const Words<kWords>& a, const Words<kWords>& b, Sums c) {
    if constexpr (kMath == Math::kBFloat16) {
      return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(as_vector<int16_t>(a), as_vector<int16_t>(b),
                                                       c, 0, 0, 0);
#ifdef __gfx942__
    } else if constexpr (kMath == Math::kFloat16) {
      return __builtin_amdgcn_mfma_f32_16x16x16f16(as_vector<_Float16>(a), as_vector<_Float16>(b),
                                                   c, 0, 0, 0);
    } else if constexpr (kMath == Math::kFp8) {
      return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(bit_cast<int64_t>(a), bit_cast<int64_t>(b),
                                                        c, 0, 0, 0);
    } else if constexpr (kMath == Math::kBf8) {
      return __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8(bit_cast<int64_t>(a), bit_cast<int64_t>(b),
                                                        c, 0, 0, 0);
    } else {
      return __builtin_amdgcn_mfma_i32_16x16x32_i8(bit_cast<int64_t>(a), bit_cast<int64_t>(b), c, 0,
                                                   0, 0);
#else
    } else {
      return __builtin_amdgcn_mfma_i32_16x16x16i8(bit_cast<int>(a), bit_cast<int>(b), c, 0, 0, 0);
#endif
    }
  }
#endif

  static CK_DEVICE void multiply(const Words<kWords> (&weights)[1], const Words<kWords>& tokens,
                                 Sum (&sums)[4]) {
    Sums result;
    __builtin_memcpy(&result, sums, sizeof(sums));
    result = mfma(weights[0], tokens, result);
    __builtin_memcpy(sums, &result, sizeof(sums));
  }
};

#ifdef __gfx950__
template <Math kMath>
struct MicroscaledAtom {
  using Run = Words<bits_of(kMath)>;

  // Of a row's four scales, each lane group brings one.
  static CK_DEVICE uint32_t read_scales(const uint8_t* four) { return four[Lanes::group()]; }

  static CK_DEVICE void multiply(const Run& weights, uint32_t weight_scales, const Run& tokens,
                                 uint32_t token_scales, float* sums) {
    Vector<float, 4> result;
    __builtin_memcpy(&result, sums, sizeof(result));
    result = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
        as_padded_vector<8>(weights), as_padded_vector<8>(tokens), result, kFormatCode<kMath>,
        kFormatCode<kMath>, 0, weight_scales, 0, token_scales);
    __builtin_memcpy(sums, &result, sizeof(result));
  }
};
#endif

}  // namespace torch_ck::gpu
