// The warp group matrix instruction, and the descriptors of its operands in shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/format.h"
#include "gpu/hopper/ptx.cuh"

namespace torch_ck::gpu::hopper {

inline constexpr int kWgmmaRows = 64;

// A K block is 128 bytes of each row, the width of TMA's widest swizzle. It takes four wgmmas.
inline constexpr int kBlockBytes = 128;
inline constexpr int kBlockWgmmas = 4;

// How one K block of an operand lies in shared memory. Offsets count 16 bytes, as descriptors do.
struct OperandLayout {
  uint32_t low;         // the descriptor's low word: leading offset and start address
  uint32_t high;        // its high word: swizzle mode and the offset between groups of eight rows
  uint32_t row_offset;  // from one row to the next
  uint32_t k_offset;    // from one wgmma to the next

  [[nodiscard]] __device__ OperandLayout advanced(uint32_t offset) const {
    return {low + offset, high, row_offset, k_offset};
  }

  [[nodiscard]] __device__ OperandLayout placed_at(uint32_t shared_address) const {
    return {uniform(low + ((shared_address & 0x3FFFF) >> 4)), high, row_offset, k_offset};
  }

  [[nodiscard]] __device__ uint64_t descriptor(int wgmma) const {
    return bit_cast<uint64_t>(uint2{low + wgmma * k_offset, high});
  }
};

// Rows of 128 bytes under TMA's 128-byte swizzle.
__host__ __device__ constexpr OperandLayout swizzled_rows() {
  return {.low = 0, .high = 1U << 30 | 64, .row_offset = 8, .k_offset = 2};
}

// Eight unswizzled columns of 16-byte chunks, which is how TMA delivers a preshuffled tile.
constexpr OperandLayout chunk_columns(uint32_t rows) {
  return {.low = rows << 16, .high = 8, .row_offset = 1, .k_offset = 2 * rows};
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving other uses of wgmma's registers across this point.
template <typename Value, int kCount>
__device__ void fence_registers(Value (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {  // NOLINT(modernize-loop-convert): that may stay rolled
    Value& value = values[i];
    if constexpr (std::is_same_v<Value, float>) {
      asm volatile("" : "+f"(value)::"memory");
    } else {
      asm volatile("" : "+r"(value)::"memory");
    }
  }
}

template <int kPending>
__device__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The same, before `results` are read.
template <int kPending, int kCount>
__device__ void wgmma_wait_group(float (&results)[kCount]) {
  wgmma_wait_group<kPending>();
  fence_registers(results);
}

// A thread's share of a left operand in registers. Lane l holds in word 2h + r the bytes
// 16h + 4(l % 4) to 16h + 4(l % 4) + 3 of the warp's row l / 4 + 8r.
struct Fragment {
  uint32_t words[4];
};

// Six other operands come first, so that each list of sums extends the one before.
#define CK_NAMES_4 "%6, %7, %8, %9"
#define CK_NAMES_8 CK_NAMES_4 ", %10, %11, %12, %13"
#define CK_NAMES_16 CK_NAMES_8 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define CK_NAMES_24 CK_NAMES_16 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define CK_NAMES_32 CK_NAMES_24 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define CK_NAMES_40 CK_NAMES_32 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define CK_NAMES_48 CK_NAMES_40 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define CK_NAMES_56 CK_NAMES_48 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define CK_NAMES_64 CK_NAMES_56 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define CK_NAMES_72 CK_NAMES_64 ", %70, %71, %72, %73, %74, %75, %76, %77"
#define CK_NAMES_80 CK_NAMES_72 ", %78, %79, %80, %81, %82, %83, %84, %85"
#define CK_NAMES_88 CK_NAMES_80 ", %86, %87, %88, %89, %90, %91, %92, %93"
#define CK_NAMES_96 CK_NAMES_88 ", %94, %95, %96, %97, %98, %99, %100, %101"
#define CK_NAMES_104 CK_NAMES_96 ", %102, %103, %104, %105, %106, %107, %108, %109"
#define CK_NAMES_112 CK_NAMES_104 ", %110, %111, %112, %113, %114, %115, %116, %117"
#define CK_NAMES_120 CK_NAMES_112 ", %118, %119, %120, %121, %122, %123, %124, %125"
#define CK_NAMES_128 CK_NAMES_120 ", %126, %127, %128, %129, %130, %131, %132, %133"
#define CK_SUMS_4(as, i) as(d[i]), as(d[(i) + 1]), as(d[(i) + 2]), as(d[(i) + 3])
#define CK_SUMS_8(as, i) CK_SUMS_4(as, i), CK_SUMS_4(as, (i) + 4)
#define CK_SUMS_16(as, i) CK_SUMS_8(as, i), CK_SUMS_8(as, (i) + 8)
#define CK_SUMS_24(as, i) CK_SUMS_16(as, i), CK_SUMS_8(as, (i) + 16)
#define CK_SUMS_32(as, i) CK_SUMS_24(as, i), CK_SUMS_8(as, (i) + 24)
#define CK_SUMS_40(as, i) CK_SUMS_32(as, i), CK_SUMS_8(as, (i) + 32)
#define CK_SUMS_48(as, i) CK_SUMS_40(as, i), CK_SUMS_8(as, (i) + 40)
#define CK_SUMS_56(as, i) CK_SUMS_48(as, i), CK_SUMS_8(as, (i) + 48)
#define CK_SUMS_64(as, i) CK_SUMS_56(as, i), CK_SUMS_8(as, (i) + 56)
#define CK_SUMS_72(as, i) CK_SUMS_64(as, i), CK_SUMS_8(as, (i) + 64)
#define CK_SUMS_80(as, i) CK_SUMS_72(as, i), CK_SUMS_8(as, (i) + 72)
#define CK_SUMS_88(as, i) CK_SUMS_80(as, i), CK_SUMS_8(as, (i) + 80)
#define CK_SUMS_96(as, i) CK_SUMS_88(as, i), CK_SUMS_8(as, (i) + 88)
#define CK_SUMS_104(as, i) CK_SUMS_96(as, i), CK_SUMS_8(as, (i) + 96)
#define CK_SUMS_112(as, i) CK_SUMS_104(as, i), CK_SUMS_8(as, (i) + 104)
#define CK_SUMS_120(as, i) CK_SUMS_112(as, i), CK_SUMS_8(as, (i) + 112)
#define CK_SUMS_128(as, i) CK_SUMS_120(as, i), CK_SUMS_8(as, (i) + 120)

// `left` names the left operand, and the last arguments bind operands 0 to 3.
#define CK_WGMMA_ASM(n, count, kind, as, left, options, ...)                                     \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; wgmma.mma_async.sync.aligned.m64n" #n kind \
               " {" CK_NAMES_##count "}, " left ", %4, p" options "; }"                          \
               : __VA_ARGS__, "+l"(right), "+r"(accumulate), CK_SUMS_##count(as, 0))

#define CK_WGMMA_BY_FORMAT(n, count, left, not_transposed, ...)                                    \
  if constexpr (kFormat == Format::kBFloat16) {                                                    \
    CK_WGMMA_ASM(n, count, "k16.f32.bf16.bf16", "+f", left, ", 1, 1" not_transposed, __VA_ARGS__); \
  } else if constexpr (kFormat == Format::kFloat16) {                                              \
    CK_WGMMA_ASM(n, count, "k16.f32.f16.f16", "+f", left, ", 1, 1" not_transposed, __VA_ARGS__);   \
  } else if constexpr (kFormat == Format::kE4M3) {                                                 \
    CK_WGMMA_ASM(n, count, "k32.f32.e4m3.e4m3", "+f", left, ", 1, 1", __VA_ARGS__);                \
  } else {                                                                                         \
    CK_WGMMA_ASM(n, count, "k32.s32.s8.s8", "+r", left, "", __VA_ARGS__);                          \
  }

// d (+)= left[64 rows] * right[n rows]^T, over 32 bytes of each row. `right` is a descriptor, and
// `left` a descriptor or a fragment. Warp w, lane l holds in d[4v + 2r + c] the element at row
// 16w + l / 4 + 8r and column 8v + 2(l % 4) + c. The four sums of one v are called a vector.
#define CK_WGMMA(n, count)                                                                     \
  template <Format kFormat, typename Sum>                                                      \
  __device__ void wgmma(Sum(&d)[count], uint64_t left, uint64_t right, int accumulate = 1) {   \
    int unused[3] = {};                                                                        \
    CK_WGMMA_BY_FORMAT(n, count, "%0", ", 0, 0", "+l"(left), "=r"(unused[0]), "=r"(unused[1]), \
                       "=r"(unused[2]))                                                        \
  }                                                                                            \
  template <Format kFormat, typename Sum>                                                      \
  __device__ void wgmma(Sum(&d)[count], Fragment left, uint64_t right, int accumulate = 1) {   \
    CK_WGMMA_BY_FORMAT(n, count, "{%0, %1, %2, %3}", ", 0", "+r"(left.words[0]),               \
                       "+r"(left.words[1]), "+r"(left.words[2]), "+r"(left.words[3]))          \
  }
CK_WGMMA(8, 4)
CK_WGMMA(16, 8)
CK_WGMMA(32, 16)
CK_WGMMA(48, 24)
CK_WGMMA(64, 32)
CK_WGMMA(80, 40)
CK_WGMMA(96, 48)
CK_WGMMA(112, 56)
CK_WGMMA(128, 64)
CK_WGMMA(144, 72)
CK_WGMMA(160, 80)
CK_WGMMA(192, 96)
CK_WGMMA(256, 128)

// Starts the e4m3 product of one K block of 128. Tensor cores truncate as they add, so a longer run
// would break the error bound: callers add each block's product to their sums in fp32.
template <int kCount>
__device__ void block_product(float (&product)[kCount], OperandLayout left, OperandLayout right) {
#pragma unroll
  for (int i = 0; i < kBlockWgmmas; ++i) {
    wgmma<Format::kE4M3>(product, left.descriptor(i), right.descriptor(i), i);
  }
}

template <int kParts, int kCount>
__device__ float4 vector_of(const float (&sums)[kParts][kCount], int vector) {
  const float* four = &sums[vector * 4 / kCount][vector * 4 % kCount];
  return {four[0], four[1], four[2], four[3]};
}

// Sums go to shared memory in this order, and the same swap restores them. A 16-byte store needs
// four consecutive registers, as wgmma does. In their natural order each sum would so share a
// register bank with its product, and adding the two would take twice as long.
__device__ inline float4 swap_neighbours(float4 v) { return {v.y, v.x, v.w, v.z}; }

}  // namespace torch_ck::gpu::hopper
