#include "cpu/plan.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "core/split_k.h"

namespace torch_ck::cpu {
namespace {

// A worker's sums and packed activations share L2.
constexpr int kSumsFloats = 136 * 1024;
constexpr int kPackedWords = 36 * 1024;
constexpr int kMostRows = 288;
constexpr int kMostColumns = 8192;
constexpr int kLongestStreamSpan = 16384;
constexpr int kLongestPanelSpan = 4096;
// Eight pages of 8-bit tiles. Plain rows are copied into tiles first, and the copy must stay in L1.
constexpr int kStreamStep = 2048;
constexpr int kPlainStreamStep = 1024;
// Longer chains of float32 additions would drift past the error bound.
constexpr int kLongestSlice = 1 << 18;
// Up to here a sum of INT8 products converts to float32 exactly.
constexpr int kLongestGroup = 1024;
// Waking a thread takes about as long as this many multiplications.
constexpr double kWorkPerThread = 48 * 1024;

bool any_activation_outside(const Gemm& problem, const InstructionSet& set, const ThreadPool& pool,
                            uint32_t high) {
  if (problem.k == 0) return false;
  const uint32_t low = magnitude_bits(kLeastStreamed);
  std::atomic<bool> found = false;
  const auto scan = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (set.any_outside(problem.a_row(row), problem.a.format, problem.k, low, high)) {
        found = true;
      }
    }
  };
  if (static_cast<double>(problem.m) * problem.k < 4 * kWorkPerThread) {
    scan(0, problem.m);
  } else {
    pool.parallel_for(problem.m, scan);
  }
  return found;
}

bool has_large_zero_points(const Gemm& problem) {
  const BlockValues& zeros = problem.b_zero;
  if (!zeros.present()) return false;
  struct Axis {
    int64_t size;
    int64_t stride;
  };
  Axis outer{((problem.n - 1) >> zeros.row_shift) + 1, zeros.row_stride};
  Axis inner{((problem.k - 1) >> zeros.k_shift) + 1, zeros.k_stride};
  if (inner.size == 1 || outer.stride == 1) std::swap(outer, inner);
  if (outer.stride == inner.size * inner.stride) inner.size *= std::exchange(outer.size, 1);
  uint8_t largest = 0;
  for (int64_t i = 0; i < outer.size; ++i) {
    const uint8_t* line = static_cast<const uint8_t*>(zeros.data) + i * outer.stride;
    for (int64_t j = 0; j < inner.size; ++j) largest = std::max(largest, line[j * inner.stride]);
  }
  return largest > kLargestZeroOfPairs;
}

void choose_kernels(const Gemm& problem, const InstructionSet& set, const ThreadPool& pool,
                    Plan& plan) {
  const Format a = problem.a.format;
  const Format b = problem.b.format;
  const bool quantized = bits_of(b) <= 8;
  const auto streams = [&](const GemmKernels* kernels) {
    return quantized && !problem.batch_invariant && problem.m <= kernels->stream_rows;
  };
  const auto fits = [&](const GemmKernels* kernels) {
    return kernels != nullptr && (streams(kernels) || plan.group >= kernels->smallest_group);
  };
  const bool exact_as_pairs = quantized && a != Format::kFloat16;
  // Under batch_invariant, no row's values may choose the kernels of another.
  const bool may_be_tiny = problem.batch_invariant && a == Format::kBFloat16;

  plan.kernels = set.float32;
  if (a == Format::kInt8 && b == Format::kInt8 && fits(set.int8)) {
    plan.kernels = set.int8;
  } else if (exact_as_pairs && !may_be_tiny && fits(set.bfloat16) &&
             (streams(set.bfloat16) || !has_large_zero_points(problem))) {
    plan.kernels = set.bfloat16;
  }
  plan.stream = streams(plan.kernels);
  // Both lose subnormals: bfloat16 instructions flush them, and stream() scales weights down.
  const bool flushes = a == Format::kBFloat16 && (plan.stream || plan.kernels == set.bfloat16);
  // On AMD's cores, one row's kernels decode FP8 so cheaply that it pays to do so for each row.
  const bool cheap = is_amd() && is_fp8(b) && plan.kernels == set.float32;
  const bool by_row = plan.stream && (problem.m == 1 || bits_of(b) == 4 || cheap);
  if (by_row) plan.kernels = bits_of(b) == 4 ? set.nibbles : plan.kernels->one_row;
  const uint32_t high = by_row ? magnitude_bits(kGreatestOfOneRow) : INT32_MAX;
  if ((flushes || plan.kernels == set.nibbles) &&
      any_activation_outside(problem, set, pool, high)) {
    plan.kernels = set.float32;
    plan.stream = false;
  }
}

void cut_output(const Gemm& problem, int threads, Plan& plan) {
  const RowPermutation& permutation = problem.b.permutation;
  plan.panel_columns = plan.stream ? kTileRows : plan.kernels->columns;
  plan.cell_columns =
      std::max(plan.panel_columns, permutation.is_identity() ? 1 : permutation.run());
  plan.cells_across = ceil_div(problem.n, plan.cell_columns);

  const int64_t wanted = useful_threads(multiplications(problem), threads);
  const int64_t bands =
      std::max<int64_t>(ceil_div(problem.m, kMostRows), ceil_div(wanted, plan.cells_across));
  const auto rows = round_up<int64_t>(ceil_div<int64_t>(problem.m, bands), plan.kernels->rows);
  plan.cell_rows = plan.stream ? problem.m : static_cast<int>(std::min<int64_t>(rows, problem.m));
  plan.cells_down = ceil_div(problem.m, plan.cell_rows);

  const int64_t cells = plan.cells_down * plan.cells_across;
  plan.workers = static_cast<int>(std::min(wanted, cells));
  const int columns = std::min(kSumsFloats / plan.cell_rows, kMostColumns);
  plan.pass_cells = static_cast<int>(std::min<int64_t>(
      {columns / plan.cell_columns, plan.cells_across, ceil_div<int64_t>(cells, plan.workers)}));
}

}  // namespace

double multiplications(const Gemm& problem) {
  return static_cast<double>(problem.m) * problem.n * std::max(problem.k, 1);
}

int useful_threads(double work, int threads) {
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, std::max(threads, 1)));
}

Plan plan_gemm(const Gemm& problem, const InstructionSet& set, const ThreadPool& pool) {
  Plan plan;
  const int finest = std::min(problem.a_scale.k_shift, problem.b_scale.k_shift);
  plan.group = static_cast<int>(std::min<int64_t>(int64_t{1} << finest, kBlockK));
  plan.slices = std::max(problem.split_k, 1 + problem.k / kLongestSlice);
  choose_kernels(problem, set, pool, plan);
  cut_output(problem, pool.threads, plan);

  // Intel's cores draw more from several streams than from one, but only INT8's kernel keeps up.
  const bool outruns_one_stream = !is_amd() && plan.kernels->per_word == 4;
  plan.fetches_in_line = plan.stream && !outruns_one_stream && problem.b.preshuffled &&
                         bytes_of(problem.b.format, problem.k) % kChunkBytes == 0;
  const int stream_step = problem.b.preshuffled ? kStreamStep : kPlainStreamStep;
  plan.step = plan.stream ? stream_step : plan.kernels->panel_depth;
  // Narrow vectors cross a group more than once, so a long one would outrun the fetches in line.
  if (finest == kWholeAxis && !plan.fetches_in_line) {
    plan.group = std::min(plan.step, kLongestGroup);
  }
  const int fitting = kPackedWords * plan.kernels->per_word / plan.cell_rows;
  const int longest = std::min(fitting, plan.stream ? kLongestStreamSpan : kLongestPanelSpan);
  plan.span = std::max(longest / plan.step, 1) * plan.step;
  if (problem.k < plan.span) plan.span = round_up(problem.k, kBlockK);
  return plan;
}

}  // namespace torch_ck::cpu
