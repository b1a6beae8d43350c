#include "cpu/tiles.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "core/split_k.h"

namespace torch_ck::cpu {
namespace {

constexpr int kBlockShift = std::countr_zero(unsigned{kBlockK});
constexpr int kTileShift = std::countr_zero(unsigned{kTileRows});
constexpr unsigned kPageBytes = 4096;

// Copies bytes of one row into its place in consecutive tiles, with zeros after them.
void copy_row(const uint8_t* row, int64_t chunk_stride, int64_t bytes, uint8_t* place) {
  for (; bytes >= kChunkBytes; bytes -= kChunkBytes, row += chunk_stride, place += kTileBytes) {
    std::memcpy(place, row, kChunkBytes);
  }
  if (bytes == 0) return;
  std::memset(place, 0, kChunkBytes);
  std::memcpy(place, row, bytes);
}

// Copies whole chunks of sixteen evenly spaced rows into tiles, a cache line of them at a time.
void copy_tiles(const uint8_t* first, int64_t stride, int64_t bytes, uint8_t* tiles) {
  constexpr int kRows = kCacheLine / kChunkBytes;
  for (int row = 0; row < kTileRows; row += kRows, first += kRows * stride, tiles += kCacheLine) {
    for (int64_t byte = 0; byte < bytes; byte += kChunkBytes) {
      for (int64_t i = 0; i < kRows; ++i) {
        std::memcpy(tiles + byte * kTileRows + i * kChunkBytes, first + i * stride + byte,
                    kChunkBytes);
      }
    }
  }
}

const uint8_t* span_start(const Operand& b, int64_t row, Span span) {
  return b.chunk(row, bytes_of(b.format, span.begin) / kChunkBytes);
}

const uint8_t* address_of(const BlockValues& values, int64_t row, int64_t k) {
  const int64_t index = values.index(static_cast<int>(row), static_cast<int>(k));
  return static_cast<const uint8_t*>(values.data) + bytes_of(values.format, index);
}

void prefetch(const uint8_t* data, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += kCacheLine) __builtin_prefetch(data + byte);
}

int line_count(int depth, int shift) { return ((std::max(depth, 1) - 1) >> shift) + 1; }

}  // namespace

const uint8_t* weight_tiles(const Operand& b, int64_t first_row, Span span, uint8_t* staging) {
  const int64_t bytes = bytes_of(b.format, span.depth);
  if (b.preshuffled && bytes % kChunkBytes == 0) {
    return span_start(b, std::min(first_row, b.stored_rows - kTileRows), span);
  }
  if (bytes % kChunkBytes == 0 && first_row + kTileRows <= b.stored_rows) {
    copy_tiles(span_start(b, first_row, span), b.row_stride, bytes, staging);
  } else {
    for (int64_t lane = 0; lane < kTileRows; ++lane) {
      const uint8_t* row = span_start(b, std::min(first_row + lane, b.stored_rows - 1), span);
      copy_row(row, b.chunk_stride, bytes, staging + lane * kChunkBytes);
    }
  }
  // The microkernels work in whole groups, which are two chunks of 16-bit elements.
  const auto chunks = ceil_div<int64_t>(bytes, kChunkBytes);
  if (bits_of(b.format) == 16 && chunks % 2 != 0) {
    std::memset(staging + chunks * kTileBytes, 0, kTileBytes);
  }
  return staging;
}

Lookahead lookahead(const Operand& b, int64_t first_row, int rows, Span span) {
  if (first_row >= b.stored_rows) return {};
  const uint8_t* start = span_start(b, first_row, span);
  const auto row_bytes = static_cast<int>(bytes_of(b.format, span.depth));
  const int log2_rows = std::countr_zero(static_cast<unsigned>(rows));
  if (!b.preshuffled) return {start, b.row_stride, log2_rows, row_bytes};
  const int tile_bytes = row_bytes * kTileRows;
  if (rows > kTileRows) return {start, b.tile_stride, log2_rows - kTileShift, tile_bytes};
  // Runs that share a page only confuse the hardware's prefetcher.
  const int log2_runs = std::countr_zero(std::bit_floor(std::max(tile_bytes / kPageBytes, 1U)));
  const int run_bytes = round_up(tile_bytes >> log2_runs, kTileBytes);
  return {start, run_bytes, log2_runs, run_bytes};
}

// A core waits for the translation of each page's address, unless it asks for many at once.
void InLineFetcher::touch_pages(const uint8_t* tiles, int64_t bytes) {
  constexpr int kPages = 64;
  if (tiles < begin_ || tiles > end_) begin_ = end_ = tiles;
  // At the same place in each page, the lines would queue for one bank.
  for (int page = 0; page < kPages || end_ < tiles + bytes + kBytesAhead; ++page) {
    __builtin_prefetch(end_ + page * kCacheLine % kPageBytes, 0, 2);
    end_ += kPageBytes;
  }
}

void read_rows(const InstructionSet& set, const BlockValues& values, int64_t first_row, int rows,
               int64_t k, float* out) {
  if (values.row_shift == 0 && values.row_stride == 1) {
    set.widen(address_of(values, first_row, k), values.format, rows, out);
    return;
  }
  for (int row = 0; row < rows; ++row) {
    out[row] = values.at(static_cast<int>(first_row + row), static_cast<int>(k), 0.0F);
  }
}

// Longer groups are repeated, since a span may start inside one.
int factor_shift(const BlockValues& values) {
  return values.varies_along_k() ? std::min<int>(values.k_shift, kBlockShift) : kWholeAxis;
}

// expand() writes whole chunks, of up to 16 values.
int64_t PanelFactors::floats_needed(const BlockValues& values, int columns, int span) {
  return int64_t{round_up(line_count(span, factor_shift(values)), kChunkBytes)} * columns;
}

int64_t PanelFactors::staging_needed(const BlockValues& values, int span) {
  return bytes_of(values.format, floats_needed(values, kTileRows, span));
}

PanelFactors::PanelFactors(const GemmProblem& problem, const InstructionSet& set,
                           const BlockValues& values, int columns, float* storage, uint8_t* staging)
    : problem_(problem),
      set_(set),
      values_(values),
      columns_(columns),
      shift_(factor_shift(values)),
      shared_by_tile_(
          int64_t{1} << values.row_shift >=
          (problem.b.permutation.is_identity() ? kTileRows : problem.b.permutation.run())),
      storage_(storage),
      staging_(staging) {}

Factors PanelFactors::read(int64_t first_row, Span span) {
  for (int slot = 0; slot < columns_ / kTileRows; ++slot) {
    read_tile(first_row + int64_t{slot} * kTileRows, span, slot);
  }
  return {.values = storage_, .stride = columns_, .shift = shift_};
}

// Padding takes the last column's values; its sums are never stored.
int PanelFactors::column_of(int64_t stored_row) const {
  const uint32_t column = problem_.b.permutation.column_of(static_cast<uint32_t>(stored_row));
  return static_cast<int>(std::min<int64_t>(column, problem_.n - 1));
}

void PanelFactors::read_tile(int64_t first_row, Span span, int slot) {
  const int lines = line_count(span.depth, shift_);
  const auto k_of = [&](int line) {
    return static_cast<int>(span.begin + (int64_t{line} << shift_));
  };
  float* const out = storage_ + int64_t{slot} * kTileRows;
  const auto out_of = [&](int line) { return out + int64_t{line} * columns_; };

  if (shared_by_tile_) {
    const int column = column_of(first_row);
    const Place place = {column >> values_.row_shift, span.begin, span.depth};
    if (std::exchange(held_[slot], place) == place) return;
    for (int line = 0; line < lines; ++line) {
      std::fill_n(out_of(line), kTileRows, values_.at(column, k_of(line), 1.0F));
    }
  } else if (lines > 1 && values_.k_stride == 1 && values_.k_shift == shift_) {
    transpose_tile(first_row, span, lines, out);
  } else if (problem_.b.permutation.is_identity() && first_row + kTileRows <= problem_.n) {
    for (int line = 0; line < lines; ++line) {
      read_rows(set_, values_, first_row, kTileRows, k_of(line), out_of(line));
    }
  } else {
    for (int lane = 0; lane < kTileRows; ++lane) {
      const int column = column_of(first_row + lane);
      for (int line = 0; line < lines; ++line) {
        out_of(line)[lane] = values_.at(column, k_of(line), 1.0F);
      }
    }
  }
}

// Row-major values are a small plain matrix, which the weights' decoders can transpose.
void PanelFactors::transpose_tile(int64_t first_row, Span span, int lines, float* out) const {
  const int64_t bytes = bytes_of(values_.format, lines);
  const auto whole = round_up<int64_t>(bytes, kChunkBytes);
  const int64_t stride = bytes_of(values_.format, values_.row_stride);
  const int64_t ahead = stride * columns_;
  const uint8_t* first = address_of(values_, column_of(first_row), span.begin);
  const uint8_t* last = address_of(values_, problem_.n - 1, problem_.k - 1);
  const bool evenly_spaced = problem_.b.permutation.is_identity() && values_.row_shift == 0 &&
                             first_row + kTileRows <= problem_.n;
  // Whole chunks copy faster, and the lines that their excess fills are never used.
  if (evenly_spaced && (kTileRows - 1) * stride + whole <= last - first) {
    for (int64_t lane = 0; lane < kTileRows; ++lane) prefetch(first + lane * stride + ahead, bytes);
    copy_tiles(first, stride, whole, staging_);
  } else {
    for (int64_t lane = 0; lane < kTileRows; ++lane) {
      const uint8_t* row = address_of(values_, column_of(first_row + lane), span.begin);
      prefetch(row + ahead, bytes);
      copy_row(row, kChunkBytes, whole <= last - row ? whole : bytes,
               staging_ + lane * kChunkBytes);
    }
  }
  set_.float32->expand({.data = staging_, .format = values_.format}, lines, out, columns_);
}

}  // namespace torch_ck::cpu
