// One thread's share of `quantize`: 16 consecutive elements of a row, which always share a scale.
#pragma once

#include <cstdint>

#include "core/quantize.h"
#include "gpu/platform/convert.h"
#include "gpu/platform/encode.h"
#include "gpu/platform/words.h"

namespace torch_ck::gpu {

inline constexpr int kPieceShift = 4;
inline constexpr int kPieceElements = 1 << kPieceShift;

// Over each aligned run of `lanes` lanes, a power of two.
CK_DEVICE uint32_t largest_across(int lanes, uint32_t largest) {
  for (int step = 1; step < lanes; step *= 2)
    largest = greater(largest, shuffle_xor(largest, step));
  return largest;
}

// Whether divide() and encode_words() give the bytes of quantize_element().
CK_DEVICE bool is_moderate(float scale, uint32_t largest) {
  constexpr float kModerate = 0x1p60F;
  return scale > 1 / kModerate && scale < kModerate && largest < bit_cast<uint32_t>(kModerate);
}

// A product with the rounded reciprocal, corrected by its exact remainder, is the correctly
// rounded quotient unless something overflows. A quotient that underflows encodes as zero anyway,
// and this order of signs keeps a negative zero.
template <int kCount>
CK_DEVICE void divide(float (&values)[kCount], float scale) {
  const float reciprocal = 1 / scale;
#pragma unroll
  for (float& value : values) {
    const float estimate = value * reciprocal;
    const float excess = __builtin_fmaf(estimate, scale, -value);
    value = __builtin_fmaf(-excess, reciprocal, estimate);
  }
}

template <Format kFormat, int kCount>
CK_DEVICE auto encode_words(const float (&values)[kCount]) {
  constexpr int kPerWord = 32 / bits_of(kFormat);
  Words<kCount / kPerWord> words;
#pragma unroll
  for (int i = 0; i < kCount / kPerWord; ++i)
    words[i] = encode_word<kFormat>(&values[i * kPerWord]);
  return words;
}

// A whole, aligned piece lives in registers between one load and one store. Any other, and any with
// extreme values, goes element by element through the definitions in core/quantize.h.
class Piece {
 public:
  // Starts to load the piece. One that is not `present` holds nothing and stores nothing.
  CK_DEVICE Piece(const QuantizeProblem& problem, int64_t row, int index, bool present) {
    if (!present) return;
    const int column = index << kPieceShift;
    const int packing = bits_of(problem.format) == 4 ? 1 : 0;
    x_ = static_cast<const uint8_t*>(problem.x) +
         (row * problem.x_row_stride + column) * (bits_of(problem.x_format) / 8);
    q_ = problem.q + ((row * problem.k + column) >> packing);
    count_ = lesser(problem.k - column, kPieceElements);
    const uintptr_t address_bits = reinterpret_cast<uintptr_t>(x_) | reinterpret_cast<uintptr_t>(q_)
                                                                         << packing;
    in_registers_ = count_ == kPieceElements && address_bits % 16 == 0;
    if (!in_registers_) return;
    pairs_or_low_ = load_vector<kHalf>(x_);
    if (problem.x_format == Format::kFloat32) high_ = load_vector<kHalf>(x_ + sizeof(high_));
  }

  // The greatest magnitude_bits() of its elements. This waits for the load, and store() needs it.
  CK_DEVICE uint32_t find_largest(const QuantizeProblem& problem) {
    if (in_registers_) {
      float values[kPieceElements];
      unpack(problem.x_format, values);
#pragma unroll
      for (const float value : values) include(value);
    } else {
#pragma unroll 1
      for (int i = 0; i < count_; ++i) include(element(problem, i));
    }
    return largest_;
  }

  CK_DEVICE void store(const QuantizeProblem& problem, float scale) const {
    if (!in_registers_ || !is_moderate(scale, largest_)) {
      store_by_element(problem, scale);
      return;
    }
    float values[kPieceElements];
    unpack(problem.x_format, values);
    divide(values, scale);
    switch (problem.format) {
      case Format::kE4M3: store_words<Format::kE4M3>(values); break;
      case Format::kE4M3Fnuz: store_words<Format::kE4M3Fnuz>(values); break;
      case Format::kE5M2: store_words<Format::kE5M2>(values); break;
      case Format::kE5M2Fnuz: store_words<Format::kE5M2Fnuz>(values); break;
      case Format::kInt8: store_words<Format::kInt8>(values); break;
      case Format::kInt4: store_words<Format::kInt4>(values); break;
      default: store_words<Format::kFp4>(values);
    }
  }

 private:
  static constexpr int kHalf = kPieceElements / 2;

  CK_DEVICE void include(float value) { largest_ = greater(largest_, magnitude_bits(value)); }

  CK_DEVICE void unpack(Format format, float (&values)[kPieceElements]) const {
    if (format == Format::kFloat32) {
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        values[i] = bit_cast<float>(pairs_or_low_[i]);
        values[kHalf + i] = bit_cast<float>(high_[i]);
      }
    } else if (format == Format::kBFloat16) {
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        values[2 * i] = bit_cast<float>(pairs_or_low_[i] << 16);
        values[2 * i + 1] = bit_cast<float>(pairs_or_low_[i] & 0xFFFF0000U);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kHalf; ++i) {
        values[2 * i] = float16_value(pairs_or_low_[i]);
        values[2 * i + 1] = float16_value(pairs_or_low_[i] >> 16);
      }
    }
  }

  template <Format kFormat>
  CK_DEVICE void store_words(const float (&values)[kPieceElements]) const {
    *reinterpret_cast<Words<kPieceElements * bits_of(kFormat) / 32>*>(q_) =
        encode_words<kFormat>(values);
  }

  [[nodiscard]] CK_DEVICE float element(const QuantizeProblem& problem, int i) const {
    const uint32_t code = load_code(x_, problem.x_format, i);
    if (problem.x_format == Format::kFloat16) return float16_value(code);
    return bit_cast<float>(problem.x_format == Format::kBFloat16 ? code << 16 : code);
  }

  CK_DEVICE void store_by_element(const QuantizeProblem& problem, float scale) const {
    uint32_t previous = 0;
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const uint32_t code = quantize_element(element(problem, i), scale, problem.format);
      if (bits_of(problem.format) == 8) {
        q_[i] = static_cast<uint8_t>(code);
      } else if (i % 2 == 1) {
        q_[i / 2] = static_cast<uint8_t>(code << 4 | previous);
      }
      previous = code;
    }
  }

  const uint8_t* x_ = nullptr;
  uint8_t* q_ = nullptr;
  int count_ = 0;
  bool in_registers_ = false;
  uint32_t largest_ = 0;
  Words<kHalf> pairs_or_low_;  // all 16-bit elements, or the first half of float32 ones
  Words<kHalf> high_;
};

}  // namespace torch_ck::gpu
