// grouped_quant_gemm: validates the first expert as a dense call, and adds the way to the others.
#include "core/grouped.h"
#include "ops/backend.h"
#include "ops/gemm_call.h"
#include "ops/kernels.h"
#include "ops/operands.h"

namespace torch_ck::ops {
namespace {

View first_expert(View stack) {
  stack.sizes = stack.sizes.subspan(1);
  stack.strides = stack.strides.subspan(1);
  return stack;
}

// A dense call reads the ranks that are refused here as shuffled scales or as another layout.
void check_ranks(const GemmCall& call) {
  if (call.a.rank() != 2) refuse("a has shape ", call.a.sizes, "; expected [T, K]");
  if (const int rank = call.b.rank(); rank != 3 && rank != 5 && rank != 7) {
    refuse("b has shape ", call.b.sizes,
           "; expected [E, N, K], or what torch_ck.preshuffle makes of that");
  }
  if (call.a_scale && call.a_scale->numel() != 1 && call.a_scale->rank() != 2) {
    refuse("a_scale has shape ", call.a_scale->sizes, "; expected one element, or [",
           call.a.sizes[0], ", groups along K], not shuffled");
  }
  const int64_t experts = call.b.sizes[0];
  for (const auto& grid : {call.b_scale, call.b_zero}) {
    if (grid && ((grid->rank() != 1 && grid->rank() != 3) || grid->sizes[0] != experts)) {
      refuse(grid->name, " has shape ", grid->sizes, "; with the experts of b expected [", experts,
             "], or [", experts, ", blocks along N, blocks along K], not shuffled");
    }
  }
  if (call.outer_scale &&
      (call.outer_scale->rank() == 0 || call.outer_scale->sizes[0] != experts)) {
    refuse("outer_scale has shape ", call.outer_scale->sizes, "; with the experts of b expected [",
           experts, "] or [", experts, ", N]");
  }
  if (call.bias && (call.bias->rank() != 2 || call.bias->sizes[0] != experts)) {
    refuse("bias has shape ", call.bias->sizes, "; with the experts of b expected [", experts,
           ", N]");
  }
}

void check_offsets(const View& offsets, const View& a, int experts) {
  require_same_place(offsets, a);
  if (offsets.dtype != Dtype::kInt32) {
    refuse("offsets has dtype ", offsets.dtype, "; expected int32");
  }
  if (offsets.rank() != 1 || offsets.sizes[0] != experts) {
    refuse("offsets has shape ", offsets.sizes, "; expected [", experts,
           "], the end row of each expert of b");
  }
  // Reading them from a GPU would synchronize, so its kernels clamp them.
  if (offsets.place.type != aoti_torch_device_type_cpu()) return;
  int64_t begin = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const int64_t end = static_cast<const int32_t*>(offsets.data)[expert * offsets.strides[0]];
    if (end < begin || end > a.sizes[0]) {
      refuse("offsets[", expert, "] is ", end, "; expected ", begin, " to ", a.sizes[0],
             ", since offsets neither decrease nor pass the rows of a");
    }
    begin = end;
  }
}

Tensor grouped_quant_gemm(const Tensor& a, const Tensor& b, const Tensor& offsets,
                          const OptionalTensor& a_scale, const OptionalTensor& b_scale,
                          const OptionalTensor& bias, const OptionalTensor& b_zero,
                          const std::optional<Shape>& block_size, std::optional<int64_t> n,
                          std::optional<Dtype> out_dtype, std::optional<int64_t> split_k,
                          bool batch_invariant, std::optional<StringHandle> a_format,
                          std::optional<StringHandle> b_format, const OptionalTensor& outer_scale) {
  const GemmCall call = gather(a, b, a_scale, b_scale, bias, b_zero, block_size, n, split_k,
                               batch_invariant, a_format, b_format, outer_scale);
  const Dtype dtype = result_dtype(call.a, out_dtype);
  Copies copies;
  GroupedProblem grouped = describe_experts(call, View("offsets", offsets), copies);
  Tensor result = empty(result_shape(call.a, grouped.first.n), dtype, call.a.place);
  const View out("out", result);
  if (out.numel() == 0 || grouped.experts == 0) {
    fill_bits(out, 0);
  } else {
    grouped.first.out = dense_output(out);
    backend::run(&grouped, out.place);
  }
  return result;
}

}  // namespace

GroupedProblem describe_experts(const GemmCall& stacks, const std::optional<View>& offsets,
                                Copies& copies) {
  check_ranks(stacks);
  GroupedProblem grouped;
  grouped.experts = checked_extent("E", stacks.b.sizes[0]);
  if (offsets) check_offsets(*offsets, stacks.a, grouped.experts);

  GemmCall call = stacks;
  const auto unstack = [](std::optional<View>& view, int64_t& stride) {
    if (!view) return;
    stride = view->strides[0];
    view = first_expert(*view);
  };
  call.b = first_expert(stacks.b);
  unstack(call.b_scale, grouped.strides.b_scale);
  unstack(call.b_zero, grouped.strides.b_zero);
  unstack(call.outer_scale, grouped.strides.outer_scale);
  unstack(call.bias, grouped.strides.bias);
  grouped.first = in_context([&] { return describe_all_but_weight(call, copies); },
                             "shapes are without the axis E, and a scale of rows has two axes");

  const View b = is_read_in_place(call.b) ? stacks.b : copies.dense(stacks.b);
  Operand& weight = grouped.first.b;
  weight = weight_operand(first_expert(b), weight.format, copies);
  // A single expert's stride is never used, and must not keep it from the aligned kernels.
  grouped.strides.b = grouped.experts == 1
                          ? ceil_div<int64_t>(weight.stored_rows, kTileRows) * weight.tile_stride
                          : b.strides[0] * b.element_bytes;
  if (offsets) grouped.offsets = static_cast<const int32_t*>(copies.dense(*offsets).data);
  return grouped;
}

void register_grouped_quant_gemm(Library& library) {
  library.impl("grouped_quant_gemm", TORCH_BOX(&grouped_quant_gemm));
}

}  // namespace torch_ck::ops
