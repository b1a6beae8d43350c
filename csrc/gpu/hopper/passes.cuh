// The passes over A that may come before a GEMM. A block takes one row.
#pragma once

#include <cstdint>
#include <type_traits>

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

// A thread loads four runs of eight elements before it widens any. A run has one scale.
inline constexpr int kWidenRun = 8;
inline constexpr int kWidenRuns = 4;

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
  prefetch_l1(source + min(int64_t{threadIdx.x} * kWidenRuns * kBits, source_bytes - 1));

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

  using Run = std::conditional_t<kBits == 8, uint64_t, uint32_t>;
  const bool is_aligned = (reinterpret_cast<uintptr_t>(source) | source_bytes) % sizeof(Run) == 0;
  const uint32_t runs = ceil_div(args.k, kWidenRun);
  auto* const target = reinterpret_cast<uint4*>(args.target + m * args.target_stride);
  for (uint32_t first = threadIdx.x; first < runs; first += kWidenRuns * blockDim.x) {
    const auto run_at = [&](int r) { return min(first + r * blockDim.x, runs - 1); };
    Run codes[kWidenRuns];
#pragma unroll
    for (int r = 0; r < kWidenRuns; ++r) {
      if (is_aligned) {
        codes[r] = reinterpret_cast<const Run*>(source)[run_at(r)];
        continue;
      }
      codes[r] = 0;
#pragma unroll 1
      for (int i = 0; i < kBits; ++i) {
        codes[r] |= Run{source[min(int64_t{run_at(r)} * kBits + i, source_bytes - 1)]} << 8 * i;
      }
    }
    float scales[kWidenRuns];
    gather(scales, scale, 1.0F, [&](int r) { return index_in(scale, m, run_at(r) * kWidenRun); });
#pragma unroll
    for (int r = 0; r < kWidenRuns; ++r) {
      float wide[kWidenRun];
#pragma unroll
      for (int i = 0; i < kWidenRun; ++i) {
        // Equal codes would all round the same way, and on data of one sign those errors add up. A
        // dither of less than half a bfloat16 step spreads them, and leaves exact products alone.
        const float dither = 1 + static_cast<float>(2 * i + 1 - kWidenRun) * 0x1p-12F;
        wide[i] = values[codes[r] >> i * kBits & (1 << kBits) - 1] * (scales[r] * shift) * dither;
      }
      if (first + r * blockDim.x >= runs) return;
      target[run_at(r)] = {pack_pair(Format::kBFloat16, wide[0], wide[1]),
                           pack_pair(Format::kBFloat16, wide[2], wide[3]),
                           pack_pair(Format::kBFloat16, wide[4], wide[5]),
                           pack_pair(Format::kBFloat16, wide[6], wide[7])};
    }
  }
}

}  // namespace torch_ck::gpu::hopper
