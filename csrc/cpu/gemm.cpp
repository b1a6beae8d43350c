// The GEMM's loop nest. From the outside in: a worker's passes over the output, slices of K, spans
// of packed activations, panels of columns, and steps of K.
#include "cpu/gemm.h"

#include <algorithm>

#include "core/epilogue.h"
#include "core/split_k.h"
#include "cpu/kernels.h"
#include "cpu/tiles.h"

namespace torch_ck::cpu {
namespace {

// Keeps rows whose length is a power of two out of each other's cache sets.
constexpr int kRowPadding = kCacheLine / sizeof(float);

// One worker's memory. Without a base it only counts the bytes.
struct Scratch {
  Scratch(const Gemm& problem, const Plan& plan, uint8_t* base)
      : a_stride(plan.span / plan.kernels->per_word * plan.kernels->layers + kRowPadding),
        sums_stride(plan.pass_cells * plan.cell_columns + kRowPadding) {
    const auto take = [&]<typename T>(T*& buffer, int64_t count) {
      if (base != nullptr) buffer = reinterpret_cast<T*>(base + bytes);
      bytes += round_up<int64_t>(count * sizeof(T), kCacheLine);
    };
    const int64_t rows = plan.cell_rows;
    const int columns = plan.panel_columns;
    take(a, round_up(plan.cell_rows, plan.kernels->rows) * a_stride);
    take(a_scales, rows * ((plan.span >> factor_shift(problem.a_scale)) + 1));
    take(b_scales, PanelFactors::floats_needed(problem.b_scale, columns, plan.span));
    take(b_zeros, PanelFactors::floats_needed(problem.b_zero, columns, plan.span));
    take(staging, std::max({bytes_of(problem.b.format, int64_t{plan.step} * kTileRows),
                            PanelFactors::staging_needed(problem.b_scale, plan.span),
                            PanelFactors::staging_needed(problem.b_zero, plan.span)}));
    take(panel, plan.stream ? 0 : plan.step / plan.kernels->per_word * columns);
    take(sums, rows * sums_stride);
    take(slice_sums, plan.slices > 1 ? rows * sums_stride : 0);
    take(outer_scales, sums_stride);
    take(bias, sums_stride);
    take(ordered, sums_stride);
  }

  int64_t a_stride;
  int64_t sums_stride;
  int64_t bytes = 0;
  Word* a = nullptr;
  float* a_scales = nullptr;
  float* b_scales = nullptr;
  float* b_zeros = nullptr;
  uint8_t* staging = nullptr;
  Word* panel = nullptr;
  float* sums = nullptr;  // its columns are in the order of b's stored rows
  float* slice_sums = nullptr;
  float* outer_scales = nullptr;
  float* bias = nullptr;
  float* ordered = nullptr;  // a row of sums with permuteN undone
};

// The part of the output whose sums a worker holds.
struct Pass {
  int64_t first_row;
  int rows;
  int64_t first_column;
  int columns;  // whole cells, so the last may lie past N
};

class Worker {
 public:
  Worker(const Gemm& problem, const InstructionSet& set, const Plan& plan, uint8_t* memory)
      : problem_(problem),
        set_(set),
        plan_(plan),
        kernels_(*plan.kernels),
        scratch_(problem, plan, memory),
        b_scales_(problem, set, problem.b_scale, plan.panel_columns, scratch_.b_scales,
                  scratch_.staging),
        b_zeros_(problem, set, problem.b_zero, plan.panel_columns, scratch_.b_zeros,
                 scratch_.staging) {}

  void run(int64_t cell, int64_t end) {
    const bool stateful = kernels_.enter != nullptr && !plan_.stream;
    if (stateful) kernels_.enter();
    while (cell < end) {
      const int64_t first_row = cell / plan_.cells_across * plan_.cell_rows;
      const int64_t across = cell % plan_.cells_across;
      const int64_t left = std::min(end - cell, plan_.cells_across - across);
      const int64_t cells = ceil_div(left, ceil_div<int64_t>(left, plan_.pass_cells));
      run_pass(
          {.first_row = first_row,
           .rows = static_cast<int>(std::min<int64_t>(plan_.cell_rows, problem_.m - first_row)),
           .first_column = across * plan_.cell_columns,
           .columns = static_cast<int>(cells * plan_.cell_columns)});
      cell += cells;
    }
    if (stateful) kernels_.leave();
  }

 private:
  void run_pass(const Pass& pass) {
    const int64_t floats = pass.rows * scratch_.sums_stride;
    sum_slice(pass, 0, scratch_.sums);
    for (int slice = 1; slice < plan_.slices; ++slice) {
      sum_slice(pass, slice, scratch_.slice_sums);
      for (int64_t i = 0; i < floats; ++i) scratch_.sums[i] += scratch_.slice_sums[i];
    }
    store(pass);
  }

  void sum_slice(const Pass& pass, int slice, float* sums) {
    std::fill_n(sums, pass.rows * scratch_.sums_stride, 0.0F);
    const BlockRange blocks = k_slice(k_blocks(problem_.k), plan_.slices, slice);
    const int64_t end = std::min<int64_t>(int64_t{blocks.end} * kBlockK, problem_.k);
    for (int64_t k = int64_t{blocks.begin} * kBlockK; k < end; k += plan_.span) {
      const Span span{k, static_cast<int>(std::min<int64_t>(plan_.span, end - k))};
      Product product = pack_activations(pass, span);
      for (int column = 0; column < pass.columns; column += plan_.panel_columns) {
        product.sums = sums + column;
        multiply_columns(product, pass.first_column + column, span,
                         column + plan_.panel_columns == pass.columns);
      }
    }
  }

  [[nodiscard]] Product pack_activations(const Pass& pass, Span span) const {
    constexpr int kRowsAhead = 4;
    const Operand& a = problem_.a;
    const int64_t bytes = bytes_of(a.format, span.depth);
    const auto source = [&](int row) {
      return problem_.a_row(pass.first_row + row) + bytes_of(a.format, span.begin);
    };
    for (int row = 0; row < pass.rows; ++row) {
      for (int64_t byte = 0; row + kRowsAhead < pass.rows && byte < bytes; byte += kCacheLine) {
        __builtin_prefetch(source(row + kRowsAhead) + byte);
      }
      kernels_.pack({source(row), a.format, span.depth, problem_.b.format, plan_.group},
                    scratch_.a + row * scratch_.a_stride);
    }
    Factors scales;
    if (problem_.a_scale.present()) {
      scales = {scratch_.a_scales, pass.rows, factor_shift(problem_.a_scale)};
      for (int64_t line = 0; line << scales.shift < span.depth; ++line) {
        const auto k = static_cast<int>(span.begin + (line << scales.shift));
        for (int row = 0; row < pass.rows; ++row) {
          const auto stored = static_cast<int>(problem_.source_of(pass.first_row + row));
          scratch_.a_scales[line * pass.rows + row] = problem_.a_scale.at(stored, k, kNoScale);
        }
      }
    }
    return {.rows = pass.rows,
            .group = plan_.group,
            .a = scratch_.a,
            .a_stride = scratch_.a_stride,
            .a_scales = scales,
            .sums_stride = scratch_.sums_stride};
  }

  // The step that starts `k` elements into the span.
  [[nodiscard]] Span step_at(Span span, int k) const {
    return {span.begin + k, std::min(span.depth - k, plan_.step)};
  }

  // One row's kernels take several in turn.
  void stream(Product& product, const Tiles& tiles, const Lookahead& next) const {
    kernels_.stream(product, tiles, next);
    while (kernels_.stream_rows == 1 && --product.rows > 0) {
      product.a += product.a_stride;
      product.a_scales = product.a_scales.from(0, 1);
      product.sums += product.sums_stride;
      kernels_.stream(product, tiles, {});
    }
  }

  void multiply_columns(const Product& whole, int64_t first_column, Span span, bool last) {
    const Operand& b = problem_.b;
    const int columns = plan_.panel_columns;
    const Factors scales = b_scales_.read(first_column, span);
    const Factors zeros = problem_.b_zero.present() ? b_zeros_.read(first_column, span) : Factors{};
    if (plan_.fetches_in_line) {
      Product product = whole;
      product.depth = span.depth;
      product.b_scales = scales;
      const uint8_t* tiles = b.chunk(first_column, bytes_of(b.format, span.begin) / kChunkBytes);
      const Lookahead next = in_line_.ahead_of(tiles, bytes_of(b.format, span.depth) * kTileRows);
      return stream(product, {tiles, b.format, zeros}, next);
    }
    for (int k = 0; k < span.depth; k += plan_.step) {
      const Span step = step_at(span, k);
      Product product = whole;
      product.depth = round_up(step.depth, kSmallestGroup);
      product.a += k / kernels_.per_word;
      product.a_scales = whole.a_scales.from(k, 0);
      product.b_scales = scales.from(k, 0);
      Lookahead next;
      if (k + plan_.step < span.depth) {
        next = lookahead(b, first_column, columns, step_at(span, k + plan_.step));
      } else if (!last) {
        next = lookahead(b, first_column + columns, columns, step_at(span, 0));
      }
      const auto tiles_at = [&](int column) {
        return Tiles{weight_tiles(b, first_column + column, step, scratch_.staging), b.format,
                     zeros.from(k, column)};
      };
      if (plan_.stream) {
        stream(product, tiles_at(0), next);
        continue;
      }
      for (int column = 0; column < columns; column += kTileRows) {
        kernels_.expand(tiles_at(column), product.depth, scratch_.panel + column, columns);
      }
      kernels_.multiply(product, scratch_.panel, next);
    }
  }

  void store(const Pass& pass) const {
    const Output& out = problem_.out;
    const RowPermutation permutation = problem_.b.permutation;
    const auto columns =
        static_cast<int>(std::min<int64_t>(pass.columns, problem_.n - pass.first_column));
    const auto read = [&](const BlockValues& values, float if_absent, float* target) {
      if (values.present()) return read_rows(set_, values, pass.first_column, columns, 0, target);
      std::fill_n(target, columns, if_absent);
    };
    read(problem_.outer_scale, kNoScale, scratch_.outer_scales);
    read(problem_.bias, kNoBias, scratch_.bias);
    for (int row = 0; row < pass.rows; ++row) {
      float* sums = scratch_.sums + row * scratch_.sums_stride;
      if (!permutation.is_identity()) {
        for (int i = 0; i < pass.columns; ++i) scratch_.ordered[permutation.column_of(i)] = sums[i];
        sums = scratch_.ordered;
      }
      const int64_t index = (pass.first_row + row) * out.row_stride + pass.first_column;
      set_.finish(sums, scratch_.outer_scales, scratch_.bias, columns);
      set_.narrow(sums, columns, out.format,
                  static_cast<uint8_t*>(out.data) + bytes_of(out.format, index));
    }
  }

  const Gemm& problem_;
  const InstructionSet& set_;
  const Plan& plan_;
  const GemmKernels& kernels_;
  Scratch scratch_;
  PanelFactors b_scales_;
  PanelFactors b_zeros_;
  InLineFetcher in_line_;
};

}  // namespace

int64_t scratch_bytes(const Gemm& problem, const Plan& plan) {
  return Scratch(problem, plan, nullptr).bytes;
}

void run_shares(const Gemm& problem, const Plan& plan, int64_t begin, int64_t end,
                uint8_t* scratch) {
  const int64_t cells = plan.cells_down * plan.cells_across;
  const auto first_cell = [&](int64_t worker) {
    return cells / plan.workers * worker + std::min(worker, cells % plan.workers);
  };
  Worker(problem, chosen_kernels(), plan, scratch).run(first_cell(begin), first_cell(end));
}

}  // namespace torch_ck::cpu
