// Models of the instructions on pairs of 16-bit floats.
#pragma once

#include <cstdint>

#include "gpu/platform/nvidia/cvt.h"
#include "simulator/instructions.h"

namespace torch_ck::gpu {

// A selector's top bit spreads the byte's sign over it.
inline uint32_t prmt_or_sign(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t digit = selector >> 4 * i;
    const uint32_t byte = bytes >> 8 * (digit & 7) & 0xFF;
    result |= ((digit & 8) != 0 ? byte / 128 * 0xFF : byte) << 8 * i;
  }
  return result;
}

inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  return prmt_or_sign(low, high, selector & 0x7777);
}

inline uint32_t lop3_and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  return (value & mask) | bits;
}

inline uint32_t mov_half_twice(uint32_t pair, int half) {
  return (pair >> 16 * half & 0xFFFF) * 0x10001;
}

inline uint32_t min3_s16x2(uint32_t x, uint32_t y, uint32_t z) {
  const auto least = [&](int shift) -> uint32_t {
    const auto half = [&](uint32_t pair) { return static_cast<int16_t>(pair >> shift); };
    return static_cast<uint16_t>(lesser(half(x), lesser(half(y), half(z))));
  };
  return least(16) << 16 | least(0);
}

inline uint32_t lop3_select(uint32_t mask, uint32_t ones, uint32_t zeros) {
  return (ones & mask) | (zeros & ~mask);
}

template <Format kFormat>
inline constexpr auto kRoundPair = [](double low, double high) {
  return simulator::round_to(kFormat, high) << 16 | simulator::round_to(kFormat, low);
};

template <Format kFormat>
inline constexpr auto kFmaPair = [](uint32_t x, uint32_t y, uint32_t addend) {
  const float* values = simulator::values_of(kFormat);
  const auto half = [&](int shift) {
    return double{values[x >> shift & 0xFFFF]} * values[y >> shift & 0xFFFF] +
           values[addend >> shift & 0xFFFF];
  };
  return kRoundPair<kFormat>(half(0), half(16));
};

inline constexpr auto fma_f16x2 = kFmaPair<Format::kFloat16>;
inline constexpr auto fma_bf16x2 = kFmaPair<Format::kBFloat16>;
inline constexpr auto cvt_f16x2_f32 = kRoundPair<Format::kFloat16>;
inline constexpr auto cvt_bf16x2_f32 = kRoundPair<Format::kBFloat16>;

inline uint32_t cvt_f16x2_e4m3x2(uint32_t word, int half) {
  const uint32_t codes = word >> 16 * half & 0xFFFF;
  const float* values = simulator::values_of(Format::kE4M3);
  return cvt_f16x2_f32(values[codes & 0xFF], values[codes >> 8]);
}

}  // namespace torch_ck::gpu
