// Where the multistage loop keeps a stage of weights in shared memory.
#pragma once

#include "gpu/platform/words.h"

namespace torch_ck::gpu::tile {

// Each 128 bytes that lie together in global memory stay together, which cp.async is quickest at:
// the chunks of a plain column, or one chunk of eight preshuffled columns. Within them a swizzle
// spreads over all banks the columns that ldmatrix reads at once, which are kLaneColumns apart.
//
// offset_of(c1 ^ c2, k1 ^ k2) is offset_of(c1, k1) ^ offset_of(c2, k2).
template <uint32_t kColumnChunks, uint32_t kLaneColumns>
struct WeightLayout {
  struct Cell {
    uint32_t column;
    uint32_t chunk;
  };

  bool preshuffled;

  // In bytes.
  [[nodiscard]] CK_DEVICE uint32_t offset_of(uint32_t column, uint32_t chunk) const {
    return kChunkBytes * swizzled(preshuffled
                                      ? (column / 8 * kColumnChunks + chunk) * 8 + column % 8
                                      : column * kColumnChunks + chunk);
  }

  // `place` counts chunks.
  [[nodiscard]] CK_DEVICE Cell cell_at(uint32_t place) const {
    const uint32_t index = swizzled(place);
    return preshuffled ? Cell{index / 8 / kColumnChunks * 8 + index % 8, index / 8 % kColumnChunks}
                       : Cell{index / kColumnChunks, index % kColumnChunks};
  }

 private:
  // Its own inverse.
  [[nodiscard]] CK_DEVICE uint32_t swizzled(uint32_t index) const {
    return index ^ (preshuffled ? index / 8 / kColumnChunks % kLaneColumns
                                : index / kColumnChunks / kLaneColumns % 8);
  }
};

}  // namespace torch_ck::gpu::tile
