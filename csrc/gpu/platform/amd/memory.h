// The functions of platform/memory.h on AMD.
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
  const auto vector =
      __builtin_nontemporal_load(reinterpret_cast<const Vector<uint32_t, kCount>*>(address));
  Words<kCount> words;
#pragma unroll
  for (int i = 0; i < kCount; ++i) words[i] = vector[i];
  return words;
}

CK_DEVICE void device_fence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }

CK_DEVICE uint64_t device_load(const uint64_t* address) {
  return __hip_atomic_load(address, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

CK_DEVICE uint64_t device_exchange(uint64_t* address, uint64_t value) {
  return __hip_atomic_exchange(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

CK_DEVICE void prefetch_l2(const void* /*address*/, uint32_t /*bytes*/) {}

// Loads the aligned word around the element, which lies in the same page.
CK_DEVICE LoadedElement load_element(const uint8_t* uniform, uint32_t offset, int /*bytes*/) {
  const auto skew = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(uniform) % 4);
  offset += skew;
  return {*reinterpret_cast<const uint32_t*>(uniform - skew + (offset & ~3U)), 8 * offset};
}

// Has `value` computed by this point of the program, and its uses after it. keep_order() binds only
// the last of the compiler's schedulers.
template <typename T>
CK_DEVICE void pin_here(T& value) {
  asm volatile("" : "+v"(value));
}

template <typename T, int kCount>
CK_DEVICE void pin_sums(T (&sums)[kCount]) {
  Vector<T, kCount> vector;
  __builtin_memcpy(&vector, sums, sizeof(sums));
  pin_here(vector);
  __builtin_memcpy(sums, &vector, sizeof(sums));
}

// Hides from Clang what it knows of a value that is the same in all lanes.
CK_DEVICE uint32_t in_scalar_register(uint32_t value) {
  asm("" : "+s"(value));
  return value;
}

// A load takes a scalar address and a lane's 32-bit offset, but Clang sees that only if the offset
// is widened beside it, and not before the loop.
CK_DEVICE const uint8_t* offset_from(const uint8_t* uniform, uint32_t& offset) {
  pin_here(offset);
  return uniform + offset;
}

}  // namespace torch_ck::gpu
