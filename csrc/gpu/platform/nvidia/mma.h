// The mma.sync instructions: d += a * b, with registers in the order of the PTX manual.
#pragma once

#include <cstdint>

#include "gpu/platform/primitives.h"

namespace torch_ck::gpu {

#define CK_MMA_SYNC(name, Sum, constraint, instruction)                             \
  CK_DEVICE void name(Sum(&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) { \
    asm("mma.sync.aligned." instruction                                             \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
        : constraint(d[0]), constraint(d[1]), constraint(d[2]), constraint(d[3])    \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));        \
  }

CK_MMA_SYNC(mma_m16n8k16_bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
CK_MMA_SYNC(mma_m16n8k16_f16, float, "+f", "m16n8k16.row.col.f32.f16.f16.f32")
CK_MMA_SYNC(mma_m16n8k32_e4m3, float, "+f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")
CK_MMA_SYNC(mma_m16n8k32_e5m2, float, "+f", "m16n8k32.row.col.f32.e5m2.e5m2.f32")
CK_MMA_SYNC(mma_m16n8k32_s8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")

#undef CK_MMA_SYNC

// Every lane of a warp must reach the same mma.sync, so a branch around one needs a vote.
CK_DEVICE bool vote_all(bool condition) { return __all_sync(~0U, condition) != 0; }

}  // namespace torch_ck::gpu
