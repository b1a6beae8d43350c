// quant_moe and quant_moe_out: validate both products as grouped calls, and add the routing.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/moe.h"
#include "ops/backend.h"
#include "ops/gemm_call.h"
#include "ops/operands.h"
#include "ops/overlap.h"
#include "ops/scales.h"

namespace torch_ck::ops {
namespace {

constexpr int kSmallestInputGroup = 16;
constexpr int kLargestInputGroup = 512;

// One product's arguments.
struct Weights {
  View data;
  std::optional<View> scale, bias, zero, outer_scale, input_scale;
  const std::optional<Shape>& block_size;
};

struct MoeCall {
  std::string activation, input_scale_dtype;
  std::optional<std::string> w_format, input_dtype;
  View x, ids, weights;
  std::optional<View> map;
  Weights in, out;
  bool interleaved;
  std::optional<double> limit;
  double alpha, up_offset;
  int64_t input_group;
  std::optional<int64_t> intermediate_size;
  bool weights_on_input, batch_invariant;

  template <typename Visit>
  void for_each_tensor(Visit visit) const {
    for (const View* view : {&x, &ids, &weights, &in.data, &out.data}) visit(*view);
    if (map) visit(*map);
    for (const Weights* w : {&in, &out}) {
      for (const auto* view : {&w->scale, &w->bias, &w->zero, &w->outer_scale, &w->input_scale}) {
        if (*view) visit(**view);
      }
    }
  }
};

Indices indices_of(const View& view, Copies& copies) {
  if (view.dtype != Dtype::kInt32 && view.dtype != Dtype::kInt64) {
    refuse(view.name, " has dtype ", view.dtype, "; expected int32 or int64");
  }
  return {copies.dense(view).data, view.dtype == Dtype::kInt64};
}

Routing describe_routing(const MoeCall& call, Copies& copies) {
  const View& ids = call.ids;
  if (ids.rank() != 2 || ids.sizes[0] != call.x.sizes[0] || ids.sizes[1] > kMostChoices) {
    refuse("expert_ids has shape ", ids.sizes, "; expected [", call.x.sizes[0],
           ", k], with k at most ", kMostChoices);
  }
  if (!std::ranges::equal(call.weights.sizes, ids.sizes)) {
    refuse("expert_weights has shape ", call.weights.sizes, "; expected ", ids.sizes,
           ", like expert_ids");
  }
  const int64_t experts = call.in.data.sizes[0];
  if (experts > kMostExperts || call.out.data.sizes[0] != experts) {
    refuse("w_in has ", experts, " experts and w_out ", call.out.data.sizes[0],
           "; expected the same number, at most ", kMostExperts);
  }
  Routing routing{.tokens = checked_extent("T", ids.sizes[0]),
                  .choices = static_cast<int>(ids.sizes[1]),
                  .experts = static_cast<int>(experts),
                  .ids = indices_of(ids, copies),
                  .weights_are_double = call.weights.dtype == Dtype::kFloat64,
                  .weights_on_input = call.weights_on_input};
  if (!routing.weights_are_double) {
    const std::optional<Format> format = format_of(call.weights.dtype);
    if (!format || (bits_of(*format) < 16 && !is_fp8(*format))) {
      refuse("expert_weights has dtype ", call.weights.dtype, "; expected a float type");
    }
    routing.weight_format = *format;
  }
  routing.weights = copies.dense(call.weights).data;
  if (call.map) {
    if (call.map->rank() != 1 || call.map->numel() == 0) {
      refuse("expert_map has shape ", call.map->sizes, "; expected an entry for each global id");
    }
    routing.map = indices_of(*call.map, copies);
    routing.map_size = checked_extent("The length of expert_map", call.map->numel());
  }
  return routing;
}

// The two weights may differ in format, and w_format speaks only of those in bytes.
std::optional<std::string> packed_format(const MoeCall& call, const View& weights) {
  return weights.dtype == Dtype::kUInt8 ? call.w_format : std::nullopt;
}

// Preshuffled weights know their sizes only to within their padding.
struct Sizes {
  int channels;
  bool gated;
};

Sizes sizes_of(const MoeCall& call) {
  const View& in = call.in.data;
  const View& out = call.out.data;
  for (const View* w : {&in, &out}) {
    if (w->rank() != 3 && w->rank() != 5 && w->rank() != 7) {
      refuse(w->name, " has shape ", w->sizes,
             "; expected [E, N, K], or what torch_ck.preshuffle makes of that");
    }
  }
  const Format format = operand_format(out, call.out.scale, packed_format(call, out));
  const int per_byte = bits_of(format) == 4 ? 2 : 1;
  const int64_t row_unit =
      in.rank() == 3 ? 1 : kTileRows * product(in.sizes.subspan(2, in.rank() - 5));
  const int64_t depth_unit = out.rank() == 3 ? 1 : kChunkBytes * per_byte;
  const int64_t rows = in.sizes[1] * row_unit;
  const int64_t depth =
      out.rank() == 3 ? out.sizes[2] * per_byte : out.sizes[out.rank() - 3] * depth_unit;
  const auto channels_if = [&](int rows_each) -> int64_t {
    const int64_t channels =
        call.intermediate_size.value_or(out.rank() == 3 ? depth : rows / rows_each);
    const bool fits = channels > 0 && channels <= depth &&
                      round_up(channels, depth_unit) == depth &&
                      round_up(channels * rows_each, row_unit) == rows;
    return fits ? channels : 0;
  };
  const int64_t gated = channels_if(2);
  const int64_t ungated = channels_if(1);
  if (gated != 0 && ungated != 0) {
    refuse("w_in of shape ", in.sizes, " and w_out of shape ", out.sizes,
           " fit experts with a gate and without; expected intermediate_size, or plain weights");
  }
  if (gated == 0 && ungated == 0) {
    refuse("w_in has shape ", in.sizes, " and w_out ", out.sizes,
           "; expected [E, 2I, H] or [E, I, H], and [E, H, I], with I at least 1. Name I with "
           "intermediate_size if preshuffle padded the rows of w_in");
  }
  checked_extent("2I", 2 * (gated + ungated));
  return {static_cast<int>(gated + ungated), gated != 0};
}

Activation describe_activation(const MoeCall& call, bool gated) {
  constexpr std::array kNames = {"silu", "gelu", "gelu_tanh", "relu2"};
  const auto* name = std::ranges::find(kNames, call.activation);
  if (name == kNames.end()) {
    refuse("activation is '", call.activation, "'; expected silu, gelu, gelu_tanh or relu2");
  }
  const Activation activation{.kind = static_cast<ActivationKind>(name - kNames.begin()),
                              .gated = gated,
                              .interleaved = call.interleaved,
                              .limit = static_cast<float>(call.limit.value_or(HUGE_VAL)),
                              .alpha = static_cast<float>(call.alpha),
                              .up_offset = static_cast<float>(call.up_offset)};
  if (is_nan(activation.limit) || activation.limit <= 0 || !is_finite(activation.alpha) ||
      !is_finite(activation.up_offset)) {
    refuse("expected a limit above 0, and a finite alpha and up_offset");
  }
  if (call.alpha != 1 && activation.kind != ActivationKind::kSilu) {
    refuse("alpha was given with the activation '", call.activation, "'; expected silu");
  }
  if (!gated && (call.interleaved || call.up_offset != 0)) {
    refuse("interleaved or up_offset was given, but w_in has no gate; expected [E, 2I, H]");
  }
  return activation;
}

InputFormat describe_input(const MoeCall& call, const Weights& w, int k) {
  if (!call.input_dtype) {
    if (w.input_scale) refuse(w.input_scale->name, " was given; expected an input_dtype too");
    return {.format = float_format("x", call.x.dtype)};
  }
  const std::optional<Dtype> dtype = dtype_named(*call.input_dtype);
  const Format format = call.input_dtype == "fp4"
                            ? Format::kFp4
                            : format_of(dtype.value_or(Dtype::kBool)).value_or(Format::kFloat32);
  if (!is_fp8(format) && format != Format::kInt8 && format != Format::kFp4) {
    refuse("input_dtype is '", *call.input_dtype, "'; expected an FP8 type, int8 or 'fp4'");
  }
  if (format == Format::kFp4 && k % 2 != 0) {
    refuse(w.data.name, " has K = ", k, "; expected an even K, for inputs of 4 bits");
  }
  if (const std::optional<View>& scale = w.input_scale) {
    const bool by_expert = scale->rank() == 1 && scale->sizes[0] == w.data.sizes[0];
    if (scale->dtype != Dtype::kFloat32 || (!by_expert && scale->numel() != 1)) {
      refuse(scale->name, " has dtype ", scale->dtype, " and shape ", scale->sizes,
             "; expected float32, with one element or [", w.data.sizes[0], "]");
    }
    return {.format = format,
            .static_scales = static_cast<const float*>(scale->data),
            .static_stride = scale->numel() == 1 ? 0 : scale->strides[0]};
  }
  const int64_t group = call.input_group;
  const auto bits = static_cast<uint64_t>(group);
  if (group != -1 &&
      (group < kSmallestInputGroup || group > kLargestInputGroup || !std::has_single_bit(bits))) {
    refuse("input_group is ", group, "; expected a power of two from ", kSmallestInputGroup, " to ",
           kLargestInputGroup, ", or -1 for whole rows");
  }
  const std::optional<Dtype> scale_dtype = dtype_named(call.input_scale_dtype);
  if (!scale_dtype) refuse("input_scale_dtype is '", call.input_scale_dtype, "'; expected a dtype");
  return {.format = format,
          .scale_format = scale_format("input_scale_dtype", *scale_dtype),
          .k_shift = group == -1 ? kWholeAxis : canonical_shift(k, std::countr_zero(bits))};
}

MoeProduct describe_product(const MoeCall& call, const Weights& w, int n, int k, Copies& copies) {
  const std::array<int64_t, 2> no_rows = {0, k};
  const std::array<int64_t, 2> strides = {k, 1};
  View a = call.x;
  a.sizes = no_rows;
  a.strides = strides;
  const GemmCall gemm{.b_format = packed_format(call, w.data),
                      .a = a,
                      .b = w.data,
                      .b_scale = w.scale,
                      .bias = w.bias,
                      .b_zero = w.zero,
                      .outer_scale = w.outer_scale,
                      .block_size = w.block_size,
                      .n = n,
                      .batch_invariant = call.batch_invariant};
  return {in_context([&] { return describe_experts(gemm, std::nullopt, copies); }, "b is ",
                     w.data.name),
          describe_input(call, w, k)};
}

void run_moe(const MoeCall& call, const View& out) {
  const View& x = call.x;
  call.for_each_tensor([&](const View& view) { require_same_place(view, x); });
  require_same_place(out, x);
  backend::require_device(x.place);
  if (x.rank() != 2 || (x.dtype != Dtype::kBFloat16 && x.dtype != Dtype::kFloat16)) {
    refuse("x has dtype ", x.dtype, " and shape ", x.sizes,
           "; expected [T, H] in bfloat16 or float16");
  }
  if (!std::ranges::equal(out.sizes, x.sizes) || !has_dense_rows(out) || overlaps_itself(out)) {
    refuse("out has shape ", out.sizes, " and strides ", out.strides, "; expected ", x.sizes,
           ", with each row in one piece");
  }
  call.for_each_tensor([&](const View& input) {
    if (overlap(out, input)) refuse("out overlaps ", input.name, "; expected separate memory");
  });
  Copies copies;
  const int hidden = checked_extent("H", x.sizes[1]);
  const auto [channels, gated] = sizes_of(call);
  const Matrix rows = copies.rows(x);
  const MoeProblem problem{
      .x = static_cast<const uint8_t*>(rows.data),
      .x_stride = rows.row_stride * x.element_bytes,
      .x_format = float_format("x", x.dtype),
      .routing = describe_routing(call, copies),
      .first = describe_product(call, call.in, gated ? 2 * channels : channels, hidden, copies),
      .activation = describe_activation(call, gated),
      .second = describe_product(call, call.out, hidden, channels, copies),
      .result = {out.data, out.strides[0], float_format("out", out.dtype)}};
  if (out.numel() == 0 || problem.routing.choices == 0 || problem.routing.experts == 0) {
    fill_bits(out, 0);
  } else {
    backend::run(&problem, out.place);
  }
}

void quant_moe_out(const Tensor& out, const Tensor& x, const Tensor& w_in, const Tensor& w_out,
                   const Tensor& expert_ids, const Tensor& expert_weights,
                   const OptionalTensor& w_in_scale, const OptionalTensor& w_out_scale,
                   StringHandle activation, bool interleaved, std::optional<double> limit,
                   double alpha, double up_offset, const OptionalTensor& bias_in,
                   const OptionalTensor& bias_out, const OptionalTensor& w_in_zero,
                   const OptionalTensor& w_out_zero, const OptionalTensor& w_in_outer_scale,
                   const OptionalTensor& w_out_outer_scale,
                   const std::optional<Shape>& w_in_block_size,
                   const std::optional<Shape>& w_out_block_size,
                   std::optional<StringHandle> w_format, std::optional<int64_t> intermediate_size,
                   std::optional<StringHandle> input_dtype, int64_t input_group,
                   StringHandle input_scale_dtype, const OptionalTensor& w_in_input_scale,
                   const OptionalTensor& w_out_input_scale, const OptionalTensor& expert_map,
                   bool weights_on_input, bool batch_invariant) {
  const auto view = view_if_present;
  run_moe({take_string(activation),
           take_string(input_scale_dtype),
           take_string(w_format),
           take_string(input_dtype),
           View("x", x),
           View("expert_ids", expert_ids),
           View("expert_weights", expert_weights),
           view("expert_map", expert_map),
           {View("w_in", w_in), view("w_in_scale", w_in_scale), view("bias_in", bias_in),
            view("w_in_zero", w_in_zero), view("w_in_outer_scale", w_in_outer_scale),
            view("w_in_input_scale", w_in_input_scale), w_in_block_size},
           {View("w_out", w_out), view("w_out_scale", w_out_scale), view("bias_out", bias_out),
            view("w_out_zero", w_out_zero), view("w_out_outer_scale", w_out_outer_scale),
            view("w_out_input_scale", w_out_input_scale), w_out_block_size},
           interleaved,
           limit,
           alpha,
           up_offset,
           input_group,
           intermediate_size,
           weights_on_input,
           batch_invariant},
          View("out", out));
}

// quant_moe is the same with a fresh `out`, so this spares a second copy of the signature.
template <typename Function>
struct WithFreshResult;

template <typename... Rest>
struct WithFreshResult<void(const Tensor&, const Tensor&, Rest...)> {
  static Tensor call(const Tensor& x, Rest... rest) {
    const View view("x", x);
    Tensor out = empty(view.sizes, view.dtype, view.place);
    quant_moe_out(out, x, rest...);
    return out;
  }
};

}  // namespace

void register_quant_moe(Library& library) {
  library.impl("quant_moe", TORCH_BOX(&WithFreshResult<decltype(quant_moe_out)>::call));
  library.impl("quant_moe_out", TORCH_BOX(&quant_moe_out));
}

}  // namespace torch_ck::ops
