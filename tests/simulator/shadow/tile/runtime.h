// Launches run on the simulator, and have finished when they return.
#pragma once

#include <type_traits>

#include "simulator/machine.h"
#include "tile/launch_shape.h"

namespace torch_ck::tile {

template <typename... Parameters>
void launch(void (*kernel)(Parameters...), const Launch& launch,
            std::type_identity_t<Parameters>... arguments) {
  simulator::run_grid(launch, SIMULATED_WAVE_SIZE, [&] { kernel(arguments...); });
}

}  // namespace torch_ck::tile
