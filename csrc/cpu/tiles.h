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

// For tiles that are read in the order of their addresses.
class InLineFetcher {
 public:
  // What a microkernel is to fetch while it reads these bytes.
  Lookahead ahead_of(const uint8_t* tiles, int64_t bytes) {
    if (tiles < begin_ || tiles + bytes + kBytesAhead > end_) touch_pages(tiles, bytes);
    return {.data = tiles + kBytesAhead, .bytes = static_cast<int>(bytes)};
  }

 private:
  static constexpr int kBytesAhead = 4096;

  void touch_pages(const uint8_t* tiles, int64_t bytes);

  // The pages that have been touched.
  const uint8_t* begin_ = nullptr;
  const uint8_t* end_ = nullptr;
};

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
  struct Place {
    int block = 0;
    int64_t begin = 0;
    int depth = 0;

    bool operator==(const Place&) const = default;
  };
  std::array<Place, kMostTiles> held_{};
};

}  // namespace torch_ck::cpu
