// Lets the import compare this library's HIP runtime with PyTorch's, without starting either.
#include <hip/hip_runtime_api.h>

extern "C" __attribute__((visibility("default"))) int torch_ck_hip_version() { return HIP_VERSION; }

extern "C" __attribute__((visibility("default"))) const void* torch_ck_hip_address() {
  return reinterpret_cast<const void*>(&hipModuleLaunchKernel);
}
