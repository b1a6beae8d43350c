// The public schemas. They live in the CPU library, which is always loaded first.
#include <torch/csrc/stable/library.h>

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
