// Models of the conversion instructions.
#pragma once

#include <cstdint>

#include "selftest/numbers.h"

namespace torch_ck::gpu {

inline float cvt_f32_f16(uint16_t bits) { return selftest::value_of(Format::kFloat16, bits); }

inline uint16_t cvt_rn_satfinite_e4m3x2_f32(float high, float low) {
  return selftest::code_of(Format::kE4M3, high) << 8 | selftest::code_of(Format::kE4M3, low);
}

inline uint16_t cvt_rn_satfinite_e5m2x2_f32(float high, float low) {
  return selftest::code_of(Format::kE5M2, high) << 8 | selftest::code_of(Format::kE5M2, low);
}

}  // namespace torch_ck::gpu
