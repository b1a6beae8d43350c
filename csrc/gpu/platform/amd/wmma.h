// The 16x16 WMMA instructions of RDNA3, RDNA4 and gfx1250, for waves of 32. See atom.h.
#pragma once

#include "gpu/platform/amd/matrix.h"

namespace torch_ck::gpu {

#ifdef __gfx1250__
inline constexpr Architecture kArchitecture = Architecture::kGfx1250;
#elif defined(__GFX12__)
inline constexpr Architecture kArchitecture = Architecture::kGfx12;
#else
inline constexpr Architecture kArchitecture = Architecture::kGfx11;
#endif

struct Lanes {
  static constexpr int kTokens = 16;
  // On RDNA3 both halves of a wave hold the same operands.
  static constexpr int kGroups = kArchitecture == Architecture::kGfx11 ? 1 : 2;
  static constexpr int kOperandRows = 1;
  static constexpr int kRun = 8;
  static constexpr int kResultTokens = 1;
  static constexpr int kBankChunks = kArchitecture == Architecture::kGfx1250 ? 16 : 8;

  static CK_DEVICE int group() { return lane_id() / 16 % kGroups; }

  // RDNA3 gives even rows to one half of the wave and odd rows to the other. Feeding it the rows
  // interleaved leaves each half with eight consecutive ones.
  static CK_DEVICE int operand_row() {
    const int row = lane_id() % 16;
    return kArchitecture == Architecture::kGfx11 ? row % 2 * kRun + row / 2 : row;
  }

  static CK_DEVICE int operand_token() { return lane_id() % 16; }
  static CK_DEVICE int result_row() { return lane_id() / 16 * kRun; }
  static CK_DEVICE int result_token() { return lane_id() % 16; }

  template <int kRowChunks>
  static CK_DEVICE int swizzle(int token, int chunk) {
    return swizzle_by_token<kRowChunks, kBankChunks>(token, chunk);
  }
};

template <Math kMath>
struct Atom {
  using Sum = SumOf<kMath>;
  using Sums = Vector<Sum, 8>;

#ifdef __gfx1250__
  static constexpr int kWords = kMath == Math::kFp8 || kMath == Math::kBf8 ? 16 : 8;

  static CK_DEVICE Sums wmma(const Words<kWords>& a, const Words<kWords>& b, Sums c) {
    if constexpr (kMath == Math::kBFloat16) {
      return __builtin_amdgcn_wmma_f32_16x16x32_bf16(false, as_vector<__bf16>(a), false,
                                                     as_vector<__bf16>(b), 0, c, false, false);
    } else if constexpr (kMath == Math::kFloat16) {
      return __builtin_amdgcn_wmma_f32_16x16x32_f16(false, as_vector<_Float16>(a), false,
                                                    as_vector<_Float16>(b), 0, c, false, false);
    } else if constexpr (kMath == Math::kFp8) {
      return __builtin_amdgcn_wmma_f32_16x16x128_fp8_fp8(as_vector<int>(a), as_vector<int>(b), 0, c,
                                                         false, false);
    } else if constexpr (kMath == Math::kBf8) {
      return __builtin_amdgcn_wmma_f32_16x16x128_bf8_bf8(as_vector<int>(a), as_vector<int>(b), 0, c,
                                                         false, false);
    } else {
      return __builtin_amdgcn_wmma_i32_16x16x64_iu8(true, as_vector<int>(a), true,
                                                    as_vector<int>(b), c, false, false);
    }
  }
#elif defined(__GFX12__)
  static constexpr int kWords = bits_of(kMath) / 4;

  static CK_DEVICE Sums wmma(const Words<kWords>& a, const Words<kWords>& b, Sums c) {
    if constexpr (kMath == Math::kBFloat16) {
      return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(as_vector<int16_t>(a),
                                                               as_vector<int16_t>(b), c);
    } else if constexpr (kMath == Math::kFloat16) {
      return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as_vector<_Float16>(a),
                                                              as_vector<_Float16>(b), c);
    } else if constexpr (kMath == Math::kFp8) {
      return __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(as_vector<int>(a),
                                                                  as_vector<int>(b), c);
    } else if constexpr (kMath == Math::kBf8) {
      return __builtin_amdgcn_wmma_f32_16x16x16_bf8_bf8_w32_gfx12(as_vector<int>(a),
                                                                  as_vector<int>(b), c);
    } else {
      return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, as_vector<int>(a), true,
                                                              as_vector<int>(b), c, false);
    }
  }
#else
  static constexpr int kWords = bits_of(kMath) / 2;

  static CK_DEVICE Sums wmma(const Words<kWords>& a, const Words<kWords>& b, Sums c) {
    if constexpr (kMath == Math::kBFloat16) {
      return __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(as_vector<int16_t>(a),
                                                         as_vector<int16_t>(b), c);
    } else if constexpr (kMath == Math::kFloat16) {
      return __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_vector<_Float16>(a),
                                                        as_vector<_Float16>(b), c);
    } else {
      return __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, as_vector<int>(a), true,
                                                        as_vector<int>(b), c, false);
    }
  }
#endif

  static CK_DEVICE void multiply(const Words<kWords> (&weights)[1], const Words<kWords>& tokens,
                                 Sum (&sums)[8]) {
    Sums result;
    __builtin_memcpy(&result, sums, sizeof(sums));
    result = wmma(weights[0], tokens, result);
    __builtin_memcpy(sums, &result, sizeof(sums));
  }
};

#ifdef __gfx1250__
template <Math kMath>
struct MicroscaledAtom {
  using Run = Words<2 * bits_of(kMath)>;

  // A lane brings all four scales of its row.
  static CK_DEVICE uint32_t read_scales(const uint8_t* four) {
    uint32_t word = 0;
    __builtin_memcpy(&word, __builtin_assume_aligned(four, 4), sizeof(word));
    return word;
  }

  static CK_DEVICE void multiply(const Run& weights, uint32_t weight_scales, const Run& tokens,
                                 uint32_t token_scales, float* sums) {
    Vector<float, 8> result;
    __builtin_memcpy(&result, sums, sizeof(result));
    result = __builtin_amdgcn_wmma_scale_f32_16x16x128_f8f6f4(
        kFormatCode<kMath>, as_padded_vector<16>(weights), kFormatCode<kMath>,
        as_padded_vector<16>(tokens), 0, result, 0, 0, weight_scales, 0, 0, token_scales, false,
        false);
    __builtin_memcpy(sums, &result, sizeof(result));
  }
};
#endif

}  // namespace torch_ck::gpu
