// From quantized codes to the 16-bit pairs that wgmma takes.
//
// Tokens lie in their natural order, so of every eight weights along K a lane needs the pair
// `lane % 4`. The four lanes of a row read the same 16 bytes, and a permute picks each one's share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "core/format.h"
#include "gpu/hopper/mixed/folding.h"
#include "gpu/hopper/mixed/instructions.cuh"

namespace torch_ck::gpu::hopper::mixed {

inline constexpr uint32_t kBothHalves = 0x00010001;

template <Format kMath>
using Pair = std::conditional_t<kMath == Format::kBFloat16, __nv_bfloat162, __half2>;

CK_HOST_DEVICE constexpr uint32_t power_bits(Format math, int exponent) {
  return static_cast<uint32_t>(exponent + exponent_bias(math)) << mantissa_bits(math);
}

// How a group's scale reaches its weights.
enum class Folding : uint8_t {
  kNone,
  kWhole,  // it is exact in the 16-bit format
  kSplit,  // as a high and a low part, so that only the product is rounded
};

// The value in the low or the high half of a word, twice. This costs no instruction.
template <Format kMath>
__device__ Pair<kMath> both(uint32_t word, int half) {
  const auto pair = bit_cast<Pair<kMath>>(word);
  return half == 0 ? Pair<kMath>(pair.x, pair.x) : Pair<kMath>(pair.y, pair.y);
}

// Minus a zero point, in the scale of widen()'s results.
template <Format kMath>
__device__ uint32_t offset_for(uint32_t zero_point) {
  constexpr uint32_t kFactor = (power_bits(kMath, exponent_bias(kMath)) | 0x8000) * kBothHalves;
  return bit_cast<uint32_t>(
      __hmul2(bit_cast<Pair<kMath>>(zero_point * kBothHalves), bit_cast<Pair<kMath>>(kFactor)));
}

template <Format kWeights>
__device__ uint32_t lane_selector() {
  const uint32_t quarter = lane_index() % 4;
  if constexpr (kWeights == Format::kInt4) return quarter * 0x1111;
  if constexpr (kWeights == Format::kFp4) return quarter * 0x1111 + 0xC480;
  return quarter * 0x2222 + (kWeights == Format::kInt8 ? 0x0100 : 0x0010);
}

// The lane's pair among eight codes, exactly. 4-bit codes are all in `first`. A byte in the low
// bits of a 16-bit float is that integer times the least subnormal, which one multiply-add turns
// into a normal number less its zero point.
template <Format kMath, Format kWeights>
__device__ Pair<kMath> widen(uint32_t first, uint32_t second, uint32_t selector,
                             const Pair<kMath>& offset) {
  const auto as_pair = [](uint32_t bits) { return bit_cast<Pair<kMath>>(bits); };
  constexpr uint32_t kLargest = power_bits(kMath, exponent_bias(kMath));
  if constexpr (kWeights == Format::kInt4) {
    // The high nibble stays four bits up, and takes a smaller factor.
    constexpr uint32_t kFactors = power_bits(kMath, exponent_bias(kMath) - 4) << 16 | kLargest;
    return __hfma2(as_pair(prmt(first, 0, selector) & 0x00F0000F), as_pair(kFactors), offset);
  } else if constexpr (kWeights == Format::kInt8) {
    constexpr uint32_t kMinus128 = power_bits(kMath, 7 - shrinkage(kMath, kWeights)) | 0x8000;
    return __hfma2(as_pair(lop3_and_xor(prmt(first, second, selector), 0x00FF00FF, 0x00800080)),
                   as_pair(kLargest * kBothHalves), as_pair(kMinus128 * kBothHalves));
  } else if constexpr (kWeights == Format::kFp4) {
    // Each nibble goes to the top of a byte, under a byte of its sign. Its other three bits then
    // move across the boundary of exponent and mantissa, which is right for the subnormal 0.5 too.
    constexpr int kPlace = mantissa_bits(kMath) - 1;
    return as_pair(prmt(first << 4, first, selector) << (kPlace - 4) &
                   (0x8000U | 7U << kPlace) * kBothHalves);
  } else {
    const auto codes = static_cast<__nv_fp8x2_storage_t>(prmt(first, second, selector));
    __half2 halves = __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
    if constexpr (kMath == Format::kFloat16) {
      return halves;
    } else {
      const float2 floats = __half22float2(halves);
      return as_pair(prmt(__float_as_uint(floats.x), __float_as_uint(floats.y), 0x7632));
    }
  }
}

// What the weights of one row need from their group.
template <Format kMath>
struct Factors {
  Pair<kMath> high;
  Pair<kMath> low;
  Pair<kMath> offset;
};

// Weights are converted in slabs of 32 along K, which is two wgmmas and the shortest group.
inline constexpr int kSlabDepth = 32;

struct Slab {
  Fragment fragments[2];
};

// A slab's codes in a thread's two rows.
template <int kBits>
struct SlabCodes {
  static constexpr int kChunks = kBits / 4;
  uint4 rows[2][kChunks];

  [[nodiscard]] __device__ uint32_t word(int row, int i) const {
    const uint4& chunk = rows[row][i / 4];
    return i % 4 == 0 ? chunk.x : i % 4 == 1 ? chunk.y : i % 4 == 2 ? chunk.z : chunk.w;
  }
};

template <Format kMath, Format kWeights, Folding kFolding, int kBits, typename FactorsOf>
__device__ Slab widen_slab(const SlabCodes<kBits>& codes, uint32_t selector, FactorsOf factors_of) {
  constexpr int kWords = kBits / 4;  // to eight codes
  Slab slab;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const Factors<kMath> factors = factors_of(row);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Pair<kMath> pair =
          widen<kMath, kWeights>(codes.word(row, i * kWords), codes.word(row, (i + 1) * kWords - 1),
                                 selector, factors.offset);
      if constexpr (kFolding == Folding::kWhole) {
        pair = __hmul2(pair, factors.high);
      } else if constexpr (kFolding == Folding::kSplit) {
        pair = __hfma2(pair, factors.high, __hmul2(pair, factors.low));
      }
      slab.fragments[i / 2].words[i % 2 * 2 + row] = bit_cast<uint32_t>(pair);
    }
  }
  return slab;
}

}  // namespace torch_ck::gpu::hopper::mixed
