// Instructions on pairs of 16-bit floats in one register.
#pragma once

#include <cstdint>

#include "gpu/platform/primitives.h"

namespace torch_ck::gpu {

// Each hex digit of `selector` picks one of the eight bytes of `low` and `high`.
CK_DEVICE uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// The same, where a digit of 8 or more spreads its byte's sign over the result's byte.
CK_DEVICE uint32_t prmt_or_sign(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// (value & mask) | bits. The compiler would spend an instruction on each constant.
CK_DEVICE uint32_t lop3_and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

// The bits of `ones` where `mask` is set, and of `zeros` elsewhere.
CK_DEVICE uint32_t lop3_select(uint32_t mask, uint32_t ones, uint32_t zeros) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(result) : "r"(ones), "r"(mask), "r"(zeros));
  return result;
}

// Of signed halves. One instruction from sm_90 on.
CK_DEVICE uint32_t min3_s16x2(uint32_t x, uint32_t y, uint32_t z) {
  return __vimin3_s16x2(x, y, z);
}

// Costs nothing where the result goes into packed arithmetic, which can read a half twice.
CK_DEVICE uint32_t mov_half_twice(uint32_t pair, int half) {
  uint16_t halves[2] = {};
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  uint32_t result = 0;
  asm("mov.b32 %0, {%1, %1};" : "=r"(result) : "h"(halves[half]));
  return result;
}

CK_DEVICE uint32_t fma_f16x2(uint32_t x, uint32_t y, uint32_t addend) {
  uint32_t result = 0;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(addend));
  return result;
}

CK_DEVICE uint32_t fma_bf16x2(uint32_t x, uint32_t y, uint32_t addend) {
  uint32_t result = 0;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(x), "r"(y), "r"(addend));
  return result;
}

CK_DEVICE uint32_t cvt_f16x2_f32(float low, float high) {
  uint32_t result = 0;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

CK_DEVICE uint32_t cvt_bf16x2_f32(float low, float high) {
  uint32_t result = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

// Converts the low or the high two bytes. From sm_89 on.
CK_DEVICE uint32_t cvt_f16x2_e4m3x2(uint32_t codes, int half) {
  uint16_t halves[2] = {};
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  uint32_t result = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(halves[half]));
  return result;
}

}  // namespace torch_ck::gpu
