// Exact vector conversions of every format to float32.
//
// A decoder reads a tile in two steps. quarters() transposes, so that vector j holds bytes 4j to
// 4j + 3 of each row. words() turns one such vector into vectors with one row to a lane. They are
// the true values divided by kGain.
#pragma once

#include "cpu/simd/vector.h"

namespace torch_ck::cpu {

// Small floats go through float16, whose conversion normalizes their subnormals.
constexpr float gain_over_float16(Format format) {
  switch (format) {
    case Format::kE4M3: return 0x1p8F;
    case Format::kE4M3Fnuz: return 0x1p7F;
    case Format::kFp4: return 0x1p14F;
    default: return 1.0F;
  }
}

// `code` is the signed byte times 128: two sign bits, then the exponent and the mantissa.
template <Format kFormat, typename Halves>
CK_INLINE Halves fp8_as_float16(Halves code) {
  constexpr int16_t kSecondSign = 0x4000;
  if constexpr (kFormat == Format::kE4M3) {
    // Adding one last place changes the second sign bit for NaN alone, which so keeps it set.
    return code ^ ((code + 0x80) & kSecondSign);
  } else if constexpr (kFormat == Format::kE4M3Fnuz) {
    return (code & ~kSecondSign) | (code == -kSecondSign);
  } else if constexpr (kFormat == Format::kE5M2) {
    return code << 1;
  } else {
    // Half of the E5M2 value: one less in the exponent, or half the bits where they are linear.
    const Halves linear = code & 0x3F80;
    const Halves lowered = (linear << 1) - 0x400;
    return (linear > lowered ? linear : lowered) | (code & INT16_MIN) | (code == -kSecondSign);
  }
}

// Each lane holds one byte.
template <typename Simd, Format kFormat>
CK_INLINE typename Simd::Floats byte_as_float(typename Simd::Ints code) {
  using Floats = typename Simd::Floats;
  if constexpr (kFormat == Format::kE8M0) {
    // Code 0 is the subnormal 2^-127. Code 255 comes out infinite, which times zero is NaN.
    const auto least = splat<typename Simd::Ints>(1 << 22);
    const auto bits = code << 23;
    const auto power = as<Floats>(bits > least ? bits : least);
    return Simd::fma(power, Floats{}, power);
  } else {
    return __builtin_convertvector(code, Floats);
  }
}

// Consecutive elements of 8 bits or more.
template <typename Simd, Format kFormat>
CK_INLINE typename Simd::Floats load_floats(const uint8_t* codes) {
  using Floats = typename Simd::Floats;
  if constexpr (kFormat == Format::kFloat32) {
    return load<Floats>(codes);
  } else if constexpr (kFormat == Format::kBFloat16) {
    return as<Floats>(Simd::load_uint16(codes) << 16);
  } else if constexpr (kFormat == Format::kFloat16) {
    return Simd::load_float16(codes);
  } else if constexpr (is_fp8(kFormat)) {
    const auto halves = fp8_as_float16<kFormat>(Simd::load_int8_into_low_half(codes) << 7);
    return Simd::from_float16(halves)[0] * gain_over_float16(kFormat);
  } else {
    const auto code = Simd::load_int8(codes);
    return byte_as_float<Simd, kFormat>(kFormat == Format::kInt8 ? code : code & 0xFF);
  }
}

template <typename Simd, Format kFormat>
struct FloatDecoder {
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  using Halves = typename Simd::Halves;

  static constexpr int kWords = 32 / bits_of(kFormat);
  static constexpr float kGain = gain_over_float16(kFormat);
  static constexpr bool kTakesHalves =
      is_fp8(kFormat) || kFormat == Format::kFp4 || kFormat == Format::kFloat16;

  CK_INLINE static auto quarters(const uint8_t* rows) {
    if constexpr (kTakesHalves) {
      return Simd::transpose_halves(rows);
    } else {
      return Simd::transpose_words(rows);
    }
  }

  // Each 16-bit lane holds kWords / 2 elements, and the vector's upper half holds the later ones.
  [[nodiscard]] CK_INLINE std::array<Floats, kWords> words(Halves raw) const {
    std::array<Floats, kWords> values;
    CK_UNROLL for (int i = 0; i < kWords / 2; ++i) {
      Halves halves = raw;
      if constexpr (is_fp8(kFormat)) {
        halves = fp8_as_float16<kFormat>(Simd::byte_times(128, raw, i));
      } else if constexpr (kFormat == Format::kFp4) {
        halves = ((raw << (12 - 4 * i)) >> 3) & (INT16_MIN | 0x0E00);
      }
      const auto both = Simd::from_float16(halves);
      values[i] = both[0];
      values[i + kWords / 2] = both[1];
    }
    return values;
  }

  [[nodiscard]] CK_INLINE std::array<Floats, kWords> words(Ints raw) const {
    if constexpr (kFormat == Format::kFloat32) {
      return {as<Floats>(raw)};
    } else if constexpr (kFormat == Format::kBFloat16) {
      return {as<Floats>(raw << 16), as<Floats>(raw & ~0xFFFF)};
    } else {
      std::array<Floats, kWords> values;
      CK_UNROLL for (int i = 0; i < kWords; ++i) {
        const Ints code = (raw << (24 - 8 * i)) >> 24;
        values[i] = byte_as_float<Simd, kFormat>(kFormat == Format::kInt8 ? code : code & 0xFF);
      }
      return values;
    }
  }
};

// A nibble stays where it is, under an exponent that gives its lowest bit the value 1. Subtracting
// that power of two and the zero point together is exact.
template <typename Simd>
struct FloatDecoder<Simd, Format::kInt4> {
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;

  static constexpr int kWords = 8;
  static constexpr float kGain = 1.0F;

  std::array<Floats, 4> offsets;

  CK_INLINE FloatDecoder() { set_zeros(splat<Floats>(float{kInt4DefaultZero})); }

  CK_INLINE static Ints anchor(int nibble) { return splat<Ints>((127 + 23 - 4 * nibble) << 23); }

  CK_INLINE void set_zeros(Floats zeros) {
    CK_UNROLL for (int i = 0; i < 4; ++i) offsets[i] = as<Floats>(anchor(i)) + zeros;
  }

  CK_INLINE static auto quarters(const uint8_t* rows) { return Simd::transpose_words(rows); }

  [[nodiscard]] CK_INLINE std::array<Floats, kWords> words(Ints raw) const {
    std::array<Floats, kWords> values;
    CK_UNROLL for (int i = 0; i < kWords; ++i) {
      const int nibble = i % 4;
      // Under sixteen ones, a single mask leaves both the nibble and its exponent.
      const Ints bits = (i < 4 ? raw : raw >> 16) | ~0xFFFF;
      values[i] = as<Floats>(bits & (anchor(nibble) | 15 << (4 * nibble))) - offsets[nibble];
    }
    return values;
  }
};

}  // namespace torch_ck::cpu
