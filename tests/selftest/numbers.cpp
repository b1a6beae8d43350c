#include "selftest/numbers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>

namespace torch_ck::gpu::selftest {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct FloatFormat {
  int bits;
  int mantissa_bits;
  int bias;
  uint32_t largest_code;
  uint32_t nan_code;  // zero where there is none
  bool has_infinity;

  [[nodiscard]] uint32_t sign_bit() const { return 1U << (bits - 1); }
};

FloatFormat float_format(Format format) {
  switch (format) {
    case Format::kFloat32: return {32, 23, 127, 0x7F7FFFFF, 0x7FC00000, true};
    case Format::kBFloat16: return {16, 7, 127, 0x7F7F, 0x7FC0, true};
    case Format::kFloat16: return {16, 10, 15, 0x7BFF, 0x7E00, true};
    case Format::kE4M3: return {8, 3, 7, 0x7E, 0x7F, false};
    case Format::kE4M3Fnuz: return {8, 3, 8, 0x7F, 0x80, false};
    case Format::kE5M2: return {8, 2, 15, 0x7B, 0x7F, true};
    case Format::kE5M2Fnuz: return {8, 2, 16, 0x7F, 0x80, false};
    case Format::kFp4: return {4, 1, 1, 0x7, 0, false};
    default: throw std::logic_error("not a floating-point format");
  }
}

double float_value(const FloatFormat& format, uint32_t code) {
  if (format.nan_code != 0 && code == format.nan_code) return kNan;
  const uint32_t body = code & (format.sign_bit() - 1);
  const double sign = body == code ? 1 : -1;
  if (body > format.largest_code) {
    return format.has_infinity && body == format.largest_code + 1 ? sign * HUGE_VAL : kNan;
  }
  const auto exponent = static_cast<int>(body >> format.mantissa_bits);
  const uint32_t one = 1U << format.mantissa_bits;
  const uint32_t significand = body % one + (exponent == 0 ? 0 : one);
  return sign * std::ldexp(significand, std::max(exponent, 1) - format.bias - format.mantissa_bits);
}

uint32_t float_code(const FloatFormat& format, double value) {
  if (std::isnan(value)) return format.nan_code;
  const double magnitude = std::min(std::abs(value), float_value(format, format.largest_code));
  const int lowest = 1 - format.bias;
  const int exponent = magnitude == 0 ? lowest : std::max(std::ilogb(magnitude), lowest);
  const double steps = std::nearbyint(std::ldexp(magnitude, format.mantissa_bits - exponent));
  const uint32_t body = (static_cast<uint32_t>(exponent - lowest) << format.mantissa_bits) +
                        static_cast<uint32_t>(steps);
  const uint32_t code = std::signbit(value) ? body + format.sign_bit() : body;
  return code == format.nan_code ? 0 : code;  // FNUZ has no negative zero
}

int nearest_integer(double value, double low, double high) {
  return std::isnan(value) ? 0 : static_cast<int>(std::nearbyint(std::clamp(value, low, high)));
}

}  // namespace

const char* name_of(Format format) {
  switch (format) {
    case Format::kFloat32: return "f32";
    case Format::kBFloat16: return "bf16";
    case Format::kFloat16: return "f16";
    case Format::kE4M3: return "e4m3";
    case Format::kE4M3Fnuz: return "e4m3fnuz";
    case Format::kE5M2: return "e5m2";
    case Format::kE5M2Fnuz: return "e5m2fnuz";
    case Format::kInt8: return "int8";
    case Format::kInt4: return "int4";
    case Format::kFp4: return "fp4";
    case Format::kE8M0: return "e8m0";
    case Format::kUInt8: break;
  }
  return "uint8";
}

double value_of(Format format, uint32_t code) {
  switch (format) {
    case Format::kInt8: return code < 128 ? code : code - 256.0;
    case Format::kInt4: return code - 8.0;
    case Format::kUInt8: return code;
    case Format::kE8M0: return code == 255 ? kNan : std::ldexp(1.0, static_cast<int>(code) - 127);
    default: return float_value(float_format(format), code);
  }
}

uint32_t code_of(Format format, double value) {
  switch (format) {
    case Format::kInt8: return (nearest_integer(value, -128, 127) + 256) % 256;
    case Format::kInt4: return nearest_integer(value, -8, 7) + 8;
    case Format::kUInt8: return nearest_integer(value, 0, 255);
    case Format::kE8M0:
      if (std::isnan(value)) return 255;
      return nearest_integer(std::ceil(std::log2(value)), -127, 127) + 127;
    default: return float_code(float_format(format), value);
  }
}

double limit_of(Format format) { return value_of(format, code_of(format, HUGE_VAL)); }

uint32_t read_code(const std::vector<uint8_t>& bytes, Format format, int64_t index) {
  if (bits_of(format) == 4) return bytes.at(index / 2) >> (index % 2 * 4) & 15U;
  const int size = bits_of(format) / 8;
  uint32_t code = 0;
  std::memcpy(&code, &bytes.at(index * size), size);
  return code;
}

void write_code(std::vector<uint8_t>& bytes, Format format, int64_t index, uint32_t code) {
  if (bits_of(format) == 4) {
    uint8_t& pair = bytes.at(index / 2);
    pair = static_cast<uint8_t>(index % 2 == 0 ? (pair & 0xF0U) | code : (pair & 15U) | code << 4);
    return;
  }
  const int size = bits_of(format) / 8;
  std::memcpy(&bytes.at(index * size), &code, size);
}

}  // namespace torch_ck::gpu::selftest
