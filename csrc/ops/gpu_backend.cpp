// Binds the GPU kernels to PyTorch's devices, streams and allocator. ROCm builds of PyTorch keep
// CUDA's names, so this one file serves both.
#include <torch/csrc/stable/accelerator.h>

#include <cstdlib>
#include <string_view>

#include "gpu/mhc/mhc.h"
#include "gpu/quantize/quantize.h"
#include "gpu/tile/tile.h"
#include "ops/backend.h"
#include "ops/kernels.h"

#ifdef TORCH_CK_HOPPER
#include "gpu/hopper/fp8/fp8.h"
#include "gpu/hopper/mixed/mixed.h"
#endif

namespace torch_ck::ops::backend {
namespace {

using namespace gpu;
using torch::stable::accelerator::DeviceGuard;

void* current_stream(Place place) {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(place.index, &stream));
  return stream;
}

class Workspace {
 public:
  Workspace(size_t bytes, Place place) {
    if (bytes != 0) tensor_ = empty(Shape{static_cast<int64_t>(bytes)}, Dtype::kUInt8, place);
  }

  [[nodiscard]] void* data() const { return tensor_ ? tensor_->data_ptr() : nullptr; }

 private:
  std::optional<Tensor> tensor_;
};

template <typename Problem>
void run_on_tiles(const Problem& problem, Place place) {
  const DeviceInfo& device = device_info(place.index);
  const Workspace workspace(tile::workspace_bytes(problem, device), place);
  tile::quant_gemm(problem, device, workspace.data(), current_stream(place));
}

#ifdef TORCH_CK_HOPPER
// Lets an H100 test and time the code that AMD GPUs run.
bool tile_engine_is_forced() {
  static const bool forced = [] {
    const char* setting = std::getenv("TORCH_CK_ENGINE");
    const std::string_view engine = setting != nullptr ? setting : "";
    if (!engine.empty() && engine != "tile") {
      refuse("TORCH_CK_ENGINE is '", setting, "'; expected 'tile' or nothing");
    }
    return engine == "tile";
  }();
  return forced;
}

bool may_use_wgmma(Place place) {
  return device_info(place.index).architecture == Architecture::kSm90 && !tile_engine_is_forced();
}

template <typename Problem>
bool try_fp8_wgmma(const Problem& problem, Place place) {
  const auto plan = hopper::best_plan(problem, hopper::prepared_device(place.index));
  if (plan) hopper::quant_gemm(problem, *plan, current_stream(place));
  return plan.has_value();
}

bool try_mixed_wgmma(const GemmProblem& problem, Place place) {
  const auto plan = hopper::mixed::best_plan(problem, hopper::prepared_device(place.index));
  if (plan) hopper::mixed::quant_gemm(problem, *plan, place.index, current_stream(place));
  return plan.has_value();
}
#endif

}  // namespace

// Mixed devices are refused before this, so only tensors under the GPU's dispatch key get here.
void require_device(Place place) {
  const DeviceGuard guard(place.index);
  device_info(place.index);
}

void run(const GemmProblem& problem, Place place) {
  const DeviceGuard guard(place.index);
#ifdef TORCH_CK_HOPPER
  if (may_use_wgmma(place) && (try_fp8_wgmma(problem, place) || try_mixed_wgmma(problem, place))) {
    return;
  }
#endif
  run_on_tiles(problem, place);
}

void run(const GroupedProblem& problem, Place place) {
  const DeviceGuard guard(place.index);
#ifdef TORCH_CK_HOPPER
  if (may_use_wgmma(place) && try_fp8_wgmma(problem, place)) return;
#endif
  run_on_tiles(problem, place);
}

void run(std::span<const GemmProblem> problems, Place place) {
  const DeviceGuard guard(place.index);
  run_on_tiles(problems, place);
}

void run(const QuantizeProblem& problem, Place place) {
  const DeviceGuard guard(place.index);
  const DeviceInfo& device = device_info(place.index);
  const Workspace workspace(workspace_bytes(problem, device), place);
  gpu::quantize(problem, device, workspace.data(), current_stream(place));
}

void run(const MhcPreProblem& problem, Place place) {
  const DeviceGuard guard(place.index);
  const DeviceInfo& device = device_info(place.index);
  const Workspace workspace(workspace_bytes(problem, device), place);
  mhc_pre(problem, device, workspace.data(), current_stream(place));
}

void run(const MhcPostProblem& problem, Place place) {
  const DeviceGuard guard(place.index);
  mhc_post(problem, device_info(place.index), current_stream(place));
}

}  // namespace torch_ck::ops::backend

STABLE_TORCH_LIBRARY_IMPL(ck, CUDA, library) { torch_ck::ops::register_kernels(library); }

// For `torch-ck info`, through ctypes.
extern "C" __attribute__((visibility("default"))) const char* torch_ck_targets() {
  return TORCH_CK_TARGETS;
}
