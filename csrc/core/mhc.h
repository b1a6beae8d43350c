// Validated calls of mhc_pre and mhc_post. docs/api.md has the equations.
#pragma once

#include <cstdint>

#include "core/base.h"
#include "core/format.h"

namespace torch_ck {

inline constexpr int kFewestStreams = 2;
inline constexpr int kMostStreams = 8;

// The rows of phi: one for each pre gate, each post gate and each entry of comb, in that order.
CK_HOST_DEVICE constexpr int logit_count(int streams) { return streams * (streams + 2); }

// [tokens, streams, width] in bfloat16 or float16. There is at least one token, and
// streams * width fits an int.
struct Residual {
  const uint8_t* data = nullptr;
  Format format = Format::kBFloat16;
  int tokens = 0;
  int streams = 0;
  int width = 0;
  int64_t token_stride = 0;  // in bytes, as are all strides here
  int64_t stream_stride = 0;

  static constexpr int kElementBytes = 2;

  [[nodiscard]] CK_HOST_DEVICE const uint8_t* row(int64_t token, int stream) const {
    return data + token * token_stride + stream * stream_stride;
  }
};

// The width may be 0, which leaves the bias as the logits. Tensors without a stride are dense.
struct MhcPreProblem {
  Residual residual;
  const uint8_t* phi = nullptr;
  Format phi_format = Format::kFloat32;  // or the residual's
  int64_t phi_stride = 0;
  const float* alpha = nullptr;
  const float* bias = nullptr;

  float rms_eps = 0;
  float pre_eps = 0;
  float sinkhorn_eps = 0;
  float post_mult = 0;
  int sinkhorn_iters = 1;

  float* post = nullptr;
  float* comb = nullptr;
  uint8_t* layer_input = nullptr;

  [[nodiscard]] CK_HOST_DEVICE float alpha_of(int logit) const {
    return alpha[(logit >= residual.streams ? 1 : 0) + (logit >= 2 * residual.streams ? 1 : 0)];
  }
};

// The width is not 0.
struct MhcPostProblem {
  Residual residual;
  const uint8_t* layer_output = nullptr;
  int64_t layer_output_stride = 0;
  const float* post = nullptr;
  const float* comb = nullptr;
  uint8_t* out = nullptr;
};

}  // namespace torch_ck
