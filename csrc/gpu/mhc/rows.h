// What the mHC kernels share: their place in the grid, and rows of 16-bit floats.
#pragma once

#include <cstdint>

#include "gpu/mhc/plan.h"
#include "gpu/platform/convert.h"
#include "gpu/platform/memory.h"
#include "gpu/platform/words.h"

namespace torch_ck::gpu {

inline constexpr int kElementBytes = Residual::kElementBytes;
inline constexpr int kChunkElements = kChunkBytes / kElementBytes;

struct FoldedBlock {
  CK_DEVICE explicit FoldedBlock(const mhc::Fold& fold) {
    const uint32_t in_row = static_cast<uint32_t>(block_id_x()) / fold.item_blocks;
    item = static_cast<uint32_t>(block_id_y()) * fold.row_items + in_row;
    index = block_id_x() - static_cast<int>(in_row) * fold.item_blocks;
  }

  uint32_t item;
  int index;  // among the item's blocks
};

// Both put the time before wait_for_prior_kernel() to use, which AMD GPUs do not have.
CK_DEVICE void prefetch(const uint8_t* chunks, int bytes) { prefetch_l2(chunks, bytes); }
CK_DEVICE const uint8_t* worked_out(const uint8_t* address) { return pinned(address); }

// Element `index` of packed pairs.
template <Math kMath, int kCount>
CK_DEVICE float element_of(const Words<kCount>& pairs, int index) {
  const uint32_t pair = pairs[index / 2];
  if constexpr (kMath == Math::kFloat16) {
    return float16_value(index % 2 == 0 ? pair : pair >> 16);
  } else {
    return bit_cast<float>(index % 2 == 0 ? pair << 16 : pair & 0xFFFF0000U);
  }
}

// The next chunk of a row that has `left` elements of `size` bytes left, possibly 0 or fewer, and
// then zeros. kAligned promises that rows are whole, aligned chunks.
template <bool kAligned>
CK_DEVICE Chunk load_chunk(const uint8_t* address, int left, int size = kElementBytes) {
  if constexpr (kAligned) {
    return left > 0 ? load_vector<4>(address) : Chunk{};
  } else {
    const int bytes = lesser(left, kChunkElements) * size;
    if (bytes >= kChunkBytes && (kLoadsAnyAddress || is_aligned(address, kChunkBytes))) {
      return load_vector<4>(address);
    }
    return load_bytes<4>(address, lesser(bytes, kChunkBytes));
  }
}

// A thread's chunk of every row that it reads or writes.
struct Columns {
  uint32_t offset;  // in bytes
  int count;        // up to the end of the row, so possibly 0 or fewer
  bool aligned;     // all rows are whole, aligned chunks

  CK_DEVICE Columns(int chunk, int width, bool rows_aligned)
      : offset(static_cast<uint32_t>(chunk) * kChunkBytes),
        count(width - chunk * kChunkElements),
        aligned(rows_aligned) {}

  [[nodiscard]] CK_DEVICE const uint8_t* in(const uint8_t* row) const {
    return worked_out(row + offset);
  }

  // Asks the cache for the whole wave's chunks.
  CK_DEVICE void prefetch_wave(const uint8_t* address) const {
    if (!aligned || count <= 0 || lane_id() != 0) return;
    prefetch(address, lesser(count, kWaveSize * kChunkElements) * kElementBytes);
  }

  // Loads the first `present` chunks, and makes the others zero.
  template <int kRows>
  CK_DEVICE void load(Chunk (&chunks)[kRows], const uint8_t* const (&addresses)[kRows],
                      int present) const {
    // One branch around all loads keeps them in flight together.
    if (aligned) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        chunks[i] = load_chunk<true>(addresses[i], i < present ? count : 0);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        chunks[i] = load_chunk<false>(addresses[i], i < present ? count : 0);
      }
    }
  }

  // Stores the weighted sum of the chunks, rounded once.
  template <Math kMath, int kRows>
  CK_DEVICE void store_sum(uint8_t* row, const Chunk (&chunks)[kRows],
                           const float (&weights)[kRows]) const {
    if (count <= 0) return;
    float sums[kChunkElements] = {};
#pragma unroll
    for (int i = 0; i < kRows * kChunkElements; ++i) {
      const int term = i / kChunkElements;
      sums[i % kChunkElements] +=
          weights[term] * element_of<kMath>(chunks[term], i % kChunkElements);
    }
    Chunk pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = round_pair<kMath>(sums[2 * i], sums[2 * i + 1]);
    if (aligned) {
      *reinterpret_cast<Chunk*>(row + offset) = pairs;
      return;
    }
    auto* elements = reinterpret_cast<uint16_t*>(row + offset);
#pragma unroll
    for (int i = 0; i < kChunkElements; ++i) {
      if (i < count) elements[i] = static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16));
    }
  }
};

}  // namespace torch_ck::gpu
