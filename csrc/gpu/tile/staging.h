// The operands of a stage of the pipeline. Both are fetched into registers one stage ahead.
// Activations then go to shared memory; weights stay where they are.
#pragma once

#include "gpu/platform/convert.h"
#include "gpu/tile/work.h"

#ifndef __HIP__
#include "gpu/platform/nvidia/prefetch.h"
#endif

namespace torch_ck::gpu::tile {

#ifdef __HIP__
template <typename T>
CK_DEVICE T pinned(T value) {
  return value;
}
#endif

// Everything that follows from a recipe and a tile shape.
template <Recipe kRecipe, TileShape kShape>
struct Config {
  static constexpr Math kMath = traits_of(kRecipe).math;
  static constexpr Scaling kScaling = traits_of(kRecipe).scaling;
  static constexpr int kMathBits = bits_of(kMath);
  static constexpr int kWeightBits = traits_of(kRecipe).weight_bits;
  static constexpr int kActivationBits = traits_of(kRecipe).activation_bits;
  static constexpr bool kWidensBytes = kMathBits == 16 && kWeightBits == 8;
  static constexpr bool kWidensNibbles = kMathBits == 16 && kWeightBits == 4;
  static constexpr bool kWidensToFp8 = kMathBits == 8 && kWeightBits == 4;
  static constexpr bool kWidensActivations = kActivationBits < kMathBits;
  static constexpr bool kHasTokenScales = kScaling != Scaling::kRow && kScaling != Scaling::kFolded;
  static constexpr bool kHasZeros = kWidensNibbles && kScaling != Scaling::kFolded;
  static constexpr bool kTakesFp8Scales =
      traits_of(kRecipe).takes_fp8_scales() && has_fp8(kArchitecture);
  static constexpr int kRowsToAScale = kScaling == Scaling::kTokenAndTile ? kTileRows : 1;

  static constexpr int kTokens = kShape.tokens;
  static constexpr int kRows = kShape.rows();
  static constexpr int kRowTiles = kShape.row_tiles;
  static constexpr int kWavesN = kShape.waves_n;
  static constexpr int kWavesK = kShape.waves_k;
  static constexpr int kThreads = kShape.waves() * kWaveSize;
  static constexpr int kDepth = kShape.depth;
  static constexpr int kStageDepth = kShape.stage_depth();

  // A step is the stretch of K that is summed before scales apply.
  static constexpr int kGroup = lesser(kDepth, traits_of(kRecipe).group);
  static constexpr bool kMicroscaled = traits_of(kRecipe).is_microscaled();
  static constexpr int kStep = kMicroscaled ? lesser(kDepth, kBlockK) : kGroup;
  static constexpr int kSteps = kDepth / kStep;

  // A lane's share of a step is its run. The lane groups take turns at pieces of 16 bytes, or of
  // less where a whole step is short.
  static constexpr int kRunElements = kStep / Lanes::kGroups;
  static constexpr int kRunWords = kRunElements * kMathBits / 32;
  // On NVIDIA the lanes that load together share a row, whose preshuffled chunks lie in the same
  // banks of the L1 cache. Shorter pieces halve those conflicts, which would hold 4-bit decode up.
  static constexpr int kLongestPiece =
      is_nvidia(kArchitecture) && kWidensNibbles && kTokens <= 16 ? 8 : kChunkBytes;
  static constexpr int kPieceBytes = lesser(kLongestPiece, kRunElements* kWeightBits / 8);
  static constexpr int kPieces = kRunElements * kWeightBits / 8 / kPieceBytes;
  static constexpr int kCodeWords = kPieces * kPieceBytes / 4;

  // A lane's weights of one step, as they are stored and as the instruction takes them.
  using WeightCodes = Words<kCodeWords>[kRowTiles][Lanes::kOperandRows];
  using Run = Words<kRunWords>;
  using WeightRuns = Run[kRowTiles][Lanes::kOperandRows];

  static CK_DEVICE int wave_n() { return wave_id() & (kWavesN - 1); }
  static CK_DEVICE int wave_k() { return kWavesK == 1 ? 0 : wave_id() / kWavesN; }
  static CK_DEVICE int first_wave_row() { return wave_n() * kRowTiles * kTileRows; }
};

// Past the end of K, activations are zeros. Weights and scales there repeat their last values,
// which reach the same outputs anyway, so a NaN among them spreads no further.
template <typename C>
class ActivationStage {
  static constexpr int kRowChunks = C::kStageDepth * C::kMathBits / 8 / kChunkBytes;
  static constexpr int kChunkElements = 8 * kChunkBytes / C::kMathBits;
  static constexpr int kSourceWords = kChunkElements * C::kActivationBits / 32;
  static constexpr int kTokenStep = C::kThreads / kRowChunks;
  static constexpr int kLoads = ceil_div(C::kTokens, kTokenStep);
  static_assert(C::kThreads % kRowChunks == 0);

 public:
  struct Buffer {
    Chunk chunks[C::kTokens][kRowChunks];

    // `step` counts from the start of the stage.
    [[nodiscard]] CK_DEVICE typename C::Run read(int token_tile, int step) const {
      constexpr int kRunChunks = C::kRunWords / 4;
      const int token = Lanes::operand_token();
      typename C::Run run;
#pragma unroll
      for (int i = 0; i < kRunChunks; ++i) {
        // What lies beyond the swizzle's reach becomes the instruction's own offset.
        const uint32_t first = (step * kRunChunks + i) * Lanes::kGroups;
        const uint32_t within = first % Lanes::kBankChunks;
        const Chunk* chunk =
            chunks[token] + Lanes::swizzle<kRowChunks>(token, within + Lanes::group());
        run.set_part(i,
                     read_chunk(chunk[token_tile * Lanes::kTokens * kRowChunks + first - within]));
      }
      return run;
    }
  };

  CK_DEVICE ActivationStage(const Operand& a, const Work& work)
      : takes_vectors_(kLoadsAnyAddress || a.chunks_are_aligned()) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) rows_[i] = pinned(token_row(a, work, token(i)));
  }

  // Unaligned activations stay in this kernel, as a row's bits must not depend on where it lies.
  CK_DEVICE void fetch(uint32_t stage_k, uint32_t k_end) {
    const uint32_t k = stage_k + source_chunk() * kChunkElements;
    const uint32_t offset = k / kChunkElements * (4 * kSourceWords);
    if (__builtin_expect(takes_vectors_ && k < k_end, true)) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) fetched_[i] = load_vector<kSourceWords>(rows_[i] + offset);
    } else {
      const int bytes = !kLoadsAnyAddress && k < k_end ? 4 * kSourceWords : 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        fetched_[i] = load_bytes<kSourceWords>(rows_[i] + offset, bytes);
      }
    }
  }

  // `widen` turns what was fetched into a Chunk.
  template <typename Widen>
  CK_DEVICE void commit(Buffer& buffer, Widen widen) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (kTokenStep > C::kTokens && token(i) >= C::kTokens) break;
      const Chunk chunk = widen(fetched_[i]);
      buffer.chunks[token(i)][Lanes::swizzle<kRowChunks>(token(i), place())] =
          C::kWidensNibbles && !kNibblesComeInOrder<C::kMath> ? in_nibble_order(chunk)
          : C::kWidensToFp8                                   ? in_lookup_order(chunk)
                                                              : chunk;
    }
  }

 private:
  static CK_DEVICE int token(int load) { return thread_id() / kRowChunks + load * kTokenStep; }
  static CK_DEVICE int place() { return thread_id() % kRowChunks; }

  // A piece of narrow weights meets several chunks of activations. Those are stored apart, so that
  // the lane groups always read chunks that lie side by side.
  static CK_DEVICE int source_chunk() {
    constexpr int kPieceChunks = C::kRunWords / 4 / C::kPieces;
    const int within = place() % (kPieceChunks * Lanes::kGroups);
    return place() - within + within % Lanes::kGroups * kPieceChunks + within / Lanes::kGroups;
  }

  bool takes_vectors_;
  const uint8_t* rows_[kLoads];
  Words<kSourceWords> fetched_[kLoads];
};

// A lane loads exactly the weights that it hands to the instruction. In a preshuffled weight the
// loads of a wave are contiguous.
template <typename C>
class WeightStage {
  static constexpr int kPieceWords = C::kPieceBytes / 4;
  static constexpr int kTurnChunks = Lanes::kGroups * C::kPieceBytes / kChunkBytes;
  static constexpr uint32_t kTileBytes = kTileRows * kChunkBytes;

 public:
  struct Codes {
    typename C::WeightCodes steps[C::kSteps];
  };

  CK_DEVICE WeightStage(const Operand& b, const Work& work)
      : chunk_stride_(pinned(static_cast<uint32_t>(b.chunk_stride))) {
#pragma unroll
    for (int tile = 0; tile < C::kRowTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Lanes::kOperandRows; ++i) {
        const int row = C::first_wave_row() + tile * kTileRows + Lanes::operand_row() + i;
        rows_[tile][i] =
            pinned(weight_row(b, work, row) + Lanes::group() * C::kPieceBytes % kChunkBytes);
      }
    }
  }

  CK_DEVICE void fetch(uint32_t stage_k, uint32_t k_end, Codes& codes) const {
    const uint32_t first = bytes_of(stage_k + C::wave_k() * C::kDepth) / kChunkBytes +
                           (kTurnChunks > 1 ? Lanes::group() * C::kPieceBytes / kChunkBytes : 0);
    // In a whole stage of preshuffled weights the offsets are constants, which cost no
    // instructions.
    if (is_nvidia(kArchitecture) && C::kTokens <= 16 &&
        __builtin_expect(chunk_stride_ == kTileBytes && stage_k + C::kStageDepth <= k_end, true)) {
      load(codes, [&](uint64_t ahead) { return (first + ahead) * kTileBytes; });
    } else {
      const uint32_t last = bytes_of(k_end) / kChunkBytes - 1;
      load(codes,
           [&](uint32_t ahead) { return uint64_t{lesser(first + ahead, last)} * chunk_stride_; });
    }
  }

  // Asks the L2 cache for the first `depth` elements of the block's rows.
  static CK_DEVICE void prefetch([[maybe_unused]] const Operand& b,
                                 [[maybe_unused]] const Work& work,
                                 [[maybe_unused]] uint32_t depth) {
#ifndef __HIP__
    const int rows_each = b.preshuffled ? kTileRows : 1;
    // A wave sends its requests one after another, so they are dealt out to all waves.
    const int row = (lane_id() * C::kWavesN * C::kWavesK + wave_id()) * rows_each;
    if (row >= C::kRows || work.first_row + row >= b.stored_rows) return;
    prefetch_l2(weight_row(b, work, row) + bytes_of(work.k_begin) / kChunkBytes * b.chunk_stride,
                bytes_of(lesser(depth, work.k_end - work.k_begin)) * rows_each);
#endif
  }

 private:
  static CK_DEVICE uint32_t bytes_of(uint32_t elements) { return elements / (8 / C::kWeightBits); }

  // Decode reads a weight once, so it should not push activations and scales out of the caches.
  static CK_DEVICE Words<kPieceWords> load_piece(const uint8_t* address) {
#ifndef __HIP__
    if constexpr (C::kTokens <= 16) return load_streaming<kPieceWords>(address);
#endif
    return load_vector<kPieceWords>(address);
  }

  // `offset_of` is told how many chunks a piece lies after the lane's first.
  template <typename OffsetOf>
  CK_DEVICE void load(Codes& codes, OffsetOf offset_of) const {
#pragma unroll
    for (int piece = 0; piece < C::kSteps * C::kPieces; ++piece) {
      const uint64_t offset = offset_of(piece * kTurnChunks);
#pragma unroll
      for (int tile = 0; tile < C::kRowTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < Lanes::kOperandRows; ++i) {
          codes.steps[piece / C::kPieces][tile][i].set_part(piece % C::kPieces,
                                                            load_piece(rows_[tile][i] + offset));
        }
      }
    }
  }

  const uint8_t* rows_[C::kRowTiles][Lanes::kOperandRows];
  uint32_t chunk_stride_;
};

}  // namespace torch_ck::gpu::tile
