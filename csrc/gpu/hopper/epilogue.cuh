// What the kernels' epilogues share: loading the terms of core/epilogue.h, and writing results.
#pragma once

#include <cstdint>

#include "core/epilogue.h"
#include "gpu/hopper/scheduler.cuh"
#include "gpu/hopper/values.cuh"

namespace torch_ck::gpu::hopper {

// A kernel's argument.
struct Epilogue {
  int n;
  RowPermutation permutation;
  bool store_by_tma;
  Divisor run;  // for the Inbox of split-K
  Output out;
  ExpertValues scale;  // of B, if the main loop has left it
  ExpertValues outer_scale;
  ExpertValues bias;

  // The output column of a stored row of B. Rows past the end repeat the last column.
  [[nodiscard]] __device__ uint32_t clamped_column(int stored_row) const {
    return min(permutation.column_of(stored_row), n - 1);
  }
};

// Loads the terms of the columns column_of(0), column_of(1) and so on.
template <int kCount, typename ColumnOf>
__device__ void load_terms(ColumnTerms (&terms)[kCount], const Epilogue& epilogue, int expert,
                           bool with_bias, ColumnOf column_of) {
  const auto load = [&](float (&result)[kCount], const ExpertValues& values, float if_absent) {
    gather(
        result, values, if_absent, [&](int i) { return index_in(values, column_of(i)); },
        expert * values.expert_stride);
  };
  float scales[kCount];
  float biases[kCount];
  load(scales, epilogue.scale, kNoScale);
  load(biases, epilogue.bias, kNoBias);
  if (const ExpertValues& outer = epilogue.outer_scale; outer.present()) {
    const float* const own = static_cast<const float*>(outer.data) + expert * outer.expert_stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i) scales[i] *= own[index_in(outer, column_of(i))];
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) terms[i] = {scales[i], with_bias ? biases[i] : kNoBias};
}

// Two places along an axis of the output.
struct Two {
  int first;
  int step;
};

// Stores those of four results that lie inside the output. x and y are the first row's.
template <Format kFormat>
__device__ void store_2x2(const Epilogue& epilogue, Two m, int m_end, Two n, float4 values) {
  Element<kFormat>* const first = element_at<kFormat>(epilogue.out, m.first, n.first);
  Element<kFormat>* const second = first + m.step * epilogue.out.row_stride;
  const bool has_m[] = {m.first < m_end, m.first + m.step < m_end};
  const bool has_n[] = {n.first < epilogue.n, n.first + n.step < epilogue.n};
  if (has_m[0] && has_n[0]) first[0] = values.x;
  if (has_m[0] && has_n[1]) first[n.step] = values.y;
  if (has_m[1] && has_n[0]) second[0] = values.z;
  if (has_m[1] && has_n[1]) second[n.step] = values.w;
}

// A vector of a transposed product, in the order that store_2x2() takes.
__device__ inline float4 transposed(float4 v) { return {v.x, v.z, v.y, v.w}; }

// 16-bit results leave through shared memory, in boxes of this many columns under TMA's swizzle.
inline constexpr int kBoxN = 64;
inline constexpr int kBoxRowBytes = kBoxN * 2;

// Stores a box that ends early inside the output, where TMA would not clip it: at the last row of
// an expert, or after kChunks chunks of 16 bytes. kThreads threads call this.
template <int kRows, int kChunks, int kThreads>
__device__ void copy_box(const Epilogue& epilogue, int m, int m_end, int n, const uint8_t* box,
                         int thread) {
#pragma unroll
  for (int i = 0; i < kChunks * kRows; i += kThreads) {
    const int row = (i + thread) / kChunks;
    const int chunk = (i + thread) % kChunks;
    const uint4 values = reinterpret_cast<const uint4*>(box)[row * 8 + (chunk ^ row % 8)];
    if (m + row < m_end && n + chunk * 8 < epilogue.n) {
      *reinterpret_cast<uint4*>(
          element_at<Format::kBFloat16>(epilogue.out, m + row, n + chunk * 8)) = values;
    }
  }
}

// Every math warp calls this. With experts, they also write zeros to the rows that no expert has.
template <typename Config>
__device__ int count_tiles_and_clear_rest(const Schedule& schedule, const Epilogue& epilogue,
                                          int math_warp) {
  if (!Config::is_grouped(schedule)) return schedule.tiles;
  Scheduler<Config> scheduler(schedule);
  scheduler.take_all_experts();
  const Output& out = epilogue.out;
  const int halves = bits_of(out.format) / 16;  // of a 32-bit word, to an element
#pragma unroll 1
  for (int64_t m = scheduler.rows_so_far() + int64_t{blockIdx.x} * Config::kMathWarps + math_warp;
       m < schedule.m; m += int64_t{gridDim.x} * Config::kMathWarps) {
    auto* const row = static_cast<uint16_t*>(out.data) + m * out.row_stride * halves;
    if (epilogue.store_by_tma) {
#pragma unroll 1
      for (int i = lane_index(); i < epilogue.n / 8; i += kWarpSize) {
        reinterpret_cast<uint4*>(row)[i] = {};
      }
    } else {
#pragma unroll 1
      for (int64_t i = lane_index(); i < int64_t{epilogue.n} * halves; i += kWarpSize) row[i] = 0;
    }
  }
  return scheduler.tiles_so_far();
}

}  // namespace torch_ck::gpu::hopper
