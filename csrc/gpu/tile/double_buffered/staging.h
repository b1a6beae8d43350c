// The operands of a stage. Both are fetched into registers one stage ahead.
// Activations then go to shared memory; weights stay where they are.
#pragma once

#include "gpu/platform/memory.h"
#include "gpu/tile/activation_buffer.h"
#include "gpu/tile/work.h"

namespace torch_ck::gpu::tile {

// Past the end of K, activations are zeros. Weights and scales there repeat their last values,
// which reach the same outputs anyway, so a NaN among them spreads no further.
template <typename C>
class ActivationStage {
  using Buffer = ActivationBuffer<C>;
  static constexpr int kSourceWords = Buffer::kChunkElements * C::kActivationBits / 32;
  static constexpr int kLoads = Buffer::kLoads;

 public:
  CK_DEVICE ActivationStage(const Operand& a, const Work& work)
      : takes_vectors_(kLoadsAnyAddress || a.chunks_are_aligned()),
        are_nibbles_(C::kTakesNibbles && (a.format == Format::kInt4 || a.format == Format::kFp4)),
        zero_nibbles_(a.format == Format::kInt4 ? 0x11111111U * kInt4DefaultZero : 0) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) rows_[i] = pinned(token_row(a, work, Buffer::token(i)));
  }

  // Unaligned activations stay in this kernel, as a token's result must not depend on where it
  // lies.
  CK_DEVICE void fetch(uint32_t stage_k, uint32_t k_end) {
    const uint32_t k = stage_k + Buffer::source_chunk() * Buffer::kChunkElements;
    const int source_bytes = are_nibbles_ ? 4 : 4 * kSourceWords;
    const uint32_t offset = k / Buffer::kChunkElements * source_bytes;
    if (__builtin_expect(takes_vectors_ && k < k_end, true)) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        if (are_nibbles_) {
          fetched_[i][0] = load_whole<uint32_t>(rows_[i] + offset);
        } else {
          fetched_[i] = load_vector<kSourceWords>(rows_[i] + offset);
        }
      }
    } else {
      const int bytes = !kLoadsAnyAddress && k < k_end ? source_bytes : 0;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        fetched_[i] = load_bytes<kSourceWords>(rows_[i] + offset, bytes);
        if (are_nibbles_ && bytes == 0) fetched_[i][0] = zero_nibbles_;
      }
    }
  }

  [[nodiscard]] CK_DEVICE bool are_nibbles() const { return are_nibbles_; }

  // `widen` turns what a load has fetched into a Chunk, and is told which load that is.
  template <typename Widen>
  CK_DEVICE void commit(Buffer& buffer, Widen widen) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) buffer.write(i, widen(fetched_[i], i));
  }

 private:
  bool takes_vectors_;
  bool are_nibbles_;
  uint32_t zero_nibbles_;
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
    for (int fn = 0; fn < C::kFragmentsN; ++fn) {
#pragma unroll
      for (int i = 0; i < Lanes::kOperandRows; ++i) {
        const int column = C::first_wave_column() + fn * kTileRows + Lanes::operand_row() + i;
        rows_[fn][i] =
            pinned(weight_row(b, work, column) + Lanes::group() * C::kPieceBytes % kChunkBytes);
      }
    }
  }

  CK_DEVICE void fetch(uint32_t stage_k, uint32_t k_end, Codes& codes) const {
    const uint32_t first = bytes_of(stage_k + C::wave_k() * C::kDepth) / kChunkBytes +
                           (kTurnChunks > 1 ? Lanes::group() * C::kPieceBytes / kChunkBytes : 0);
    // In a whole stage of preshuffled weights the offsets are constants, which cost no
    // instructions.
    if (is_nvidia(kArchitecture) && C::kTileM <= 16 &&
        __builtin_expect(chunk_stride_ == kTileBytes && stage_k + C::kTileK <= k_end, true)) {
      load(codes, [&](uint64_t ahead) { return (first + ahead) * kTileBytes; });
    } else {
      const uint32_t last = bytes_of(k_end) / kChunkBytes - 1;
      load(codes,
           [&](uint32_t ahead) { return uint64_t{lesser(first + ahead, last)} * chunk_stride_; });
    }
  }

  // Asks the L2 cache for the first `depth` elements of the tile's weights.
  static CK_DEVICE void prefetch(const Operand& b, const Work& work, uint32_t depth) {
    const int columns_each = b.preshuffled ? kTileRows : 1;
    // A wave sends its requests one after another, so they are dealt out to all waves.
    const int column = (lane_id() * C::kWavesN * C::kWavesK + wave_id()) * columns_each;
    if (column >= C::kTileN || work.position(column) >= b.stored_rows) return;
    prefetch_l2(weight_row(b, work, column) + bytes_of(work.k_begin) / kChunkBytes * b.chunk_stride,
                bytes_of(lesser(depth, work.k_end - work.k_begin)) * columns_each);
  }

 private:
  static CK_DEVICE uint32_t bytes_of(uint32_t elements) { return elements / (8 / C::kWeightBits); }

  // Decode reads a weight once, so it should not push activations and scales out of the caches.
  static CK_DEVICE Words<kPieceWords> load_piece(const uint8_t* address) {
    if constexpr (C::kTileM <= 16) return load_streaming<kPieceWords>(address);
    return load_vector<kPieceWords>(address);
  }

  // `offset_of` is told how many chunks a piece lies after the lane's first.
  template <typename OffsetOf>
  CK_DEVICE void load(Codes& codes, OffsetOf offset_of) const {
#pragma unroll
    for (int piece = 0; piece < C::kSteps * C::kPieces; ++piece) {
      const uint64_t offset = offset_of(piece * kTurnChunks);
#pragma unroll
      for (int fn = 0; fn < C::kFragmentsN; ++fn) {
#pragma unroll
        for (int i = 0; i < Lanes::kOperandRows; ++i) {
          codes.steps[piece / C::kPieces][fn][i].set_part(piece % C::kPieces,
                                                          load_piece(rows_[fn][i] + offset));
        }
      }
    }
  }

  const uint8_t* rows_[C::kFragmentsN][Lanes::kOperandRows];
  uint32_t chunk_stride_;
};

}  // namespace torch_ck::gpu::tile
