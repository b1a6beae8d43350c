// Conversions for `quantize`, in hardware where that gives the bytes of core/format.h.
#pragma once

#include <cstdint>

#include "core/format.h"
#include "gpu/platform/primitives.h"

#ifndef __HIP__
#include "gpu/platform/nvidia/cvt.h"
#endif

namespace torch_ck::gpu {

#if defined(__gfx942__) || defined(__gfx950__) || defined(__GFX12__)

CK_DEVICE constexpr bool hardware_encodes(Format format) {
#ifdef __gfx942__
  return format == Format::kE4M3Fnuz || format == Format::kE5M2Fnuz;
#else
  return format == Format::kE4M3 || format == Format::kE5M2;
#endif
}

template <Format kFormat>
CK_DEVICE uint32_t encode_in_hardware(const float* values) {
  // The instruction does not saturate.
  constexpr float kLargest = largest_value(kFormat);
  float v[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) v[i] = __builtin_amdgcn_fmed3f(values[i], -kLargest, kLargest);
  if constexpr (kFormat == Format::kE4M3 || kFormat == Format::kE4M3Fnuz) {
    const int low = __builtin_amdgcn_cvt_pk_fp8_f32(v[0], v[1], 0, false);
    return __builtin_amdgcn_cvt_pk_fp8_f32(v[2], v[3], low, true);
  } else {
    const int low = __builtin_amdgcn_cvt_pk_bf8_f32(v[0], v[1], 0, false);
    return __builtin_amdgcn_cvt_pk_bf8_f32(v[2], v[3], low, true);
  }
}

#elif __CUDA_ARCH__ >= 890

CK_DEVICE constexpr bool hardware_encodes(Format format) {
  return format == Format::kE4M3 || format == Format::kE5M2;
}

template <Format kFormat>
CK_DEVICE uint32_t encode_in_hardware(const float* values) {
  const auto pair = [](float high, float low) -> uint32_t {
    return kFormat == Format::kE4M3 ? cvt_rn_satfinite_e4m3x2_f32(high, low)
                                    : cvt_rn_satfinite_e5m2x2_f32(high, low);
  };
  return pair(values[3], values[2]) << 16 | pair(values[1], values[0]);
}

#else

CK_DEVICE constexpr bool hardware_encodes(Format /*format*/) { return false; }

template <Format kFormat>
CK_DEVICE uint32_t encode_in_hardware(const float* values);

#endif

// The codes of as many finite values as fill 32 bits, the first in the lowest.
template <Format kFormat>
CK_DEVICE uint32_t encode_word(const float* values) {
  if constexpr (hardware_encodes(kFormat)) {
    return encode_in_hardware<kFormat>(values);
  } else {
    constexpr int kBits = bits_of(kFormat);
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 32 / kBits; ++i) {
      if (is_nan(values[i])) __builtin_unreachable();
      word |= encode(kFormat, values[i]) << (i * kBits);
    }
    return word;
  }
}

}  // namespace torch_ck::gpu
