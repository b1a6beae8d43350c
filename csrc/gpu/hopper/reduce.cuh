// Split-K inside a cluster: no workspace, no counters, and a fixed order of addition.
//
// Four lanes hold a pair of wgmma's rows, eight apart. Pairs are dealt to the cluster's blocks
// in runs. Every block sends each pair to its owner, which adds them in the order of the slices.
#pragma once

#include "gpu/hopper/ptx.cuh"
#include "gpu/hopper/scheduler.cuh"
#include "gpu/hopper/wgmma.cuh"

namespace torch_ck::gpu::hopper {

inline constexpr int kWarpPairs = 8;

// The pairs that each block owns. The count is even, for the sake of the inbox's XOR.
constexpr int run_of_pairs(int warps, int slices) {
  return 2 * ceil_div(warps * kWarpPairs / 2, slices);
}

// `vectors` counts a thread's accumulators in fours. Rounding the runs up adds at most ten pairs.
__host__ __device__ constexpr int inbox_bytes(int warps, int vectors) {
  return (warps * kWarpPairs + 10) * 4 * vectors * static_cast<int>(sizeof(float4));
}

// Where a block receives the partial sums of its pairs.
// `kBorrowsStages` says that the slots overlay the ring, which a peer may still be reading.
template <int kWarps, int vectors, bool kBorrowsStages>
class Inbox {
  static constexpr int kPairs = kWarps * kWarpPairs;

 public:
  static constexpr int kVectors = vectors;

  // `full` expects one arrival from each math thread, and `run` is run_of_pairs().
  __device__ Inbox(void* slots, uint64_t* full, int slices, const Divisor& run, int rank)
      : slots_(static_cast<float4*>(slots)),
        full_(full),
        slices_(slices),
        rank_(rank),
        run_(static_cast<int>(run.value)),
        by_run_(run) {}

  [[nodiscard]] __device__ int owned_pairs() const { return min(run_, kPairs - rank_ * run_); }

  // The first row of an owned pair, counted across the block's math warps.
  [[nodiscard]] __device__ int row_of(int owned_pair) const {
    const int pair = rank_ * run_ + owned_pair;
    return pair / kWarpPairs * 16 + pair % kWarpPairs;
  }

  // All math warps call this. It returns once every slice of the owned pairs is here.
  template <int kParts, int kCount>
  __device__ void exchange(int warp, const float (&sums)[kParts][kCount]) {
    const int pair = warp * kWarpPairs + lane_index() / 4;
    const int owner = static_cast<int>(by_run_.quotient(pair));
    if constexpr (kBorrowsStages) {
      // The loading warps have exited or soon will, which counts as arriving.
      ptx::barrier_cluster_arrive(ptx::sem_relaxed);
      ptx::barrier_cluster_wait();
    }
    const auto slot_of = [&](int vector) {
      return slot(rank_, vector, pair - owner * run_, lane_index() % 4);
    };
    if (owner == rank_) {
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        *slot_of(vector) = swap_neighbours(vector_of(sums, vector));
      }
    } else {
      const uint32_t to_owner = mapa(full_, owner) - shared_address(full_);
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        st_async(shared_address(slot_of(vector)) + to_owner,
                 swap_neighbours(vector_of(sums, vector)), shared_address(full_) + to_owner);
      }
    }
    const int incoming = max(owned_pairs(), 0) * (slices_ - 1) * kVectors * 4 * sizeof(float4);
    mbarrier_arrive_expect_tx(full_, warp == 0 && lane_index() == 0 ? incoming : 0);
    mbarrier_wait(full_, 0);
  }

  // The totals of some of an owned pair's vectors. The i-th is `vector` + i kVectorStep of the lane
  // `lane` + i kLaneStep.
  template <int kVectorStep, int kLaneStep, int kCount>
  __device__ void add_up(float4 (&totals)[kCount], int vector, int owned_pair, int lane) const {
    const auto part_of = [&](int slice, int i) {
      return *slot(slice, vector + i * kVectorStep, owned_pair, lane + i * kLaneStep);
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals[i] = part_of(0, i);
#pragma unroll
    for (int slice = 1; slice < kMaxClusterSize; ++slice) {
      if (slice >= slices_) continue;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float4 part = part_of(slice, i);
        totals[i] = {totals[i].x + part.x, totals[i].y + part.y, totals[i].z + part.z,
                     totals[i].w + part.w};
      }
    }
#pragma unroll
    for (float4& total : totals) total = swap_neighbours(total);
  }

 private:
  // The XOR spreads a read of eight vectors of one pair over all banks.
  __device__ float4* slot(int slice, int vector, int owned_pair, int lane) const {
    return slots_ + (slice * kVectors + vector) * run_ * 4 +
           ((owned_pair * 4 + lane) ^ (vector & 7));
  }

  float4* slots_;
  uint64_t* full_;
  int slices_;
  int rank_;
  int run_;
  const Divisor& by_run_;
};

}  // namespace torch_ck::gpu::hopper
