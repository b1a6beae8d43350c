#include "gpu/moe/hopper/plan.h"

#include <algorithm>

namespace torch_ck::gpu::moe {
namespace {

// FP4 stays in the accumulators for all of K, and tensor cores truncate as they add.
constexpr int kLongestK = 1 << 16;
constexpr int kMostN = 1 << 18;
constexpr int kMostMemoryBoundRows = 32;  // of an expert
constexpr int kWarmingBlocks = 96;        // which ask for half of L2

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
  const auto in_groups = [&](const BlockValues& values, int shift) {
    return values.present() &&
           (values.varies_along_k() ? values.k_shift == shift && values.k_stride == 1
                                    : gemm.k <= 1 << shift);
  };
  if (gemm.b.format == input.format &&
      (input.format == Format::kE4M3 || input.format == Format::kInt8)) {
    const bool in_k_blocks = input.k_shift == 7 || input.groups(gemm.k) == 1;
    const bool by_block =
        scale.format == Format::kFloat32 && scale.k_shift >= 7 && scale.row_shift >= 4;
    if (in_k_blocks && (constant || by_block)) return Family::kFp8;
  }
  if (gemm.b.format == Format::kInt4 && !input.is_quantized()) {
    for (const int shift : {7, 6, 5}) {
      const bool zeros_fit = !gemm.b_zero.present() || in_groups(gemm.b_zero, shift);
      if (bits_of(scale.format) == 16 && in_groups(scale, shift) && zeros_fit)
        return shift == 7 ? Family::kInt4 : Family::kFineInt4;
    }
  }
  if ((gemm.b.format == Format::kE4M3 || gemm.b.format == Format::kInt8) && !input.is_quantized() &&
      !gemm.b_zero.present()) {
    if (constant || (scale.format == Format::kFloat32 && in_groups(scale, 7))) return Family::kW8;
  }
  if (gemm.b.format == Format::kFp4 && input.format == Format::kBFloat16) {
    if (scale.format == Format::kE8M0 && in_groups(scale, group_shift(Family::kMxFp4)))
      return Family::kMxFp4;
    if (scale.format == Format::kE4M3 && in_groups(scale, group_shift(Family::kNvFp4)))
      return Family::kNvFp4;
  }
  return std::nullopt;
}

// `first_up` is the row at which a tile's second part starts over.
bool suits_wide(const MoeProduct& product, int first_up) {
  const BlockValues& scale = product.weights.first.b_scale;
  return !scale.varies_along_k() ||
         (int64_t{1} << scale.row_shift >= kWideScaleRows && first_up % kWideScaleRows == 0);
}

// `groups` pairs or tokens each have `columns` results, and `parts` weight rows for each of those.
std::optional<StreamShape> stream_shape(const MoeProduct& product, Family family, int groups,
                                        int columns, int parts, int inputs, int processors) {
  constexpr int kMostSharedBytes = 160 << 10;
  const GemmProblem& gemm = product.weights.first;
  const BlockValues& scale = gemm.b_scale;
  const bool fp8 = family == Family::kFp8;
  const int scale_groups = ceil_div(gemm.k, fp8 ? 128 : 1 << group_shift(family));
  const bool in_groups = scale.k_shift == 7 && scale.k_stride == 1;
  if (parts > kMostStrips) return std::nullopt;
  if (fp8 && !(scale.present() && scale.format == Format::kFloat32 && scale.row_shift >= 4 &&
               (in_groups || scale_groups == 1))) {
    return std::nullopt;
  }
  StreamShape shape{.inputs = inputs};
  shape.chunks = gemm.k * bits_of(gemm.b.format) / 8 / kChunkBytes;
  shape.steps = ceil_div(shape.chunks * kChunkBytes, kStepRowBytes);
  shape.input_steps = fp8 ? 2 * scale_groups : shape.steps;
  shape.scale_bytes = scale_groups * bits_of(scale.format) / 8;
  // An odd number of chunks spreads the rows over the banks.
  shape.scale_pitch = ((ceil_div(shape.scale_bytes - 1, kChunkBytes) + 1) | 1) * kChunkBytes;
  shape.inputs_at = kStreamWarps * kStreamDepth * kStepBytes;
  shape.input_scales_at = shape.inputs_at + inputs * shape.input_steps * (fp8 ? 128 : 256);
  shape.scales_at = shape.input_scales_at + (fp8 ? round_up(4 * inputs * scale_groups, 16) : 0);
  const int windows = fp8 ? 1 : (gemm.b_zero.present() ? 2 : 1) * kTileRows;
  const int tile_bytes = parts * windows * shape.scale_pitch;
  shape.tiles = std::min({ceil_div(columns, kTileRows * greater(processors / groups, 1)),
                          kMostStrips / parts, (kMostSharedBytes - shape.scales_at) / tile_bytes});
  if (shape.tiles < 1) return std::nullopt;
  shape.strips = shape.tiles * parts;
  shape.share = ceil_div(shape.strips * shape.steps, kStreamWarps);
  shape.shared_bytes = shape.scales_at + shape.tiles * tile_bytes;
  return shape;
}

bool is_e4m3_by_128(const MoeProduct& product) {
  const InputFormat& input = product.input;
  return input.format == Format::kE4M3 && input.static_scales == nullptr &&
         (input.k_shift == 7 || product.k() <= 128);
}

}  // namespace

std::optional<StreamPlan> plan_stream(const MoeProblem& problem, Family family,
                                      const DeviceInfo& device) {
  if (family == Family::kFineInt4 || family == Family::kW8) return std::nullopt;
  const Routing& routing = problem.routing;
  const auto first = stream_shape(problem.first, family, routing.pairs(), problem.channels(), 2, 1,
                                  device.processors);
  const auto second = stream_shape(problem.second, family, routing.tokens, problem.hidden(),
                                   routing.choices, routing.choices, device.processors);
  if (!first || !second) return std::nullopt;
  // A few blocks beyond one to an SM would set the pace.
  const int blocks = routing.pairs() * ceil_div(problem.channels(), first->tiles * kTileRows);
  if (blocks > device.processors) return std::nullopt;
  return StreamPlan{family, *first, *second};
}

int64_t rows_between_experts(const MoeProduct& product) {
  const Operand& b = product.weights.first.b;
  return product.weights.strides.b / row_unit_bytes(b) * (b.preshuffled ? kTileRows : 1);
}

std::optional<FusedPlan> plan_fused(const MoeProblem& problem) {
  const std::optional<Family> family = family_of(problem.first);
  const Activation& activation = problem.activation;
  if (!family || family != family_of(problem.second) || !suits_tma(problem.first) ||
      !suits_tma(problem.second) || !activation.gated ||
      (family == Family::kFp8 ? activation.interleaved : !problem.pairs_share_input())) {
    return std::nullopt;
  }
  const bool apart =
      family == Family::kFp8 && !(problem.pairs_share_input() && is_e4m3_by_128(problem.first) &&
                                  is_e4m3_by_128(problem.second));
  const Routing& routing = problem.routing;
  const int64_t share = int64_t{routing.tokens} * routing.choices / routing.experts;
  // Short tiles should hold most experts whole. Zero points leave them less room for stages.
  const bool has_zeros =
      problem.first.weights.first.b_zero.present() || problem.second.weights.first.b_zero.present();
  const int short_m = has_zeros || share <= 4 ? kUnitM : kShortTileM;
  const bool is_short = has_nibbles(*family) && 3 * share <= 2 * short_m;
  const bool may_be_wide =
      suits_wide(problem.first, problem.channels()) && suits_wide(problem.second, 0);
  const int longest =
      family != Family::kFp8 || may_be_wide ? most_tile_m(*family) : kMostTransposedFp8M;
  const int rows =
      lesser(greater(routing.tokens, is_short ? 1 : kShortTileM + 1), is_short ? short_m : longest);
  return FusedPlan{*family, round_up(rows, kUnitM),
                   share <= kMostMemoryBoundRows ? kWarmingBlocks : 0, apart};
}

}  // namespace torch_ck::gpu::moe
