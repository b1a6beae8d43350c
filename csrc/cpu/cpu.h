// The CPU backend.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "core/grouped.h"
#include "core/moe.h"
#include "core/problem.h"
#include "core/quantize.h"

namespace torch_ck::cpu {

// Works on [begin, end), and must not throw.
using RangeTask = std::function<void(int64_t begin, int64_t end)>;

struct ThreadPool {
  int threads;
  // Splits [0, count) into at most `threads` ranges and waits for them.
  void (*parallel_for)(int64_t count, const RangeTask& task);
};

void run(const GemmProblem& problem, const ThreadPool& pool);
void run(const GroupedProblem& grouped, const ThreadPool& pool);
void run(std::span<const GemmProblem> problems, const ThreadPool& pool);  // at least one
void run(const MoeProblem& problem, const ThreadPool& pool);
void run(const QuantizeProblem& problem, const ThreadPool& pool);

// The name of the microkernels in use. If TORCH_CK_CPU asks for some that cannot run, this is
// "none: " and the message that the functions above throw.
const char* instruction_set() noexcept;

}  // namespace torch_ck::cpu
