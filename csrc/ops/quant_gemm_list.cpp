// quant_gemm_list: validates each problem as a dense call, and hands them over together.
#include <vector>

#include "ops/backend.h"
#include "ops/gemm_call.h"
#include "ops/kernels.h"

namespace torch_ck::ops {
namespace {

template <typename T>
void check_length(const char* argument, const std::vector<T>& list, const Tensors& a) {
  if (list.size() == a.size()) return;
  refuse(argument, " has ", std::ssize(list), " entries; expected ", std::ssize(a), ", like a");
}

template <typename T>
void check_length(const char* argument, const std::optional<std::vector<T>>& list,
                  const Tensors& a) {
  if (list) check_length(argument, *list, a);
}

std::optional<View> entry(const char* argument, const OptionalTensors& list, size_t i) {
  return list ? std::optional(View(argument, (*list)[i])) : std::nullopt;
}

std::optional<int64_t> entry(const std::optional<Shape>& list, size_t i) {
  return list ? std::optional((*list)[i]) : std::nullopt;
}

// uint8 is INT4 or FP4 as its scale says, so dtypes alone do not tell.
void require_same_format(const View& view, const Operand& operand, const Operand& first) {
  if (operand.format == first.format) return;
  refuse(view.name, " has dtype ", view.dtype, " and another format than ", view.name,
         "[0]; expected one format in the whole list");
}

Tensors quant_gemm_list(const Tensors& a, const Tensors& b, const OptionalTensors& a_scale,
                        const OptionalTensors& b_scale, const OptionalTensors& bias,
                        const OptionalTensors& b_zero, const std::optional<Shape>& block_size,
                        const std::optional<Shape>& n, std::optional<Dtype> out_dtype,
                        const std::optional<Shape>& split_k, bool batch_invariant,
                        std::optional<StringHandle> a_format, std::optional<StringHandle> b_format,
                        const OptionalTensors& outer_scale) {
  const std::optional<std::string> a_named = take_string(a_format);
  const std::optional<std::string> b_named = take_string(b_format);
  check_length("b", b, a);
  check_length("a_scale", a_scale, a);
  check_length("b_scale", b_scale, a);
  check_length("bias", bias, a);
  check_length("b_zero", b_zero, a);
  check_length("outer_scale", outer_scale, a);
  check_length("n", n, a);
  check_length("split_k", split_k, a);
  if (a.empty()) return {};
  const View first_a("a[0]", a.front());
  const Dtype dtype = result_dtype(first_a, out_dtype);

  Copies copies;
  Tensors results;
  std::vector<GemmProblem> problems;
  const auto add = [&](size_t i) {
    const GemmCall call{.a_format = a_named,
                        .b_format = b_named,
                        .a = View("a", a[i]),
                        .b = View("b", b[i]),
                        .a_scale = entry("a_scale", a_scale, i),
                        .b_scale = entry("b_scale", b_scale, i),
                        .bias = entry("bias", bias, i),
                        .b_zero = entry("b_zero", b_zero, i),
                        .outer_scale = entry("outer_scale", outer_scale, i),
                        .block_size = block_size,
                        .n = entry(n, i),
                        .split_k = entry(split_k, i),
                        .batch_invariant = batch_invariant};
    require_same_place(call.a, first_a);
    GemmProblem& problem = problems.emplace_back(describe(call, copies));
    require_same_format(call.a, problem.a, problems.front().a);
    require_same_format(call.b, problem.b, problems.front().b);
    results.push_back(empty(result_shape(call.a, problem.n), dtype, first_a.place));
    problem.out = dense_output(View("out", results.back()));
  };
  for (size_t i = 0; i < a.size(); ++i) {
    in_context([&] { add(i); }, "in problem ", static_cast<int64_t>(i), " of the list");
  }
  std::erase_if(problems, [](const GemmProblem& each) { return each.m == 0 || each.n == 0; });
  const backend::ProblemList list = problems;
  if (!list.empty()) backend::run(&list, first_a.place);
  return results;
}

}  // namespace

void register_quant_gemm_list(Library& library) {
  library.impl("quant_gemm_list", TORCH_BOX(&quant_gemm_list));
}

}  // namespace torch_ck::ops
