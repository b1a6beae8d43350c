// The passes over A that may come before a GEMM. A block takes one row.
#pragma once

#include <cstdint>

#include "gpu/hopper/mixed/folding.h"
#include "gpu/hopper/ptx.cuh"
#include "gpu/hopper/values.cuh"
#include "gpu/platform/convert.h"

namespace torch_ck::gpu::hopper {

struct PassArguments {
  Operand source;
  int k;
  int64_t source_bytes;  // of a row
  bool is_aligned;       // every run of eight elements is a whole, aligned vector
  BlockValues group_scale;
  uint8_t* target;
  int64_t target_stride;
  float dither_gain;  // for 4-bit codes
  float* row_scales;  // written if there are group scales
};

// The GEMM sets up and prefetches B while the pass runs, or still waits. It reads nothing until
// this grid has ended, and so until the kernel before it has too.
__device__ inline void start_pass() {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
}

static __global__ void copy_kernel(const __grid_constant__ PassArguments args) {
  start_pass();
  const uint8_t* const source = args.source.data + blockIdx.x * args.source.row_stride;
  uint8_t* const target = args.target + blockIdx.x * args.target_stride;
  for (int64_t i = threadIdx.x; i < args.source_bytes; i += blockDim.x) target[i] = source[i];
}

// A thread loads two runs of eight elements before it widens any. A run has one scale.
inline constexpr int kWidenRun = 8;
inline constexpr int kWidenRuns = 2;

template <Format kFormat>
struct Run {
  Words<bits_of(kFormat) / 4> codes;
};

// For a row that is not aligned, or whose last run is short.
template <Format kFormat>
__device__ __noinline__ Run<kFormat> load_run_by_bytes(const uint8_t* row, int64_t row_bytes,
                                                       uint32_t run) {
  const int64_t first = run * int64_t{sizeof(Run<kFormat>)};
  Run<kFormat> result = {};
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(result)); ++i) {
    if (first + i < row_bytes) result.codes[i / 4] |= uint32_t{row[first + i]} << i % 4 * 8;
  }
  return result;
}

// A run's values in float16, which holds every narrower format.
template <Format kFormat>
__device__ Words<4> halves_of(const Run<kFormat>& run) {
  if constexpr (bits_of(kFormat) == 16) {
    return run.codes;
  } else if constexpr (bits_of(kFormat) == 4) {
    return halves_of(Run<Format::kE4M3>{look_up_nibbles(run.codes[0], fp8_codes_of(kFormat))});
  } else {
    Words<4> pairs;
    with_computing_widener<Math::kFloat16>(kFormat, [&](auto widen) {
      const Words<2> low = widen(run.codes[0]);
      const Words<2> high = widen(run.codes[1]);
      pairs = {low[0], low[1], high[0], high[1]};
    });
    return pairs;
  }
}

// A run times `factor`, dithered and rounded to bfloat16.
template <Format kFormat>
__device__ Chunk widen_run(const Run<kFormat>& run, float factor, float dither_gain) {
  const Words<4> pairs = halves_of(run);
  float wide[kWidenRun];
#pragma unroll
  for (int i = 0; i < kWidenRun; ++i) {
    const uint32_t code = pairs[i / 2] >> i % 2 * 16;
    wide[i] =
        factor * (kFormat == Format::kBFloat16 ? __uint_as_float(code << 16) : float16_value(code));
    if constexpr (bits_of(kFormat) > 4) {
      wide[i] *= 1 + mixed::dither(i);
    } else if ((__float_as_uint(wide[i]) & 0xFFFF) != 0) {  // the gain could move an exact one
      wide[i] *= 1 + dither_gain * mixed::dither(i);
    }
  }
  Chunk rounded;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    rounded[i] = round_pair<Math::kBFloat16>(wide[2 * i], wide[2 * i + 1]);
  return rounded;
}

// Writes the block's row times `shift`, and returns the size of the thread's largest result.
template <Format kFormat>
__device__ float widen_row(const PassArguments& args, float shift) {
  const uint32_t m = blockIdx.x;
  const uint8_t* const source = args.source.data + m * args.source.row_stride;
  auto* const target = reinterpret_cast<Chunk*>(args.target + m * args.target_stride);
  const BlockValues& scale = args.group_scale;
  const uint32_t runs = ceil_div<uint32_t>(args.k, kWidenRun);
  uint32_t largest = 0;
#pragma unroll 1
  for (uint32_t first = threadIdx.x; first < runs; first += kWidenRuns * blockDim.x) {
    const auto run_at = [&](int r) { return min(first + r * blockDim.x, runs - 1); };
    Run<kFormat> own[kWidenRuns];
    if (__builtin_expect(args.is_aligned, 1)) {
#pragma unroll
      for (int r = 0; r < kWidenRuns; ++r) {
        own[r] = reinterpret_cast<const Run<kFormat>*>(source)[run_at(r)];
      }
    } else {
#pragma unroll
      for (int r = 0; r < kWidenRuns; ++r) {
        own[r] = load_run_by_bytes<kFormat>(source, args.source_bytes, run_at(r));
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
      const Chunk wide = widen_run(own[r], factor, args.dither_gain);
#pragma unroll
      for (const uint32_t pair : wide.word) largest = max_abs_bf16x2(largest, pair);
      if (first + r * blockDim.x < runs) target[run_at(r)] = wide;
    }
  }
  return fmaxf(fabsf(__uint_as_float(largest << 16)), fabsf(__uint_as_float(largest & 0xFFFF0000)));
}

// Codes times their group's scale, in bfloat16. A thread runs this code only once or twice, and the
// GEMM waits for it. So each format has a short kernel of its own.
template <Format kFormat>
__global__ void widen_kernel(const __grid_constant__ PassArguments args) {
  start_pass();

  // Extreme scales could take elements or sums out of range although B's scales make up for them.
  // Such a row is written again, nearer to 1, and the GEMM's epilogue moves it back.
  float shift = 1;
  float inverse = 1;
  while (true) {
    const float largest = widen_row<kFormat>(args, shift);
    if (!args.group_scale.present()) return;
    if (threadIdx.x == 0) args.row_scales[blockIdx.x] = inverse;
    if (shift != 1) return;
    const bool is_huge = __syncthreads_or(largest > 0x1p64F) != 0;
    const bool is_tiny = __syncthreads_and(largest < 0x1p-64F) != 0;
    if (!is_huge && !is_tiny) return;
    shift = is_huge ? 0x1p-32F : 0x1p32F;
    inverse = is_huge ? 0x1p32F : 0x1p-32F;
  }
}

}  // namespace torch_ck::gpu::hopper
