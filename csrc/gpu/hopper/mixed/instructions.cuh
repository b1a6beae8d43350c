// Instructions that only these kernels use, above all wgmma with its left operand in registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/format.h"
#include "gpu/hopper/ptx.cuh"
#include "gpu/hopper/wgmma.cuh"

namespace torch_ck::gpu::hopper::mixed {

// Unlike __byte_perm, this fills a byte with its source's sign where a selector's top bit is set.
__device__ inline uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// With two constants the compiler would take two instructions.
__device__ inline uint32_t lop3_and_xor(uint32_t value, uint32_t mask, uint32_t flips) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(flips));
  return result;
}

__device__ inline uint4 ld_shared_v4(uint32_t address) {
  uint4 words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(address)
               : "memory");
  return words;
}

// A thread's share of wgmma's left operand. Lane l holds in word 2h + r the bytes 16h + 4(l % 4) to
// 16h + 4(l % 4) + 3 of the warp's row l / 4 + 8r.
struct Fragment {
  uint32_t words[4];
};

__device__ inline Fragment ldmatrix_x4(uint32_t row_address) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.words[0]), "=r"(f.words[1]), "=r"(f.words[2]), "=r"(f.words[3])
               : "r"(row_address)
               : "memory");
  return f;
}

template <int kPending>
__device__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving other uses of wgmma's registers across this point.
template <typename Value, int kCount>
__device__ void fence_registers(Value (&values)[kCount]) {
#pragma unroll
  for (Value& value : values) {
    if constexpr (std::is_same_v<Value, float>) {
      asm volatile("" : "+f"(value)::"memory");
    } else {
      asm volatile("" : "+r"(value)::"memory");
    }
  }
}

// The other operands come first, so that each list of sums extends the one before.
#define CK_SUM_NAMES_8 "%6, %7, %8, %9, %10, %11, %12, %13"
#define CK_SUM_NAMES_16 CK_SUM_NAMES_8 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define CK_SUM_NAMES_32                                          \
  CK_SUM_NAMES_16                                                \
  ", %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33" \
  ", %34, %35, %36, %37"
#define CK_SUM_NAMES_64                                          \
  CK_SUM_NAMES_32                                                \
  ", %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49" \
  ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61" \
  ", %62, %63, %64, %65, %66, %67, %68, %69"
#define CK_SUM_NAMES_96                      \
  CK_SUM_NAMES_64                            \
  ", %70, %71, %72, %73, %74, %75, %76, %77" \
  ", %78, %79, %80, %81, %82, %83, %84, %85" \
  ", %86, %87, %88, %89, %90, %91, %92, %93" \
  ", %94, %95, %96, %97, %98, %99, %100, %101"
#define CK_SUM_NAMES_128                             \
  CK_SUM_NAMES_96                                    \
  ", %102, %103, %104, %105, %106, %107, %108, %109" \
  ", %110, %111, %112, %113, %114, %115, %116, %117" \
  ", %118, %119, %120, %121, %122, %123, %124, %125" \
  ", %126, %127, %128, %129, %130, %131, %132, %133"
#define CK_SUMS_4(as, i) as(d[i]), as(d[(i) + 1]), as(d[(i) + 2]), as(d[(i) + 3])
#define CK_SUMS_8(as, i) CK_SUMS_4(as, i), CK_SUMS_4(as, (i) + 4)
#define CK_SUMS_16(as, i) CK_SUMS_8(as, i), CK_SUMS_8(as, (i) + 8)
#define CK_SUMS_32(as, i) CK_SUMS_16(as, i), CK_SUMS_16(as, (i) + 16)
#define CK_SUMS_64(as, i) CK_SUMS_32(as, i), CK_SUMS_32(as, (i) + 32)
#define CK_SUMS_96(as, i) CK_SUMS_64(as, i), CK_SUMS_32(as, (i) + 64)
#define CK_SUMS_128(as, i) CK_SUMS_64(as, i), CK_SUMS_64(as, (i) + 64)

#define CK_WGMMA_ASM(n, count, kind, as, options)                                                \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; wgmma.mma_async.sync.aligned.m64n" #n kind \
               " {" CK_SUM_NAMES_##count "}, {%0, %1, %2, %3}, %4, p" options "; }"              \
               : "+r"(left.words[0]), "+r"(left.words[1]), "+r"(left.words[2]),                  \
                 "+r"(left.words[3]), "+l"(right), "+r"(accumulate), CK_SUMS_##count(as, 0))

// d (+)= left[64 rows] * right[n rows]^T, over 32 bytes of each row. Lane l holds in d[4v + 2r + c]
// the element at the warp's row l / 4 + 8r and column 8v + 2(l % 4) + c.
#define CK_WGMMA_FROM_REGISTERS(n, count)                                                    \
  template <Format kFormat, typename Sum>                                                    \
  __device__ void wgmma(Sum(&d)[count], Fragment left, uint64_t right, int accumulate = 1) { \
    if constexpr (kFormat == Format::kBFloat16) {                                            \
      CK_WGMMA_ASM(n, count, "k16.f32.bf16.bf16", "+f", ", 1, 1, 0");                        \
    } else if constexpr (kFormat == Format::kFloat16) {                                      \
      CK_WGMMA_ASM(n, count, "k16.f32.f16.f16", "+f", ", 1, 1, 0");                          \
    } else if constexpr (kFormat == Format::kE4M3) {                                         \
      CK_WGMMA_ASM(n, count, "k32.f32.e4m3.e4m3", "+f", ", 1, 1");                           \
    } else {                                                                                 \
      CK_WGMMA_ASM(n, count, "k32.s32.s8.s8", "+r", "");                                     \
    }                                                                                        \
  }
CK_WGMMA_FROM_REGISTERS(16, 8)
CK_WGMMA_FROM_REGISTERS(32, 16)
CK_WGMMA_FROM_REGISTERS(64, 32)
CK_WGMMA_FROM_REGISTERS(128, 64)
CK_WGMMA_FROM_REGISTERS(192, 96)
CK_WGMMA_FROM_REGISTERS(256, 128)

}  // namespace torch_ck::gpu::hopper::mixed
