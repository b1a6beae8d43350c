// A validated grouped_quant_gemm call: consecutive runs of rows, each with weights of its own.
#pragma once

#include <cstdint>

#include "core/problem.h"

namespace torch_ck {

// From one expert's data to the next one's: in bytes for `b`, and in elements for the rest.
struct ExpertStrides {
  int64_t b = 0;
  int64_t b_scale = 0;
  int64_t b_zero = 0;
  int64_t bias = 0;
  int64_t outer_scale = 0;
};

CK_HOST_DEVICE BlockValues advanced(BlockValues values, int64_t elements) {
  if (values.present()) {
    values.data = static_cast<const uint8_t*>(values.data) + elements * bits_of(values.format) / 8;
  }
  return values;
}

// An expert's rows start where those of the one before end. They end at the largest offset so far,
// clamped to [0, m]. Rows after the last expert's are zeros, without a bias.
struct GroupedProblem {
  GemmProblem first;                 // all m rows against the first expert's weights
  const int32_t* offsets = nullptr;  // contiguous, on the device
  int experts = 0;                   // at least 1
  ExpertStrides strides;
  // If set, row i of the problem is row a_rows[i] of `a` and `a_scale`. On the device; m entries,
  // each below a.stored_rows. Those after the last expert's are never read.
  const int32_t* a_rows = nullptr;

  // All m rows against this expert's weights.
  [[nodiscard]] CK_HOST_DEVICE GemmProblem with_expert(int expert) const {
    GemmProblem problem = first;
    problem.b.data += expert * strides.b;
    problem.b_scale = advanced(first.b_scale, expert * strides.b_scale);
    problem.b_zero = advanced(first.b_zero, expert * strides.b_zero);
    problem.bias = advanced(first.bias, expert * strides.bias);
    problem.outer_scale = advanced(first.outer_scale, expert * strides.outer_scale);
    return problem;
  }
};

}  // namespace torch_ck
