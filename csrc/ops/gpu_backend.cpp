// Binds the GPU kernels to PyTorch's devices, streams and allocator. ROCm builds of PyTorch keep
// CUDA's names, so this one file serves both.
#include <torch/csrc/stable/accelerator.h>

#include "gpu/queue.h"
#include "ops/backend.h"
#include "ops/kernels.h"

namespace torch_ck::ops::backend {
namespace {

using torch::stable::accelerator::DeviceGuard;

gpu::Scratch allocate(size_t bytes, int device) {
  const Place place{aoti_torch_device_type_cuda(), device};
  const auto tensor =
      std::make_shared<Tensor>(empty(Shape{static_cast<int64_t>(bytes)}, Dtype::kUInt8, place));
  return {tensor, tensor->data_ptr()};
}

gpu::Queue queue_of(Place place) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(place.index, &stream));
  return {place.index, stream, allocate};
}

}  // namespace

// Mixed devices are refused before this, so only tensors under the GPU's dispatch key get here.
void require_device(Place place) {
  const DeviceGuard guard(place.index);
  gpu::device_info(place.index);
}

void run(const AnyProblem& problem, Place place) {
  const DeviceGuard guard(place.index);
  std::visit([&](const auto* which) { queue_of(place).run(*which); }, problem);
}

KernelChoice explain(const AnyProduct& problem, Place place) {
  const DeviceGuard guard(place.index);
  return std::visit([&](const auto& which) { return gpu::explain(which, queue_of(place).gpu()); },
                    problem);
}

}  // namespace torch_ck::ops::backend

STABLE_TORCH_LIBRARY_IMPL(ck, CUDA, library) { torch_ck::ops::register_kernels(library); }

// For `torch-ck info`, through ctypes.
extern "C" __attribute__((visibility("default"))) const char* torch_ck_targets() {
  return TORCH_CK_TARGETS;
}
