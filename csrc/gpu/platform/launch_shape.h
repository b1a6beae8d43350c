// How a kernel is launched.
#pragma once

namespace torch_ck::gpu {

// HIP needs x times the block's threads to stay below 2^32, and CUDA y and z below 2^16.
struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;
};

struct Launch {
  Grid grid;
  int threads = 0;
  int shared_bytes = 0;  // for dynamic_shared()
  void* stream = nullptr;
  // From sm_90 on, lets the kernel start while the one before it still runs. Every thread must then
  // call wait_for_prior_kernel() before it writes global memory or reads what that one may write.
  bool dependent = false;
};

}  // namespace torch_ck::gpu
