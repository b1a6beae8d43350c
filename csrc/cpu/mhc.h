// mHC on the CPU. A result's bits depend neither on the threads nor on the other tokens.
#pragma once

#include "core/mhc.h"
#include "cpu/cpu.h"

namespace torch_ck::cpu {

void run(const MhcPreProblem& problem, const ThreadPool& pool);
void run(const MhcPostProblem& problem, const ThreadPool& pool);

}  // namespace torch_ck::cpu
