// approximate_exp2, approximate_rcp and approximate_rsqrt, from the GPU's own instructions.
#pragma once

#ifdef __HIP__
#include "gpu/platform/amd/approximate.h"
#else
#include "gpu/platform/nvidia/approximate.h"
#endif
