// Binds the CPU kernels to PyTorch's thread pool and dispatcher.
#include <torch/csrc/stable/ops.h>

#include "cpu/cpu.h"
#include "cpu/mhc.h"
#include "ops/backend.h"
#include "ops/kernels.h"

namespace torch_ck::ops::backend {
namespace {

cpu::ThreadPool thread_pool() {
  return {.threads = static_cast<int>(torch::stable::get_num_threads()),
          .parallel_for = [](int64_t count, const cpu::RangeTask& task) {
            torch::stable::parallel_for(0, count, 1, task);
          }};
}

}  // namespace

void require_device(Place place) {
  if (place.type == aoti_torch_device_type_cpu()) return;
  refuse(
      "the tensors are on ", place,
      ", and this build has no backend for it. To rebuild for an NVIDIA or AMD GPU, run "
      "`pip install -v --no-build-isolation --force-reinstall --no-deps .` in the source tree with "
      "the GPU present, or with TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH naming it");
}

void run(const AnyProblem& problem, Place /*place*/) {
  std::visit([](const auto* which) { cpu::run(*which, thread_pool()); }, problem);
}

KernelChoice explain(const AnyProduct& problem, Place /*place*/) {
  const auto* grouped = std::get_if<GroupedProblem>(&problem);
  const GemmProblem& first = grouped ? grouped->first : std::get<GemmProblem>(problem);
  return {"cpu", cpu::instruction_set(), greater(first.split_k, 1)};
}

}  // namespace torch_ck::ops::backend

// Not the CPU key alone: a device without a library of its own must reach require_device().
STABLE_TORCH_LIBRARY_IMPL(ck, CompositeExplicitAutograd, library) {
  torch_ck::ops::register_kernels(library);
}

// For `torch-ck info`, through ctypes.
extern "C" __attribute__((visibility("default"))) const char* torch_ck_targets() {
  return torch_ck::cpu::instruction_set();
}
