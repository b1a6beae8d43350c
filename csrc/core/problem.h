// A validated quant_gemm call, as every backend receives it.
#pragma once

#include "core/layout.h"

namespace torch_ck {

// sum[i, j] = sum over k of a[i, k] a_scale(i, k) (b[j, k] - b_zero(j, k)) b_scale(j, k)
// out[i, j] = sum[i, j] outer_scale(j) + bias(j)
struct GemmProblem {
  int m = 0;  // at least 1
  int n = 0;  // at least 1
  int k = 0;  // in elements; may be 0, and then no operand or scale may be read
  Operand a;  // always plain
  Operand b;
  BlockValues a_scale;  // one row to a block, or the whole axis
  BlockValues b_scale;
  BlockValues b_zero;       // INT4 only, where it takes the place of 8; blocked like b_scale
  BlockValues bias;         // its rows are the output's columns
  BlockValues outer_scale;  // float32; likewise
  Output out;
  int split_k = 0;  // 0 lets the planner choose
  bool batch_invariant = false;

  bool operator==(const GemmProblem&) const = default;
};

}  // namespace torch_ck
