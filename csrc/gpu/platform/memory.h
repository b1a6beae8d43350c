// Hints about global memory, none of which changes a result. Each platform supplies:
//
//   pinned(value)                keeps an address or a number in registers through a loop
//   load_streaming<n>(address)   loads n words that will not be needed again
//   prefetch_l2(address, bytes)  may come before wait_for_prior_kernel(); both are multiples of 16
#pragma once

#ifdef __HIP__
#include "gpu/platform/amd/memory.h"
#else
#include "gpu/platform/nvidia/memory.h"
#endif
