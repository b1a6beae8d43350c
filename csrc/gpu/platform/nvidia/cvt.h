// Conversion instructions that `quantize` uses.
#pragma once

#include <cstdint>

#include "gpu/platform/primitives.h"

namespace torch_ck::gpu {

CK_DEVICE float cvt_f32_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// These two need sm_89.
CK_DEVICE uint16_t cvt_rn_satfinite_e4m3x2_f32(float high, float low) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}

CK_DEVICE uint16_t cvt_rn_satfinite_e5m2x2_f32(float high, float low) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}

}  // namespace torch_ck::gpu
