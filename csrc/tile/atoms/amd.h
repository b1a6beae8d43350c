// What MFMA and WMMA share: builtins that take vectors, and the banks of the LDS.
#pragma once

#include <type_traits>

#include "core/tile_kernels.h"
#include "tile/words.h"

namespace torch_ck::tile {

template <Math kMath>
using SumOf = std::conditional_t<kMath == Math::kInt8, int, float>;

// The same bits, as the vector that a builtin takes.
template <typename T, int kCount>
CK_DEVICE auto as_vector(const Words<kCount>& words) {
  return bit_cast<Vector<T, sizeof(words) / sizeof(T)>>(words);
}

// The lanes served together read one chunk each of consecutive tokens. `kBankChunks` chunks span
// all banks.
template <int kRowChunks, int kBankChunks>
CK_DEVICE constexpr int swizzle_by_token(int token, int chunk) {
  constexpr int kSpan = lesser(kRowChunks, kBankChunks);
  return chunk ^ ((token / (kBankChunks / kSpan)) & (kSpan - 1));
}

}  // namespace torch_ck::tile
