// The primitives of gpu/platform/primitives.h on the simulator.
#pragma once

#include <cstdint>

#include "simulator/instructions.h"
#include "simulator/machine.h"

#define CK_KERNEL(threads, blocks)
#define CK_DEVICE inline

namespace torch_ck::gpu {

inline constexpr int kWaveSize = SIMULATED_WAVE_SIZE;

inline int thread_id() { return simulator::position().thread; }
inline int block_id_x() { return simulator::position().block.x; }
inline int block_id_y() { return simulator::position().block.y; }
inline int block_id_z() { return simulator::position().block.z; }

template <typename T>
T& shared() {
  static char key;
  return *static_cast<T*>(simulator::shared_memory(&key, sizeof(T)));
}

inline uint8_t* dynamic_shared() {
  return static_cast<uint8_t*>(simulator::dynamic_shared_memory());
}

inline void block_barrier() { simulator::barrier(); }

inline uint32_t shuffle_bits(uint32_t bits, int lane) { return simulator::shuffle(bits, lane); }

inline int wave_uniform(int value) { return value; }

template <typename T>
const T& arguments_in_place(const T& first) {
  return first;  // NOLINT(bugprone-return-const-ref-from-parameter): it is a kernel's parameter
}

template <typename T>
const T& read_uniform(const T* address) {
  return *address;
}

inline void* in_global_memory(void* address) { return address; }

inline void wait_for_prior_kernel() {}
inline void release_next_kernel() {}

}  // namespace torch_ck::gpu
