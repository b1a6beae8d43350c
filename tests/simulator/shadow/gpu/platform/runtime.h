// Launches run on the simulator, and have finished when they return.
#pragma once

#include <type_traits>

#include "gpu/platform/launch_shape.h"
#include "simulator/machine.h"

namespace torch_ck::gpu {

template <typename... Parameters>
void launch(void (*kernel)(Parameters...), const Launch& launch,
            std::type_identity_t<Parameters>... arguments) {
  simulator::run_grid(launch, SIMULATED_WAVE_SIZE, [&] { kernel(arguments...); });
}

}  // namespace torch_ck::gpu
