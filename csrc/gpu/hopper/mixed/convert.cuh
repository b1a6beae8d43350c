// From B's codes to the 16-bit fragments that wgmma takes. Every conversion is exact.
//
// A lies in its natural order, so of every eight weights along K a lane needs the pair `lane % 4`.
// The four lanes of a row read the same 16 bytes, and a permute picks each one's share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "gpu/hopper/mixed/folding.h"
#include "gpu/hopper/wgmma.cuh"

namespace torch_ck::gpu::hopper::mixed {

inline constexpr uint32_t kBothHalves = 0x00010001;

template <Format kMath>
using Pair = std::conditional_t<kMath == Format::kBFloat16, __nv_bfloat162, __half2>;

CK_HOST_DEVICE constexpr uint32_t power_bits(Format math, int exponent) {
  return static_cast<uint32_t>(exponent + exponent_bias(math)) << mantissa_bits(math);
}

// The value in the low or the high half of a word, twice. This costs no instruction.
template <Format kMath>
__device__ Pair<kMath> both(uint32_t word, int half) {
  const auto pair = bit_cast<Pair<kMath>>(word);
  return half == 0 ? Pair<kMath>(pair.x, pair.x) : Pair<kMath>(pair.y, pair.y);
}

template <Format kMath>
__device__ uint32_t multiply_pair(uint32_t pair, const Pair<kMath>& factor) {
  return bit_cast<uint32_t>(__hmul2(bit_cast<Pair<kMath>>(pair), factor));
}

template <Format kMath>
__device__ uint32_t multiply_add(uint32_t pair, const Pair<kMath>& factor,
                                 const Pair<kMath>& term) {
  return bit_cast<uint32_t>(__hfma2(bit_cast<Pair<kMath>>(pair), factor, term));
}

// Minus the zero point in each half, times 2^-shrinkage.
template <Format kMath>
__device__ uint32_t offsets_for(uint32_t zero_points) {
  constexpr uint32_t kFactor = power_bits(kMath, exponent_bias(kMath)) | 0x8000;
  return multiply_pair<kMath>(zero_points, both<kMath>(kFactor, 0));
}

template <Format kMath>
inline constexpr uint32_t kDefaultOffset =
    power_bits(kMath, 3 - shrinkage(kMath, Format::kInt4)) | 0x8000;  // for the zero point 8

// The two e4m3 codes in the low half of `codes`.
template <Format kMath>
__device__ uint32_t convert_e4m3(uint32_t codes) {
  const __half2 halves =
      __nv_cvt_fp8x2_to_halfraw2(static_cast<__nv_fp8x2_storage_t>(codes), __NV_E4M3);
  if constexpr (kMath == Format::kFloat16) return bit_cast<uint32_t>(halves);
  const float2 floats = __half22float2(halves);
  return prmt(__float_as_uint(floats.x), __float_as_uint(floats.y), 0x7632);
}

// Any FP8 format to bfloat16. A code's bits move to their places, which is right for subnormals
// too. Codes that are not finite become numbers on the way, so each row of B keeps watch for them:
// OCP's are the largest in size, and FNUZ's is a negative zero, the least as an integer.
struct Fp8Decoder {
  static Fp8Decoder of(Format format) {
    const int shift = format == Format::kE4M3 || format == Format::kE4M3Fnuz ? 4 : 5;
    return {.raise = 1U << shift,
            .mask = (0x8000U | 0x7FU << shift) * kBothHalves,
            .least_special = format == Format::kE4M3   ? 0x7FU << shift
                             : format == Format::kE5M2 ? 0x7CU << shift
                                                       : 0x8000};
  }

  template <Format kB>
  __device__ static void watch(uint32_t& extremes, uint32_t pair) {
    if constexpr (kB == Format::kE4M3Fnuz) {
      extremes = __vmins2(extremes, pair);
    } else {
      extremes = max_abs_bf16x2(extremes, pair);
    }
  }

  [[nodiscard]] __device__ bool saw_special(uint32_t extremes) const {
    const auto is_special = [&](uint32_t half) {
      return least_special == 0x8000 ? half == 0x8000 : (half & 0x7FFF) >= least_special;
    };
    return is_special(extremes & 0xFFFF) || is_special(extremes >> 16);
  }

  uint32_t raise;
  uint32_t mask;
  uint32_t least_special;
};

// What convert_pair() gives the permute.
template <Format kB, Format kMath = Format::kBFloat16>
__device__ uint32_t lane_selector() {
  const uint32_t pair = lane_index() % 4;
  switch (kB) {
    case Format::kInt4: return pair * 0x1111;
    case Format::kFp4: return pair * 0x1111 + 0xC480;
    case Format::kInt8: return pair * 0x2222 + 0x0100;
    default: return pair * 0x2222 + (kMath == Format::kFloat16 ? 0x0010 : 0x9180);
  }
}

// The lane's pair among eight INT4 codes. The second nibble stays four bits up, and so takes a
// sixteenth of the first one's factor.
__device__ inline uint32_t bare_nibbles(uint32_t codes, uint32_t selector) {
  return prmt(codes, 0, selector) & 0x00F0000F;
}

// The lane's pair among eight codes, times 2^-shrinkage. 4-bit codes are all in `first`.
//
// An integer in the low bits of a 16-bit float stands for that many least subnormals. One
// multiply-add turns it into a normal number, and takes its zero point off.
template <Format kMath, Format kB>
__device__ uint32_t convert_pair(uint32_t first, uint32_t second, uint32_t selector,
                                 const Pair<kMath>& offset, const Fp8Decoder& decoder) {
  const auto as_pair = [](uint32_t bits) { return bit_cast<Pair<kMath>>(bits); };
  constexpr uint32_t kLargest = power_bits(kMath, exponent_bias(kMath));
  if constexpr (kB == Format::kInt4) {
    constexpr uint32_t kFactors = power_bits(kMath, exponent_bias(kMath) - 4) << 16 | kLargest;
    return multiply_add<kMath>(bare_nibbles(first, selector), as_pair(kFactors), offset);
  } else if constexpr (kB == Format::kInt8) {
    constexpr uint32_t kMinus128 = power_bits(kMath, 7 - shrinkage(kMath, kB)) | 0x8000;
    const uint32_t bytes = lop3_and_xor(prmt(first, second, selector), 0x00FF00FF, 0x00800080);
    return multiply_add<kMath>(bytes, both<kMath>(kLargest, 0), both<kMath>(kMinus128, 0));
  } else if constexpr (kB == Format::kFp4) {
    // Each nibble goes to the top of a byte, under a byte of its sign. Its other three bits then
    // move across the boundary of exponent and mantissa, which is right for the subnormal 0.5 too.
    constexpr int kPlace = mantissa_bits(kMath) - 1;
    return prmt(first << 4, first, selector) << (kPlace - 4) &
           (0x8000U | 7U << kPlace) * kBothHalves;
  } else if constexpr (kMath == Format::kFloat16) {
    return convert_e4m3<kMath>(prmt(first, second, selector));
  } else {
    return prmt(first, second, selector) * decoder.raise & decoder.mask;
  }
}

// 32 codes along K in each of a thread's two rows of B, which make two fragments.
template <int kBits>
struct Codes {
  static constexpr int kChunks = kBits / 4;
  uint4 rows[2][kChunks];

  [[nodiscard]] __device__ uint32_t word(int row, int i) const {
    const uint4& chunk = rows[row][i / 4];
    return i % 4 == 0 ? chunk.x : i % 4 == 1 ? chunk.y : i % 4 == 2 ? chunk.z : chunk.w;
  }
};

// Converts one row of the first or the second fragment.
template <Format kMath, Format kB, int kBits>
__device__ void convert_row(Fragment& fragment, const Codes<kBits>& codes, int which, int row,
                            uint32_t selector, const Pair<kMath>& offset,
                            const Fp8Decoder& decoder) {
  constexpr int kWords = kBits / 4;  // to eight codes
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first = (2 * which + half) * kWords;
    fragment.words[2 * half + row] = convert_pair<kMath, kB>(
        codes.word(row, first), codes.word(row, first + kWords - 1), selector, offset, decoder);
  }
}

template <Format kMath>
__device__ void multiply_row(Fragment& fragment, int row, const Pair<kMath>& factor) {
  fragment.words[row] = multiply_pair<kMath>(fragment.words[row], factor);
  fragment.words[2 + row] = multiply_pair<kMath>(fragment.words[2 + row], factor);
}

}  // namespace torch_ck::gpu::hopper::mixed
