// One thread's share of `quantize`: 16 consecutive elements of a row, which always share a scale.
#pragma once

#include <cstdint>

#include "core/quantize.h"
#include "tile/encode.h"
#include "tile/primitives.h"

namespace torch_ck::tile {

inline constexpr int kPieceShift = 4;
inline constexpr int kPieceElements = 1 << kPieceShift;

// A whole, aligned piece lives in registers between one load and one store. Any other, and any with
// extreme values, goes element by element through the definitions in core/quantize.h.
class Piece {
 public:
  // Loads the piece. One that is not `present` holds nothing and stores nothing.
  CK_DEVICE Piece(const QuantizeProblem& problem, int64_t row, int index, bool present) {
    if (!present) return;
    const int column = index << kPieceShift;
    const int packing = bits_of(problem.format) == 4 ? 1 : 0;
    x_ = static_cast<const uint8_t*>(problem.x) +
         (row * problem.x_row_stride + column) * (bits_of(problem.x_format) / 8);
    q_ = problem.q + ((row * problem.k + column) >> packing);
    count_ = lesser(problem.k - column, int{kPieceElements});
    const uintptr_t address_bits = reinterpret_cast<uintptr_t>(x_) | reinterpret_cast<uintptr_t>(q_)
                                                                         << packing;
    in_registers_ = count_ == kPieceElements && address_bits % 16 == 0;
    if (in_registers_) {
      load(problem.x_format);
    } else {
#pragma unroll 1
      for (int i = 0; i < count_; ++i) include(element(problem, i));
    }
  }

  // The greatest magnitude_bits() of its elements.
  [[nodiscard]] CK_DEVICE uint32_t largest() const { return largest_; }

  CK_DEVICE void store(const QuantizeProblem& problem, float scale) {
    constexpr float kModerate = 0x1p60F;
    if (!(in_registers_ && scale > 1 / kModerate && scale < kModerate &&
          largest_ < bit_cast<uint32_t>(float{kModerate}))) {
      store_by_element(problem, scale);
      return;
    }
    divide(scale);
    switch (problem.format) {
      case Format::kE4M3: store_words<Format::kE4M3>(); break;
      case Format::kE4M3Fnuz: store_words<Format::kE4M3Fnuz>(); break;
      case Format::kE5M2: store_words<Format::kE5M2>(); break;
      case Format::kE5M2Fnuz: store_words<Format::kE5M2Fnuz>(); break;
      case Format::kInt8: store_words<Format::kInt8>(); break;
      case Format::kInt4: store_words<Format::kInt4>(); break;
      default: store_words<Format::kFp4>();
    }
  }

 private:
  // Aligned so that it moves in accesses of up to 16 bytes.
  template <int kCount>
  struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
    uint32_t at[kCount];
  };

  CK_DEVICE void include(float value) { largest_ = greater(largest_, magnitude_bits(value)); }

  CK_DEVICE void load(Format format) {
    if (format == Format::kFloat32) {
      const auto words = *reinterpret_cast<const Words<kPieceElements>*>(x_);
#pragma unroll
      for (int i = 0; i < kPieceElements; ++i) values_[i] = bit_cast<float>(words.at[i]);
    } else {
      const auto words = *reinterpret_cast<const Words<kPieceElements / 2>*>(x_);
      if (format == Format::kBFloat16) {
#pragma unroll
        for (int i = 0; i < kPieceElements; ++i) {
          const uint32_t pair = words.at[i / 2];
          values_[i] = bit_cast<float>(i % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kPieceElements; ++i) {
          values_[i] = float_from_half(static_cast<uint16_t>(words.at[i / 2] >> (i % 2 * 16)));
        }
      }
    }
#pragma unroll
    for (const float value : values_) include(value);
  }

  // A product with the rounded reciprocal, corrected by its exact remainder, is the correctly
  // rounded quotient unless something overflows. A quotient that underflows encodes as zero anyway,
  // and this order of signs keeps a negative zero.
  CK_DEVICE void divide(float scale) {
    const float reciprocal = 1 / scale;
#pragma unroll
    for (float& value : values_) {
      const float estimate = value * reciprocal;
      const float excess = __builtin_fmaf(estimate, scale, -value);
      value = __builtin_fmaf(-excess, reciprocal, estimate);
    }
  }

  template <Format kFormat>
  CK_DEVICE void store_words() const {
    constexpr int kPerWord = 32 / bits_of(kFormat);
    constexpr int kCount = kPieceElements / kPerWord;
    Words<kCount> words;
#pragma unroll
    for (int i = 0; i < kCount; ++i) words.at[i] = encode_word<kFormat>(&values_[i * kPerWord]);
    *reinterpret_cast<Words<kCount>*>(q_) = words;
  }

  [[nodiscard]] CK_DEVICE float element(const QuantizeProblem& problem, int i) const {
    const uint32_t code = load_code(x_, problem.x_format, i);
    if (problem.x_format == Format::kFloat16) return float_from_half(static_cast<uint16_t>(code));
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
  float values_[kPieceElements];
};

}  // namespace torch_ck::tile
