// Split-K inside a cluster: no workspace, no counters, and a fixed order of addition.
//
// A unit is four accumulators from each lane of a warp. Units are dealt to the blocks in turn.
// Every block sends each unit to its owner's inbox, and the owner adds them up in the order of the
// slices.
#pragma once

#include "hopper/pipeline.cuh"

namespace torch_ck::hopper {

inline constexpr int kUnitBytes = kWarpSize * sizeof(float4);

// Rounding the units up to a multiple of the slices adds at most seven.
__host__ __device__ constexpr int inbox_bytes(int tokens, int channels) {
  return tokens * channels * 4 + 7 * kUnitBytes;
}

// All math warps call this. `store(warp, vector, values)` receives the total of that warp's
// accumulators 4 * vector to 4 * vector + 3.
template <typename Config, int kParts, int kCount, typename Store>
__device__ void reduce_slices(Pipeline<Config>& pipeline, int slices, int rank, int warp,
                              const float (&sums)[kParts][kCount], Store store) {
  constexpr int kWarps = Pipeline<Config>::kMathWarps;
  constexpr int kVectors = kParts * kCount / 4;
  constexpr int kBytes = inbox_bytes(Config::kTokens, Config::kChannels);
  constexpr bool kBorrowsStages = kBytes > Config::kEpilogueBytes;
  static_assert(kBytes <= sizeof(pipeline.tokens) + sizeof(pipeline.weights));
  auto* inbox = reinterpret_cast<float4*>(kBorrowsStages ? pipeline.tokens[0] : pipeline.epilogue);
  inbox += lane_index();

  // Exact for the few hundred units of a tile, and cheaper than a division for each.
  const int reciprocal = 0x10000 / slices + 1;
  const auto over_slices = [&](int value) { return value * reciprocal >> 16; };
  const int owned = over_slices(kVectors * kWarps - rank + slices - 1);
  if (warp == 0 && lane_index() == 0) {
    mbarrier_arrive_expect_tx(&pipeline.inbox_full, owned * slices * kUnitBytes);
  }
  if constexpr (kBorrowsStages) {
    // Loading warps have exited or soon will, which counts as arriving.
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();
  }

#pragma unroll
  for (int vector = 0; vector < kVectors; ++vector) {
    const int unit = vector * kWarps + warp;
    const int first_slot = over_slices(unit) * slices;
    const int owner = unit - first_slot;
    st_async(mapa(inbox + (first_slot + rank) * kWarpSize, owner),
             &sums[vector * 4 / kCount][vector * 4 % kCount], mapa(&pipeline.inbox_full, owner));
  }

  mbarrier_wait(&pipeline.inbox_full, 0);
#pragma unroll 2
  for (int first_slot = warp * slices; first_slot < owned * slices; first_slot += kWarps * slices) {
    float4 total = inbox[first_slot * kWarpSize];
#pragma unroll
    for (int slice = 1; slice < 8; ++slice) {
      if (slice < slices) {
        const float4 part = inbox[(first_slot + slice) * kWarpSize];
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
    }
    const int unit = first_slot + rank;
    store(unit % kWarps, unit / kWarps, total);
  }
}

}  // namespace torch_ck::hopper
