// Models of the approximate instructions: exact, but for flushing subnormals.
#pragma once

#include <cmath>

namespace torch_ck::gpu {

inline float flushed(float x) {
  return std::fpclassify(x) == FP_SUBNORMAL ? std::copysign(0.0F, x) : x;
}

inline float approximate_exp2(float x) { return flushed(std::exp2(x)); }
inline float approximate_rcp(float x) { return flushed(1 / flushed(x)); }
inline float approximate_rsqrt(float x) { return 1 / std::sqrt(flushed(x)); }

}  // namespace torch_ck::gpu
