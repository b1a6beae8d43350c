// Device memory through a real runtime. HIP's calls are CUDA's under another prefix.
#include "selftest/device.h"

#include <tuple>

#ifdef __HIP_PLATFORM_AMD__
#include "tile/hip/check.h"
#define GPU(name) hip##name
using DeviceProperties = hipDeviceProp_t;
#else
#include "tile/cuda/check.h"
#define GPU(name) cuda##name
using DeviceProperties = cudaDeviceProp;
#endif

namespace torch_ck::selftest {

std::string open_device(int index) {
  tile::check(GPU(SetDevice)(index), "open the GPU");
  DeviceProperties properties{};
  tile::check(GPU(GetDeviceProperties)(&properties, index), "describe the GPU");
  return properties.name;
}

void* allocate(size_t bytes) {
  void* address = nullptr;
  tile::check(GPU(Malloc)(&address, bytes), "allocate memory");
  return address;
}

// This fails only after a kernel has, and copy() reports that.
void release(void* address) noexcept { std::ignore = GPU(Free)(address); }

void copy(void* to, const void* from, size_t bytes) {
  tile::check(GPU(DeviceSynchronize)(), "finish a kernel");
  tile::check(GPU(Memcpy)(to, from, bytes, GPU(MemcpyDefault)), "copy memory");
}

}  // namespace torch_ck::selftest
