#include "gpu/moe/hopper/plan.h"

namespace torch_ck::gpu::moe {
namespace {

// FP4 stays in the accumulators for all of K, and tensor cores truncate as they add.
constexpr int kLongestK = 1 << 16;
constexpr int kMostN = 1 << 18;

int64_t row_unit_bytes(const Operand& b) { return b.preshuffled ? b.tile_stride : b.row_stride; }

// TMA sees all experts as one tall matrix, whose padding it must not read.
bool suits_tma(const MoeProduct& product) {
  const Operand& b = product.weights.first.b;
  const int64_t stride = product.weights.strides.b;
  return b.permutation.is_identity() && b.chunks_are_aligned() && product.k() <= kLongestK &&
         product.n() <= kMostN && product.k() * bits_of(b.format) % (8 * kChunkBytes) == 0 &&
         row_unit_bytes(b) > 0 && stride % row_unit_bytes(b) == 0 &&
         rows_between_experts(product) * product.weights.experts < INT32_MAX / 2;
}

std::optional<Family> family_of(const MoeProduct& product) {
  const GemmProblem& gemm = product.weights.first;
  const BlockValues& scale = gemm.b_scale;
  const InputFormat& input = product.input;
  const bool constant = !scale.varies_along_k();
  // The loading warps index an expert's scales in 32 bits.
  if (greater(scale.row_stride, gemm.b_zero.row_stride) * gemm.n >= INT32_MAX / 8)
    return std::nullopt;
  const auto has = [&](Format format, int k_shift) {
    return scale.format == format && scale.k_shift == k_shift && scale.k_stride == 1;
  };
  if (gemm.b.format == Format::kE4M3 && input.format == Format::kE4M3) {
    const bool in_k_blocks = input.k_shift == 7 || (input.k_shift > 7 && gemm.k <= 128);
    const bool by_block =
        scale.format == Format::kFloat32 && scale.k_shift >= 7 && scale.row_shift >= 4;
    if (input.static_scales == nullptr && in_k_blocks && (constant || by_block))
      return Family::kFp8;
  }
  if (gemm.b.format == Format::kInt4 && !input.is_quantized()) {
    const bool by_group =
        has(Format::kFloat32, 7) || has(Format::kBFloat16, 7) || has(Format::kFloat16, 7);
    const bool zeros_fit = !gemm.b_zero.present() || (by_group && gemm.b_zero.k_stride == 1);
    if ((constant || by_group) && zeros_fit) return Family::kInt4;
  }
  if (gemm.b.format == Format::kFp4 && input.format == Format::kBFloat16) {
    if (constant || has(Format::kE8M0, 5) || has(Format::kE4M3, 4)) return Family::kFp4;
  }
  return std::nullopt;
}

}  // namespace

int64_t rows_between_experts(const MoeProduct& product) {
  const Operand& b = product.weights.first.b;
  return product.weights.strides.b / row_unit_bytes(b) * (b.preshuffled ? kTileRows : 1);
}

std::optional<FusedPlan> plan_fused(const MoeProblem& problem) {
  const std::optional<Family> family = family_of(problem.first);
  const Activation& activation = problem.activation;
  if (!family || family != family_of(problem.second) || !suits_tma(problem.first) ||
      !suits_tma(problem.second) || !activation.gated || !problem.pairs_share_input() ||
      (activation.interleaved && family == Family::kFp8)) {
    return std::nullopt;
  }
  // Four times an even share leaves room for uneven routing.
  const Routing& routing = problem.routing;
  const int64_t share = int64_t{routing.tokens} * routing.choices / routing.experts;
  const int64_t rows = lesser<int64_t>(routing.tokens, greater<int64_t>(4 * share, 64));
  return FusedPlan{*family,
                   round_up(static_cast<int>(lesser<int64_t>(rows, most_tile_m(*family))), kUnitM)};
}

}  // namespace torch_ck::gpu::moe
