// The transcendental instructions, good to one unit in the last place. They flush subnormals.
#pragma once

#include "gpu/platform/primitives.h"

namespace torch_ck::gpu {

CK_DEVICE float approximate_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
CK_DEVICE float approximate_rcp(float x) { return __builtin_amdgcn_rcpf(x); }
CK_DEVICE float approximate_rsqrt(float x) { return __builtin_amdgcn_rsqf(x); }

}  // namespace torch_ck::gpu
