// How K is dealt out to slices.
#pragma once

#include <cstdint>

#include "core/base.h"

namespace torch_ck {

// Slices are whole numbers of K blocks, so none ends inside a scale group of 128 or fewer.
inline constexpr int kBlockK = 128;

CK_HOST_DEVICE constexpr int k_blocks(int k) { return ceil_div(k, kBlockK); }

CK_HOST_DEVICE constexpr int max_split_k(int k) { return greater(1, k_blocks(k)); }

struct BlockRange {
  int begin;
  int end;
};

// Lengths differ by one block at most, and the longer slices come first.
CK_HOST_DEVICE constexpr BlockRange k_slice(int blocks, int slices, int slice) {
  const int length = blocks / slices;
  const int longer = blocks - length * slices;
  const int begin = slice * length + lesser(slice, longer);
  return {.begin = begin, .end = begin + length + (slice < longer ? 1 : 0)};
}

}  // namespace torch_ck
