#include <algorithm>
#include <limits>

#include "gpu/moe/sorted.h"

namespace torch_ck::gpu::moe {
namespace {

// So that pairs are counted in an int before any run of tokens has been chosen.
constexpr int kMostPairs = 1 << 23;
constexpr int kMostColumnRuns = 64;

MoeProblem with_tokens(const MoeProblem& problem, int tokens) {
  MoeProblem part = problem;
  part.routing.tokens = tokens;
  return part;
}

void choose_epilogue(const MoeProblem& problem, const DeviceInfo& device,
                     std::optional<tile::TileKernel> kernel, SortedPlan& plan) {
  const SortedBuffers at(problem, plan);
  const GroupedProblem first = first_product(problem, at.sorted, at.input);
  const InputFormat& input = problem.second.input;
  plan.kernel = kernel ? *kernel : tile::plan_groups(first, device).tiles.kernel;
  if (!tile::can_activate(first.first, problem.activation)) {
    plan.epilogue = Epilogue::kSums;
  } else if (input.is_quantized() &&
             !tile::can_quantize(plan.kernel, device.architecture, problem.activation, input)) {
    plan.epilogue = Epilogue::kActivations;
  } else {
    plan.epilogue = Epilogue::kNextInput;
  }
}

// The runs of tokens and columns with the fewest launches. No run of tokens is longer than before.
void choose_runs(const MoeProblem& problem, bool may_widen, SortedPlan& plan) {
  // Enough that the buffers' padding does not count.
  constexpr int kSampleTokens = 1024;
  const int hidden = problem.hidden();
  const int all_tokens = problem.routing.tokens;
  const MoeProblem sample = with_tokens(problem, kSampleTokens);
  const int64_t widened_bytes =
      may_widen && problem.second.input.is_quantized()
          ? problem.routing.choices * (2 * int64_t{problem.channels()} + 2 * kChunkBytes)
          : 0;
  const uint8_t row_shift = problem.second.weights.first.b_scale.row_shift;
  const int64_t unit =
      greater(tile::kPanelColumnUnit, row_shift == kWholeAxis ? 1 : 1 << row_shift);
  // The second product's kernel, and so a token's bits, may depend on its columns.
  const int most_runs = problem.batch_invariant() ? 1 : kMostColumnRuns;
  const int first_launches = plan.epilogue == Epilogue::kNextInput ? 2 : 3;

  int64_t fewest = std::numeric_limits<int64_t>::max();
  SortedPlan trial = plan;
  const int most_tokens = plan.tokens;
  for (int runs = 1; runs <= most_runs && first_launches + 2 * runs < fewest; ++runs) {
    trial.columns =
        static_cast<int>(lesser<int64_t>(round_up<int64_t>(ceil_div(hidden, runs), unit), hidden));
    const auto sample_bytes = static_cast<int64_t>(SortedBuffers(sample, trial).bytes);
    const int64_t fit = kSortedScratchBytes / (sample_bytes / kSampleTokens + 1 + widened_bytes);
    const int chunks =
        ceil_div(all_tokens, static_cast<int>(std::clamp<int64_t>(fit, 1, most_tokens)));
    trial.tokens = ceil_div(all_tokens, chunks);
    const int64_t launches =
        int64_t{chunks} * (first_launches + 2 * ceil_div(hidden, trial.columns));
    if (launches < fewest) {
      fewest = launches;
      plan = trial;
    }
  }
}

// Whether the second product may split K: its partial sums must fit, and cost one launch at most.
bool may_split(const MoeProblem& problem, const DeviceInfo& device, const SortedPlan& plan) {
  const SortedBuffers at(problem, plan);
  // A batch-invariant split would be the same for any number of tokens.
  if (problem.batch_invariant() || at.bytes > kSortedScratchBytes / 4) return false;
  const int pairs = problem.routing.pairs();
  const tile::TilePlan tiles =
      tile::plan_groups(problem.second.on(at.inner, pairs, at.sorted.offsets, at.outputs), device)
          .tiles;
  return tiles.panel_tokens == pairs && tiles.panel_columns == problem.hidden();
}

}  // namespace

SortedPlan plan_sorted(const MoeProblem& problem, const DeviceInfo& device, bool may_widen,
                       std::optional<tile::TileKernel> kernel) {
  SortedPlan plan{.tokens = lesser(problem.routing.tokens, kMostPairs / problem.routing.choices)};
  // The kernel depends on the tokens that fit, and those on its epilogue.
  for (int planned = 0; planned != plan.tokens;) {
    planned = plan.tokens;
    choose_epilogue(with_tokens(problem, planned), device, kernel, plan);
    choose_runs(problem, may_widen, plan);
  }
  plan.second_split_k = may_split(with_tokens(problem, plan.tokens), device, plan) ? 0 : 1;
  return plan;
}

GroupedProblem first_product(const MoeProblem& problem, const SortedPairs& sorted,
                             const InputRows& input) {
  GroupedProblem first = problem.first.on(input, problem.routing.pairs(), sorted.offsets, {});
  first.a_rows = problem.pairs_share_input() ? sorted.token_of_row : sorted.pair_of_row;
  first.first.split_k = 1;  // the activation needs whole sums
  return first;
}

SortedBuffers::SortedBuffers(const MoeProblem& problem, const SortedPlan& plan, void* workspace) {
  const Routing& routing = problem.routing;
  const auto rows_for = [](Arena& arena, const MoeProduct& product, int rows) {
    uint8_t* const data = arena.take(rows * product.row_stride());
    return product.rows_at(data, arena.take(rows * product.row_scale_bytes()), rows);
  };
  const auto output = [&](Arena& arena, int n, Format format) {
    const auto stride = round_up<int64_t>(n, 8);
    return Output{arena.take(routing.pairs() * stride * bits_of(format) / 8), stride, format};
  };
  Arena early(workspace);
  sorted = SortedPairs::in(early, routing);
  inner = rows_for(early, problem.second, routing.pairs());
  Arena late = early;
  input = {
      .data = const_cast<uint8_t*>(problem.x), .rows = routing.tokens, .stride = problem.x_stride};
  if (!problem.reads_x()) {
    input = rows_for(early, problem.first,
                     problem.pairs_share_input() ? routing.tokens : routing.pairs());
  }
  if (plan.epilogue != Epilogue::kNextInput) {
    const int n = plan.epilogue == Epilogue::kSums ? problem.first.n() : problem.channels();
    floats = output(early, n, Format::kFloat32);
  }
  outputs = output(late, plan.columns, outputs_format(problem));
  bytes = greater(early.bytes(), late.bytes());
}

size_t workspace_bytes(const MoeProblem& problem, const SortedPlan& plan) {
  return SortedBuffers(with_tokens(problem, plan.tokens), plan).bytes;
}

}  // namespace torch_ck::gpu::moe
