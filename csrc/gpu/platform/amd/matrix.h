// What MFMA and WMMA share: builtins that take vectors, and the banks of the LDS.
#pragma once

#include <type_traits>

#include "gpu/platform/device.h"
#include "gpu/platform/words.h"

namespace torch_ck::gpu {

template <Math kMath>
using SumOf = std::conditional_t<kMath == Math::kInt8, int, float>;

// Left alone, the scheduler bunches up the reads from LDS and then runs out of registers.
CK_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

CK_DEVICE bool all_lanes(bool condition) { return __builtin_amdgcn_ballot_w64(!condition) == 0; }

// An instruction of CDNA takes one constant at most, so a second would split v_and_or_b32 in two.
CK_DEVICE uint32_t in_vector_register(uint32_t constant) {
  asm("" : "+v"(constant));
  return constant;
}

// The same bits, as the vector that a builtin takes.
template <typename T, int kCount>
CK_DEVICE auto as_vector(const Words<kCount>& words) {
  return bit_cast<Vector<T, sizeof(words) / sizeof(T)>>(words);
}

// The f8f6f4 instructions name their format with a number, and take FP4 in half of their registers.
template <Math kMath>
inline constexpr int kFormatCode = kMath == Math::kFp8   ? 0
                                   : kMath == Math::kBf8 ? 1
                                                         : 4;

template <int kWidth, int kCount>
CK_DEVICE Vector<int, kWidth> as_padded_vector(const Words<kCount>& words) {
  Words<kWidth> padded{};
  padded.set_part(0, words);
  return as_vector<int>(padded);
}

// The lanes served together read one chunk each of consecutive tokens. `kBankChunks` chunks span
// all banks.
template <int kRowChunks, int kBankChunks>
CK_DEVICE constexpr int swizzle_by_token(int token, int chunk) {
  constexpr int kSpan = lesser(kRowChunks, kBankChunks);
  return chunk ^ ((token / (kBankChunks / kSpan)) & (kSpan - 1));
}

}  // namespace torch_ck::gpu
