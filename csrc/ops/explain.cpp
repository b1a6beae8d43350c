// explain: validates a dense or a grouped call, and names the kernel that would run it.
#include "gpu/dispatch.h"
#include "ops/backend.h"
#include "ops/gemm_call.h"

namespace torch_ck::ops {
namespace {

std::tuple<std::string, std::string, int64_t> explain(
    const Tensor& a, const Tensor& b, const OptionalTensor& a_scale, const OptionalTensor& b_scale,
    const OptionalTensor& bias, const OptionalTensor& b_zero,
    const std::optional<Shape>& block_size, std::optional<int64_t> n,
    std::optional<Dtype> out_dtype, std::optional<int64_t> split_k, bool batch_invariant,
    std::optional<StringHandle> a_format, std::optional<StringHandle> b_format,
    const OptionalTensor& outer_scale, const OptionalTensor& offsets,
    std::optional<StringHandle> target) {
  const std::optional<std::string> target_name = take_string(target);
  const GemmCall call = gather(a, b, a_scale, b_scale, bias, b_zero, block_size, n, split_k,
                               batch_invariant, a_format, b_format, outer_scale);
  const std::optional<gpu::Gpu> card = gpu::typical_gpu(target_name.value_or(""));
  if (target_name && !card) {
    refuse("target is '", *target_name, "'; expected one of ", gpu::known_targets());
  }
  Copies copies;
  GroupedProblem grouped = offsets ? describe_experts(call, View("offsets", *offsets), copies)
                                   : GroupedProblem{.first = describe(call, copies), .experts = 1};
  GemmProblem& first = grouped.first;
  if (first.m == 0 || first.n == 0 || grouped.experts == 0) return {"none", "none", 1};
  // A null result is as well aligned as a fresh one.
  first.out = {.row_stride = first.n,
               .format = float_format("out_dtype", result_dtype(call.a, out_dtype))};
  const auto problem = offsets ? backend::AnyProduct(grouped) : backend::AnyProduct(first);
  const KernelChoice choice =
      card ? std::visit([&](const auto& which) { return gpu::explain(which, *card); }, problem)
           : backend::explain(problem, call.a.place);
  return {choice.engine, choice.kernel, choice.split_k};
}

}  // namespace

void register_explain(Library& library) { library.impl("explain", TORCH_BOX(&explain)); }

}  // namespace torch_ck::ops
