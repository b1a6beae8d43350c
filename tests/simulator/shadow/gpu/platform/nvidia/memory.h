// A prefetch does nothing here, but must stay within its allocation.
#pragma once

#include <cstdint>

#include "gpu/platform/words.h"
#include "simulator/machine.h"

namespace torch_ck::gpu {

inline const uint8_t* pinned(const uint8_t* address) { return address; }

inline uint32_t pinned(uint32_t value) { return value; }

template <int kCount>
Words<kCount> load_streaming(const uint8_t* address) {
  return load_vector<kCount>(address);
}

inline void prefetch_l2(const void* address, uint32_t bytes) {
  if ((reinterpret_cast<uintptr_t>(address) | bytes) % 16 != 0) {
    simulator::fail("a prefetch is not aligned");
  }
  const auto* first = static_cast<const volatile uint8_t*>(address);
  for (uint32_t i = 0; i < bytes; i += 16) static_cast<void>(first[i]);
}

}  // namespace torch_ck::gpu
