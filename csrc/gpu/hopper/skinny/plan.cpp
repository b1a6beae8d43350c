#include "gpu/hopper/skinny/plan.h"

#include <algorithm>
#include <cstdint>

namespace torch_ck::gpu::hopper::skinny {
namespace {

// The kernel counts bytes in 32 bits.
constexpr int64_t kMostBytes = int64_t{1} << 32;

int64_t bytes_of(const BlockValues& values, int rows, int k) {
  return (values.index(rows - 1, k - 1) + 1) * bits_of(values.format) / 8;
}

// Whole words are loaded, and none may reach outside a row.
bool lies_in_words(const BlockValues& values, int rows, int k) {
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(values.data));
  const int64_t row_stride = values.row_stride * bits_of(values.format) / 8;
  return values.k_stride == 1 && (address | row_stride | bytes_of(values, 1, k)) % 4 == 0 &&
         bytes_of(values, rows, k) < kMostBytes;
}

bool is_supported(const GemmProblem& p) {
  if (p.m > kMostRows || p.batch_invariant || p.split_k != 0) return false;
  if (p.k % kStepK != 0 || p.n % 8 != 0 || bits_of(p.b.format) > 8) return false;
  if (!p.b.permutation.is_identity() || !is_addressable(p)) return false;
  if (p.a.tile_stride >= kMostBytes || p.b.tile_stride >= kMostBytes / strips_of(p.b)) return false;
  if (p.a_scale.varies_along_k() &&
      (bits_of(p.a.format) == 16 || !lies_in_words(p.a_scale, p.m, p.k))) {
    return false;
  }
  return (!p.b_scale.varies_along_k() || lies_in_words(p.b_scale, p.n, p.k)) &&
         (!p.b_zero.present() || lies_in_words(p.b_zero, p.n, p.k));
}

// For 8-bit B, whose reading sets the pace. Measured on an H100 SXM.
double predict_microseconds(const GemmProblem& p, const Kernel& kernel) {
  const double bytes =
      1.0 * p.n * p.k * kernel.b_bits / 8 + static_cast<double>(bytes_of(p.b_scale, p.n, p.k));
  return kernel.m == 8 ? 1.3 + bytes / 2.9e6 : 2.4 + bytes / 2.72e6;
}

}  // namespace

std::optional<Plan> plan_for(const GemmProblem& p, const Device& device) {
  if (!is_supported(p)) return std::nullopt;
  const int sms = device.clusters[1];
  const int steps = p.k / kStepK;
  const int all_strips = strips_of(p.b);
  // No strip is shared between blocks. A few long ones are better split along K.
  if (all_strips < 0.9 * sms && steps > 2 * kWarps) return std::nullopt;

  const Kernel kernel = {.a = bits_of(p.a.format) == 16 ? p.a.format : kNarrow,
                         .b_bits = bits_of(p.b.format),
                         .m = p.m <= 8 ? 8 : 16,
                         .group = std::min(p.a_scale.k_shift, p.b_scale.k_shift) == 4 ? 16 : 32};
  const int waves = ceil_div(all_strips, sms * kBlockStrips);
  const int strips = ceil_div(all_strips, sms * waves);
  const int team_warps = kWarps / ceil_div(strips, kTeamStrips);
  return Plan{.kernel = static_cast<int>(std::ranges::find(kKernels, kernel) - kKernels.begin()),
              .strips = strips,
              .teams = kWarps / team_warps,
              .turns = waves * ceil_div(steps, team_warps),
              .grid = {.blocks = std::min(all_strips, sms * waves)},
              .microseconds = predict_microseconds(p, kernel)};
}

}  // namespace torch_ck::gpu::hopper::skinny
