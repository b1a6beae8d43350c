// The functions of platform/memory.h that are plain loads on the simulator.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "gpu/platform/words.h"
#include "simulator/machine.h"

namespace torch_ck::gpu {

template <typename T>
T pinned(T value) {
  return value;
}

template <int kCount>
Words<kCount> load_streaming(const uint8_t* address) {
  return load_vector<kCount>(address);
}

// Lanes take turns, so this lets each see what the others did before it.
inline void device_fence() { simulator::ballot(true); }

inline uint64_t device_load(const uint64_t* address) { return *address; }

inline uint64_t device_exchange(uint64_t* address, uint64_t value) {
  return std::exchange(*address, value);
}

inline const uint8_t* offset_from(const uint8_t* uniform, uint32_t offset) {
  return uniform + offset;
}

}  // namespace torch_ck::gpu
