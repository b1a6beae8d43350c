// Scales and zero points that vary along K. Like activations, they are fetched into registers one
// stage ahead and then go to shared memory.
#pragma once

#include <type_traits>

#include "gpu/tile/double_buffered/staging.h"

namespace torch_ck::gpu::tile {

// The scales or zero points of `kCount` tokens or columns, for every group of a stage. Each is a
// byte if `kAreBytes`.
template <typename C, int kCount, bool kAreBytes>
class GroupValueStage {
  static constexpr int kGroups = C::kTileK / C::kGroup;
  static constexpr int kIndexStep = C::kThreads / kGroups;
  static constexpr int kLoads = ceil_div(kCount, kIndexStep);
  static_assert(C::kThreads % kGroups == 0);

 public:
  // The padding keeps the groups of one index, which neighbouring threads write, in separate banks.
  struct alignas(16) Floats {
    float values[kGroups][round_up(kCount, 4) + (kGroups > 1 ? 4 : 0)];
  };

  // Zero points stay as they are.
  struct alignas(16) Bytes {
    uint8_t codes[kCount][kGroups];
  };

  using Buffer = std::conditional_t<kAreBytes, Bytes, Floats>;

  // `index_of` maps an index to the token or column that it stands for. Unless `is_used`, nothing
  // is fetched or committed.
  template <typename IndexOf>
  CK_DEVICE GroupValueStage(const BlockValues& source, bool is_used, IndexOf index_of)
      : format_(source.format),
        bytes_(!is_used    ? 0
               : kAreBytes ? 1
                           : size_of(source.format)),
        k_shift_(source.k_shift),
        k_stride_(pinned(static_cast<uint32_t>(source.k_stride * bytes_))) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t first = (index_of(index(i)) >> source.row_shift) * source.row_stride * bytes_;
      rows_[i] = pinned(static_cast<const uint8_t*>(source.data) + first);
    }
  }

  CK_DEVICE void fetch(uint32_t stage_k, uint32_t k_end) {
    if (bytes_ == 0 || !takes_part()) return;
    const uint64_t offset =
        uint64_t{lesser(stage_k + group() * C::kGroup, k_end - 1) >> k_shift_} * k_stride_;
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
    if constexpr (C::kTakesFp8Scales) {
      if (is_fp8(format_)) {
        store(buffer,
              [](uint32_t code) { return float16_value(widen_fp8<Math::kFloat16>(code)[0]); });
        return;
      }
    }
    if (format_ == Format::kFloat16) {
      store(buffer, [](uint32_t code) { return float16_value(code); });
    } else if (bytes_ == 1) {
      store(buffer, [](uint32_t code) {
        // E8M0's code 0 is subnormal in fp32. Its 255 becomes infinity, and from that NaN.
        const auto value = bit_cast<float>(greater(code << 23, 1U << 22));
        return value * 0 + value;
      });
    } else {
      const int shift = 32 - 8 * bytes_;
      store(buffer, [shift](uint32_t code) { return bit_cast<float>(code << shift); });
    }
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
  CK_DEVICE void load(uint64_t offset) {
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
  uint32_t k_stride_;  // in bytes
  const uint8_t* rows_[kLoads];
  uint32_t codes_[kLoads] = {};
};

// The e4m3 scales of 4-bit activations, whose products float16 holds exactly. A thread fetches
// those of its own chunks, and multiplies them in.
template <typename C>
class FoldedTokenScales {
  using Buffer = ActivationBuffer<C>;
  static constexpr int kLoads = C::kIsNvfp4 && C::kWidensActivations ? Buffer::kLoads : 0;

 public:
  CK_DEVICE FoldedTokenScales(const BlockValues& source, const Work& work)
      : k_shift_(source.k_shift), k_stride_(static_cast<uint32_t>(source.k_stride)) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const auto row = static_cast<int>(row_of_token(work, Buffer::token(i)));
      rows_[i] = pinned(static_cast<const uint8_t*>(source.data) + source.index(row, 0));
    }
  }

  CK_DEVICE void fetch(uint32_t stage_k, uint32_t k_end) {
    if (k_shift_ == kWholeAxis) return;
    const uint32_t k = lesser(stage_k + Buffer::source_chunk() * Buffer::kChunkElements, k_end - 1);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) codes_[i] = rows_[i][uint64_t{k >> k_shift_} * k_stride_];
  }

  [[nodiscard]] CK_DEVICE Chunk fold(int load, const Chunk& chunk) const {
    if constexpr (kLoads > 0) {
      const uint32_t code = k_shift_ == kWholeAxis ? kE4M3One : codes_[load];
      return times<C::kMath>(chunk, widen_fp8<C::kMath>(code * 0x101U)[0]);
    }
    return chunk;
  }

 private:
  static constexpr uint32_t kE4M3One = 0x38;

  int k_shift_;
  uint32_t k_stride_;
  const uint8_t* rows_[greater(kLoads, 1)];
  uint32_t codes_[greater(kLoads, 1)] = {};
};

// The one-byte scales of the tile's columns if `kOfColumns`, and else of its tokens. Those of a
// span are one load where they lie side by side.
template <typename C, bool kOfColumns>
class MicroscaleStage {
  static constexpr int kSpan = lesser(C::kStep, 4 * C::kGroup);  // of K
  static constexpr int kStageSpans = C::kWavesK * C::kDepth / kSpan;
  // Each wave fetches the scales of its own weights. Those of the tokens are shared out.
  static constexpr int kThreads = kOfColumns ? kWaveSize : C::kThreads;
  static constexpr int kCount = kOfColumns ? C::kFragmentsN * kTileRows : C::kTileM;
  static constexpr int kSpans = kOfColumns ? C::kDepth / kSpan : kStageSpans;
  static constexpr int kIndexStep = kThreads / kSpans;
  static constexpr int kLoads = ceil_div(kCount, kIndexStep);
  static constexpr int kGroups = kSpan / C::kGroup;
  static constexpr int kGroupShift = C::kIsNvfp4 ? 4 : 5;
  // Joining single bytes waits for their loads, so NVIDIA puts it off until commit(). AMD's
  // compiler would then wait on the path that loads words too, which is the one that AMD nearly
  // always takes.
  static constexpr bool kJoinsLate = !kLoadsAnyAddress;
  using Packed = std::conditional_t<kGroups == 4, uint32_t, uint16_t>;
  static_assert(kThreads % kSpans == 0 && C::kGroup == 1 << kGroupShift);

 public:
  // The padding keeps the spans of one index, which neighbouring threads write, in separate banks.
  struct alignas(16) Buffer {
    Words<1> words[kStageSpans][(kOfColumns ? C::kTileN : kCount) + (kSpans > 1 ? 32 / kSpans : 0)];

    [[nodiscard]] CK_DEVICE const uint8_t* codes(int span, int index) const {
      return reinterpret_cast<const uint8_t*>(&words[span][index]);
    }
  };

  template <typename IndexOf>
  CK_DEVICE MicroscaleStage(const BlockValues& source, bool /*is_used*/, IndexOf index_of)
      : takes_words_(source.k_shift == kGroupShift && source.k_stride == 1 &&
                     (kLoadsAnyAddress ||
                      (is_aligned(source.data, kGroups) && source.row_stride % kGroups == 0))),
        k_shift_(source.k_shift),
        k_stride_(pinned(static_cast<uint32_t>(source.k_stride))) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      rows_[i] = pinned(static_cast<const uint8_t*>(source.data) +
                        (index_of(index(i)) >> source.row_shift) * source.row_stride);
    }
  }

  CK_DEVICE void fetch(uint32_t stage_k, uint32_t k_end) {
    if (!takes_part()) return;
    uint32_t k = stage_k + span() * kSpan;
    if (k >= k_end) k = 0;  // any scale of the same row will do there
    came_packed_ = takes_words_ && k + kSpan <= k_end;
    if (__builtin_expect(came_packed_, true)) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        codes_[i][0] = load_whole<Packed>(rows_[i] + (k >> kGroupShift));
      }
      return;
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const uint64_t offset =
          uint64_t{lesser(k + group * C::kGroup, k_end - 1) >> k_shift_} * k_stride_;
#pragma unroll
      for (int i = 0; i < kLoads; ++i) codes_[i][group] = rows_[i][offset];
    }
    if constexpr (!kJoinsLate) {
#pragma unroll
      for (auto& codes : codes_) codes[0] |= upper_bytes(codes);
    }
  }

  CK_DEVICE void commit(Buffer& buffer) const {
    if (!takes_part()) return;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) buffer.words[span()][index(i)] = {word(i)};
  }

  // Whether widen_mxfp4() may take its quick way with all that the wave has fetched.
  [[nodiscard]] CK_DEVICE bool are_usual() const {
    uint32_t unusual = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) unusual |= unusual_e8m0(word(i));
    return all_lanes(!takes_part() || static_cast<Packed>(unusual) == 0);
  }

 private:
  static CK_DEVICE int thread() { return kOfColumns ? lane_id() : thread_id(); }
  static CK_DEVICE int span() {
    return (kOfColumns ? C::wave_k() * kSpans : 0) + thread() % kSpans;
  }
  static CK_DEVICE int index(int load) {
    return (kOfColumns ? C::first_wave_column() : 0) + thread() / kSpans + load * kIndexStep;
  }
  static CK_DEVICE bool takes_part() { return kIndexStep <= kCount || thread() / kSpans < kCount; }

  static CK_DEVICE uint32_t upper_bytes(const uint32_t (&codes)[4]) {
    return codes[1] << 8 | codes[2] << 16 | codes[3] << 24;
  }

  [[nodiscard]] CK_DEVICE uint32_t word(int load) const {
    return codes_[load][0] | (kJoinsLate && !came_packed_ ? upper_bytes(codes_[load]) : 0);
  }

  bool takes_words_;
  int k_shift_;
  uint32_t k_stride_;
  const uint8_t* rows_[kLoads];
  uint32_t codes_[kLoads][4] = {};
  bool came_packed_ = false;
};

}  // namespace torch_ck::gpu::tile
