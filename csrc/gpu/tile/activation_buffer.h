// One stage of a tile's activations in shared memory, for the loops whose weights bypass it.
#pragma once

#include "gpu/tile/config.h"

namespace torch_ck::gpu::tile {

// A thread writes kLoads chunks: the same part of K, for tokens that lie kTokenStep apart.
template <typename C>
struct ActivationBuffer {
  static constexpr int kChunkElements = 8 * kChunkBytes / C::kMathBits;
  static constexpr int kTokenChunks = C::kTileK / kChunkElements;
  static constexpr int kTokenStep = C::kThreads / kTokenChunks;
  static constexpr int kLoads = ceil_div(C::kTileM, kTokenStep);
  static_assert(C::kThreads % kTokenChunks == 0);

  Chunk chunks[C::kTileM][kTokenChunks];

  static CK_DEVICE int token(int load) { return thread_id() / kTokenChunks + load * kTokenStep; }

  // A piece of narrow weights meets several chunks of activations. Those are stored apart, so that
  // the lane groups always read chunks that lie side by side.
  static CK_DEVICE int source_chunk() {
    constexpr int kPieceChunks = C::kFragmentWords / 4 / C::kPieces;
    const int within = place() % (kPieceChunks * Lanes::kGroups);
    return place() - within + within % Lanes::kGroups * kPieceChunks + within / Lanes::kGroups;
  }

  // Gives the elements the order in which widened weights come out.
  CK_DEVICE void write(int load, const Chunk& chunk) {
    if (kTokenStep > C::kTileM && token(load) >= C::kTileM) return;
    // The swizzle repeats every 16 tokens, which lets the loads of a thread share one address.
    const int swizzled =
        Lanes::swizzle<kTokenChunks>(token(kTokenStep % 16 == 0 ? 0 : load), place());
    const Chunk ordered = C::kShufflesNibbles ? in_nibble_order(chunk)
                          : C::kWidensToFp8   ? in_lookup_order(chunk)
                                              : chunk;
    if constexpr (C::kStepGroups == 1) {
      write_chunk(chunks[token(load)][swizzled], ordered);
    } else {  // half h of a step's chunk c becomes half c / 2 of its chunk c % 2 + 2 h
      auto* halves = reinterpret_cast<Words<2>*>(&chunks[token(load)][swizzled & ~2]);
      halves[place() / 2 % 2] = ordered.part<2>(0);
      halves[place() / 2 % 2 + 4] = ordered.part<2>(1);
    }
  }

  // Part `index` of what a lane multiplies in the stage, for fragment `fm` of the tokens.
  template <int kWords = C::kFragmentWords>
  [[nodiscard]] CK_DEVICE Words<kWords> read(int fm, int index) const {
    const int token = Lanes::operand_token();
    Words<kWords> words;
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i) {
      // The swizzle changes only the low bits, so the rest can be an immediate offset.
      const uint32_t first = (index * (kWords / 4) + i) * Lanes::kGroups;
      const uint32_t within = first % Lanes::kBankChunks;
      const Chunk* chunk =
          chunks[token] + Lanes::swizzle<kTokenChunks>(token, within + Lanes::group());
      words.set_part(i, read_chunk(chunk[fm * Lanes::kTokens * kTokenChunks + first - within]));
    }
    return words;
  }

 private:
  static CK_DEVICE int place() { return thread_id() % kTokenChunks; }
};

}  // namespace torch_ck::gpu::tile
