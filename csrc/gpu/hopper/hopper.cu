// Runs a plan: the pass over A, if it has one, and then its family's kernel.
#include <algorithm>
#include <stdexcept>
#include <variant>

#include "gpu/hopper/hopper.h"
#include "gpu/hopper/launch.cuh"
#include "gpu/hopper/passes.cuh"
#include "gpu/platform/per_device.h"

namespace torch_ck::gpu::hopper {
namespace {

Device prepare(int device) {
  mixed::prepare_kernels();
  skinny::prepare_kernels();
  return fp8::prepare_kernels(device);
}

auto widen_kernel_for(Format format) {
  using enum Format;
  switch (format) {
    case kBFloat16: return widen_kernel<kBFloat16>;
    case kFloat16: return widen_kernel<kFloat16>;
    case kE4M3: return widen_kernel<kE4M3>;
    case kE4M3Fnuz: return widen_kernel<kE4M3Fnuz>;
    case kE5M2: return widen_kernel<kE5M2>;
    case kE5M2Fnuz: return widen_kernel<kE5M2Fnuz>;
    case kInt8: return widen_kernel<kInt8>;
    case kInt4: return widen_kernel<kInt4>;
    case kFp4: return widen_kernel<kFp4>;
    default: throw std::logic_error("torch_ck: no kernel widens this format");
  }
}

void run_pass(Pass pass, const GemmProblem& before, const GemmProblem& after, void* stream) {
  const int run_bytes = kWidenRun * bits_of(before.a.format) / 8;
  const int64_t row_bytes = int64_t{before.k} * bits_of(before.a.format) / 8;
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(before.a.data));
  const PassArguments args = {
      .source = before.a,
      .k = before.k,
      .source_bytes = row_bytes,
      .is_aligned = (address | before.a.row_stride | row_bytes) % run_bytes == 0,
      .group_scale = left_for_main_loop(before.a_scale),
      .target = const_cast<uint8_t*>(after.a.data),
      .target_stride = after.a.row_stride,
      // 4-bit codes repeat often, and zero points leave their roundings nothing to cancel against.
      .dither_gain = before.b_zero.present() ? 1.4F : 1,
      .row_scales = static_cast<float*>(const_cast<void*>(after.a_scale.data))};
  const auto kernel = pass == Pass::kCopy ? copy_kernel : widen_kernel_for(before.a.format);
  const int warps = std::min(ceil_div(before.k, kWidenRuns * kWidenRun * kWarpSize), 16);
  const Launch launch(before.m, warps * kWarpSize, 0, 1, stream);
  check(cudaLaunchKernelEx(launch.config(), kernel, args), "launch a kernel");
}

}  // namespace

const Device& prepared_device(int device) {
  // Encoding a tensor map is a driver call, which needs a context that a new thread lacks.
  check(cudaSetDevice(device), "select the device");
  return per_device<prepare>(device);
}

void quant_gemm(const Problem& problem, const Plan& plan, void* workspace, void* stream) {
  const Problem rest = after_pass(problem, plan.pass, workspace);
  if (plan.pass != Pass::kNone) run_pass(plan.pass, problem.first, rest.first, stream);
  std::visit([&](const auto& kernel) { launch(rest, kernel, stream); }, plan.kernel);
}

}  // namespace torch_ck::gpu::hopper
