// Brings weights and scales of every layout into the one form that the microkernels read.
#pragma once

#include <array>
#include <cstdint>

#include "core/problem.h"
#include "cpu/kernels.h"

namespace torch_ck::cpu {

// Part of K. It starts at a multiple of kBlockK.
struct Span {
  int64_t begin = 0;
  int depth = 0;
};

// Sixteen stored rows as tiles: in place, or copied into `staging`. Rows past the last repeat it.
const uint8_t* weight_tiles(const Operand& b, int64_t first_row, Span span, uint8_t* staging);

// `rows` is a power of two.
Lookahead lookahead(const Operand& b, int64_t first_row, int rows, Span span);

// What lies a page beyond the start of sixteen preshuffled rows: their own tiles, then the next
// rows'.
Lookahead page_ahead(const Operand& b, int64_t first_row, Span span);

// Decodes the values of consecutive rows at one place in K.
void read_rows(const InstructionSet& set, const BlockValues& values, int64_t first_row, int rows,
               int64_t k, float* out);

// The shift of the Factors that hold these values.
int factor_shift(const BlockValues& values);

// The scales or zero points of a panel's stored rows, as Factors.
class PanelFactors {
 public:
  static constexpr int kMostTiles = 4;

  static int64_t floats_needed(const BlockValues& values, int columns, int span);
  static int64_t staging_needed(const BlockValues& values, int span);

  PanelFactors(const GemmProblem& problem, const InstructionSet& set, const BlockValues& values,
               int columns, float* storage, uint8_t* staging);

  // What it returns holds until the next call.
  Factors read(int64_t first_row, Span span);

 private:
  void read_tile(int64_t first_row, Span span, int slot);
  void transpose_tile(int64_t first_row, Span span, int lines, float* out) const;
  [[nodiscard]] int column_of(int64_t stored_row) const;

  const GemmProblem& problem_;
  const InstructionSet& set_;
  const BlockValues& values_;
  int columns_;
  int shift_;
  bool shared_by_tile_;
  float* storage_;
  uint8_t* staging_;
  // Neighbouring tiles mostly lie in one block, whose values are then read once.
  using Place = std::array<int64_t, 3>;
  std::array<Place, kMostTiles> held_{};
};

}  // namespace torch_ck::cpu
