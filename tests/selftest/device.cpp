// Device memory through a real runtime. HIP's calls are CUDA's under another prefix.
#include "selftest/device.h"

#include <tuple>

#ifdef __HIP_PLATFORM_AMD__
#include "gpu/platform/amd/check.h"
#define GPU(name) hip##name
using DeviceProperties = hipDeviceProp_t;
#else
#include "gpu/platform/nvidia/check.h"
#define GPU(name) cuda##name
using DeviceProperties = cudaDeviceProp;
#endif

namespace torch_ck::gpu::selftest {

std::string open_device(int index) {
  check(GPU(SetDevice)(index), "open the GPU");
  DeviceProperties properties{};
  check(GPU(GetDeviceProperties)(&properties, index), "describe the GPU");
  return properties.name;
}

void* allocate(size_t bytes) {
  void* address = nullptr;
  check(GPU(Malloc)(&address, bytes), "allocate memory");
  return address;
}

// This fails only after a kernel has, and copy() reports that.
void release(void* address) noexcept { std::ignore = GPU(Free)(address); }

void copy(void* to, const void* from, size_t bytes) {
  check(GPU(DeviceSynchronize)(), "finish a kernel");
  check(GPU(Memcpy)(to, from, bytes, GPU(MemcpyDefault)), "copy memory");
}

}  // namespace torch_ck::gpu::selftest
