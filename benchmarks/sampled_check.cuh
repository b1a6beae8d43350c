// Checks a GEMM's result on the GPU against float64, one warp to each sampled element.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace torch_ck::gpu::hopper {

__device__ inline uint64_t scramble(uint64_t x) {
  x = (x + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  return x ^ x >> 31;
}

__device__ inline double element(const Operand& operand, int row, int k) {
  const int bits = bits_of(operand.format);
  const uint8_t* const chunk = operand.chunk(row, k * bits / 128);
  const int within = k % (128 / bits);
  return decode(operand.format, bits == 4 ? chunk[within / 2] >> within % 2 * 4 & 15
                                          : load_code(chunk, operand.format, within));
}

// Counts sampled elements that are outside the error bound.
static __global__ void count_errors(GemmProblem p, int* errors) {
  const uint64_t bits = scramble(blockIdx.x);
  const int row = static_cast<int>((bits >> 32) % p.m);
  const int column = static_cast<int>(bits % p.n);
  double sum = 0;
  double squares = 0;
  for (int k = static_cast<int>(threadIdx.x); k < p.k; k += 32) {
    const double weight =
        element(p.b, column, k) + kInt4DefaultZero - p.b_zero.at(column, k, kInt4DefaultZero);
    const double term =
        element(p.a, row, k) * weight * p.a_scale.at(row, k, 1) * p.b_scale.at(column, k, 1);
    sum += term;
    squares += term * term;
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) {
    sum += __shfl_xor_sync(~0U, sum, lanes);
    squares += __shfl_xor_sync(~0U, squares, lanes);
  }
  const double got =
      decode(p.out.format, load_code(p.out.data, p.out.format, row * p.out.row_stride + column));
  const bool close = fabs(got - sum) <= (0x1p-8 + 0x1p-9) * fabs(sum) + 0x1p-6 * sqrt(squares);
  if (!close && threadIdx.x == 0) atomicAdd(errors, 1);
}

}  // namespace torch_ck::gpu::hopper
