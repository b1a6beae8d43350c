#include "gpu/moe/plan.h"

#include <cmath>

namespace torch_ck::gpu::moe {
namespace {

// Two blocks then share the LDS of a CDNA card, or half of an NVIDIA processor's L1 cache.
constexpr int kSharedBytes = 30 << 10;
// The largest group of a quantized input must not straddle two spans.
constexpr int kSpanUnit = 512;
// What a block's start and end cost, in stages.
constexpr int kFixedStages = 3;

bool suits_decode(const MoeProduct& product, Architecture architecture) {
  const Operand& b = product.weights.first.b;
  // The MI200's matrix cores flush float16 subnormals.
  if (product.input.format == Format::kFloat16 && architecture == Architecture::kGfx90a)
    return false;
  return bits_of(b.format) <= 8 && product.input.format != Format::kFp4 &&
         b.permutation.is_identity() && b.chunks_are_aligned() &&
         product.weights.strides.b % kChunkBytes == 0 && product.k() < 1 << 24 &&
         product.k() * bits_of(b.format) % (8 * kChunkBytes) == 0;
}

// `wave_tiles` counts the runs of kDecodeWaveN weight rows.
std::optional<DecodeShape> shape_for(const MoeProduct& product, const Routing& routing,
                                     int wave_tiles, const DeviceInfo& device) {
  if (!suits_decode(product, device.architecture)) return std::nullopt;
  const GemmProblem& gemm = product.weights.first;
  const int stage_k = decode_stage_bytes(device.architecture) * 8 / bits_of(gemm.b.format);
  // Quantized inputs are exact in either, and FP8 weights widen more quickly to float16.
  const bool half = product.input.is_quantized() ? device.architecture != Architecture::kGfx90a
                                                 : product.input.format == Format::kFloat16;
  const int most_tokens = is_nvidia(device.architecture) ? 2 : kMostDecodeTokens;
  std::optional<DecodeShape> best;
  double least_cost = HUGE_VAL;
  for (int waves_k = 1; waves_k <= kDecodeWaves; waves_k *= 2) {
    DecodeShape shape{.math = half ? Math::kFloat16 : Math::kBFloat16,
                      .waves_k = waves_k,
                      .tokens = lesser(routing.tokens, most_tokens),
                      .blocks = ceil_div(wave_tiles, kDecodeWaves / waves_k)};
    const int unit = greater(kSpanUnit, waves_k * stage_k);
    for (shape.span = round_up(lesser(gemm.k, kSharedBytes), unit); shape.span > 0;
         shape.span -= unit) {
      // Odd, for the sake of the banks. A span may start inside a large group.
      shape.scale_pitch = (((shape.span - 1) >> gemm.b_scale.k_shift) + 2) | 1;
      if (shape.shared_bytes() <= kSharedBytes) break;
    }
    if (shape.span == 0) continue;
    const double blocks =
        static_cast<double>(shape.blocks) * lesser(routing.pairs(), routing.experts);
    const double cost =
        std::ceil(blocks / (2 * device.processors)) *
        (kFixedStages * ceil_div(gemm.k, shape.span) + ceil_div(gemm.k, waves_k * stage_k));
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
  // An expert with more tokens than a pass takes has its weights read again.
  const bool is_sparse = routing.tokens <= 2 || pairs <= routing.experts;
  const int64_t scratch = pairs * 4 * (int64_t{problem.hidden()} + problem.channels());
  if (problem.batch_invariant() || pairs > kMostDecodePairs || !is_sparse ||
      scratch > kScratchBytes) {
    return std::nullopt;
  }
  const auto first =
      shape_for(problem.first, routing, ceil_div(problem.first.n(), kDecodeWaveN), device);
  const auto second =
      shape_for(problem.second, routing, ceil_div(problem.hidden(), kDecodeWaveN), device);
  if (!first || !second) return std::nullopt;
  return DecodePlan{*first, *second};
}

}  // namespace torch_ck::gpu::moe
