// What the planners know about a GPU.
#pragma once

#include <cstdint>

namespace torch_ck {

// Families of GPUs that share their matrix instructions.
enum class Architecture : uint8_t {
  kSm80,  // Ampere: no FP8
  kSm89,  // mma.sync with FP8: Ada, and Blackwell onwards
  kSm90,  // Hopper
  kGfx90a,
  kGfx942,
  kGfx950,
  kGfx11,
  kGfx12,
  kGfx1250,
};

struct DeviceInfo {
  Architecture architecture = Architecture::kSm90;
  int processors = 0;  // SMs or CUs
};

}  // namespace torch_ck
