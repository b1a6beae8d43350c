// The half of the FP8 kernels that decode.cuh and prefill.cuh share: their arguments, the ring of
// stages in shared memory, and the warp group that fills it.
//
// A stage holds one K block of A, of B and of their scales. Of the loading warp group,
//   warp 0         drives TMA for A and B,
//   warp 1         gathers B's scales,
//   warps 2 and 3  gather A's scales, 64 rows each.
// All of them arrive on a stage's `full` barrier, and every math thread on its `empty` barrier.
#pragma once

#include <cstdint>

#include "gpu/hopper/fp8/plan.h"
#include "gpu/hopper/launch.cuh"
#include "gpu/hopper/ring.cuh"

namespace torch_ck::gpu::hopper::fp8 {

struct ByteRange {
  const uint8_t* data;
  int64_t size;
};

// The flags let the common case run straight through. Code that a block runs once is not cached,
// and costs it about ten cycles an instruction.
struct Arguments {
  bool preshuffled;
  bool paired;
  bool in_cluster;
  bool starts_next_early;
  bool has_terms;       // the epilogue has a scale or a bias to apply
  bool store_is_plain;  // bfloat16 by TMA
  uint8_t serial_slices;
  uint8_t longer_slices;  // the first serial slices have one step more than the others
  int serial_steps;
  Schedule schedule;
  BlockValues a_scale;
  ExpertValues b_scale;  // unless the epilogue applies it
  OperandLayout b_layout;
  Epilogue epilogue;
  ByteRange prefetched[2];  // B's scales and the bias
  TensorMaps maps;
  CUtensorMap narrow_out;  // for the columns of a tile that fill no whole box
};

// What a kernel takes from its row of kTiles.
template <size_t kIndex, bool grouped>
struct TileConfig {
  static constexpr Tile kTile = kTiles[kIndex];
  static constexpr int kTileM = kTile.m;
  static constexpr int kTileN = kTile.n;
  static constexpr int kScaleSpan = kTile.scale_span;
  static constexpr int kBlocksPerSm = kTile.blocks_per_sm;
  static constexpr int kMathGroups = kTile.math_groups();
  static constexpr int kMathWarps = kMathGroups * kGroupWarps;
  static constexpr int kThreads = (kMathGroups + 1) * kGroupThreads;
  static constexpr bool kGrouped = grouped;
  static constexpr bool kMayPair = kTile.may_pair() && !grouped;
  static constexpr bool kMayBeSerial = kTile.may_be_serial() && !grouped;
  static constexpr bool kBandsRunDownN = false;
  __device__ static constexpr bool is_grouped(const Schedule& /*schedule*/) { return grouped; }
};

// A scale warp covers at most 64 rows, for eight K blocks at a time.
inline constexpr int kScaleRows = 64;
inline constexpr int kScaleSteps = 8;
inline constexpr int kQuarters = kWarpSize / kScaleSteps;

// Which block of a pair this is.
__device__ inline int pair_rank() { return static_cast<int>(blockIdx.x % 2); }

// A block's shared memory.
template <typename Config>
struct Pipeline {
  static constexpr int kTileM = Config::kTileM;
  static constexpr int kTileN = Config::kTileN;
  static constexpr int kMathThreads = Config::kMathWarps * kWarpSize;
  static constexpr int kBScales = round_up(kTileN / Config::kScaleSpan, kQuarters);
  static constexpr int kAScaleWarps = ceil_div(kTileM, kScaleRows);
  static constexpr int kOperandBytes = (kTileM + kTileN) * kBlockK;
  static constexpr int kStages =
      (shared_bytes_for(Config::kBlocksPerSm) - Config::kEpilogueBytes - 16) /
      (kOperandBytes + (kTileM + kBScales) * 4 + 32);
  static_assert(kStages >= 4 && kBScales <= kScaleRows && kAScaleWarps <= 2);
  // One math warp group with the SM to itself has all the registers that a thread can address.
  static constexpr bool kMovesRegisters = Config::kMathGroups * Config::kBlocksPerSm == 2;
  static constexpr int kLoadRegisters = Config::kScaleSpan == 1 ? 72 : 56;
  static constexpr int kMathRegisters =
      Config::kMathGroups == 1 ? 256 - kLoadRegisters : (504 - kLoadRegisters) / 2;
  using Position = Cursor<kStages>;

  uint8_t a[kStages][kTileM * kBlockK];
  uint8_t b[kStages][kTileN * kBlockK];
  uint8_t epilogue[Config::kEpilogueBytes];
  alignas(16) float a_scales[kStages][kTileM];
  float b_scales[kStages][kBScales];
  Origin origins[kStages];  // in a tile's first stage; spares the math warps the divisions
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t inbox_full;

  // Hiding where the address comes from stops loops from reading a slow special register for it.
  __device__ static Pipeline& of_this_block() {
    const uint32_t address = uniform(shared_address(&shared_storage<Pipeline>()));
    return *static_cast<Pipeline*>(__cvta_shared_to_generic(address));
  }

  __device__ static bool is_paired(const Arguments& args) {
    return Config::kMayPair && args.paired;
  }

  // One thread does it all: the instruction takes one address at a time from a warp.
  __device__ void set_up(const Arguments& args) {
    if (elect_sync()) {
      const uint32_t releases = kMathThreads + (is_paired(args) ? Config::kMathWarps : 0);
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
        ptx::mbarrier_init(&full[stage], 1 + (1 + kAScaleWarps) * kQuarters);
        ptx::mbarrier_init(&empty[stage], releases);
      }
      ptx::mbarrier_init(&inbox_full, kMathThreads);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    __syncwarp();
    bar_arrive(kTmaWarp, 2 * kWarpSize);
    bar_arrive(kScaleWarps, kGroupThreads);
  }

  // Every warp calls these two once, before it touches a barrier. Each role waits only for itself
  // and for the warp that sets the barriers up.
  enum Role : uint8_t { kMathWarps, kTmaWarp, kScaleWarps };

  __device__ static void arrive_in_cluster(const Arguments& args) {
    __syncwarp();
    if (args.in_cluster) ptx::barrier_cluster_arrive(ptx::sem_relaxed);
  }

  __device__ static void wait_for_set_up(Role role) {
    __syncwarp();
    bar_sync(role, role == kTmaWarp      ? 2 * kWarpSize
                   : role == kScaleWarps ? kGroupThreads
                                         : kMathThreads);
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
    return Config::kGrouped ? stored : Origin{stored.m, stored.n, args.schedule.m, 0};
  }

  // Asking about the next stage while the tensor cores are busy hides the answer's latency.
  __device__ bool is_full(Position at) {
    return ptx::mbarrier_test_wait_parity(&full[at.stage], at.phase);
  }

  __device__ void wait_until_full(Position at, bool known_full = false) {
    if (__builtin_expect(!known_full, 0)) mbarrier_wait(&full[at.stage], at.phase);
  }

  // The first stage's operands, and what takes them from there to another stage.
  __device__ OperandLayout first_a(int first_row) const {
    return swizzled_rows().placed_at(shared_address(a) + first_row * kBlockK);
  }
  __device__ OperandLayout first_b(const Arguments& args) const {
    return args.b_layout.placed_at(shared_address(b));
  }
  __device__ static uint32_t a_offset(Position at) { return at.stage * (sizeof(a[0]) >> 4); }
  __device__ static uint32_t b_offset(Position at) { return at.stage * (sizeof(b[0]) >> 4); }

  // The partner's first `empty` barrier in one lane of a paired block, and 0 elsewhere.
  __device__ uint32_t partner_barrier(const Arguments& args) const {
    return pinned(is_paired(args) && lane_index() == 0 ? mapa(empty, pair_rank() ^ 1) : 0);
  }

  // Every lane arrives for its own reads of the scales. That costs no more than electing one, and
  // racecheck can follow it. A partner writes only B, which the warp reads as one.
  __device__ void release(Position at, uint32_t partner) {
    ptx::mbarrier_arrive(&empty[at.stage]);
    if constexpr (Config::kMayPair) {
      mbarrier_arrive_cluster(partner + at.stage * sizeof(empty[0]), partner);
    }
  }

  // Where split-K gathers its partial sums: in the epilogue's buffer if they fit.
  __device__ auto inbox(const Arguments& args, int rank) {
    constexpr int kVectors = kTileM * kTileN / (kMathThreads * 4);
    constexpr int kBytes = inbox_bytes(Config::kMathWarps, kVectors);
    constexpr bool kBorrowsStages = kBytes > Config::kEpilogueBytes;
    static_assert(kBytes <= kStages * kOperandBytes);
    return Inbox<Config::kMathWarps, kVectors, kBorrowsStages>(
        kBorrowsStages ? a[0] : epilogue, &inbox_full, args.schedule.slices.value,
        args.epilogue.run, rank);
  }
};

// Split-K within one block, with the bits of a cluster's: the same slices, added in the same order.
template <typename Config, int kCount>
class SerialSlices {
 public:
  // Pairs are swapped, as in swap_neighbours().
  using Totals = float2[kCount / 2];

  __device__ explicit SerialSlices(Totals& totals) : totals_(totals) {}

  __device__ static bool is_on(const Arguments& args) {
    return Config::kMayBeSerial && args.serial_slices > 1;
  }

  [[nodiscard]] __device__ int slice() const { return slice_; }

  [[nodiscard]] __device__ int steps(const Arguments& args, const Work& work) const {
    if (!is_on(args)) return work.steps.end - work.steps.begin;
    return args.serial_steps + (slice_ < args.longer_slices ? 1 : 0);
  }

  // Adds the earlier slices to this one's sums. True if more slices are to come. The warp lends
  // kLent bytes of shared memory for totals that have no registers.
  template <int kLent = 0>
  __device__ bool carry(const Arguments& args, float (&sums)[kCount], uint8_t* lent = nullptr) {
    if (!is_on(args)) return false;
    // Totals in registers take no branches, which would make the assembler keep two copies. The
    // rest lie in local memory, where an index that the compiler cannot see puts them.
    constexpr bool kInRegisters = Config::kTile.has_registers_for_totals();
    uint32_t first = 0;
    if (!kInRegisters) pin(first);
    const auto total = [&](int pair) -> float2& {
      if (kInRegisters || pair * kWarpSize * sizeof(float2) >= kLent) return totals_[first + pair];
      return reinterpret_cast<float2*>(lent)[pair * kWarpSize + lane_index()];
    };
    if (kInRegisters || slice_ > 0) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const float2 earlier = total(i / 2);
        sums[i] += slice_ > 0 ? earlier.y : -0.0F;
        sums[i + 1] += slice_ > 0 ? earlier.x : -0.0F;
      }
    }
    if (++slice_ == args.serial_slices) slice_ = 0;
    if (kInRegisters || slice_ > 0) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) total(i / 2) = {sums[i + 1], sums[i]};
    }
    return slice_ > 0;
  }

 private:
  int slice_ = 0;
  Totals& totals_;
};

// ---- Warp 0: the operands ----

// Each block of a pair fetches one half of B's tile for both.
template <typename Config>
__device__ int3 box_of_b(const Arguments& args, Origin origin, int step) {
  constexpr int kChunks = kBlockK / kChunkBytes;
  const int half = Pipeline<Config>::is_paired(args) ? pair_rank() : 0;
  const uint32_t row = origin.n + origin.expert * args.schedule.rows_between_experts;
  if (args.preshuffled) {
    return {0, static_cast<int>(row / kTileRows), step * kChunks + half * kChunks / 2};
  }
  return {step * kBlockK, static_cast<int>(row) + half * Config::kTileN / 2, 0};
}

// One thread's loads for one tile. It must turn the inner loop within a step of the narrowest tile,
// at about five cycles an instruction, so whatever can stand outside of it does. The outer loop
// stops it twice: to let the first stage arrive, and to let the next kernel start.
template <bool kPaired, typename Config>
__device__ void load_tile(const Arguments& args, Pipeline<Config>& pipeline, const Work& work,
                          typename Pipeline<Config>::Position at, Origin origin, uint64_t policy,
                          bool is_first, bool starts_next) {
  using Ring = Pipeline<Config>;
  constexpr int kOpeningStages =
      lesser(Ring::kStages - 1, ceil_div(56 * 1024, Ring::kOperandBytes));
  const int short_m = args.schedule.short_m;
  const bool is_short = origin.m_end - origin.m <= short_m;
  const CUtensorMap& a_map = is_short ? args.maps.short_a : args.maps.a;
  const int bytes = ((is_short ? short_m : Config::kTileM) + Config::kTileN) * kBlockK;
  const int3 stride = args.preshuffled ? int3{0, 0, kBlockK / kChunkBytes} : int3{kBlockK, 0, 0};
  int3 box = box_of_b<Config>(args, origin, work.steps.begin);
  int k = work.steps.begin * kBlockK;
  const int k_end = work.steps.end * kBlockK;
  const int k_lead = starts_next ? k_end - kLeadSteps * kBlockK : k_end;
  int k_stop = is_first ? min(k + kOpeningStages * kBlockK, k_end) : k;

  pipeline.wait_until_empty(at);
  pipeline.origins[at.stage] = origin;
  cudaGridDependencySynchronize();  // as late as can be
  while (true) {
#pragma unroll 1
    for (; k < k_stop; k += kBlockK, box.x += stride.x, box.z += stride.z, at.advance()) {
      uint64_t* const barrier = &pipeline.full[at.stage];
      pipeline.wait_until_empty(at);
      if constexpr (kPaired) {
        const int32_t coordinates[] = {box.x, box.y, box.z};
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                  pipeline.b[at.stage] + pair_rank() * Config::kTileN * kBlockK / 2,
                                  &args.maps.b, coordinates, barrier, uint16_t{0b11});
      } else {
        cp_async_bulk_tensor(pipeline.b[at.stage], args.maps.b, box, barrier, policy);
      }
      cp_async_bulk_tensor(pipeline.a[at.stage], a_map, {k, origin.m, 0}, barrier, kEvictNormal);
      mbarrier_arrive_expect_tx(barrier, bytes);
    }
    if (starts_next && k >= k_lead) cudaTriggerProgrammaticLaunchCompletion();
    if (k == k_end) return;
    // Scales that are gathered for the first stage must not queue behind a whole ring of loads.
    if (is_first) mbarrier_wait(pipeline.full, 0);
    is_first = false;
    k_stop = k < k_lead ? k_lead : k_end;
  }
}

template <typename Config>
__device__ void load_operands(const Arguments& args, Pipeline<Config>& pipeline) {
  using Ring = Pipeline<Config>;
  const Work work(args.schedule);
  Scheduler<Config> scheduler(args.schedule);
  Origin origin;
  bool more = scheduler.locate(work.first, origin);
  Ring::wait_for_set_up(Ring::kTmaWarp);
  // Only experts take the whole warp to find. One thread alone stays in uniform registers.
  if (!Config::kGrouped && !elect_sync()) return;
  if (Ring::is_paired(args)) Ring::wait_for_cluster(args);

  typename Ring::Position at;
  for (int tile = work.first; more; more = scheduler.locate(tile += work.stride, origin)) {
    const uint64_t policy = scheduler.policy_for_b();
    const bool is_first = tile == work.first;
    const bool starts_next = args.starts_next_early && tile + work.stride >= args.schedule.tiles;
    if (Ring::is_paired(args)) {
      load_tile<true>(args, pipeline, work, at, origin, policy, is_first, starts_next);
    } else if (!Config::kGrouped || elect_sync()) {
      load_tile<false>(args, pipeline, work, at, origin, policy, is_first, starts_next);
    }
    at = at.after(work.steps.end - work.steps.begin);
  }
  if (Config::kGrouped) cudaTriggerProgrammaticLaunchCompletion();
  if (Ring::is_paired(args)) {
    // A block must outlive its partner's last arrivals on its barriers.
    for (int i = 0; i < Ring::kStages; ++i, at.advance()) pipeline.wait_until_empty(at);
  } else {
    Ring::wait_for_cluster(args);
  }
}

// ---- Warps 1 to 3: the scales, which may have any stride and dtype ----

// Fetches eight K blocks at a time, which reads row-major scales in whole sectors. Four adjacent
// lanes hold one K block, a quarter of the rows each, so that their store takes one cycle. Every
// instruction here takes a slot from a math warp, so the rows' places are worked out once a tile.
//
// index_of(origin, x, y) is where the scales of slot x + y start. y is a compile-time constant.
template <int kSlots, typename Config, typename IndexOf>
__device__ void load_scales(const Arguments& args, Pipeline<Config>& pipeline,
                            const BlockValues& values, float* first_stage, int stage_stride,
                            IndexOf index_of) {
  constexpr int kShare = kSlots / kQuarters;
  // The quarters interleave in runs, so that their stores are adjacent.
  constexpr int kRun = lesser(kShare & -kShare, 4);
  struct alignas(kRun * sizeof(float)) Run {
    float scales[kRun];
  };
  const int first = lane_index() % kQuarters * kRun;
  const auto slot_of = [](int i) { return i / kRun * kRun * kQuarters + i % kRun; };
  const int own_turn = lane_index() / kQuarters;
  const Work work(args.schedule);
  Scheduler<Config> scheduler(args.schedule);
  typename Pipeline<Config>::Position at;
  Origin origin;
  bool is_set_up = false;
  for (int tile = work.first; scheduler.locate(tile, origin); tile += work.stride) {
    uint32_t starts[kShare];
#pragma unroll
    for (int i = 0; i < kShare; ++i) pin(starts[i] = index_of(origin, first, slot_of(i)));
    float scales[kShare];
#pragma unroll 1
    for (int step = work.steps.begin; step < work.steps.end; step += kScaleSteps) {
      const uint32_t along_k =
          index_in(values, 0, min(step + own_turn, work.steps.end - 1) * kBlockK);
      if (!is_set_up) cudaGridDependencySynchronize();
      if (step == work.steps.begin || values.varies_along_k()) {
        gather(scales, values, kNoScale, [&](int i) { return starts[i]; }, along_k);
      }
      if (!is_set_up) pipeline.wait_for_set_up(pipeline.kScaleWarps);
      is_set_up = true;
#pragma unroll 1
      for (int turn = 0; turn < min(kScaleSteps, work.steps.end - step); ++turn, at.advance()) {
        pipeline.wait_until_empty(at);
        if (turn != own_turn) continue;
#pragma unroll
        for (int i = 0; i < kShare; i += kRun) {
          Run run;
#pragma unroll
          for (int j = 0; j < kRun; ++j) run.scales[j] = scales[i + j];
          *reinterpret_cast<Run*>(first_stage + at.stage * stage_stride + first + slot_of(i)) = run;
        }
        ptx::mbarrier_arrive(&pipeline.full[at.stage]);
      }
    }
  }
  if (!is_set_up) pipeline.wait_for_set_up(pipeline.kScaleWarps);
}

// ---- How each warp starts ----

template <typename Config>
__device__ void run_loading_warp(const Arguments& args, Pipeline<Config>& pipeline, int warp) {
  using Ring = Pipeline<Config>;
  if constexpr (Ring::kMovesRegisters) setmaxnreg_dec<Ring::kLoadRegisters>();
  Ring::arrive_in_cluster(args);
  if (warp == 0) {
    load_operands(args, pipeline);
    return;
  }
  if (warp == 1) {
    const auto index_of = [&](Origin origin, int lane_slot, int slot) {
      const int row = origin.n + (lane_slot + slot) * Config::kScaleSpan;
      return origin.expert * args.b_scale.expert_stride +
             index_in(args.b_scale, args.epilogue.clamped_column(row));
    };
    load_scales<Ring::kBScales>(args, pipeline, args.b_scale, pipeline.b_scales[0], Ring::kBScales,
                                index_of);
  } else if (warp - 2 < Ring::kAScaleWarps) {
    const int first = (warp - 2) * kScaleRows;
    const auto stride = static_cast<uint32_t>(args.a_scale.row_stride);  // 0 for a tensor's scale
    const auto index_of = [&](Origin origin, int lane_slot, int slot) {
      const int lane_m = origin.m + first + Config::row_in_slot(lane_slot);
      return min(lane_m + Config::row_in_slot(slot), origin.m_end - 1) * stride;
    };
    load_scales<lesser(Config::kTileM, kScaleRows)>(
        args, pipeline, args.a_scale, pipeline.a_scales[0] + first, Config::kTileM, index_of);
  } else {
    Ring::wait_for_set_up(Ring::kScaleWarps);
  }
  Ring::wait_for_cluster(args);
}

// Keeps memory busy while the kernel before this one finishes. That kernel may still be writing B:
// a prefetch is safe because it stops at L2, where those writes land too.
template <typename Config>
__device__ void prefetch_b(const Arguments& args) {
  const Work work(args.schedule);
  Scheduler<Config> scheduler(args.schedule);
  int left = args.schedule.prefetch_steps;
  Origin origin;
  for (int tile = work.first; left > 0 && scheduler.locate(tile, origin); tile += work.stride) {
#pragma unroll 1
    for (int step = work.steps.begin; step < work.steps.end && left > 0; ++step, --left) {
      cp_async_bulk_prefetch_tensor(args.maps.b, box_of_b<Config>(args, origin, step));
    }
  }
}

// While they have nothing to multiply yet, the math warps set the barriers up and prefetch.
template <typename Config>
__device__ void start_math_warp(const Arguments& args, Pipeline<Config>& pipeline, int warp) {
  using Ring = Pipeline<Config>;
  if (warp == 3) pipeline.set_up(args);
  if (warp >= 2) {
    // The grid shares the work, one 32-byte sector to a lane.
    const ByteRange& range = args.prefetched[warp % 2];
    const int64_t offset = (int64_t{blockIdx.x} * kWarpSize + lane_index()) * 32;
    if (warp < 4 && offset < range.size) prefetch_l2(range.data + offset);
  } else if (elect_sync()) {
    if (warp == 0) {
      prefetch_tensormap(args.maps.b);
      if constexpr (!Config::kGrouped) prefetch_b<Config>(args);
    } else {
      args.maps.prefetch(args.schedule, args.epilogue);
      if (Config::kNarrowN > 0 && args.epilogue.store_by_tma) prefetch_tensormap(args.narrow_out);
    }
  }
  Ring::arrive_in_cluster(args);
  Ring::wait_for_set_up(Ring::kMathWarps);
  if constexpr (Ring::kMovesRegisters) setmaxnreg_inc<Ring::kMathRegisters>();
  Ring::wait_for_cluster(args);
}

// decode.cuh and prefill.cuh each supply a multiply().
template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kBlocksPerSm)
    fp8_kernel(const __grid_constant__ Arguments args) {
  auto& pipeline = Pipeline<Config>::of_this_block();
  const int warp = warp_index();
  if (warp < kGroupWarps) {
    run_loading_warp(args, pipeline, warp);
  } else {
    start_math_warp(args, pipeline, warp - kGroupWarps);
    multiply(args, pipeline, warp - kGroupWarps);
  }
}

}  // namespace torch_ck::gpu::hopper::fp8
