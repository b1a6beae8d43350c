// Reading scales and biases, and writing results, in whichever dtype the call has.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/layout.h"

namespace torch_ck::hopper {

// Loads every value before it decodes any, so that the loads overlap.
template <int kCount, typename IndexOf>
__device__ void gather(float (&result)[kCount], const BlockValues& values, float if_absent,
                       IndexOf index_of) {
  if (!values.present()) {
#pragma unroll
    for (float& value : result) value = if_absent;
  } else if (values.format == Format::kFloat32) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      result[i] = static_cast<const float*>(values.data)[index_of(i)];
  } else {
    const bool wide = bits_of(values.format) == 16;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int64_t index = index_of(i);
      result[i] = __uint_as_float(wide ? static_cast<const uint16_t*>(values.data)[index]
                                       : static_cast<const uint8_t*>(values.data)[index]);
    }
    // Rotating the registers keeps to one copy of the decoder.
#pragma unroll 1
    for (int round = 0; round < kCount; ++round) {
      const float decoded = decode(values.format, __float_as_uint(result[0]));
#pragma unroll
      for (int i = 1; i < kCount; ++i) result[i - 1] = result[i];
      result[kCount - 1] = decoded;
    }
  }
}

// Two results in a 16-bit format, the first in the low half.
__device__ inline uint32_t pack_pair(Format format, float first, float second) {
  return format == Format::kBFloat16 ? bit_cast<uint32_t>(__floats2bfloat162_rn(first, second))
                                     : bit_cast<uint32_t>(__floats2half2_rn(first, second));
}

__device__ inline void store_one(const Output& out, int64_t index, float value) {
  if (out.format == Format::kFloat32) {
    static_cast<float*>(out.data)[index] = value;
  } else {
    static_cast<uint16_t*>(out.data)[index] =
        static_cast<uint16_t>(pack_pair(out.format, value, 0));
  }
}

}  // namespace torch_ck::hopper
