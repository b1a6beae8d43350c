#include "gpu/moe/plan.h"

#include <algorithm>
#include <cmath>

namespace torch_ck::gpu::moe {
namespace {

// Of all blocks' weights, this much stays in the L2 cache until it is used.
constexpr double kPrefetchBytes = 24e6;
// What a block's start and end cost, in bytes of each row that a wave loads.
constexpr int kFixedBytes = 256;

// That a block may have, and that its processor has. The kernel's own tables take the rest.
struct SharedLimits {
  int block;
  int processor;
};

SharedLimits shared_limits(Architecture architecture) {
  if (!is_nvidia(architecture)) return {62 << 10, 124 << 10};
  return {96 << 10, architecture == Architecture::kSm89 ? 96 << 10 : 160 << 10};
}

bool suits_decode(const MoeProduct& product, Architecture architecture) {
  const GemmProblem& gemm = product.weights.first;
  const Operand& b = gemm.b;
  // The MI200's matrix cores flush float16 subnormals.
  if (product.input.format == Format::kFloat16 && architecture == Architecture::kGfx90a)
    return false;
  if (!gemm.b_scale.present() ||
      (is_fp8(gemm.b_scale.format) && gemm.b_scale.format != Format::kE4M3))
    return false;
  // An expert's weights are indexed in 32 bits.
  const int64_t row_bytes = std::max({b.row_stride, b.tile_stride / kTileRows, int64_t{gemm.k}});
  return bits_of(b.format) <= 8 && product.input.format != Format::kFp4 &&
         b.permutation.is_identity() && b.chunks_are_aligned() &&
         product.weights.strides.b % kChunkBytes == 0 && gemm.k <= 1 << 16 && gemm.n <= 1 << 18 &&
         row_bytes * gemm.n <= INT32_MAX && gemm.k * bits_of(b.format) % (8 * kChunkBytes) == 0;
}

std::optional<DecodeShape> shape_for(const MoeProduct& product, const Routing& routing,
                                     const DeviceInfo& device) {
  const Architecture architecture = device.architecture;
  if (!suits_decode(product, architecture)) return std::nullopt;
  const GemmProblem& gemm = product.weights.first;
  const int stage_bytes = decode_stage_bytes(architecture);
  const int row_bytes = gemm.k * bits_of(gemm.b.format) / 8;
  const int stages = ceil_div(row_bytes, stage_bytes);
  // Quantized inputs are exact in either, and FP8 weights widen more quickly to float16.
  const bool half = product.input.is_quantized() ? architecture != Architecture::kGfx90a
                                                 : product.input.format == Format::kFloat16;
  const SharedLimits limits = shared_limits(architecture);
  std::optional<DecodeShape> best;
  double least_cost = HUGE_VAL;
  for (int log2_waves_k = 0; 1 << log2_waves_k <= kDecodeWaves; ++log2_waves_k) {
    DecodeShape shape{.math = half ? Math::kFloat16 : Math::kBFloat16,
                      .has_zeros = gemm.b_zero.present(),
                      .log2_waves_k = log2_waves_k,
                      .padded_k = stages * stage_bytes * 8 / bits_of(gemm.b.format),
                      .tokens = lesser(routing.tokens, is_nvidia(architecture) ? 2 : 4)};
    shape.groups = ((shape.padded_k - 1) >> gemm.b_scale.k_shift) + 1;
    shape.blocks = ceil_div(gemm.n, shape.n());
    while (shape.tokens > 1 && shape.shared_bytes() > limits.block) --shape.tokens;
    if (shape.shared_bytes() > limits.block) continue;
    const double blocks =
        static_cast<double>(shape.blocks) * lesser(routing.pairs(), routing.experts);
    const double share = lesser<double>(row_bytes, kPrefetchBytes / blocks / shape.n());
    shape.prefetch_bytes = static_cast<int>(share) / kChunkBytes * kChunkBytes;

    // Blocks that are resident together overlap their fixed costs, but share the arithmetic.
    const int residents =
        lesser(decode_residents(architecture), limits.processor / shape.shared_bytes());
    const double each = std::ceil(blocks / device.processors);
    const double cost = std::ceil(each / residents) * kFixedBytes +
                        (each + 1) / 2 * ceil_div(stages, shape.waves_k()) * stage_bytes;
    if (cost < least_cost) {
      least_cost = cost;
      best = shape;
    }
  }
  return best;
}

}  // namespace

std::optional<DecodePlan> plan_decode(const MoeProblem& problem, const DeviceInfo& device) {
  const Routing& routing = problem.routing;
  const int64_t pairs = int64_t{routing.tokens} * routing.choices;
  // An expert with more tokens than a block takes has its weights read again.
  const bool is_sparse = routing.tokens <= 2 || 2 * pairs <= routing.experts;
  if (problem.batch_invariant() || pairs > kMostDecodePairs || !is_sparse) return std::nullopt;
  const auto first = shape_for(problem.first, routing, device);
  const auto second = shape_for(problem.second, routing, device);
  if (!first || !second) return std::nullopt;
  return DecodePlan{*first, *second};
}

}  // namespace torch_ck::gpu::moe
