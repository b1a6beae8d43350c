// What the interleaved loop must know of a column, beyond its 4-bit weights, to widen them. It goes
// straight to the registers of the lane that has those weights, kLoads values to a stage.
//
// Words of weights are numbered within a lane's share of the stage. The loop calls prepare() for
// each before its first begin_pair(); with kPreparesEarly, as soon as the column's word before it
// is done.
#pragma once

#include "gpu/tile/pipelined/scales.h"

namespace torch_ck::gpu::tile {

// Takes the zero points off. The scales apply to the sums.
template <typename C>
class Int4Widener {
 public:
  static constexpr int kLoads = C::kHasZeros ? C::kFragmentsN : 0;
  static constexpr bool kPreparesEarly = false;
  static constexpr float kDivisor = 1;
  using Loaded = LoadedElement;

  // `column_of` gives the output's column for each fragment.
  template <typename ColumnOf>
  CK_DEVICE Int4Widener(const GemmProblem& problem, ColumnOf column_of)
      : source_(problem, column_of) {}

  CK_DEVICE void fill_table(const GemmProblem& /*problem*/) {}
  [[nodiscard]] CK_DEVICE Loaded load(int i, uint32_t k) const { return source_.load(i, k); }
  [[nodiscard]] CK_DEVICE Loaded load_first(int i, uint32_t k, uint32_t /*k_end*/) const {
    return load(i, k);
  }

  CK_DEVICE void prepare(int fn, int word, const Loaded* loaded) {
    if (word != 0) return;
    zeros_[fn] = source_.value_of(loaded[fn]);
    pin_here(zeros_[fn]);
  }

  CK_DEVICE void begin_pair(int fn, uint32_t codes, int pair) {
    pair_ = begin_int4_pair<C::kMath>(codes, pair, zeros_[fn]);
  }

  [[nodiscard]] CK_DEVICE uint32_t finish_pair() const { return finish_int4_pair<C::kMath>(pair_); }

 private:
  ZeroPoints<C::kFragmentsN> source_;
  uint32_t zeros_[C::kFragmentsN];
  Words<2> pair_;
};

// Looks the weights up among their scale's eight products, which is exact for every scale and needs
// no branch. The scales' codes lie side by side, and are loaded four at a time.
template <typename C>
class Fp4Widener {
  static constexpr int kChunkCodes = 2 * kChunkBytes / C::kGroup;
  static constexpr int kCodeStride = Lanes::kGroups * kChunkCodes;  // between a lane's chunks
  using Table = Nvfp4Table<C::kMath>;

 public:
  static constexpr int kLoads = C::kFragmentsN * ((C::kPieces - 1) * kCodeStride / 4 + 1);
  static constexpr bool kPreparesEarly = true;  // to hide the read from the LDS
  static constexpr float kDivisor = C::kIsNvfp4 ? kNvfp4Divisor : kMxfp4Divisor;
  using Loaded = uint32_t;

  template <typename ColumnOf>
  CK_DEVICE Fp4Widener(const GemmProblem& problem, ColumnOf column_of)
      : data_(static_cast<const uint8_t*>(problem.b_scale.data)) {
    const auto row_stride = static_cast<uint32_t>(problem.b_scale.row_stride);
#pragma unroll
    for (int fn = 0; fn < C::kFragmentsN; ++fn) {
      offsets_[fn] = (column_of(fn) >> problem.b_scale.row_shift) * row_stride + lane_offset();
    }
  }

  // A barrier must follow.
  CK_DEVICE void fill_table(const GemmProblem& problem) {
    shared<Table>().fill(C::kIsNvfp4 ? problem.b_scale.format : Format::kE8M0, C::kThreads,
                         kDivisor);
  }

  [[nodiscard]] CK_DEVICE Loaded load(int i, uint32_t k) {
    const uint8_t* codes = data_ + k / C::kGroup + i / C::kFragmentsN * 4;
    return load_whole<Loaded>(offset_from(codes, offsets_[i % C::kFragmentsN]));
  }

  // For a stage that may reach past `k_end`, where the last code repeats.
  [[nodiscard]] CK_DEVICE Loaded load_first(int i, uint32_t k, uint32_t k_end) const {
    const uint32_t row = offsets_[i % C::kFragmentsN] - lane_offset();
    const uint32_t first = k / C::kGroup + i / C::kFragmentsN * 4 + lane_offset();
    Loaded codes = 0;
#pragma unroll
    for (int byte = 0; byte < 4; ++byte) {
      codes |= Loaded{data_[row + lesser(first + byte, (k_end - 1) / C::kGroup)]} << 8 * byte;
    }
    return codes;
  }

  CK_DEVICE void prepare(int fn, int word, const Loaded* loaded) {
    if (8 * word % C::kGroup != 0) return;
    const int byte = word / 4 * kCodeStride + word % 4 * 8 / C::kGroup;
    const int shift = 8 * (byte % 4 + Lanes::group() * kChunkCodes % 4);
    const uint32_t code = loaded[byte / 4 * C::kFragmentsN + fn] >> shift & 0xFFU;
    products_[fn] = shared<Table>().factors[code];
  }

  CK_DEVICE void begin_pair(int fn, uint32_t codes, int pair) {
    pair_ = widen_nvfp4<C::kMath>(codes, products_[fn])[pair];
  }

  [[nodiscard]] CK_DEVICE uint32_t finish_pair() const { return pair_; }

 private:
  static CK_DEVICE uint32_t lane_offset() { return Lanes::group() * kChunkCodes / 4 * 4; }

  const uint8_t* data_;
  uint32_t offsets_[C::kFragmentsN];
  Nvfp4Factor products_[C::kFragmentsN];
  uint32_t pair_;
};

template <typename C>
using WidenerOf = std::conditional_t<C::kLooksUpFp4, Fp4Widener<C>, Int4Widener<C>>;

}  // namespace torch_ck::gpu::tile
