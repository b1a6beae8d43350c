// Helpers for the compiler's vector types.
//
// The templates of this folder take a `Simd`, which portable.cpp defines and documents, and which
// avx2.cpp and avx512.cpp define again with wider vectors.
#pragma once

#include "cpu/simd/target.h"

namespace torch_ck::cpu {

template <typename To, typename From>
CK_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename Value>
CK_INLINE Value load(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof(value));
  return value;
}

template <typename Value>
CK_INLINE void store(void* address, Value value) {
  std::memcpy(address, &value, sizeof(value));
}

// Subtracting zero changes no value, not even a negative zero, so it compiles to nothing.
template <typename Vector, typename Scalar>
CK_INLINE Vector splat(Scalar value) {
  return value - Vector{};
}

// A format as a type, for the bodies that a switch chooses between.
template <Format kFormat>
using FormatTag = std::integral_constant<Format, kFormat>;

// Calls body(FormatTag<format>), if `format` is one of those listed.
template <Format... kFormats, typename Body>
CK_INLINE void with_format(Format format, Body body) {
  static_cast<void>(((format == kFormats && (body(FormatTag<kFormats>{}), true)) || ...));
}

}  // namespace torch_ck::cpu
