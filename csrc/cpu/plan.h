// Which microkernels a GEMM runs on, and how it is cut up.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cpu/cpu.h"
#include "cpu/kernels.h"

namespace torch_ck::cpu {

// A problem whose rows of `a` and `a_scale` may be gathered, as in GroupedProblem.
struct Gemm : GemmProblem {
  const int32_t* a_rows = nullptr;

  [[nodiscard]] int64_t source_of(int64_t row) const {
    return a_rows != nullptr ? a_rows[row] : row;
  }
  [[nodiscard]] const uint8_t* a_row(int64_t row) const { return a.chunk(source_of(row), 0); }
};

struct Plan {
  // These fix the bits, and never depend on the number of threads.
  const GemmKernels* kernels = nullptr;
  bool stream = false;  // decode weights in registers rather than into a panel
  int group = 0;        // elements of K that are summed before they are scaled
  int slices = 1;

  // The output is a grid of cells, which are dealt out to workers row by row.
  int workers = 1;
  int cell_rows = 0;
  int cell_columns = 0;
  int64_t cells_down = 0;
  int64_t cells_across = 0;

  int pass_cells = 0;            // the most cells whose sums a worker holds at once
  int span = 0;                  // the most elements of K that it packs at once
  int panel_columns = 0;         // one tile's when streaming
  int step = 0;                  // the most that one call of a microkernel takes
  bool fetches_in_line = false;  // a page ahead, and a call takes a whole span in place
};

double multiplications(const Gemm& problem);

// How many of the threads are worth waking for that many multiplications.
int useful_threads(double work, int threads);

Plan plan_gemm(const Gemm& problem, const InstructionSet& set, const ThreadPool& pool);

}  // namespace torch_ck::cpu
