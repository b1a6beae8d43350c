// What every wgmma kernel can address, for both of their planners.
#pragma once

#include <cstdint>
#include <limits>

#include "core/layout.h"

namespace torch_ck::gpu::hopper {

// Leaves room to round a coordinate up to a whole tile in 32 bits.
inline constexpr int kLargestExtent = std::numeric_limits<int>::max() - 1024;

// Enough weights to keep memory busy from one kernel's last load to the next one's first. More
// would only hold up that first load, which queues behind the prefetch.
inline constexpr int64_t kPrefetchBytes = 4 << 20;

inline bool tma_can_read(const Operand& operand, int k) {
  constexpr int64_t kLargestStride = int64_t{1} << 40;
  const int64_t bytes = int64_t{k} * bits_of(operand.format) / 8;
  if (!operand.chunks_are_aligned()) return false;
  // TMA zero-fills past the end of a row, but would read a tile's padding, which may hold NaN.
  if (operand.preshuffled && is_fp8(operand.format) && bytes % kChunkBytes != 0) return false;
  const int64_t stride = operand.preshuffled ? operand.tile_stride : operand.row_stride;
  return stride >= bytes && stride < kLargestStride;
}

inline bool has_32_bit_indices(const BlockValues& values, int rows, int k) {
  return values.index(rows - 1, k - 1) <= kLargestExtent;
}

}  // namespace torch_ck::gpu::hopper
