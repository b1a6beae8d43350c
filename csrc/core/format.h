// Number formats, and the scalar conversions that define them. Vector and hardware conversions in
// the backends must give the same values.
#pragma once

#include <cstdint>

#include "core/base.h"

namespace torch_ck {

enum class Format : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kE4M3,
  kE4M3Fnuz,
  kE5M2,
  kE5M2Fnuz,
  kInt8,
  kInt4,   // nibble minus 8, or minus a zero point; the low nibble is the even element
  kFp4,    // e2m1; the low nibble is the even element
  kE8M0,   // scales only: byte x is 2^(x - 127), and 255 is NaN
  kUInt8,  // zero points only
};

inline constexpr int kInt4DefaultZero = 8;

CK_HOST_DEVICE constexpr int bits_of(Format format) {
  switch (format) {
    case Format::kFloat32: return 32;
    case Format::kBFloat16:
    case Format::kFloat16: return 16;
    case Format::kInt4:
    case Format::kFp4: return 4;
    default: return 8;
  }
}

CK_HOST_DEVICE constexpr bool is_fp8(Format format) {
  return format == Format::kE4M3 || format == Format::kE4M3Fnuz || format == Format::kE5M2 ||
         format == Format::kE5M2Fnuz;
}

// The magnitude onto which `quantize` maps a block's largest element.
CK_HOST_DEVICE constexpr float largest_value(Format format) {
  switch (format) {
    case Format::kE4M3: return 448.0F;
    case Format::kE4M3Fnuz: return 240.0F;
    case Format::kE5M2:
    case Format::kE5M2Fnuz: return 57344.0F;
    case Format::kFloat16: return 65504.0F;
    case Format::kInt8: return 127.0F;
    case Format::kInt4: return 7.0F;
    case Format::kFp4: return 6.0F;
    case Format::kBFloat16: return 0x1.fep127F;
    case Format::kE8M0: return 0x1p127F;
    default: return 0x1.fffffep127F;
  }
}

namespace detail {

inline constexpr uint32_t kInfinityBits = 0x7F800000U;
inline constexpr uint32_t kNanBits = 0x7FC00000U;
inline constexpr uint32_t kMagnitudeMask = 0x7FFFFFFFU;

CK_HOST_DEVICE float power_of_two(int exponent) {
  return bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

// The value of a finite code without its sign. Avoids fp32 subnormals, which a CPU may flush.
CK_HOST_DEVICE float decode_magnitude(uint32_t code, int mantissa_bits, int bias) {
  if (code >> mantissa_bits == 0) {
    return static_cast<float>(code) * power_of_two(1 - bias - mantissa_bits);
  }
  return bit_cast<float>((code << (23 - mantissa_bits)) +
                         (static_cast<uint32_t>(127 - bias) << 23));
}

// The nearest code, ties to even, of a magnitude that is in range.
CK_HOST_DEVICE uint32_t encode_magnitude(float magnitude, int mantissa_bits, int bias) {
  const int dropped = 23 - mantissa_bits;
  if (magnitude < power_of_two(1 - bias)) {
    // The sum's last place is the format's subnormal step, so the addition does the rounding.
    const float anchor = power_of_two(1 - bias + dropped);
    return bit_cast<uint32_t>(magnitude + anchor) - bit_cast<uint32_t>(anchor);
  }
  const uint32_t bits = bit_cast<uint32_t>(magnitude) - (static_cast<uint32_t>(127 - bias) << 23);
  return (bits + (1U << (dropped - 1)) - 1 + ((bits >> dropped) & 1U)) >> dropped;
}

CK_HOST_DEVICE float with_sign(float magnitude, uint32_t sign) {
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | (sign << 31));
}

CK_HOST_DEVICE float decode_float16(uint32_t code) {
  const uint32_t body = code & 0x7FFFU;
  const float special = bit_cast<float>(body == 0x7C00U ? kInfinityBits : kNanBits);
  return with_sign(body >= 0x7C00U ? special : decode_magnitude(body, 10, 15), code >> 15);
}

// `value` is not NaN. Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
CK_HOST_DEVICE int round_within(float value, float low, float high) {
  return bit_cast<int>(lesser(greater(value, low), high) + 0x1.8p23F) - 0x4B400000;
}

}  // namespace detail

CK_HOST_DEVICE float quiet_nan() { return bit_cast<float>(detail::kNanBits); }

CK_HOST_DEVICE uint32_t magnitude_bits(float value) {
  return bit_cast<uint32_t>(value) & detail::kMagnitudeMask;
}

CK_HOST_DEVICE bool is_nan(float value) { return magnitude_bits(value) > detail::kInfinityBits; }

CK_HOST_DEVICE bool is_finite(float value) { return magnitude_bits(value) < detail::kInfinityBits; }

// The exact value of a code, which holds the format's bits and nothing above them.
CK_HOST_DEVICE float decode(Format format, uint32_t code) {
  using detail::decode_magnitude;
  using detail::with_sign;
  const uint32_t body = code & 0x7FU;
  switch (format) {
    case Format::kFloat32: return bit_cast<float>(code);
    case Format::kBFloat16: return bit_cast<float>(code << 16);
    case Format::kFloat16: return detail::decode_float16(code);
    case Format::kE5M2: return detail::decode_float16(code << 8);
    case Format::kE4M3:
      return body == 0x7FU ? quiet_nan() : with_sign(decode_magnitude(body, 3, 7), code >> 7);
    case Format::kE4M3Fnuz:
      return code == 0x80U ? quiet_nan() : with_sign(decode_magnitude(body, 3, 8), code >> 7);
    case Format::kE5M2Fnuz:
      return code == 0x80U ? quiet_nan() : with_sign(decode_magnitude(body, 2, 16), code >> 7);
    case Format::kInt8: return static_cast<float>(static_cast<int8_t>(code));
    case Format::kInt4: return static_cast<float>(static_cast<int>(code) - kInt4DefaultZero);
    case Format::kFp4: return with_sign(decode_magnitude(code & 7U, 1, 1), code >> 3);
    case Format::kE8M0:
      return code == 0xFFU ? quiet_nan() : bit_cast<float>(code == 0 ? 1U << 22 : code << 23);
    case Format::kUInt8: break;
  }
  return static_cast<float>(code);
}

// Rounds to nearest even into bfloat16; overflow gives infinity.
CK_HOST_DEVICE uint32_t encode_bfloat16(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  return is_nan(value) ? 0x7FC0U : (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
}

// Rounds to nearest even into float16; overflow gives infinity.
CK_HOST_DEVICE uint32_t encode_float16(float value) {
  if (is_nan(value)) return 0x7E00U;
  const float magnitude = lesser(bit_cast<float>(magnitude_bits(value)), 65536.0F);
  return (bit_cast<uint32_t>(value) >> 31 << 15) | detail::encode_magnitude(magnitude, 10, 15);
}

// The code nearest to `value`, ties to even. Formats of 8 bits or fewer saturate, and give NaN
// their NaN code, or zero if they have none. E8M0 rounds a positive value upwards.
CK_HOST_DEVICE uint32_t encode(Format format, float value) {
  using detail::encode_magnitude;
  const bool nan = is_nan(value);
  const uint32_t sign = bit_cast<uint32_t>(value) >> 31;
  const float magnitude = lesser(bit_cast<float>(magnitude_bits(value)), largest_value(format));
  switch (format) {
    case Format::kBFloat16: return encode_bfloat16(value);
    case Format::kFloat16: return encode_float16(value);
    case Format::kE4M3: return nan ? 0x7FU : sign << 7 | encode_magnitude(magnitude, 3, 7);
    case Format::kE5M2: return nan ? 0x7FU : sign << 7 | encode_magnitude(magnitude, 2, 15);
    case Format::kE4M3Fnuz:
    case Format::kE5M2Fnuz: {
      if (nan) return 0x80U;
      const uint32_t body = format == Format::kE4M3Fnuz ? encode_magnitude(magnitude, 3, 8)
                                                        : encode_magnitude(magnitude, 2, 16);
      return body == 0 ? 0 : sign << 7 | body;  // negative zero would read as NaN
    }
    case Format::kInt8: return nan ? 0 : detail::round_within(value, -128.0F, 127.0F) & 0xFF;
    case Format::kInt4:
      return kInt4DefaultZero + (nan ? 0 : detail::round_within(value, -8.0F, 7.0F));
    case Format::kFp4: return nan ? 0 : sign << 3 | encode_magnitude(magnitude, 1, 1);
    case Format::kE8M0: {
      const auto bits = bit_cast<uint32_t>(magnitude);
      if (nan) return 0xFFU;
      return bits <= 1U << 22 ? 0 : (bits + 0x7FFFFFU) >> 23;
    }
    default: return bit_cast<uint32_t>(value);
  }
}

// The code at `index` in an array of 8-, 16- or 32-bit elements.
CK_HOST_DEVICE uint32_t load_code(const void* data, Format format, int64_t index) {
  switch (bits_of(format)) {
    case 32: return static_cast<const uint32_t*>(data)[index];
    case 16: return static_cast<const uint16_t*>(data)[index];
    default: return static_cast<const uint8_t*>(data)[index];
  }
}

CK_HOST_DEVICE void store_code(void* data, Format format, int64_t index, uint32_t code) {
  switch (bits_of(format)) {
    case 32: static_cast<uint32_t*>(data)[index] = code; break;
    case 16: static_cast<uint16_t*>(data)[index] = static_cast<uint16_t>(code); break;
    default: static_cast<uint8_t*>(data)[index] = static_cast<uint8_t>(code);
  }
}

}  // namespace torch_ck
