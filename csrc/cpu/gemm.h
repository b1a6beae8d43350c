// One thread's part of a planned GEMM.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cpu/plan.h"

namespace torch_ck::cpu {

// A multiple of kCacheLine, to which the memory must be aligned.
int64_t scratch_bytes(const Gemm& problem, const Plan& plan);

// Computes the shares of the plan's workers from `begin` to `end`.
void run_shares(const Gemm& problem, const Plan& plan, int64_t begin, int64_t end,
                uint8_t* scratch);

}  // namespace torch_ck::cpu
