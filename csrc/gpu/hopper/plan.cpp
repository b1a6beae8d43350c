#include "gpu/hopper/plan.h"

#include <algorithm>
#include <array>

namespace torch_ck::gpu::hopper {
namespace {

// Measured on an H100 SXM.
constexpr double kPassStartMicroseconds = 2.5;
constexpr double kPassBytesPerMicrosecond = 1.8e6;  // of the workspace

// The planners look at addresses, never through them.
alignas(kChunkBytes) constexpr std::array<uint8_t, kChunkBytes> kNoWorkspace{};

int64_t row_bytes_after(const GemmProblem& p, Pass pass) {
  const int bits = pass == Pass::kWiden ? 16 : bits_of(p.a.format);
  return round_up<int64_t>(int64_t{p.k} * bits / 8, kChunkBytes);
}

bool may_widen(const GemmProblem& p) {
  // Unless the scales are powers of two, widening rounds. In long groups, 4-bit codes have too few
  // values for those errors to cancel against weights that zero points make lopsided.
  const bool rounds = p.a_scale.varies_along_k() && p.a_scale.format != Format::kE8M0;
  const bool adds_up = bits_of(p.a.format) == 4 && rounds && p.b_zero.present() &&
                       std::min(p.a_scale.k_shift, p.b_zero.k_shift) > 7;
  return !adds_up && p.a_scale.index(p.m - 1, p.k - 1) <= kLargestExtent;
}

template <typename KernelPlan>
std::optional<Plan> fastest(Pass pass, const GemmProblem& p, const Device& device,
                            const std::vector<KernelPlan>& plans) {
  if (plans.empty()) return std::nullopt;
  KernelPlan best = std::ranges::min(plans, {}, &KernelPlan::microseconds);
  if (pass != Pass::kNone) {
    // Small blocks that start beside a pass would crowd onto the SMs that it leaves empty.
    best.alone = best.grid.blocks <= device.clusters[best.grid.slices] * best.grid.slices;
    best.microseconds += kPassStartMicroseconds +
                         static_cast<double>(workspace_bytes(p, pass)) / kPassBytesPerMicrosecond;
  }
  return Plan{pass, best};
}

}  // namespace

std::optional<Plan> best_plan(const Problem& problem, const Device& device) {
  const GemmProblem& p = problem.first;
  if (bits_of(p.b.format) > 8 || problem.a_rows != nullptr) return std::nullopt;
  const Pass pass = tma_can_read(p.a, p.k) ? Pass::kNone : Pass::kCopy;
  const Problem direct = after_pass(problem, pass, kNoWorkspace.data());
  std::optional<Plan> best = fastest(pass, p, device, fp8::candidate_plans(direct, device));
  // Scales for fewer than 16 rows of B leave the FP8 kernels only a small tile, which widening
  // beats at large M. But under batch_invariant the family must not depend on M.
  const bool is_slow = best && p.b_scale.varies_along_k() && p.b_scale.row_shift < 4 && p.m > 256 &&
                       !p.batch_invariant;
  if (!best) best = fastest(pass, p, device, mixed::candidate_plans(direct, device));
  if ((!best || is_slow) && may_widen(p)) {
    const Problem widened = after_pass(problem, Pass::kWiden, kNoWorkspace.data());
    if (auto plan = fastest(Pass::kWiden, p, device, mixed::candidate_plans(widened, device)))
      best = plan;
  }
  return best;
}

std::string name_of(const Plan& plan) {
  const std::string pass = std::array{"", "copy+", "widen+"}[static_cast<int>(plan.pass)];
  const auto shape = [](int m, int n) { return std::to_string(m) + "x" + std::to_string(n); };
  if (const auto* chosen = std::get_if<mixed::Plan>(&plan.kernel)) {
    const mixed::Kernel& kernel = mixed::kKernels[chosen->kernel];
    return pass + "mixed/" + shape(kernel.m, kernel.n);
  }
  if (const auto* chosen = std::get_if<skinny::Plan>(&plan.kernel)) {
    return "skinny/" + shape(skinny::kKernels[chosen->kernel].m, chosen->strips * kTileRows);
  }
  const fp8::Tile& tile = fp8::kTiles[std::get<fp8::Plan>(plan.kernel).tile];
  return pass + (tile.kernel == fp8::Kernel::kDecode ? "fp8/decode/" : "fp8/prefill/") +
         shape(tile.m, tile.n);
}

size_t workspace_bytes(const GemmProblem& problem, Pass pass) {
  if (pass == Pass::kNone) return 0;
  return problem.m * (row_bytes_after(problem, pass) + sizeof(float));
}

Problem after_pass(Problem problem, Pass pass, const void* workspace) {
  GemmProblem& p = problem.first;
  if (pass == Pass::kNone) return problem;
  const int64_t row_bytes = row_bytes_after(p, pass);
  const Format format = pass == Pass::kWiden ? Format::kBFloat16 : p.a.format;
  p.a = plain_operand(workspace, format, p.m, row_bytes);
  if (pass == Pass::kWiden && p.a_scale.varies_along_k()) {
    p.a_scale = {.data = p.a.data + p.m * row_bytes, .row_stride = 1, .row_shift = 0};
  }
  return problem;
}

}  // namespace torch_ck::gpu::hopper
