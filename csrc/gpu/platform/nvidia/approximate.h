// The special function unit, good to two units in the last place. It flushes subnormals.
#pragma once

#include "gpu/platform/primitives.h"

namespace torch_ck::gpu {

#define CK_APPROXIMATE(name, instruction)                               \
  CK_DEVICE float name(float x) {                                       \
    float result;                                                       \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x)); \
    return result;                                                      \
  }

CK_APPROXIMATE(approximate_exp2, "ex2")
CK_APPROXIMATE(approximate_rcp, "rcp")
CK_APPROXIMATE(approximate_rsqrt, "rsqrt")

#undef CK_APPROXIMATE

}  // namespace torch_ck::gpu
