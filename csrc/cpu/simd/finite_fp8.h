// Cheaper decoders for one row's FP8 weights. They take the special codes, NaN and infinity, for
// numbers, while a running maximum watches for them.
#pragma once

#include "cpu/simd/decode.h"

namespace torch_ck::cpu {

template <typename Simd, Format kFormat>
struct SpecialWatch {
  using Ints = typename Simd::Ints;
  using Bytes = typename Simd::Bytes;

  static constexpr uint8_t kMark = kFormat == Format::kE5M2   ? 0xF8
                                   : kFormat == Format::kE4M3 ? 0xFE
                                                              : 0xFF;

  // Turns special codes into kMark or more, and all others into less.
  template <typename Codes>
  CK_INLINE static Codes mark(Codes codes) {
    return kMark == 0xFF ? codes ^ 0x7F : codes + codes;
  }

  CK_INLINE static Bytes watch(Bytes watched, Ints codes) {
    const Bytes marks = mark(as<Bytes>(codes));
    return marks > watched ? marks : watched;
  }

  CK_INLINE static bool is_special(uint8_t code) { return mark(code) >= kMark; }

  CK_INLINE static bool any_special(Bytes watched) {
    return Simd::largest_lane(as<Ints>(watched >= kMark) & 0x01010101) != 0;
  }
};

// Through float16, whose conversion normalizes the subnormal codes.
template <typename Simd, Format kFormat>
struct ConvertedFp8 : SpecialWatch<Simd, kFormat> {
  using Halves = typename Simd::Halves;

  static constexpr float kGain = gain_over_float16(kFormat);
  static constexpr bool kTakesHalves = true;

  CK_INLINE static std::array<typename Simd::Floats, 4> words(Halves raw) {
    constexpr int16_t kSignAndMagnitude = INT16_MIN | 0x3F80;
    std::array<Halves, 2> halves = {Simd::byte_times(128, raw, 0) & kSignAndMagnitude,
                                    (raw >> 1) & kSignAndMagnitude};
    // Keeps them in memory, from where a conversion needs no shuffle.
    asm("" : "+m"(halves));
    const auto* even = reinterpret_cast<const uint8_t*>(halves.data());
    const uint8_t* odd = even + sizeof(Halves);
    return {Simd::load_float16(even), Simd::load_float16(odd),
            Simd::load_float16(even + sizeof(Halves) / 2),
            Simd::load_float16(odd + sizeof(Halves) / 2)};
  }
};

// A code's fields go straight into a float32's, with no new bias, so subnormal codes stay
// subnormal. The activations are lifted instead: from kLeastStreamed to kGreatestOfOneRow, their
// products are then normal.
template <typename Simd, Format kFormat>
struct ShiftedFp8 : SpecialWatch<Simd, kFormat> {
  using Floats = typename Simd::Floats;
  using Ints = typename Simd::Ints;
  using Halves = typename Simd::Halves;

  static constexpr bool kFnuz = kFormat == Format::kE4M3Fnuz || kFormat == Format::kE5M2Fnuz;
  static constexpr int kMantissa = kFormat == Format::kE5M2 || kFormat == Format::kE5M2Fnuz ? 2 : 3;
  static constexpr int kBias = (1 << (6 - kMantissa)) - (kFnuz ? 0 : 1);
  static constexpr float kLift = 0x1p103F;
  static constexpr float kGain = 1 << (127 - 103 - kBias);
  static constexpr bool kTakesHalves = false;

  CK_INLINE static std::array<Floats, 4> words(Ints raw) {
    constexpr int32_t kFields = INT32_MIN | 0x7F << (23 - kMantissa);
    const auto even = as<Ints>(Simd::byte_times(128 >> kMantissa, as<Halves>(raw), 0));
    const auto odd = as<Ints>(as<Halves>(raw) >> (kMantissa + 1));
    return {as<Floats>(even << 16 & kFields), as<Floats>(odd << 16 & kFields),
            as<Floats>(even & kFields), as<Floats>(odd & kFields)};
  }
};

// While it lives, this thread does not take subnormal operands for zeros.
template <bool kNeeded>
class SubnormalOperands {};

#ifdef __x86_64__
template <>
class SubnormalOperands<true> {
 public:
  SubnormalOperands() {
    if (flushed()) _mm_setcsr(state_ & ~_MM_DENORMALS_ZERO_ON);
  }
  ~SubnormalOperands() {
    if (flushed()) _mm_setcsr(state_);
  }

 private:
  [[nodiscard]] bool flushed() const { return (state_ & _MM_DENORMALS_ZERO_ON) != 0; }

  unsigned state_ = _mm_getcsr();
};
#endif

// Calls body(decoder). Only AMD's cores multiply subnormals at full speed.
template <typename Simd, typename Body>
CK_INLINE void with_one_row_decoder(Format format, Body body) {
  using enum Format;
  const auto exact = [&](auto tag) { body(FloatDecoder<Simd, tag.value>{}); };
  with_format<kInt8>(format, exact);
  if (is_amd()) {
    with_format<kE4M3, kE4M3Fnuz, kE5M2, kE5M2Fnuz>(
        format, [&](auto tag) { body(ShiftedFp8<Simd, tag.value>{}); });
  } else {
    with_format<kE4M3, kE4M3Fnuz>(format, [&](auto tag) { body(ConvertedFp8<Simd, tag.value>{}); });
    with_format<kE5M2, kE5M2Fnuz>(format, exact);
  }
}

}  // namespace torch_ck::cpu
