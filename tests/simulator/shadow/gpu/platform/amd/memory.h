// Models of AMD's loads. Hints to its compiler do nothing here.
#pragma once

#include "simulator/memory.h"

namespace torch_ck::gpu {

inline void prefetch_l2(const void* /*address*/, uint32_t /*bytes*/) {}

// The rest of the word is junk, as the sanitizer would object to reading it.
inline LoadedElement load_element(const uint8_t* uniform, uint32_t offset, int bytes) {
  const uint8_t* address = uniform + offset;
  if (!is_aligned(address, bytes)) simulator::fail("an element is not aligned");
  const auto within = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address) % 4);
  LoadedElement loaded{.word = 0xA5A5A5A5U, .shift = 8 * within};
  std::memcpy(reinterpret_cast<uint8_t*>(&loaded.word) + within, address, bytes);
  return loaded;
}

inline uint32_t in_scalar_register(uint32_t constant) { return constant; }

template <typename T>
void pin_here(T& /*value*/) {}

template <typename T>
void pin_sums(T& /*sums*/) {}

}  // namespace torch_ck::gpu
