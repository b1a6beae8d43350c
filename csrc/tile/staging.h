// The three things that a stage of the pipeline needs. Each is fetched into registers one stage
// ahead. Activations and scales then go to shared memory; weights stay where they are.
#pragma once

#include "tile/convert.h"
#include "tile/work.h"

#ifndef __HIP__
#include "tile/cuda/prefetch.h"
#endif

namespace torch_ck::tile {

#ifdef __HIP__
CK_DEVICE const uint8_t* pinned(const uint8_t* address) { return address; }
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
  static constexpr int kStep = kScaling == Scaling::kHardware ? kBlockK : kGroup;
  static constexpr int kSteps = kDepth / kStep;

  // A lane's share of a step is its run. The lane groups take turns at pieces of 16 bytes, or of
  // less where a whole step is short.
  static constexpr int kRunElements = kStep / Lanes::kGroups;
  static constexpr int kRunWords = kRunElements * kMathBits / 32;
  static constexpr int kPieceBytes = lesser(kChunkBytes, kRunElements* kWeightBits / 8);
  static constexpr int kPieces = kRunElements * kWeightBits / 8 / kPieceBytes;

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
        const int place = (step * kRunChunks + i) * Lanes::kGroups + Lanes::group();
        run.set_part(i, read_chunk(chunks[token_tile * Lanes::kTokens + token]
                                         [Lanes::swizzle<kRowChunks>(token, place)]));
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
    if (takes_vectors_ && k < k_end) {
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
          C::kWidensNibbles ? in_nibble_order(chunk)
          : C::kWidensToFp8 ? in_lookup_order(chunk)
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

 public:
  static constexpr int kCodeWords = C::kPieces * kPieceWords;

  struct Codes {
    Words<kCodeWords> runs[C::kSteps][C::kRowTiles][Lanes::kOperandRows];
  };

  CK_DEVICE WeightStage(const Operand& b, const Work& work)
      : chunk_stride_(static_cast<uint32_t>(b.chunk_stride)) {
#pragma unroll
    for (int tile = 0; tile < C::kRowTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Lanes::kOperandRows; ++i) {
        rows_[tile][i] = pinned(
            weight_row(b, work, C::first_wave_row() + tile * kTileRows + Lanes::operand_row() + i));
      }
    }
  }

  CK_DEVICE void fetch(uint32_t stage_k, uint32_t k_end) {
    const uint32_t first = bytes_of(stage_k + C::wave_k() * C::kDepth);
    const uint32_t last_chunk = bytes_of(k_end) / kChunkBytes - 1;
#pragma unroll
    for (int piece = 0; piece < C::kSteps * C::kPieces; ++piece) {
      const uint32_t byte = (piece * Lanes::kGroups + Lanes::group()) * C::kPieceBytes;
      const uint32_t chunk = lesser(first / kChunkBytes + byte / kChunkBytes, last_chunk);
      const uint64_t offset = uint64_t{chunk} * chunk_stride_ + byte % kChunkBytes;
#pragma unroll
      for (int tile = 0; tile < C::kRowTiles; ++tile) {
#pragma unroll
        for (int i = 0; i < Lanes::kOperandRows; ++i) {
          fetched_.runs[piece / C::kPieces][tile][i].set_part(
              piece % C::kPieces, load_vector<kPieceWords>(rows_[tile][i] + offset));
        }
      }
    }
  }

  [[nodiscard]] CK_DEVICE const Codes& fetched() const { return fetched_; }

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

  const uint8_t* rows_[C::kRowTiles][Lanes::kOperandRows];
  uint32_t chunk_stride_;
  Codes fetched_;
};

// The scales or zero points of `kCount` tokens or rows, for every group of a stage. Each is a
// byte if `kAreBytes`.
template <typename C, int kCount, bool kAreBytes>
class GroupValueStage {
  static constexpr int kGroups = C::kStageDepth / C::kGroup;
  static constexpr int kIndexStep = C::kThreads / kGroups;
  static constexpr int kLoads = ceil_div(kCount, kIndexStep);
  static_assert(C::kThreads % kGroups == 0);

 public:
  // The padding keeps the groups of one row, which neighbouring threads write, in separate banks.
  struct alignas(16) Floats {
    float values[kGroups][round_up(kCount, 4) + (kGroups > 1 ? 4 : 0)];
  };

  // Zero points and E8M0 codes stay as they are.
  struct alignas(16) Bytes {
    uint8_t codes[kCount][kGroups];
  };

  // `row_of` maps an index to the token or column that it stands for. Unless `is_used`, nothing is
  // fetched or committed.
  template <typename RowOf>
  CK_DEVICE GroupValueStage(const BlockValues& source, bool is_used, RowOf row_of)
      : format_(source.format),
        bytes_(!is_used    ? 0
               : kAreBytes ? 1
                           : size_of(source.format)),
        k_shift_(source.k_shift),
        k_stride_(source.k_stride * bytes_) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t first = (row_of(index(i)) >> source.row_shift) * source.row_stride * bytes_;
      rows_[i] = is_used ? pinned(static_cast<const uint8_t*>(source.data) + first) : nullptr;
    }
  }

  CK_DEVICE void fetch(uint32_t stage_k, uint32_t k_end) {
    if (bytes_ == 0 || !takes_part()) return;
    const int64_t offset =
        (lesser(stage_k + group() * C::kGroup, k_end - 1) >> k_shift_) * k_stride_;
    if (kAreBytes || bytes_ == 1) {
      load<uint8_t>(offset);
    } else if (bytes_ == 2) {
      load<uint16_t>(offset);
    } else {
      load<uint32_t>(offset);
    }
  }

  CK_DEVICE void fill_if_unused(Floats& buffer) const {
    if (bytes_ == 0 && takes_part()) store(buffer, [](uint32_t /*code*/) { return 1.0F; });
  }

  CK_DEVICE void commit(Floats& buffer) const {
    if (bytes_ == 0 || !takes_part()) return;
    // Composable Kernel's INT4 weights come with e4m3 scales. No other recipe takes FP8 ones.
    if constexpr (C::kWidensToFp8) {
      if (is_fp8(format_)) {
        store(buffer,
              [](uint32_t code) { return float16_value(widen_fp8<Math::kFloat16>(code)[0]); });
        return;
      }
    }
    const int shift = bytes_ == 1 ? 23 : 32 - 8 * bytes_;
    const uint32_t least = bytes_ == 1 ? 1U << 22 : 0;  // E8M0's code 0 is subnormal in fp32
    store(buffer, [&](uint32_t code) {
      const auto value = bit_cast<float>(greater(code << shift, least));
      // E8M0's code 255 has become infinity, which this turns into NaN.
      return format_ == Format::kFloat16 ? float16_value(code) : value * 0 + value;
    });
  }

  CK_DEVICE void commit(Bytes& buffer) const {
    if (bytes_ == 0 || !takes_part()) return;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      buffer.codes[index(i)][group()] = static_cast<uint8_t>(codes_[i]);
    }
  }

 private:
  static CK_DEVICE int group() { return thread_id() % kGroups; }
  static CK_DEVICE int index(int load) { return thread_id() / kGroups + load * kIndexStep; }
  static CK_DEVICE bool takes_part() { return kIndexStep <= kCount || index(0) < kCount; }

  template <typename Code>
  CK_DEVICE void load(int64_t offset) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) codes_[i] = *reinterpret_cast<const Code*>(rows_[i] + offset);
  }

  template <typename ValueOf>
  CK_DEVICE void store(Floats& buffer, ValueOf value_of) const {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) buffer.values[group()][index(i)] = value_of(codes_[i]);
  }

  Format format_;
  int bytes_;
  int k_shift_;
  int64_t k_stride_;  // in bytes
  const uint8_t* rows_[kLoads];
  uint32_t codes_[kLoads] = {};
};

}  // namespace torch_ck::tile
