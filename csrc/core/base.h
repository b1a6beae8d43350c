// What every other header needs: the host-and-device marker and integer helpers.
#pragma once

#include <cstdint>

#if defined(__HIP__) || defined(__CUDACC__)
#define CK_HOST_DEVICE __attribute__((host)) __attribute__((device)) inline
#else
#define CK_HOST_DEVICE inline
#endif

namespace torch_ck {

// Does not overflow, since sizes reach 2^31 - 1.
template <typename T>
CK_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <typename T>
CK_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min and std::max are host functions.
template <typename T>
CK_HOST_DEVICE constexpr T lesser(T x, T y) {
  return y < x ? y : x;
}

template <typename T>
CK_HOST_DEVICE constexpr T greater(T x, T y) {
  return x < y ? y : x;
}

template <typename To, typename From>
CK_HOST_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace torch_ck
