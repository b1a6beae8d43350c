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
  const auto in_groups = [&](const BlockValues& values, Family family) {
    const int shift = group_shift(family);
    return values.present() &&
           (gemm.k <= 1 << shift || (values.k_shift == shift && values.k_stride == 1));
  };
  if (gemm.b.format == Format::kE4M3 && input.format == Format::kE4M3) {
    const bool in_k_blocks = input.k_shift == 7 || (input.k_shift > 7 && gemm.k <= 128);
    const bool by_block =
        scale.format == Format::kFloat32 && scale.k_shift >= 7 && scale.row_shift >= 4;
    if (input.static_scales == nullptr && in_k_blocks && (constant || by_block))
      return Family::kFp8;
  }
  if (gemm.b.format == Format::kInt4 && !input.is_quantized()) {
    const bool zeros_fit = !gemm.b_zero.present() || in_groups(gemm.b_zero, Family::kInt4);
    if (bits_of(scale.format) == 16 && in_groups(scale, Family::kInt4) && zeros_fit)
      return Family::kInt4;
  }
  if (gemm.b.format == Format::kFp4 && input.format == Format::kBFloat16) {
    if (scale.format == Format::kE8M0 && in_groups(scale, Family::kMxFp4)) return Family::kMxFp4;
    if (scale.format == Format::kE4M3 && in_groups(scale, Family::kNvFp4)) return Family::kNvFp4;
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
  const Routing& routing = problem.routing;
  const int64_t share = int64_t{routing.tokens} * routing.choices / routing.experts;
  // Short tiles should hold most experts whole. Zero points leave them less room for stages.
  const bool has_zeros =
      problem.first.weights.first.b_zero.present() || problem.second.weights.first.b_zero.present();
  const int short_m = has_zeros || share <= 4 ? kUnitM : kShortTileM;
  const bool is_short = family != Family::kFp8 && 3 * share <= 2 * short_m;
  const int rows = lesser(greater(routing.tokens, is_short ? 1 : kShortTileM + 1),
                          is_short ? short_m : most_tile_m(*family));
  return FusedPlan{*family, round_up(rows, kUnitM), family != Family::kFp8 || share > 64};
}

}  // namespace torch_ck::gpu::moe
