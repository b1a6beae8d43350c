// The hints of platform/memory.h on AMD.
#pragma once

#include <cstdint>

#include "gpu/platform/words.h"

namespace torch_ck::gpu {

template <typename T>
CK_DEVICE T pinned(T value) {
  return value;
}

template <int kCount>
CK_DEVICE Words<kCount> load_streaming(const uint8_t* address) {
  return load_vector<kCount>(address);
}

CK_DEVICE void prefetch_l2(const void* /*address*/, uint32_t /*bytes*/) {}

}  // namespace torch_ck::gpu
