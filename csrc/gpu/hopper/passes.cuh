// The passes over A that may come before a GEMM. A block takes one row.
#pragma once

#include <cstdint>

#include "gpu/hopper/ptx.cuh"
#include "gpu/hopper/values.cuh"

namespace torch_ck::gpu::hopper {

struct PassArguments {
  Operand source;
  int k;
  BlockValues group_scale;
  uint8_t* target;
  int64_t target_stride;
  float* row_scales;  // written if there are group scales
};

// The GEMM may start at once: it prefetches B, and waits for this grid before it reads A.
__device__ inline void start_pass() {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
}

static __global__ void copy_kernel(const __grid_constant__ PassArguments args) {
  start_pass();
  const uint8_t* const source = args.source.data + blockIdx.x * args.source.row_stride;
  uint8_t* const target = args.target + blockIdx.x * args.target_stride;
  const int64_t bytes = int64_t{args.k} * bits_of(args.source.format) / 8;
  for (int64_t i = threadIdx.x; i < bytes; i += blockDim.x) target[i] = source[i];
}

// A thread widens this many elements at a time, which all have the same scale.
inline constexpr int kWidenRun = 8;

// Codes times their group's scale, in bfloat16.
template <int kBits>
__global__ void widen_kernel(const __grid_constant__ PassArguments args) {
  __shared__ float values[1 << kBits];
  for (uint32_t code = threadIdx.x; code < 1 << kBits; code += blockDim.x) {
    values[code] = decode(args.source.format, code);
  }
  start_pass();
  const int m = static_cast<int>(blockIdx.x);
  const uint8_t* const source = args.source.data + m * args.source.row_stride;
  const int64_t source_bytes = int64_t{args.k} * kBits / 8;
  if (threadIdx.x * kBits < source_bytes) prefetch_l1(source + threadIdx.x * kBits);

  // Extreme scales could take elements or sums out of range although B's scales make up for them.
  // Such a row is moved towards 1, and the GEMM's epilogue moves it back.
  const BlockValues& scale = args.group_scale;
  float largest = 0;
  for (int64_t k = int64_t{threadIdx.x} << scale.k_shift; k < args.k;
       k += int64_t{blockDim.x} << scale.k_shift) {
    largest = fmaxf(largest, fabsf(scale.at(m, static_cast<int>(k), 1)));
  }
  const bool is_huge = __syncthreads_or(largest > 0x1p64F) != 0;
  const bool is_tiny = __syncthreads_and(largest < 0x1p-64F) != 0;
  const float shift = is_huge ? 0x1p-32F : is_tiny ? 0x1p32F : 1;
  if (scale.present() && threadIdx.x == 0) args.row_scales[m] = 1 / shift;

  struct alignas(kBits) Run {
    uint8_t bytes[kBits];
  };
  const bool is_aligned = reinterpret_cast<uintptr_t>(source) % sizeof(Run) == 0;
  auto* const target = reinterpret_cast<uint4*>(args.target + m * args.target_stride);
  for (uint32_t run = threadIdx.x; run < ceil_div(args.k, kWidenRun); run += blockDim.x) {
    Run codes;
    if (is_aligned && (run + 1) * kBits <= source_bytes) {
      codes = reinterpret_cast<const Run*>(source)[run];
    } else {
#pragma unroll
      for (int i = 0; i < kBits; ++i) {
        codes.bytes[i] = source[min(int64_t{run} * kBits + i, source_bytes - 1)];
      }
    }
    const float factor = scale.at(m, static_cast<int>(run * kWidenRun), 1) * shift;
    float wide[kWidenRun];
#pragma unroll
    for (int i = 0; i < kWidenRun; ++i) {
      const uint32_t code = kBits == 8 ? codes.bytes[i] : codes.bytes[i / 2] >> i % 2 * 4 & 15;
      // Equal codes would all round the same way, and on data of one sign those errors add up. A
      // dither of less than half a bfloat16 step spreads them, and leaves exact products alone.
      const float dither = 1 + static_cast<float>(2 * i + 1 - kWidenRun) * 0x1p-12F;
      wide[i] = values[code] * factor * dither;
    }
    target[run] = {pack_pair(Format::kBFloat16, wide[0], wide[1]),
                   pack_pair(Format::kBFloat16, wide[2], wide[3]),
                   pack_pair(Format::kBFloat16, wide[4], wide[5]),
                   pack_pair(Format::kBFloat16, wide[6], wide[7])};
  }
}

}  // namespace torch_ck::gpu::hopper
