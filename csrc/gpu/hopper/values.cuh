// Reading scales and biases, and writing results, in whichever dtype the call has.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "core/layout.h"

namespace torch_ck::gpu::hopper {

// Values that go with B, of which each expert has its own.
struct ExpertValues : BlockValues {
  uint32_t expert_stride = 0;  // in elements
};

// BlockValues::index() in 32 bits, which the planner has checked to be enough.
__device__ inline uint32_t index_in(const BlockValues& values, uint32_t row, uint32_t k = 0) {
  return (row >> values.row_shift) * static_cast<uint32_t>(values.row_stride) +
         (k >> values.k_shift) * static_cast<uint32_t>(values.k_stride);
}

// Loads every value before it decodes any, so that the loads overlap. Indices count from `first`.
template <int kCount, typename IndexOf>
__device__ void gather(float (&result)[kCount], const BlockValues& values, float if_absent,
                       IndexOf index_of, uint32_t first = 0) {
  if (values.present() && values.format == Format::kFloat32) {
    const float* start = static_cast<const float*>(values.data) + first;
    asm("" : "+l"(start));  // leaves one multiply-add to each address
    __builtin_assume(__isGlobal(start));
#pragma unroll
    for (int i = 0; i < kCount; ++i) result[i] = start[index_of(i)];
  } else if (!values.present()) {
#pragma unroll
    for (float& value : result) value = if_absent;
  } else {
    const bool wide = bits_of(values.format) == 16;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t index = first + index_of(i);
      result[i] = __uint_as_float(wide ? static_cast<const uint16_t*>(values.data)[index]
                                       : static_cast<const uint8_t*>(values.data)[index]);
    }
    if (values.format == Format::kBFloat16) {
#pragma unroll
      for (float& value : result) value = __uint_as_float(__float_as_uint(value) << 16);
      return;
    }
    if (values.format == Format::kFloat16) {
#pragma unroll
      for (float& value : result) value = __half2float(__ushort_as_half(__float_as_uint(value)));
      return;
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

// Like gather(), for loops that must keep up with scales of any dtype. `read(Code{}, codes)` puts
// the scales' codes into the top bits of words.
template <int kCount, typename Read>
__device__ void load_scales(float (&result)[kCount], const BlockValues& scale, Read read) {
  uint32_t codes[kCount];
  const auto decode_all = [&](auto decode_one) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) result[i] = decode_one(codes[i]);
  };
  if (!scale.present()) {
#pragma unroll
    for (float& value : result) value = 1;
  } else if (scale.format == Format::kFloat32) {
    read(uint32_t{}, codes);
    decode_all([](uint32_t code) { return __uint_as_float(code); });
  } else if (bits_of(scale.format) == 16) {
    read(uint16_t{}, codes);
    if (scale.format == Format::kFloat16) {
      decode_all([](uint32_t code) { return __high2float(bit_cast<__half2>(code)); });
    } else {
      decode_all([](uint32_t code) { return __uint_as_float(code); });
    }
  } else {
    read(uint8_t{}, codes);
    if (scale.format == Format::kE8M0) {
      // The first of fp32's mantissa bits makes 2^-127 of code 0, and NaN of 255.
      decode_all([](uint32_t code) {
        return __uint_as_float(code >> 1 | ((code + (1U << 24)) >> 25 == 0 ? 1U << 22 : 0));
      });
    } else if (scale.format == Format::kE4M3) {
      decode_all([](uint32_t code) {
        return __high2float(__nv_cvt_fp8x2_to_halfraw2(code >> 16, __NV_E4M3));
      });
    } else {
#pragma unroll 1
      for (int round = 0; round < kCount; ++round) {
        const uint32_t decoded = __float_as_uint(decode(scale.format, codes[0] >> 24));
#pragma unroll
        for (int i = 1; i < kCount; ++i) codes[i - 1] = codes[i];
        codes[kCount - 1] = decoded;
      }
      decode_all([](uint32_t code) { return __uint_as_float(code); });
    }
  }
}

// Two results in a 16-bit format, the first in the low half.
__device__ inline uint32_t pack_pair(Format format, float first, float second) {
  return format == Format::kBFloat16 ? bit_cast<uint32_t>(__floats2bfloat162_rn(first, second))
                                     : bit_cast<uint32_t>(__floats2half2_rn(first, second));
}

// Assigning a float to any of these rounds to nearest even.
template <Format kFormat>
using Element =
    std::conditional_t<kFormat == Format::kFloat32, float,
                       std::conditional_t<kFormat == Format::kFloat16, __half, __nv_bfloat16>>;

template <Format kFormat>
__device__ Element<kFormat>* element_at(const Output& out, int row, int column) {
  return static_cast<Element<kFormat>*>(out.data) + row * out.row_stride + column;
}

// Calls `visit` with an output format as a compile-time constant.
template <typename Visit>
__device__ void with_format(Format format, Visit visit) {
  if (format == Format::kBFloat16) {
    visit(std::integral_constant<Format, Format::kBFloat16>{});
  } else if (format == Format::kFloat16) {
    visit(std::integral_constant<Format, Format::kFloat16>{});
  } else {
    visit(std::integral_constant<Format, Format::kFloat32>{});
  }
}

}  // namespace torch_ck::gpu::hopper
