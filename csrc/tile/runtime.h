// Kernel launches, the same for HIP and CUDA. They may be captured in a graph from the first call,
// and are safe from several threads.
#pragma once

#include <type_traits>

namespace torch_ck::tile {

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

void launch_kernel(const void* kernel, const Launch& launch, void** arguments);

// Throws std::runtime_error if the runtime refuses.
template <typename... Parameters>
void launch(void (*kernel)(Parameters...), const Launch& launch,
            std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  launch_kernel(reinterpret_cast<const void*>(kernel), launch, pointers);
}

}  // namespace torch_ck::tile
