// The matrix instructions of the GPU being compiled for. Each family's header supplies:
//
//   kArchitecture
//   keep_order()  a point that the compiler moves no instruction across, where that helps
//   Lanes         where a lane's operands and results lie in a tile of 16 weight rows
//     kTokens       the tile's width in tokens
//     kGroups       the lanes that share a row's K; group() says which of them this is
//     kOperandRows  the weight rows of a lane, from operand_row() on; it has one operand_token()
//     kRun          the consecutive rows of a lane's results, from result_row() on
//     kResultTokens their consecutive tokens, from result_token() on
//     kBankChunks   the 16-byte chunks that span all banks of shared memory
//     swizzle()     the place of a 16-byte chunk in shared memory that avoids bank conflicts
//   Atom<Math>    kWords of each row go into one multiply(), which adds to `Sum`s
//   MicroscaledAtom<Math>  where the GPU has it: multiplies 128 elements under four E8M0 scales
//
// No Atom says which elements of K a lane holds. A sum may take them in any order, so it is enough
// that the lanes of one group hold the same elements of weights and tokens. Only MicroscaledAtom
// needs an order: the groups take turns at 16 bytes.
#pragma once

#include "gpu/platform/device.h"
#include "gpu/platform/primitives.h"
#include "gpu/platform/words.h"

#ifndef __HIP__
#include "gpu/platform/nvidia/mma_sync.h"
#elif defined(__GFX9__)
#include "gpu/platform/amd/mfma.h"
#else  // also HIP's host pass, which needs only the declarations
#include "gpu/platform/amd/wmma.h"
#endif

namespace torch_ck::gpu {

template <Math kMath>
struct MicroscaledAtom;

// A lane's results of one instruction tile, indexed by row * Lanes::kResultTokens + token.
inline constexpr int kResults = Lanes::kRun * Lanes::kResultTokens;

// Adds to `sums` the products of runs that are a whole number of instructions long. The tiles take
// turns, so that no instruction waits for the one before it.
template <Math kMath, int kTiles, int kCount>
CK_DEVICE void accumulate_runs(const Words<kCount> (&weights)[kTiles][Lanes::kOperandRows],
                               const Words<kCount>& tokens,
                               typename Atom<kMath>::Sum (&sums)[kTiles][kResults]) {
  constexpr int kWords = Atom<kMath>::kWords;
  static_assert(kCount % kWords == 0);
#pragma unroll
  for (int i = 0; i < kCount / kWords; ++i) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Words<kWords> rows[Lanes::kOperandRows];
#pragma unroll
      for (int row = 0; row < Lanes::kOperandRows; ++row) {
        rows[row] = weights[tile][row].template part<kWords>(i);
      }
      Atom<kMath>::multiply(rows, tokens.template part<kWords>(i), sums[tile]);
    }
  }
}

// The same, starting from zero.
template <Math kMath, int kTiles, int kCount>
CK_DEVICE void multiply_runs(const Words<kCount> (&weights)[kTiles][Lanes::kOperandRows],
                             const Words<kCount>& tokens,
                             typename Atom<kMath>::Sum (&sums)[kTiles][kResults]) {
#pragma unroll
  for (int i = 0; i < kTiles * kResults; ++i) sums[i / kResults][i % kResults] = 0;
  accumulate_runs<kMath>(weights, tokens, sums);
}

}  // namespace torch_ck::gpu
