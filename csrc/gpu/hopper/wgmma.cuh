// The warpgroup matrix instruction, and the descriptors of its operands in shared memory.
#pragma once

#include <cstdint>

#include "core/base.h"
#include "gpu/hopper/ptx.cuh"

namespace torch_ck::gpu::hopper {

inline constexpr int kWgmmaRows = 64;
inline constexpr int kWgmmaDepth = 32;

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

// The empty statements keep the compiler from reading `results` before the wait.
template <int kPending, int kParts, int kCount>
__device__ void wgmma_wait_group(float (&results)[kParts][kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (int i = 0; i < kParts * kCount; ++i) {
    asm volatile("" : "+f"(results[i / kCount][i % kCount])::"memory");
  }
}

// The descriptors are operands 0 and 1, so that each list of accumulators extends the one before.
#define CK_NAMES_4 "%3, %4, %5, %6"
#define CK_NAMES_8 CK_NAMES_4 ", %7, %8, %9, %10"
#define CK_NAMES_16 CK_NAMES_8 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define CK_NAMES_24 CK_NAMES_16 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define CK_NAMES_32 CK_NAMES_24 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define CK_NAMES_40 CK_NAMES_32 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define CK_NAMES_48 CK_NAMES_40 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define CK_NAMES_56 CK_NAMES_48 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define CK_NAMES_64 CK_NAMES_56 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define CK_NAMES_72 CK_NAMES_64 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define CK_NAMES_80 CK_NAMES_72 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define CK_NAMES_88 CK_NAMES_80 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define CK_NAMES_96 CK_NAMES_88 ", %91, %92, %93, %94, %95, %96, %97, %98"
#define CK_VALUES_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define CK_VALUES_8(i) CK_VALUES_4(i), CK_VALUES_4((i) + 4)
#define CK_VALUES_16(i) CK_VALUES_8(i), CK_VALUES_8((i) + 8)
#define CK_VALUES_24(i) CK_VALUES_16(i), CK_VALUES_8((i) + 16)
#define CK_VALUES_32(i) CK_VALUES_24(i), CK_VALUES_8((i) + 24)
#define CK_VALUES_40(i) CK_VALUES_32(i), CK_VALUES_8((i) + 32)
#define CK_VALUES_48(i) CK_VALUES_40(i), CK_VALUES_8((i) + 40)
#define CK_VALUES_56(i) CK_VALUES_48(i), CK_VALUES_8((i) + 48)
#define CK_VALUES_64(i) CK_VALUES_56(i), CK_VALUES_8((i) + 56)
#define CK_VALUES_72(i) CK_VALUES_64(i), CK_VALUES_8((i) + 64)
#define CK_VALUES_80(i) CK_VALUES_72(i), CK_VALUES_8((i) + 72)
#define CK_VALUES_88(i) CK_VALUES_80(i), CK_VALUES_8((i) + 80)
#define CK_VALUES_96(i) CK_VALUES_88(i), CK_VALUES_8((i) + 88)

// d (+)= left[64, 32] * right[n, 32]^T. Warp w, lane l holds in d[4v + 2r + c] the element at row
// 16w + l / 4 + 8r and column 8v + 2(l % 4) + c.
#define CK_WGMMA(n, count)                                                                    \
  __device__ inline void wgmma_e4m3(float (&d)[count], uint64_t left, uint64_t right,         \
                                    int accumulate) {                                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n \
                 "k32.f32.e4m3.e4m3 {" CK_NAMES_##count "}, %0, %1, p, 1, 1; }"               \
                 : "+l"(left), "+l"(right), "+r"(accumulate), CK_VALUES_##count(0));          \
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

// Starts the product of one K block of 128. Tensor cores truncate as they add, so a longer run
// would break the error bound: callers add each block's product to their sums in fp32.
template <int kCount>
__device__ void block_product(float (&product)[kCount], OperandLayout left, OperandLayout right) {
#pragma unroll
  for (int i = 0; i < 128 / kWgmmaDepth; ++i) {
    wgmma_e4m3(product, left.descriptor(i), right.descriptor(i), i);
  }
}

template <int kParts, int kCount>
__device__ float4 vector_of(const float (&sums)[kParts][kCount], int vector) {
  const float* four = &sums[vector * 4 / kCount][vector * 4 % kCount];
  return {four[0], four[1], four[2], four[3]};
}

// Its own inverse. Sums pass through it on their way to a 16-byte store: in their natural order,
// each would be tied to the register bank of its product, and adding the two would take twice as
// long.
__device__ inline float4 swap_neighbours(float4 v) { return {v.y, v.x, v.w, v.z}; }

template <int kParts, int kCount>
__device__ void clear(float (&sums)[kParts][kCount]) {
#pragma unroll
  for (int i = 0; i < kParts * kCount; ++i) sums[i / kCount][i % kCount] = 0;
}

}  // namespace torch_ck::gpu::hopper
