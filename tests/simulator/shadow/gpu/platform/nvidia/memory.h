// Models of NVIDIA's prefetch, asynchronous copies, barriers and ldmatrix.
#pragma once

#include <deque>
#include <vector>

#include "simulator/memory.h"

namespace torch_ck::gpu {

// Does nothing, but must stay within its allocation.
inline void prefetch_l2(const void* address, uint32_t bytes) {
  if ((reinterpret_cast<uintptr_t>(address) | bytes) % 16 != 0) {
    simulator::fail("a prefetch is not aligned");
  }
  const auto* first = static_cast<const volatile uint8_t*>(address);
  for (uint32_t i = 0; i < bytes; i += 16) static_cast<void>(first[i]);
}

inline LoadedElement load_element(const uint8_t* uniform, uint32_t offset, int bytes) {
  if (!is_aligned(uniform + offset, bytes)) simulator::fail("an element is not aligned");
  LoadedElement loaded{};
  std::memcpy(&loaded.word, uniform + offset, bytes);
  return loaded;
}

// A copy spoils its destination at once, and arrives as late as it may. So a missing wait and a
// missing barrier both give NaN.
struct AsyncCopies {
  using Group = std::vector<std::pair<Chunk*, Chunk>>;
  Group open;
  std::deque<Group> committed;

  static AsyncCopies& of_this_thread() {
    static std::vector<AsyncCopies> all(1024);
    return all[thread_id()];
  }
};

inline void cp_async_or_zeros(void* to, const uint8_t* from, bool exists) {
  AsyncCopies::of_this_thread().open.emplace_back(static_cast<Chunk*>(to),
                                                  exists ? load_vector<4>(from) : Chunk{});
  std::memset(to, 0xFF, sizeof(Chunk));
}

inline void cp_async(void* to, const uint8_t* from, bool wanted) {
  if (wanted) cp_async_or_zeros(to, from, true);
}

inline void cp_async_commit_group() {
  AsyncCopies& copies = AsyncCopies::of_this_thread();
  copies.committed.push_back(std::move(copies.open));
  copies.open.clear();
}

template <int kPending>
void cp_async_wait_group() {
  auto& groups = AsyncCopies::of_this_thread().committed;
  for (; groups.size() > kPending; groups.pop_front()) {
    for (const auto& [to, chunk] : groups.front()) *to = chunk;
  }
}

inline uint32_t shared_offset(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const uint8_t*>(pointer) - dynamic_shared());
}

inline void wave_barrier() {
  simulator::execute([](std::span<void* const> /*lanes*/) {}, nullptr);
}

// Waves keep closer together than on a GPU, as a wait is a whole barrier.
inline void barrier_init(uint64_t& /*barrier*/, int /*threads*/) {}
inline void barrier_invalidate(uint64_t& /*barrier*/) {}
inline void barrier_arrive(uint64_t& /*barrier*/) {}
inline void barrier_wait(uint64_t& /*barrier*/, uint32_t /*parity*/) { simulator::barrier(); }

inline void fence_schedule() {}

inline void read_again(const Chunk& chunk, float (&values)[4]) {
  std::memcpy(values, &chunk, sizeof(chunk));
}

// Also fails on a bank conflict.
inline Words<4> ldmatrix_x4(const void* chunk) {
  struct Operands {
    const Chunk* row;
    Words<4> result;
  } operands{static_cast<const Chunk*>(chunk)};
  simulator::execute(
      [](std::span<void* const> lanes) {
        const auto of = [&](int lane) { return static_cast<Operands*>(lanes[lane]); };
        unsigned banks[4] = {};
        for (int lane = 0; lane < 32; ++lane) {
          banks[lane / 8] |= 1U << reinterpret_cast<uintptr_t>(of(lane)->row) / sizeof(Chunk) % 8;
          for (int i = 0; i < 4; ++i) of(lane)->result[i] = (*of(8 * i + lane / 4)->row)[lane % 4];
        }
        if ((banks[0] & banks[1] & banks[2] & banks[3]) != 0xFF) {
          simulator::fail("ldmatrix has a bank conflict");
        }
      },
      &operands);
  return operands.result;
}

}  // namespace torch_ck::gpu
