// What becomes of a finished sum, on every backend: the scales that the main loop has left, the
// bias, and one rounding. A kernel family supplies where its sums lie, and how it loads and stores.
#pragma once

#include "core/problem.h"

namespace torch_ck {

// A scale that varies along K belongs to the main loop. Any other may wait for the epilogue.
CK_HOST_DEVICE BlockValues left_for_epilogue(const BlockValues& scale) {
  return scale.varies_along_k() ? BlockValues{} : scale;
}

// What stands in for a value that the call does not have.
inline constexpr float kNoScale = 1.0F;
inline constexpr float kNoBias = 0.0F;

// One factor of ColumnTerms::scale.
CK_HOST_DEVICE float outer_scale_of(const GemmProblem& problem, int column) {
  const BlockValues& outer = problem.outer_scale;
  return outer.present() ? static_cast<const float*>(outer.data)[outer.index(column, 0)] : kNoScale;
}

// What the sums of one output column share. Under split-K only one slice has the bias.
struct ColumnTerms {
  float scale = kNoScale;
  float bias = kNoBias;
};

// The value to round. Fused by name, so that its bits do not depend on the compiler.
CK_HOST_DEVICE float finish(float sum, ColumnTerms column, float token_scale = kNoScale) {
  return __builtin_fmaf(sum, token_scale * column.scale, column.bias);
}

}  // namespace torch_ck
