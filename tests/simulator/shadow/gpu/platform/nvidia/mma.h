// Models of the mma.sync instructions.
#pragma once

#include <cstdint>

#include "simulator/instructions.h"

namespace torch_ck::gpu {

template <int kK, Format kFormat>
inline constexpr auto kMmaSync = [](auto (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  simulator::multiply_add({simulator::Family::kMmaSync, kK, kFormat, kFormat}, a, b, d);
};

inline constexpr auto mma_m16n8k16_bf16 = kMmaSync<16, Format::kBFloat16>;
inline constexpr auto mma_m16n8k16_f16 = kMmaSync<16, Format::kFloat16>;
inline constexpr auto mma_m16n8k32_e4m3 = kMmaSync<32, Format::kE4M3>;
inline constexpr auto mma_m16n8k32_e5m2 = kMmaSync<32, Format::kE5M2>;
inline constexpr auto mma_m16n8k32_s8 = kMmaSync<32, Format::kInt8>;

inline bool vote_all(bool condition) { return simulator::ballot(!condition) == 0; }

}  // namespace torch_ck::gpu
