// A GPU's way of running threads, on one host thread. Every lane is a fiber.
//
// A wave runs alone until it reaches a barrier or ends, so it gets as far ahead of the others as
// the code allows. The order of waves and of blocks changes from one to the next. A missing barrier
// therefore gives a wrong result every time, and not by luck.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "gpu/platform/launch_shape.h"

namespace torch_ck::gpu::simulator {

void run_grid(const Launch& launch, int wave_size, const std::function<void()>& kernel);

// The rest is for a running lane.

struct Position {
  int thread;
  Grid block;
};

const Position& position();

void barrier();

// An instruction of the whole wave. It runs once, with the operands of each lane.
using WaveInstruction = void (*)(std::span<void* const> operands);

// Returns when the wave has run the instruction, at which all of its lanes must arrive.
void execute(WaveInstruction instruction, void* operands);

// The block's allocation under `key`. It has its exact size, and starts out full of NaN.
void* shared_memory(const void* key, size_t bytes);
void* dynamic_shared_memory();

[[noreturn]] void fail(const char* reason);

}  // namespace torch_ck::gpu::simulator
