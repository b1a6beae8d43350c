// Kernel launches, the same for HIP and CUDA. They may be captured in a graph from the first call,
// and are safe from several threads.
#pragma once

#include <type_traits>

#include "gpu/platform/launch_shape.h"

namespace torch_ck::gpu {

void launch_kernel(const void* kernel, const Launch& launch, void** arguments);

// Throws std::runtime_error if the runtime refuses.
template <typename... Parameters>
void launch(void (*kernel)(Parameters...), const Launch& launch,
            std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  launch_kernel(reinterpret_cast<const void*>(kernel), launch, pointers);
}

}  // namespace torch_ck::gpu
