// Devices and launches through the CUDA runtime.
#include "gpu/platform/runtime.h"

#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "gpu/platform/device.h"
#include "gpu/platform/nvidia/check.h"
#include "gpu/platform/per_device.h"

namespace torch_ck::gpu {
namespace {

// Never launched: the runtime says which of its compiled versions a device would run.
__global__ void probe() {}

struct Device {
  DeviceInfo info;
  bool has_dependent_launch = false;
};

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "describe the GPU");
  return value;
}

[[noreturn]] void refuse_device(int device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  const std::string capability =
      std::to_string(major) + "." +
      std::to_string(attribute(cudaDevAttrComputeCapabilityMinor, device));
  const std::string remedy =
      major < 8 ? "torch_ck needs 8.0 or later"
                : "reinstall it from source with TORCH_CUDA_ARCH_LIST=" + capability +
                      " in the environment";
  throw std::runtime_error("torch_ck was built for " TORCH_CK_TARGETS ", but GPU " +
                           std::to_string(device) + " has compute capability " + capability + "; " +
                           remedy);
}

// The code that runs decides, not the device: an H100 may be running kernels built for sm_80.
Device find_device(int device) {
  cudaFuncAttributes compiled{};
  const cudaError_t status = cudaFuncGetAttributes(&compiled, probe);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    refuse_device(device);
  }
  check(status, "load the kernels");
  const int version = compiled.ptxVersion;
  Architecture architecture = version < 89 ? Architecture::kSm80 : Architecture::kSm89;
  if (version == 90) architecture = Architecture::kSm90;
  return {.info = {.architecture = architecture,
                   .processors = attribute(cudaDevAttrMultiProcessorCount, device)},
          .has_dependent_launch = version >= 90};
}

// A kernel must ask before it uses more than 48 KB. The limit only grows, so that one thread
// cannot lower it under another's launch.
void allow_shared_bytes(const void* kernel, int device, int bytes) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, int>, int> limits;
  const std::scoped_lock lock(mutex);
  int& limit = limits[{kernel, device}];
  if (bytes <= limit) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserve shared memory");
  limit = bytes;
}

}  // namespace

const DeviceInfo& device_info(int device) { return per_device<find_device>(device).info; }

void launch_kernel(const void* kernel, const Launch& launch, void** arguments) {
  int device = 0;
  check(cudaGetDevice(&device), "find the current GPU");
  if (launch.shared_bytes != 0) allow_shared_bytes(kernel, device, launch.shared_bytes);

  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(launch.grid.x, launch.grid.y, launch.grid.z);
  config.blockDim = dim3(launch.threads);
  config.dynamicSmemBytes = launch.shared_bytes;
  config.stream = static_cast<cudaStream_t>(launch.stream);
  config.attrs = &overlap;
  config.numAttrs = launch.dependent && per_device<find_device>(device).has_dependent_launch;
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace torch_ck::gpu
