// Runs a plan: the pass over A, if it has one, and then its family's kernel.
#include <algorithm>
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

void run_pass(Pass pass, const GemmProblem& before, const GemmProblem& after, void* stream) {
  const int bits = bits_of(before.a.format);
  const PassArguments args = {
      .source = before.a,
      .k = before.k,
      .group_scale = left_for_main_loop(before.a_scale),
      .target = const_cast<uint8_t*>(after.a.data),
      .target_stride = after.a.row_stride,
      // 4-bit codes repeat often, and zero points leave their roundings nothing to cancel against.
      .dither_gain = before.b_zero.present() ? 1.4F : 1,
      .row_scales = static_cast<float*>(const_cast<void*>(after.a_scale.data))};
  const auto widen = bits == 4 ? widen_kernel<4> : bits == 8 ? widen_kernel<8> : widen_kernel<16>;
  const int warps = std::min(ceil_div(before.k, kWidenRuns * kWidenRun * kWarpSize), 16);
  const Launch launch(before.m, warps * kWarpSize, 0, 1, stream);
  check(cudaLaunchKernelEx(launch.config(), pass == Pass::kCopy ? copy_kernel : widen, args),
        "launch a kernel");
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
