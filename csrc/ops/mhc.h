// The bodies of the mHC ops.
#pragma once

#include <cstdint>
#include <tuple>

#include "ops/tensor.h"

namespace torch_ck::ops {

std::tuple<Tensor, Tensor, Tensor> mhc_pre(const Tensor& residual, const Tensor& phi,
                                           const Tensor& alpha, const Tensor& bias, double rms_eps,
                                           double pre_eps, double sinkhorn_eps, double post_mult,
                                           int64_t sinkhorn_iters);

Tensor mhc_post(const Tensor& layer_output, const Tensor& residual, const Tensor& post,
                const Tensor& comb);

}  // namespace torch_ck::ops
