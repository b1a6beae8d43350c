// Devices and launches through the HIP runtime.
#include "gpu/platform/runtime.h"

#include <optional>
#include <sstream>
#include <string>
#include <string_view>

#include "gpu/platform/amd/check.h"
#include "gpu/platform/amd/modules.h"
#include "gpu/platform/device.h"
#include "gpu/platform/per_device.h"

namespace torch_ck::gpu {
namespace {

// "gfx942:sramecc+:xnack-" becomes "gfx942".
std::string without_features(const std::string& target) {
  return target.substr(0, target.find(':'));
}

// cmake/hip.cmake admits the same targets.
std::optional<Architecture> architecture_of(std::string_view target) {
  if (target == "gfx90a") return Architecture::kGfx90a;
  if (target == "gfx942") return Architecture::kGfx942;
  if (target == "gfx950") return Architecture::kGfx950;
  if (target.starts_with("gfx110") || target.starts_with("gfx115")) return Architecture::kGfx11;
  if (target.starts_with("gfx120")) return Architecture::kGfx12;
  if (target == "gfx1250") return Architecture::kGfx1250;
  return std::nullopt;
}

bool is_built(const std::string& target) {
  std::istringstream built(TORCH_CK_TARGETS);
  for (std::string name; built >> name;) {
    if (without_features(name) == target) return true;
  }
  return false;
}

// The runtime says how many from HIP 7.1 on. Before that the CUs tell, for all parts but the
// MI308X.
int dies_of(Architecture architecture, int processors, [[maybe_unused]] int device) {
  if (architecture != Architecture::kGfx942 && architecture != Architecture::kGfx950) return 1;
#if HIP_VERSION >= 70100000
  // PyTorch may bring an older runtime than these headers'.
  int version = 0;
  int dies = 0;
  check(hipRuntimeGetVersion(&version), "tell its version");
  if (version >= 70100000) {
    check(hipDeviceGetAttribute(&dies, hipDeviceAttributeNumberOfXccs, device), "count the dies");
  }
  if (dies > 0) return dies;
#endif
  const int per_die = architecture == Architecture::kGfx942 ? 38 : 32;
  return (processors + per_die - 1) / per_die;
}

// Goes by name, because some HIP releases abort when asked about a kernel that they cannot load.
DeviceInfo find_device(int device) {
  hipDeviceProp_t properties{};
  check(hipGetDeviceProperties(&properties, device), "describe the GPU");
  const std::string target = without_features(properties.gcnArchName);
  const std::optional<Architecture> architecture = architecture_of(target);
  if (architecture && is_built(target)) {
    const int processors = properties.multiProcessorCount;
    return {.architecture = *architecture,
            .processors = processors,
            .dies = dies_of(*architecture, processors, device)};
  }
  const std::string remedy =
      architecture
          ? "reinstall it from source with PYTORCH_ROCM_ARCH=" + target + " in the environment"
          : "torch_ck needs gfx90a, gfx942, gfx950, gfx110x, gfx115x, gfx120x or gfx1250";
  throw std::runtime_error("torch_ck was built for " TORCH_CK_TARGETS ", but GPU " +
                           std::to_string(device) + " is a " + target + "; " + remedy);
}

}  // namespace

const DeviceInfo& device_info(int device) { return per_device<find_device>(device); }

void launch_kernel(const void* kernel, const Launch& launch, void** arguments) {
  check(hipModuleLaunchKernel(loaded_kernel(kernel), launch.grid.x, launch.grid.y, launch.grid.z,
                              launch.threads, 1, 1, launch.shared_bytes,
                              static_cast<hipStream_t>(launch.stream), arguments, nullptr),
        "launch a kernel");
}

}  // namespace torch_ck::gpu
