// Stands in for PyTorch's ROCm backend beside a CPU-only PyTorch. Memory, devices and streams are
// the real HIP runtime's. PyTorch's own ops on such tensors run on the CPU.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <hip/hip_runtime_api.h>
#include <torch/library.h>

#include <map>
#include <tuple>

namespace {

void check(hipError_t status) { TORCH_CHECK(status == hipSuccess, hipGetErrorString(status)); }

c10::Device current_device() {
  int index = 0;
  check(hipGetDevice(&index));
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)};
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return c10::kCUDA; }
  [[nodiscard]] c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override { check(hipSetDevice(device.index())); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    std::ignore = hipSetDevice(device.index());
  }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = current_device();
    setDevice(device);
    return before;
  }
  [[nodiscard]] c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    int count = 0;
    std::ignore = hipGetDeviceCount(&count);
    return static_cast<c10::DeviceIndex>(count);
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Never frees, so that a graph keeps what it captured.
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    // As in PyTorch, an allocation is allowed while a stream captures.
    hipStreamCaptureMode mode = hipStreamCaptureModeRelaxed;
    check(hipThreadExchangeStreamCaptureMode(&mode));
    void* address = nullptr;
    const hipError_t status = hipMalloc(&address, bytes);
    check(hipThreadExchangeStreamCaptureMode(&mode));
    check(status);
    return {address, current_device()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    check(hipMemcpy(to, from, bytes, hipMemcpyDefault));
  }
} allocator;

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(sizes, strides, &allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                 std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

// Moves all the bytes between a tensor's first element and its last.
void move_span(const at::Tensor& to, const at::Tensor& from) {
  const c10::DeviceGuard guard((to.is_cuda() ? to : from).device());
  check(hipDeviceSynchronize());
  const size_t bytes = at::detail::computeStorageNbytes(to.sizes(), to.strides(), to.itemsize());
  allocator.copy_data(to.mutable_data_ptr(), from.const_data_ptr(), bytes);
}

at::Tensor on_host(const at::Tensor& tensor, bool keep_contents) {
  if (tensor.is_cpu()) return tensor;
  at::Tensor host =
      at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  if (keep_contents) move_span(host, tensor);
  return host;
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool /*non_blocking*/) {
  if (to.numel() == 0) return to;
  const at::Tensor host = on_host(to, !to.is_non_overlapping_and_dense());
  host.copy_(on_host(from, true));
  if (to.is_cuda()) move_span(to, host);
  return to;
}

// How the fallback returns what an op wrote in place, or to `out`.
at::Tensor copy_back(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) to.set_data(at::empty(from.sizes(), to.options()));
  return to.copy_(from);
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

thread_local std::map<int, hipStream_t> current_streams;

}  // namespace

// Makes these devices the accelerator, which is how the stable ABI's guard finds them.
namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*none*/) {}
  void init() const override {}
  [[nodiscard]] bool isBuilt() const override { return true; }
};
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty_strided", empty_strided);
  library.impl("empty.memory_format", empty);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("copy_", copy);
  library.impl("_copy_from_and_resize", copy_back);
}

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

// The one function of PyTorch's stable ABI that a CPU-only build lacks.
extern "C" int32_t aoti_torch_get_current_cuda_stream(int32_t device, void** stream) {
  *stream = current_streams[device];
  return 0;
}

extern "C" void set_current_stream(hipStream_t stream) {
  current_streams[current_device().index()] = stream;
}

// Through ctypes, which could not follow the structure from one version to the next.
extern "C" void describe(int device, const char** name, const char** target, int* processors,
                         size_t* bytes) {
  static hipDeviceProp_t properties;
  check(hipGetDeviceProperties(&properties, device));
  *name = properties.name;
  *target = properties.gcnArchName;
  *processors = properties.multiProcessorCount;
  *bytes = properties.totalGlobalMem;
}

extern "C" int hip_version() { return HIP_VERSION; }
