// The matrix instructions of the GPU being compiled for. Each family's header supplies:
//
//   kArchitecture
//   Lanes         where a lane's operands and results lie in a tile of 16 weight rows
//     kTokens       the tile's width in tokens
//     kGroups       the lanes that share a row's K; group() says which of them this is
//     kOperandRows  the weight rows of a lane, from operand_row() on; it has one operand_token()
//     kRun          the consecutive rows of a lane's results, from result_row() on
//     kResultTokens their consecutive tokens, from result_token() on
//     swizzle()     the place of a 16-byte chunk in shared memory that avoids bank conflicts
//   Atom<Math>    kWords of each row go into one multiply(), which adds to `Sum`s
//
// No atom says which elements of K a lane holds. A sum may take them in any order, so it is enough
// that the lanes of one group hold the same elements of weights and tokens.
#pragma once

#include "core/tile_kernels.h"
#include "tile/primitives.h"
#include "tile/words.h"

#ifndef __HIP__
#include "tile/atoms/mma_sync.h"
#elif defined(__GFX9__)
#include "tile/atoms/mfma.h"
#else  // also HIP's host pass, which needs only the declarations
#include "tile/atoms/wmma.h"
#endif

namespace torch_ck::tile {

// A lane's results of one instruction tile, indexed by row * Lanes::kResultTokens + token.
inline constexpr int kResults = Lanes::kRun * Lanes::kResultTokens;

// Multiplies runs of any whole number of instructions.
template <Math kMath, int kCount>
CK_DEVICE void multiply_run(const Words<kCount> (&weights)[Lanes::kOperandRows],
                            const Words<kCount>& tokens,
                            typename Atom<kMath>::Sum (&sums)[kResults]) {
  constexpr int kWords = Atom<kMath>::kWords;
  static_assert(kCount % kWords == 0);
#pragma unroll
  for (int i = 0; i < kCount / kWords; ++i) {
    Words<kWords> rows[Lanes::kOperandRows];
#pragma unroll
    for (int row = 0; row < Lanes::kOperandRows; ++row) {
      rows[row] = weights[row].template part<kWords>(i);
    }
    Atom<kMath>::multiply(rows, tokens.template part<kWords>(i), sums);
  }
}

}  // namespace torch_ck::tile
