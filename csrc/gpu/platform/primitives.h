// What a kernel needs beyond C++, under one set of names for HIP and CUDA. Each platform supplies:
//
//   CK_KERNEL(threads, blocks)  marks a kernel; its registers must let `blocks` share a processor
//   CK_DEVICE                   marks a device function, which is always inlined
//   kWaveSize                   meaningful in device code only, as one build may serve both sizes
//   thread_id(), block_id_x(), block_id_y(), block_id_z()
//   shared<T>()                 the block's one T in shared memory: uninitialized, and on NVIDIA
//                               48 KB at most
//   dynamic_shared()            Launch::shared_bytes of it, aligned to 128
//   block_barrier()             orders shared memory only, so global loads stay in flight
//   shuffle_bits(bits, lane)    every lane of the wave must take part
//   wave_uniform(value)         tells the compiler that all lanes hold the same value
//   arguments_in_place(first)   the kernel's first parameter, whose parts are read when needed
//                               and not all held in registers from the start
//   read_uniform(address)       what all lanes read there; the kernel must not write it
//   in_global_memory(address)   tells the compiler so, which spares it generic loads and stores
//   wait_for_prior_kernel()     see Launch::dependent
//   release_next_kernel()       lets a dependent kernel start; promises nothing about memory
#pragma once

#include <cstdint>

#include "core/base.h"

#ifdef __HIP__
#include "gpu/platform/amd/intrinsics.h"
#else
#include "gpu/platform/nvidia/intrinsics.h"
#endif

namespace torch_ck::gpu {

// A source is compiled once for the host, and once for each GPU.
#if defined(__HIP_DEVICE_COMPILE__) || defined(__CUDA_ARCH__)
inline constexpr bool kCompilingForDevice = true;
#else
inline constexpr bool kCompilingForDevice = false;
#endif

CK_DEVICE int lane_id() { return thread_id() & (kWaveSize - 1); }

CK_DEVICE int wave_id() { return wave_uniform(thread_id() / kWaveSize); }

// The `value` of another lane. T has 32 bits.
template <typename T>
CK_DEVICE T shuffle(T value, int lane) {
  return bit_cast<T>(shuffle_bits(bit_cast<uint32_t>(value), lane));
}

template <typename T>
CK_DEVICE T shuffle_xor(T value, int mask) {
  return shuffle(value, lane_id() ^ mask);
}

}  // namespace torch_ck::gpu
