// The public schemas. They live in the CPU library, which is always loaded first.
#include <torch/csrc/stable/library.h>

#include <string>

STABLE_TORCH_LIBRARY(ck, library) {
  library.def(
      "quant_gemm(Tensor a, Tensor b, Tensor? a_scale=None, Tensor? b_scale=None, *, "
      "Tensor? bias=None, Tensor? b_zero=None, int[]? block_size=None, int? n=None, "
      "ScalarType? out_dtype=None, int? split_k=None, bool batch_invariant=False, "
      "str? a_format=None, str? b_format=None, Tensor? outer_scale=None) -> Tensor");
  library.def(
      "quant_gemm_out(Tensor(a!) out, Tensor a, Tensor b, Tensor? a_scale=None, "
      "Tensor? b_scale=None, *, Tensor? bias=None, Tensor? b_zero=None, int[]? block_size=None, "
      "int? n=None, int? split_k=None, bool batch_invariant=False, str? a_format=None, "
      "str? b_format=None, Tensor? outer_scale=None) -> ()");
  library.def(
      "grouped_quant_gemm(Tensor a, Tensor b, Tensor offsets, Tensor? a_scale=None, "
      "Tensor? b_scale=None, *, Tensor? bias=None, Tensor? b_zero=None, int[]? block_size=None, "
      "int? n=None, ScalarType? out_dtype=None, int? split_k=None, bool batch_invariant=False, "
      "str? a_format=None, str? b_format=None, Tensor? outer_scale=None) -> Tensor");
  library.def(
      "quant_gemm_list(Tensor[] a, Tensor[] b, Tensor[]? a_scale=None, Tensor[]? b_scale=None, *, "
      "Tensor[]? bias=None, Tensor[]? b_zero=None, int[]? block_size=None, int[]? n=None, "
      "ScalarType? out_dtype=None, int[]? split_k=None, bool batch_invariant=False, "
      "str? a_format=None, str? b_format=None, Tensor[]? outer_scale=None) -> Tensor[]");
  const std::string mixture =
      "Tensor x, Tensor w_in, Tensor w_out, Tensor expert_ids, Tensor expert_weights, "
      "Tensor? w_in_scale=None, Tensor? w_out_scale=None, *, str activation=\"silu\", "
      "bool interleaved=False, float? limit=None, float alpha=1.0, float up_offset=0.0, "
      "Tensor? bias_in=None, Tensor? bias_out=None, Tensor? w_in_zero=None, "
      "Tensor? w_out_zero=None, Tensor? w_in_outer_scale=None, Tensor? w_out_outer_scale=None, "
      "int[]? w_in_block_size=None, int[]? w_out_block_size=None, str? w_format=None, "
      "int? intermediate_size=None, str? input_dtype=None, int input_group=128, "
      "str input_scale_dtype=\"float32\", Tensor? w_in_input_scale=None, "
      "Tensor? w_out_input_scale=None, Tensor? expert_map=None, bool weights_on_input=False, "
      "bool batch_invariant=False";
  library.def(("quant_moe(" + mixture + ") -> Tensor").c_str());
  library.def(("quant_moe_out(Tensor(a!) out, " + mixture + ") -> ()").c_str());
  library.def(
      "explain(Tensor a, Tensor b, Tensor? a_scale=None, Tensor? b_scale=None, *, "
      "Tensor? bias=None, Tensor? b_zero=None, int[]? block_size=None, int? n=None, "
      "ScalarType? out_dtype=None, int? split_k=None, bool batch_invariant=False, "
      "str? a_format=None, str? b_format=None, Tensor? outer_scale=None, Tensor? offsets=None, "
      "str? target=None) "
      "-> (str engine, str kernel, int split_k)");
  library.def(
      "quantize(Tensor x, str dtype=\"float8_e4m3fn\", int[] block_size=[1, 128], *, "
      "str scale_dtype=\"float32\", Tensor? scale=None) -> (Tensor, Tensor)");
  // QuantLinear's own. It has no lists and no keywords, which are slow to parse.
  library.def(
      "_quant_linear(Tensor x, Tensor b, Tensor b_scale, Tensor? bias, Tensor? b_zero, "
      "Tensor? outer_scale, Tensor? input_scale, int n, int settings, str? input_dtype, "
      "str? input_scale_dtype) -> Tensor");
  library.def(
      "mhc_pre(Tensor residual, Tensor phi, Tensor alpha, Tensor bias, *, float rms_eps=1e-6, "
      "float pre_eps=1e-6, float sinkhorn_eps=1e-6, float post_mult=2.0, int sinkhorn_iters=20) "
      "-> (Tensor post, Tensor comb, Tensor layer_input)");
  library.def("mhc_post(Tensor layer_output, Tensor residual, Tensor post, Tensor comb) -> Tensor");
}
