// Calls the op from LibTorch, with no Python. The argument is the path of libtorch_ck_cpu.so.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/full.h>
#include <c10/core/InferenceMode.h>
#include <dlfcn.h>

#include <cstdio>
#include <exception>

namespace {

at::Tensor quant_gemm(const at::Tensor& a, const at::Tensor& b, const at::Tensor& a_scale,
                      const at::Tensor& b_scale) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("ck::quant_gemm", "");
  torch::jit::Stack stack{a, b, a_scale, b_scale};
  const auto& arguments = op.schema().arguments();
  while (stack.size() < arguments.size()) {
    stack.push_back(arguments[stack.size()].default_value().value());
  }
  op.callBoxed(stack);
  return stack.front().toTensor();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2 || dlopen(argv[1], RTLD_NOW) == nullptr) {
    std::fprintf(stderr, "%s\n", argc == 2 ? dlerror() : "expected the library's path");
    return 1;
  }
  // Only the Python package tells autograd to pass the op by.
  const c10::InferenceMode inference;
  const at::Tensor a = at::full({3, 256}, 2.0).to(at::kFloat8_e4m3fn);
  const at::Tensor b = at::full({32, 256}, 3.0).to(at::kFloat8_e4m3fn);
  const at::Tensor out = quant_gemm(a, b, at::full({3, 2}, 0.5), at::full({1, 2}, 0.25));
  const bool right = out.equal(at::full({3, 32}, 192.0, at::kBFloat16));
  std::puts(right ? "quant_gemm runs from C++" : "quant_gemm gave a wrong result");
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
