// Scales and zero points for the pipelined loops. Formats and strides are run-time values, yet
// nothing here branches: a branch would end the stretch of code in which loads overlap arithmetic.
#pragma once

#include <type_traits>

#include "core/epilogue.h"
#include "gpu/platform/memory.h"
#include "gpu/tile/config.h"
#include "gpu/tile/work.h"

namespace torch_ck::gpu::tile {

// The scales of one stage pass through shared memory, one to a thread: first those of the tokens,
// then those of the columns. They arrive there in fp32, or as E8M0 codes if the hardware scales.
template <typename C>
class StageScales {
  static constexpr bool kAreCodes = C::kScaling == Scaling::kHardware;
  static constexpr int kColumnsEach = C::kScaling == Scaling::kTokenAndBlock ? kLeastScaleBlock : 1;
  // A wave loads for one operand only, so its format and strides are scalars.
  static constexpr int kFirstColumn = C::kHasTokenScales ? round_up(C::kTileM, kWaveSize) : 0;

 public:
  static constexpr int kLoads =
      C::kScaling == Scaling::kNone || C::kScaling == Scaling::kFolded
          ? 0
          : ceil_div(kFirstColumn + C::kTileN / kColumnsEach, C::kThreads);
  static_assert(kLoads == 0 || C::kTileK == (kAreCodes ? C::kSteps : 1) * kBlockK);
  using Loaded = std::conditional_t<kAreCodes, Words<C::kSteps>, LoadedElement>;
  using Value = std::conditional_t<kAreCodes, Words<C::kSteps>, float>;

  struct alignas(16) Buffer {
    Value values[greater(kLoads * C::kThreads, 1)];

    CK_DEVICE void clear() {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) values[i * C::kThreads + thread_id()] = {};
    }

    [[nodiscard]] CK_DEVICE const Value& of_token(int token) const { return values[token]; }
    // `column` is the wave's first, and `offset` the rest.
    [[nodiscard]] CK_DEVICE const Value& of_column(int column, int offset) const {
      return (values + kFirstColumn + column / kColumnsEach)[offset / kColumnsEach];
    }
  };

  CK_DEVICE StageScales(const GemmProblem& problem, const Work& work, RowPermutation order) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int first = i * C::kThreads;
      const bool is_token = first + C::kThreads <= kFirstColumn ||
                            (first < kFirstColumn && first + wave_id() * kWaveSize < kFirstColumn);
      // Choosing among whole structs would move them to scratch memory.
      const auto pick = [=](auto token, auto column) { return is_token ? token : column; };
      const BlockValues& a = problem.a_scale;
      const BlockValues& b = problem.b_scale;
      const int index = first + thread_id();
      const int column = lesser((index - kFirstColumn) * kColumnsEach, C::kTileN - 1);
      const uint32_t row = is_token ? row_of_token(work, lesser(index, C::kTileM - 1))
                                    : clamped_column(order, work, column);
      Source& source = sources_[i];
      source.format = pick(a.format, b.format);
      source.k_shift = pick(a.k_shift, b.k_shift);
      source.bytes = size_of(source.format);
      source.k_stride = static_cast<uint32_t>(pick(a.k_stride, b.k_stride)) * source.bytes;
      source.offset = (row >> pick(a.row_shift, b.row_shift)) *
                      static_cast<uint32_t>(pick(a.row_stride, b.row_stride)) * source.bytes;
      source.data = static_cast<const uint8_t*>(pick(a.data, b.data));
      // A scale that waits for the epilogue may be absent, so the weights stand in for it.
      if (!kAreCodes && source.k_shift == kWholeAxis) {
        source.data = problem.b.data;
        source.offset = 0;
      }
    }
  }

  // For a loop that can afford a branch. In float32, the copy that `use` gets decodes nothing.
  template <typename Use>
  CK_DEVICE void with_float32_apart(Use use) const {
    static_assert(kLoads == 1);
    if (sources_[0].bytes != sizeof(float)) return use(*this);
    StageScales known = *this;
    known.sources_[0].format = Format::kFloat32;
    known.sources_[0].bytes = sizeof(float);
    use(known);
  }

  [[nodiscard]] CK_DEVICE Loaded load(int i, uint32_t k) {
    Source& source = sources_[i];
    if constexpr (kAreCodes) {
      return load_vector<C::kSteps>(offset_from(source.data + k / C::kGroup, source.offset));
    } else {
      return load_element(source.data, source.offset + (k >> source.k_shift) * source.k_stride,
                          source.bytes);
    }
  }

  // For a stage that may reach past `k_end`, where the last code repeats.
  [[nodiscard]] CK_DEVICE Loaded load_first(int i, uint32_t k, uint32_t k_end) {
    if constexpr (kAreCodes) {
      Loaded codes{};
#pragma unroll
      for (int group = 0; group < 4 * C::kSteps; ++group) {
        const uint32_t code =
            sources_[i]
                .data[sources_[i].offset + lesser(k + group * C::kGroup, k_end - 1) / C::kGroup];
        codes[group / 4] |= code << group % 4 * 8;
      }
      return codes;
    } else {
      return load(i, k);
    }
  }

  CK_DEVICE void write(int i, const Loaded& loaded, Buffer& buffer) const {
    Value& value = buffer.values[i * C::kThreads + thread_id()];
    if constexpr (kAreCodes) {
      value = loaded;
    } else {
      value = decoded(sources_[i], loaded);
    }
  }

 private:
  struct Source {
    const uint8_t* data;
    uint32_t offset;    // of the thread's row
    uint32_t k_stride;  // in bytes
    int k_shift;
    int bytes;
    Format format;
  };

  static CK_DEVICE float decoded(const Source& source, LoadedElement loaded) {
    const uint32_t top = loaded.word >> loaded.shift % 32 << (32 - 8 * source.bytes);
    const float half = float16_value(top >> 16);
    // E8M0's code 0 is subnormal in fp32. Its 255 becomes infinity, and from that NaN.
    const auto power = bit_cast<float>(greater(top >> 1, 1U << 22));
    const float e8m0 = power * 0 + power;
    const auto choose = [](bool first, float x, float y) { return first ? x : y; };
    float value = choose(source.format == Format::kFloat16, half, bit_cast<float>(top));
    value = choose(source.bytes == 1, e8m0, value);
    return choose(source.k_shift == kWholeAxis, kNoScale, value);
  }

  Source sources_[greater(kLoads, 1)];
};

// Zero points go straight to registers: those of kCount columns to each lane.
template <int kCount>
class ZeroPoints {
 public:
  // `column_of` gives the output's column for each index.
  template <typename ColumnOf>
  CK_DEVICE ZeroPoints(const GemmProblem& problem, ColumnOf column_of)
      : present_(problem.b_zero.present()),
        k_shift_(problem.b_zero.k_shift),
        k_stride_(static_cast<uint32_t>(problem.b_zero.k_stride)),
        // Where there are none, the weights stand in.
        data_(present_ ? static_cast<const uint8_t*>(problem.b_zero.data) : problem.b.data) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      offsets_[i] = (column_of(i) >> problem.b_zero.row_shift) *
                    static_cast<uint32_t>(problem.b_zero.row_stride);
    }
  }

  [[nodiscard]] CK_DEVICE LoadedElement load(int i, uint32_t k) const {
    uint32_t offset = offsets_[i] + (k >> k_shift_) * k_stride_;
    return {*offset_from(data_, offset), 0};
  }

  [[nodiscard]] CK_DEVICE uint32_t value_of(LoadedElement loaded) const {
    return present_ ? loaded.word >> loaded.shift % 32 & 0xFFU : kInt4DefaultZero;
  }

 private:
  bool present_;
  int k_shift_;
  uint32_t k_stride_;
  const uint8_t* data_;
  uint32_t offsets_[kCount];
};

}  // namespace torch_ck::gpu::tile
