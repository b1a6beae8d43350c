// What the FP8 kernels share: a ring of stages in shared memory, and how math warps read it.
//
// A stage holds one K block of tokens, of weights and of their scales. loads.cuh fills it.
#pragma once

#include <cstdint>

#include "core/split_k.h"
#include "gpu/hopper/fp8/work.cuh"
#include "gpu/hopper/reduce.cuh"
#include "gpu/hopper/ring.cuh"
#include "gpu/hopper/values.cuh"

namespace torch_ck::gpu::hopper {

// A scale warp covers at most 64 rows, for eight K blocks at a time.
inline constexpr int kScaleRows = 64;
inline constexpr int kScaleSteps = 8;
inline constexpr int kQuarters = kWarpSize / kScaleSteps;

template <typename Config>
struct Pipeline {
  static constexpr int kTokens = Config::kTokens;
  static constexpr int kChannels = Config::kChannels;
  static constexpr int kMathWarps = Config::kMathGroups * kGroupWarps;
  static constexpr int kThreads = (Config::kMathGroups + 1) * kGroupThreads;

  static constexpr int kWeightScales = round_up(kChannels / Config::kScaleSpan, kQuarters);
  static constexpr int kTokenScaleWarps = ceil_div(kTokens, kScaleRows);
  static constexpr bool kMayPair = may_pair(kTokens, kChannels) && !Config::kGrouped;
  static constexpr int kTileBytes = (kTokens + kChannels) * kBlockK;
  static constexpr int kStageBytes = kTileBytes + (kTokens + kWeightScales) * 4 + 32;
  // An SM has 228 KB, of which the system takes 1 KB for each block.
  static constexpr int kBudget =
      (228 / Config::kBlocksPerSm - 1) * 1024 - Config::kEpilogueBytes - 16;
  static constexpr int kStages = kBudget / kStageBytes;
  static_assert(kStages >= 4 && kWeightScales <= kScaleRows && kTokenScaleWarps <= 2);
  // One math warpgroup with the SM to itself has all the registers that a thread can address.
  static constexpr bool kMovesRegisters = Config::kMathGroups * Config::kBlocksPerSm == 2;
  static constexpr int kLoadRegisters = Config::kScaleSpan == 1 ? 72 : 56;
  static constexpr int kMathRegisters =
      Config::kMathGroups == 1 ? 256 - kLoadRegisters : (504 - kLoadRegisters) / 2;
  using Position = Cursor<kStages>;

  uint8_t tokens[kStages][kTokens * kBlockK];
  uint8_t weights[kStages][kChannels * kBlockK];
  uint8_t epilogue[Config::kEpilogueBytes];
  alignas(16) float token_scales[kStages][kTokens];
  float weight_scales[kStages][kWeightScales];
  Origin origins[kStages];  // in a tile's first stage; spares the math warps the divisions
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t inbox_full;

  // Hiding where the address comes from stops loops from reading a slow special register for it.
  __device__ static Pipeline& of_this_block() {
    extern __shared__ __align__(1024) uint8_t shared_memory[];
    return *static_cast<Pipeline*>(
        __cvta_shared_to_generic(uniform(shared_address(shared_memory))));
  }

  __device__ static bool is_paired(const Arguments& args) { return kMayPair && args.paired; }

  // One thread does it all: the instruction takes one address at a time from a warp.
  __device__ void set_up(const Arguments& args) {
    if (elect_sync()) {
      const uint32_t releases = kMathWarps * (kWarpSize + (is_paired(args) ? 1 : 0));
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        ptx::mbarrier_init(&full[stage], 1 + (1 + kTokenScaleWarps) * kQuarters);
        ptx::mbarrier_init(&empty[stage], releases);
      }
      ptx::mbarrier_init(&inbox_full, kMathWarps * kWarpSize);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncwarp();
    bar_arrive(1, 2 * kWarpSize);
  }

  // Every warp calls this once, before it touches a barrier. The warp that drives TMA waits for
  // none but the one that has set them up.
  __device__ static void wait_for_set_up(const Arguments& args, bool drives_tma = false) {
    __syncwarp();
    if (args.in_cluster) ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    bar_sync(drives_tma ? 1 : 0, drives_tma ? 2 * kWarpSize : kThreads - kWarpSize);
  }

  // Every warp calls this once, before it touches another block's barriers.
  __device__ static void wait_for_cluster(const Arguments& args) {
    if (args.in_cluster) ptx::barrier_cluster_wait();
  }

  __device__ void wait_until_empty(Position at) { mbarrier_wait(&empty[at.stage], at.phase ^ 1); }

  // ---- The math warps' side ----

  // What a dense call leaves in its arguments takes no registers.
  __device__ Origin origin(const Arguments& args, Position at) const {
    const Origin& stored = origins[at.stage];
    return Config::kGrouped ? stored : Origin{stored.token, stored.channel, args.m, 0};
  }

  // Asking about the next stage while the tensor cores are busy hides the answer's latency.
  __device__ bool is_full(Position at) {
    return ptx::mbarrier_test_wait_parity(&full[at.stage], at.phase);
  }

  __device__ void wait_until_full(Position at, bool known_full = false) {
    if (__builtin_expect(!known_full, 0)) mbarrier_wait(&full[at.stage], at.phase);
  }

  // The first stage's operands, from a given row on.
  __device__ OperandLayout token_rows(int first) const {
    return swizzled_rows().placed_at(shared_address(tokens) + first * kBlockK);
  }

  __device__ OperandLayout weight_rows(const Arguments& args) const {
    return args.weight_layout.placed_at(shared_address(weights));
  }

  // What takes an operand from the first stage to another.
  __device__ static uint32_t token_offset(Position at) {
    return at.stage * (sizeof(tokens[0]) >> 4);
  }
  __device__ static uint32_t weight_offset(Position at) {
    return at.stage * (sizeof(weights[0]) >> 4);
  }

  // The partner's first `empty` barrier in one lane of a paired block, and 0 elsewhere.
  __device__ uint32_t partner_barrier(const Arguments& args) const {
    return pinned(is_paired(args) && lane_index() == 0 ? mapa(empty, Work::half() ^ 1) : 0);
  }

  // Every lane arrives for its own reads of the scales. That costs no more than electing one, and
  // racecheck can follow it. A partner writes only weights, which the warp reads as one.
  __device__ void release(Position at, uint32_t partner) {
    ptx::mbarrier_arrive(&empty[at.stage]);
    if constexpr (kMayPair) {
      mbarrier_arrive_cluster(partner + at.stage * sizeof(empty[0]), partner);
    }
  }

  // Where split-K gathers its partial sums: in the epilogue's buffer if they fit.
  __device__ auto inbox(const Arguments& args, int rank) {
    constexpr int kVectors = kTokens * kChannels / (kMathWarps * kWarpSize * 4);
    constexpr int kBytes = inbox_bytes(kMathWarps, kVectors);
    constexpr bool kBorrowsStages = kBytes > Config::kEpilogueBytes;
    static_assert(kBytes <= kStages * kTileBytes);
    return Inbox<kMathWarps, kVectors, kBorrowsStages>(
        kBorrowsStages ? tokens[0] : epilogue, &inbox_full, args.slices.value, args.run, rank);
  }
};

}  // namespace torch_ck::gpu::hopper
