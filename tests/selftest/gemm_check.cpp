#include "selftest/gemm_check.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <stdexcept>
#include <utility>

#include "gpu/tile/gemm.h"
#include "gpu/tile/tile.h"
#include "selftest/numbers.h"

namespace torch_ck::gpu::selftest {
namespace {

std::string compare_element(const GemmSpec& spec, bool exact_sums, double got, const double* a,
                            const double* b, double outer_scale, double bias) {
  double expected = bias;
  double squares = bias * bias;
  double magnitudes = std::abs(bias);
  for (int i = 0; i < spec.k; ++i) {
    const double term = a[i] * b[i] * outer_scale;
    expected += term;
    squares += term * term;
    magnitudes += std::abs(term);
  }
  if (!std::isfinite(expected)) {
    // An infinity may turn into NaN on its way.
    const bool good = spec.data == Data::kNonFiniteCodes ? !std::isfinite(got) : std::isnan(got);
    return good ? "" : text(got, ", expected ", expected);
  }
  const Format format = spec.out_format;
  const double roundoff = (value_of(format, code_of(format, 1) + 1) - 1) / 2;
  double bound = 0;
  if (spec.data == Data::kGaussian) {
    bound = (roundoff + 0x1p-9) * std::abs(expected) + 0x1p-6 * std::sqrt(squares);
  } else if (exact_sums) {
    expected = value_of(format, code_of(format, expected));
  } else {
    bound = roundoff * std::abs(expected) + 0x1p-20 * magnitudes;
  }
  if (std::abs(got - expected) <= bound) return {};
  return text(got, ", expected ", expected, bound > 0 ? text(" within ", bound) : "");
}

// Leaves the workspace as an earlier call would: with sums that are wrong but look right, as every
// token is the first. A graph replays with the same flags, so none may stay set.
void leave_other_sums(const TilePlan& plan, GemmProblem problem, const DeviceInfo& device,
                      const Buffer& workspace) {
  problem.a.row_stride = problem.a.tile_stride = 0;
  const Buffer out(Bytes(sizeof(float) * problem.m * problem.n));
  problem.out = {out.data(), problem.n, problem.out.format};
  tile::run_plan(plan, problem, device, workspace.data(), nullptr);
  const Bytes left = workspace.download();
  const auto flags = std::span(left).subspan(plan.partial_bytes(), plan.flags * sizeof(uint64_t));
  if (std::ranges::count(flags, 0) != std::ssize(flags)) {
    throw std::logic_error(name_of(plan.kernel) + " left the flag of a slice set");
  }
}

void run(const GemmSpec& spec, const GemmProblem& problem, const DeviceInfo& device) {
  if (!spec.kernel) {
    const Buffer workspace(Bytes(tile::workspace_bytes(problem, device), kJunk));
    tile::quant_gemm(problem, device, workspace.data(), nullptr);
    return;
  }
  const TilePlan plan = with_panels_of(spec, plan_tiles(problem, device, *spec.kernel));
  const Buffer workspace(Bytes(plan.workspace_bytes(), kJunk));
  if (plan.flags != 0 && !spec.small_panels) leave_other_sums(plan, problem, device, workspace);
  tile::run_plan(plan, problem, device, workspace.data(), nullptr);
}

// Runs some rows of the batch again without the others, which moves them within their tiles.
std::string check_invariance(const GemmSpec& spec, const Addresses& at, const Bytes& whole,
                             const DeviceInfo& device) {
  const auto advance = [](const void* data, int64_t bytes) {
    return static_cast<const uint8_t*>(data) + bytes;
  };
  const int64_t a_pitch = row_bytes(spec.a.format, spec.k) + spec.a.padding;
  const BlockValues a_scale = describe(spec, at).a_scale;
  const int64_t scale_pitch = spec.a_scale ? a_scale.row_stride * bits_of(a_scale.format) / 8 : 0;
  const int64_t out_pitch = row_bytes(spec.out_format, spec.n + spec.out_padding);
  for (const auto& [first, count] : {std::pair{spec.m - 1, 1}, std::pair{5, spec.m / 2}}) {
    GemmSpec part = spec;
    part.m = count;
    const Buffer out(untouched_output(part));
    Addresses moved = at;
    moved.a = advance(at.a, first * a_pitch);
    moved.a_scale = advance(at.a_scale, first * scale_pitch);
    moved.out = out.data();
    run(part, describe(part, moved), device);
    const Bytes bytes = out.download();
    if (!std::equal(bytes.begin(), bytes.end(), whole.begin() + first * out_pitch)) {
      return text("rows ", first, " to ", first + count - 1, " have other bits on their own");
    }
  }
  return {};
}

std::string name_of(const OperandSpec& spec) {
  const RowPermutation permutation = spec.permutation;
  return text(selftest::name_of(spec.format), spec.preshuffled ? ",preshuffled" : "",
              permutation.is_identity() ? ""
                                        : text(",permuteN", 1 << permutation.log2_repeats, "x",
                                               1 << permutation.log2_waves),
              spec.padding != 0 ? ",padded" : "", spec.offset != 0 ? ",unaligned" : "");
}

std::string name_of(const char* label, const std::optional<ValuesSpec>& spec) {
  if (!spec) return "";
  return text(" ", label, "=", selftest::name_of(spec->format), ",",
              block_name(spec->row_shift, spec->k_shift), spec->column_major ? ",transposed" : "");
}

}  // namespace

std::string name_of(const GemmSpec& spec) {
  constexpr const char* kData[] = {"integers",           "nan",
                                   "gaussian",           "weight-codes",
                                   "activation-codes",   "edge:non-finite",
                                   "edge:scales",        "edge:tiny-a-scales",
                                   "edge:tiny-b-scales", "edge:extreme-b-scales"};
  return text(spec.kernel ? tile::name_of(*spec.kernel) : "planned", " ",
              kData[static_cast<int>(spec.data)], " ", spec.m, "x", spec.n, "x", spec.k,
              " a=", name_of(spec.a), " b=", name_of(spec.b), name_of("a_scale", spec.a_scale),
              name_of("b_scale", spec.b_scale), spec.b_zero ? " b_zero" : "",
              spec.bias ? " bias" : "", name_of("outer_scale", spec.outer_scale),
              " out=", name_of(spec.out_format), "+", spec.out_padding, " split_k=", spec.split_k,
              spec.small_panels ? " panels" : "",
              spec.batch_invariant ? " edge:batch-invariant" : "");
}

bool is_runnable(const GemmSpec& spec, Architecture architecture) {
  // The planner looks at addresses, but never through them.
  alignas(256) static uint8_t memory[256];
  const GemmProblem problem = describe(spec, {memory + spec.a.offset, memory + spec.b.offset,
                                              memory, memory, memory, memory, memory, memory});
  return !spec.kernel || can_run(*spec.kernel, problem, architecture);
}

TilePlan with_panels_of(const GemmSpec& spec, TilePlan plan) {
  if (spec.small_panels) {
    plan.panel_tokens = ceil_div(spec.m, 2);
    plan.panel_columns = std::min(spec.n, kPanelColumnUnit);
  }
  return plan;
}

std::string compare(const GemmSpec& spec, TileKernel kernel, Architecture architecture,
                    const Bytes& out, const Matrix& a, const WeightsOfRow& weights_of) {
  // gfx11's 16-bit matrix instructions are reported to be inexact even for small integers:
  // https://github.com/ROCm/rocm-systems/issues/12056
  const bool exact_sums =
      architecture != Architecture::kGfx11 || bits_of(traits_of(kernel.recipe).math) != 16;
  const int stride = spec.n + spec.out_padding;
  const uint32_t untouched = read_code(Bytes(4, kUntouched), spec.out_format, 0);
  int wrong = 0;
  std::string first;
  for (int index = 0; index < (spec.m - 1) * stride + spec.n; ++index) {
    const int row = index / stride;
    const int column = index % stride;
    const uint32_t code = read_code(out, spec.out_format, index);
    if (column >= spec.n) {
      if (code != untouched) return text("the padding at out[", row, ", ", column, "] was written");
      continue;
    }
    const double got = value_of(spec.out_format, code);
    std::string fault;
    if (const GemmData* weights = weights_of(row)) {
      fault = compare_element(spec, exact_sums, got, a.values.data() + row * spec.k,
                              weights->b.values.data() + column * spec.k,
                              weights->outer_scale.at(column, 0), weights->bias.at(column, 0));
    } else if (code != 0) {
      fault = text(got, ", expected 0");
    }
    if (!fault.empty() && wrong++ == 0) first = text("out[", row, ", ", column, "] is ", fault);
  }
  return wrong == 0 ? "" : text(wrong, " of ", spec.m * spec.n, " elements are wrong; ", first);
}

std::string check(const GemmSpec& spec, const DeviceInfo& device, uint64_t seed) {
  Random random(seed);
  const GemmData data(spec, random);
  const DeviceGemm gemm(spec, data);
  const GemmProblem problem = describe(spec, gemm.addresses());
  run(spec, problem, device);
  const Bytes result = gemm.result();
  const TileKernel kernel = spec.kernel ? *spec.kernel : plan_tiles(problem, device).kernel;
  std::string fault =
      compare(spec, kernel, device.architecture, result, data.a, [&](int) { return &data; });
  if (!fault.empty() || !spec.batch_invariant) return fault;
  return check_invariance(spec, gemm.addresses(), result, device);
}

}  // namespace torch_ck::gpu::selftest
