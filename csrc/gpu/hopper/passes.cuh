// The passes over A that may come before a GEMM. A block takes one row.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/hopper/mixed/folding.h"
#include "gpu/hopper/ptx.cuh"
#include "gpu/hopper/values.cuh"

namespace torch_ck::gpu::hopper {

struct PassArguments {
  Operand source;
  int k;
  BlockValues group_scale;
  uint8_t* target;
  int64_t target_stride;
  float dither_gain;  // for 4-bit codes
  float* row_scales;  // written if there are group scales
};

// The GEMM starts beside the pass, prefetches B, and waits for this grid before it reads A. If it
// started while the GEMM before still ran, its blocks would crowd onto the SMs that were free.
__device__ inline void start_pass() {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
}

static __global__ void copy_kernel(const __grid_constant__ PassArguments args) {
  start_pass();
  const uint8_t* const source = args.source.data + blockIdx.x * args.source.row_stride;
  uint8_t* const target = args.target + blockIdx.x * args.target_stride;
  const int64_t bytes = int64_t{args.k} * bits_of(args.source.format) / 8;
  for (int64_t i = threadIdx.x; i < bytes; i += blockDim.x) target[i] = source[i];
}

// A thread loads two runs of eight elements before it widens any. A run has one scale.
inline constexpr int kWidenRun = 8;
inline constexpr int kWidenRuns = 2;

// Writes the block's row times `shift`, and returns the size of the thread's largest result.
template <int kBits>
__device__ float widen_row(const PassArguments& args, const float* values, float shift) {
  using Run = std::conditional_t<kBits == 16, __uint128_t,
                                 std::conditional_t<kBits == 8, uint64_t, uint32_t>>;
  const int m = static_cast<int>(blockIdx.x);
  const uint8_t* const source = args.source.data + m * args.source.row_stride;
  const int64_t source_bytes = int64_t{args.k} * kBits / 8;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(source) | source_bytes) % sizeof(Run) == 0;
  const BlockValues& scale = args.group_scale;
  const uint32_t runs = ceil_div(args.k, kWidenRun);
  auto* const target = reinterpret_cast<uint4*>(args.target + m * args.target_stride);
  float largest = 0;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < runs; first += kWidenRuns * blockDim.x) {
    const auto run_at = [&](int r) { return min(first + r * blockDim.x, runs - 1); };
    Run codes[kWidenRuns] = {};
    if (is_aligned) {
#pragma unroll
      for (int r = 0; r < kWidenRuns; ++r)
        codes[r] = reinterpret_cast<const Run*>(source)[run_at(r)];
    } else {
#pragma unroll 1
      for (int i = 0; i < kBits; ++i) {
#pragma unroll
        for (int r = 0; r < kWidenRuns; ++r) {
          const int64_t byte = int64_t{run_at(r)} * kBits + i;
          if (byte < source_bytes) codes[r] |= Run{source[byte]} << 8 * i;
        }
      }
    }
    float scales[kWidenRuns];
    load_scales(scales, scale, [&](auto code, auto& into) {
#pragma unroll
      for (int r = 0; r < kWidenRuns; ++r) {
        code = static_cast<const decltype(code)*>(
            scale.data)[index_in(scale, m, run_at(r) * kWidenRun)];
        into[r] = uint32_t{code} << (32 - 8 * sizeof(code));
      }
    });
#pragma unroll
    for (int r = 0; r < kWidenRuns; ++r) {
      // A tiny row may have zeros under a huge scale, and must not turn them into NaN.
      const float factor = isinf(scales[r] * shift) ? scales[r] : scales[r] * shift;
      float wide[kWidenRun];
#pragma unroll
      for (int i = 0; i < kWidenRun; ++i) {
        const auto code = static_cast<uint32_t>(codes[r] >> i * kBits) & (1 << kBits) - 1;
        const float value = kBits < 16 ? values[code]
                            : args.source.format == Format::kBFloat16
                                ? __uint_as_float(code << 16)
                                : __half2float(__ushort_as_half(code));
        wide[i] = value * factor;
        largest = fmaxf(largest, fabsf(wide[i]));
        if constexpr (kBits > 4) {
          wide[i] *= 1 + mixed::dither(i);
        } else if ((__float_as_uint(wide[i]) & 0xFFFF) != 0) {  // the gain could move an exact one
          wide[i] *= 1 + args.dither_gain * mixed::dither(i);
        }
      }
      if (first + r * blockDim.x >= runs) break;
      target[run_at(r)] = {pack_pair(Format::kBFloat16, wide[0], wide[1]),
                           pack_pair(Format::kBFloat16, wide[2], wide[3]),
                           pack_pair(Format::kBFloat16, wide[4], wide[5]),
                           pack_pair(Format::kBFloat16, wide[6], wide[7])};
    }
  }
  return largest;
}

// Codes times their group's scale, in bfloat16.
template <int kBits>
__global__ void widen_kernel(const __grid_constant__ PassArguments args) {
  constexpr uint32_t kCodes = kBits == 16 ? 1 : 1 << kBits;  // 16 bits need no table
  __shared__ float values[kCodes];
  for (uint32_t code = threadIdx.x; code < kCodes; code += blockDim.x) {
    values[code] = decode(args.source.format, code);
  }
  __syncthreads();
  start_pass();

  // Extreme scales could take elements or sums out of range although B's scales make up for them.
  // Such a row is written again, nearer to 1, and the GEMM's epilogue moves it back.
  float shift = 1;
  while (true) {
    const float largest = widen_row<kBits>(args, values, shift);
    if (!args.group_scale.present()) return;
    if (threadIdx.x == 0) args.row_scales[blockIdx.x] = 1 / shift;
    if (shift != 1) return;
    const bool is_huge = __syncthreads_or(largest > 0x1p64F) != 0;
    const bool is_tiny = __syncthreads_and(largest < 0x1p-64F) != 0;
    if (!is_huge && !is_tiny) return;
    shift = is_huge ? 0x1p-32F : 0x1p32F;
  }
}

}  // namespace torch_ck::gpu::hopper
