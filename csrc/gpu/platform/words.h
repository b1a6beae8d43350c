// Runs of 32-bit registers, and how they are loaded.
#pragma once

#include <cstdint>

#include "core/layout.h"
#include "gpu/platform/primitives.h"

namespace torch_ck::gpu {

// Aligned so that a copy to or from memory is as few instructions as can be.
template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t word[kCount];

  CK_DEVICE uint32_t& operator[](int index) { return word[index]; }
  CK_DEVICE uint32_t operator[](int index) const { return word[index]; }

  template <int kPart>
  [[nodiscard]] CK_DEVICE Words<kPart> part(int index) const {
    Words<kPart> result;
#pragma unroll
    for (int i = 0; i < kPart; ++i) result[i] = word[index * kPart + i];
    return result;
  }

  template <int kPart>
  CK_DEVICE void set_part(int index, const Words<kPart>& value) {
#pragma unroll
    for (int i = 0; i < kPart; ++i) word[index * kPart + i] = value[i];
  }
};

using Chunk = Words<kChunkBytes / 4>;

#ifdef __HIP__
inline constexpr bool kLoadsAnyAddress = true;
#else
inline constexpr bool kLoadsAnyAddress = false;
#endif

// An element on its way from memory. Working on it is what waits for the load.
struct LoadedElement {
  uint32_t word;
  uint32_t shift;  // to the right and modulo 32, which brings the element to the low bits
};

// One load of up to 16 bytes, which must be aligned unless kLoadsAnyAddress.
template <typename T>
CK_DEVICE T load_whole(const uint8_t* address) {
  if constexpr (kLoadsAnyAddress) {
    T result;
    __builtin_memcpy(&result, address, sizeof(result));
    return result;
  } else {
    return *reinterpret_cast<const T*>(address);
  }
}

template <int kCount>
CK_DEVICE Words<kCount> load_vector(const uint8_t* address) {
  return load_whole<Words<kCount>>(address);
}

CK_DEVICE bool is_aligned(const void* address, int bytes) {
  return (reinterpret_cast<uintptr_t>(address) & (bytes - 1U)) == 0;
}

// Reads `bytes` and no more, and fills the rest with zeros. Slow, but little code.
template <int kCount>
CK_DEVICE Words<kCount> load_bytes(const uint8_t* address, int bytes) {
  Words<kCount> result{};
#pragma unroll 1
  for (int byte = bytes - 1; byte >= 0; --byte) {
#pragma unroll
    for (int i = kCount - 1; i > 0; --i) result[i] = result[i] << 8 | result[i - 1] >> 24;
    result[0] = result[0] << 8 | address[byte];
  }
  return result;
}

// A chunk that moves in one instruction. Clang would split a plain one along the uses of its words.
#ifdef __HIP__
template <typename T, int kCount>
using Vector __attribute__((ext_vector_type(kCount))) = T;
using WholeChunk = Vector<uint32_t, 4>;
#else
using WholeChunk = Chunk;
#endif

CK_DEVICE Chunk words_of(const WholeChunk& chunk) {
  return {chunk[0], chunk[1], chunk[2], chunk[3]};
}

CK_DEVICE Chunk read_chunk(const Chunk& chunk) {
  const auto whole = *reinterpret_cast<const WholeChunk*>(&chunk);
  return words_of(whole);
}

CK_DEVICE void write_chunk(Chunk& to, const Chunk& chunk) {
  *reinterpret_cast<WholeChunk*>(&to) = WholeChunk{chunk[0], chunk[1], chunk[2], chunk[3]};
}

}  // namespace torch_ck::gpu
