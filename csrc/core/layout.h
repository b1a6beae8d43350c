// Where the elements of operands, scales and results lie in memory.
#pragma once

#include <cstdint>

#include "core/base.h"
#include "core/format.h"

namespace torch_ck {

// Preshuffled weights are stored in tiles of 16 rows by 16 bytes.
inline constexpr int kTileRows = 16;
inline constexpr int kChunkBytes = 16;

// permuteN. Within each run of 16 * repeats * waves rows, row (wave, lane, repeat) is stored at
// (repeat, wave, lane). With one repeat it is the identity.
struct RowPermutation {
  uint8_t log2_repeats = 0;
  uint8_t log2_waves = 0;

  bool operator==(const RowPermutation&) const = default;
  [[nodiscard]] CK_HOST_DEVICE bool is_identity() const { return log2_repeats == 0; }
  [[nodiscard]] CK_HOST_DEVICE int run() const { return kTileRows << (log2_repeats + log2_waves); }

  // The output column that a stored row of weights computes.
  [[nodiscard]] CK_HOST_DEVICE uint32_t column_of(uint32_t stored_row) const {
    const uint32_t within = stored_row & (run() - 1U);
    const uint32_t repeat = within >> (4 + log2_waves);
    const uint32_t wave_and_lane = within & ((uint32_t{kTileRows} << log2_waves) - 1);
    return stored_row - within + (wave_and_lane << log2_repeats) + repeat;
  }

  [[nodiscard]] CK_HOST_DEVICE uint32_t stored_row_of(uint32_t column) const {
    const uint32_t within = column & (run() - 1U);
    const uint32_t repeat = within & ((1U << log2_repeats) - 1);
    return column - within + (repeat << (4 + log2_waves)) + (within >> log2_repeats);
  }
};

// Rows of K elements in 16-byte chunks. Plain and preshuffled rows differ only in their strides,
// which are in bytes. Nothing is aligned beyond the element size, and the bytes after a row's K
// elements may hold anything or, for plain rows, not exist.
struct Operand {
  const uint8_t* data = nullptr;
  int64_t tile_stride = 0;
  int64_t row_stride = 0;
  int64_t chunk_stride = 0;
  int64_t stored_rows = 0;  // with the padding of a preshuffled weight
  Format format = Format::kE4M3;
  bool preshuffled = false;
  RowPermutation permutation;

  bool operator==(const Operand&) const = default;
  [[nodiscard]] CK_HOST_DEVICE const uint8_t* chunk(int64_t stored_row, int64_t index) const {
    return data + (stored_row >> 4) * tile_stride + (stored_row & 15) * row_stride +
           index * chunk_stride;
  }

  [[nodiscard]] CK_HOST_DEVICE bool chunks_are_aligned() const {
    const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data));
    return ((address | tile_stride | row_stride | chunk_stride) & (kChunkBytes - 1)) == 0;
  }
};

inline Operand plain_operand(const void* data, Format format, int64_t rows, int64_t row_stride) {
  return {.data = static_cast<const uint8_t*>(data),
          .tile_stride = kTileRows * row_stride,
          .row_stride = row_stride,
          .chunk_stride = kChunkBytes,
          .stored_rows = rows,
          .format = format};
}

// A dense T(16,16) weight of `chunks` chunks to a row.
inline Operand preshuffled_operand(const void* data, Format format, int64_t stored_rows,
                                   int64_t chunks, RowPermutation permutation = {}) {
  constexpr int64_t kTileBytes = int64_t{kTileRows} * kChunkBytes;
  return {.data = static_cast<const uint8_t*>(data),
          .tile_stride = chunks * kTileBytes,
          .row_stride = kChunkBytes,
          .chunk_stride = kTileBytes,
          .stored_rows = stored_rows,
          .format = format,
          .preshuffled = true,
          .permutation = permutation};
}

// Shifting any index by this leaves zero: one block spans the axis.
inline constexpr uint8_t kWholeAxis = 31;

// One value for each block of 2^row_shift rows by 2^k_shift elements of K: scales, zero points, or
// a bias. Rows are in natural order, and strides are in elements. A block that covers its whole
// axis always has the shift kWholeAxis.
struct BlockValues {
  const void* data = nullptr;  // null when absent
  int64_t row_stride = 0;
  int64_t k_stride = 0;
  Format format = Format::kFloat32;
  uint8_t row_shift = kWholeAxis;
  uint8_t k_shift = kWholeAxis;

  bool operator==(const BlockValues&) const = default;
  [[nodiscard]] CK_HOST_DEVICE bool present() const { return data != nullptr; }
  [[nodiscard]] CK_HOST_DEVICE bool varies_along_k() const { return k_shift != kWholeAxis; }

  [[nodiscard]] CK_HOST_DEVICE int64_t index(int row, int k) const {
    return (row >> row_shift) * row_stride + (k >> k_shift) * k_stride;
  }

  [[nodiscard]] CK_HOST_DEVICE float at(int row, int k, float if_absent) const {
    return present() ? decode(format, load_code(data, format, index(row, k))) : if_absent;
  }
};

// Row-major float32, bfloat16 or float16. Rows may be padded, and the padding is never written.
struct Output {
  void* data = nullptr;
  int64_t row_stride = 0;  // in elements
  Format format = Format::kBFloat16;

  bool operator==(const Output&) const = default;
  CK_HOST_DEVICE void store(int64_t row, int64_t column, float value) const {
    const int64_t index = row * row_stride + column;
    if (format == Format::kFloat32) {
      static_cast<float*>(data)[index] = value;
    } else {
      static_cast<uint16_t*>(data)[index] = static_cast<uint16_t>(
          format == Format::kBFloat16 ? encode_bfloat16(value) : encode_float16(value));
    }
  }
};

}  // namespace torch_ck
