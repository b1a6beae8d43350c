#include "simulator/machine.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

// Saves the registers that x86-64 calls preserve, and resumes the fiber whose stack pointer is
// `to`. swapcontext would do, but for a system call and a sweep of AddressSanitizer's at every
// switch.
extern "C" void switch_fiber(void** from, void* to);
asm(R"(
  .pushsection .text
switch_fiber:
  .irp name, rbx, rbp, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx
  pop %\name
  .endr
  ret
  .popsection
)");

// Frames must lie on the fibers' own stacks, which the leak checker cannot see.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" __attribute__((visibility("default"))) const char* __asan_default_options() {
  return "detect_stack_use_after_return=0:detect_leaks=0:max_redzone=2048:redzone=256";
}

namespace torch_ck::gpu::simulator {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kSavedRegisters = 6;
// Not a power of two, or the tops of all stacks would share a few cache sets.
constexpr size_t kStackWords = (256 * 1024 + 320) / sizeof(void*);

enum class State : uint8_t { kReady, kAtInstruction, kAtBarrier, kEnded };

struct Lane {
  void* stack_pointer;
  State state;
  WaveInstruction instruction;
};

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

struct Block {
  const std::function<void()>& kernel;
  int shared_bytes;
  Position position;
  std::vector<Lane> lanes;
  std::vector<void*> operands;
  std::map<const void*, std::unique_ptr<void, Free>> shared;
  void* scheduler = nullptr;
};

Block* running = nullptr;

Lane& this_lane() { return running->lanes[running->position.thread]; }

void suspend(State state) {
  this_lane().state = state;
  switch_fiber(&this_lane().stack_pointer, running->scheduler);
}

void lane_main() {
  running->kernel();
  suspend(State::kEnded);
}

// A stack that switch_fiber resumes into lane_main, aligned as after a call.
void* fresh_stack(int thread) {
  static const auto stacks = std::make_unique_for_overwrite<void*[]>(kMostThreads * kStackWords);
  void** top = stacks.get() + (thread + 1) * kStackWords;
  std::fill(top - 2 - kSavedRegisters, top, nullptr);
  top[-2] = reinterpret_cast<void*>(&lane_main);
  return static_cast<void*>(top - 2 - kSavedRegisters);
}

// Runs one wave up to its next barrier. Returns whether it has more to do.
bool run_wave(Block& block, int first, int size) {
  const std::span<Lane> lanes(&block.lanes[first], size);
  const auto in_state = [&](State state) { return std::ranges::count(lanes, state, &Lane::state); };
  while (true) {
    for (int lane = 0; lane < size; ++lane) {
      if (lanes[lane].state == State::kEnded) continue;
      block.position.thread = first + lane;
      switch_fiber(&block.scheduler, lanes[lane].stack_pointer);
    }
    if (in_state(State::kAtInstruction) == 0) return in_state(State::kAtBarrier) != 0;
    const WaveInstruction instruction = lanes[0].instruction;
    if (in_state(State::kAtInstruction) != size ||
        std::ranges::count(lanes, instruction, &Lane::instruction) != size) {
      fail("only some lanes of a wave reached a shuffle or a matrix instruction");
    }
    instruction({&block.operands[first], static_cast<size_t>(size)});
  }
}

void run_block(Block& block, int wave_size, bool backwards) {
  const int threads = static_cast<int>(block.lanes.size());
  for (int thread = 0; thread < threads; ++thread) {
    block.lanes[thread] = {.stack_pointer = fresh_stack(thread), .state = State::kReady};
  }
  block.shared.clear();
  for (bool more = true; more;) {
    more = false;
    for (int first = 0; first < threads; first += wave_size) {
      more |= run_wave(block, backwards ? threads - wave_size - first : first, wave_size);
    }
  }
}

}  // namespace

void run_grid(const Launch& launch, int wave_size, const std::function<void()>& kernel) {
  const Grid& grid = launch.grid;
  if (launch.threads < 1 || launch.threads > kMostThreads || launch.threads % wave_size != 0 ||
      std::min({grid.x, grid.y, grid.z}) < 1 || std::max(grid.y, grid.z) > 0xFFFF ||
      int64_t{grid.x} * launch.threads >= int64_t{1} << 32) {
    fail("a launch has an illegal shape");
  }
  static unsigned launches = 0;
  ++launches;
  Block block = {.kernel = kernel,
                 .shared_bytes = launch.shared_bytes,
                 .lanes = std::vector<Lane>(launch.threads),
                 .operands = std::vector<void*>(launch.threads)};
  running = &block;
  const int blocks = grid.x * grid.y * grid.z;
  for (int turn = 0; turn < blocks; ++turn) {
    const int index = launches / 2 % 2 == 0 ? turn : blocks - 1 - turn;
    block.position.block = {index % grid.x, index / grid.x % grid.y, index / grid.x / grid.y};
    run_block(block, wave_size, (launches + turn) % 2 == 0);
  }
  running = nullptr;
}

const Position& position() { return running->position; }

void barrier() { suspend(State::kAtBarrier); }

void execute(WaveInstruction instruction, void* operands) {
  this_lane().instruction = instruction;
  running->operands[running->position.thread] = operands;
  suspend(State::kAtInstruction);
}

void* shared_memory(const void* key, size_t bytes) {
  auto& allocation = running->shared[key];
  if (!allocation) {
    void* memory = nullptr;
    if (posix_memalign(&memory, 128, bytes) != 0) fail("out of memory");
    allocation.reset(std::memset(memory, 0xFF, bytes));
  }
  return allocation.get();
}

void* dynamic_shared_memory() { return shared_memory(nullptr, running->shared_bytes); }

void fail(const char* reason) {
  std::fprintf(stderr, "simulator: %s\n", reason);
  std::_Exit(1);
}

}  // namespace torch_ck::gpu::simulator
