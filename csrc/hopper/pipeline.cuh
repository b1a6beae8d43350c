// What both kernels share: a ring of stages in shared memory, and the warpgroup that fills it.
//
// A stage holds one K block of tokens, of weights and of their scales. In the loading warpgroup,
// one thread drives TMA and up to three warps gather scales, which may have any stride and dtype.
#pragma once

#include <cstdint>

#include "core/hopper_plan.h"
#include "core/layout.h"
#include "core/split_k.h"
#include "hopper/arguments.cuh"
#include "hopper/ptx.cuh"
#include "hopper/reduce.cuh"
#include "hopper/ring.cuh"
#include "hopper/values.cuh"
#include "hopper/wgmma.cuh"

namespace torch_ck::hopper {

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
  static constexpr int kBlocksPerSm = Config::kMathGroups == 1 ? 2 : 1;

  static constexpr int kWeightScales = greater(4, kChannels / Config::kScaleSpan);
  static constexpr int kTokenScaleWarps = ceil_div(kTokens, kScaleRows);
  static constexpr int kTileBytes = (kTokens + kChannels) * kBlockK;
  static constexpr int kStageBytes = kTileBytes + (kTokens + kWeightScales) * 4 + 24;
  // An SM has 228 KB, of which the system takes 1 KB for each block.
  static constexpr int kBudget = (228 / kBlocksPerSm - 1) * 1024 - Config::kEpilogueBytes - 8;
  static constexpr int kStages = kBudget / kStageBytes;
  static_assert(kStages >= 4 && kWeightScales <= kScaleRows && kTokenScaleWarps <= 2);
  static constexpr int kOpeningStages = lesser(kStages - 1, ceil_div(56 * 1024, kTileBytes));
  static constexpr int kLoadRegisters = Config::kScaleSpan == 1 ? 72 : 56;
  static constexpr int kMathRegisters =
      kBlocksPerSm == 2 ? 256 - kLoadRegisters : (504 - kLoadRegisters) / 2;
  using Position = Cursor<kStages>;

  uint8_t tokens[kStages][kTokens * kBlockK];
  uint8_t weights[kStages][kChannels * kBlockK];
  uint8_t epilogue[Config::kEpilogueBytes];
  float token_scales[kStages][kTokens];
  float weight_scales[kStages][kWeightScales];
  Origin origins[kStages];  // spares the math warps the divisions
  uint64_t full[kStages];
  uint64_t empty[kStages];
  uint64_t inbox_full;

  __device__ static Pipeline& of_this_block() {
    extern __shared__ __align__(1024) uint8_t shared_memory[];
    return *reinterpret_cast<Pipeline*>(shared_memory);
  }

  // Where split-K gathers its partial sums: in the epilogue's buffer if they fit.
  __device__ auto inbox(const Arguments& args, int rank) {
    constexpr int kVectors = kTokens * kChannels / (kMathWarps * kWarpSize * 4);
    constexpr int kBytes = inbox_bytes(kMathWarps, kVectors);
    constexpr bool kBorrowsStages = kBytes > Config::kEpilogueBytes;
    static_assert(kBytes <= kStages * kTileBytes);
    return Inbox<kMathWarps, kVectors, kBorrowsStages>(kBorrowsStages ? tokens[0] : epilogue,
                                                       &inbox_full, args.slices, args.run, rank);
  }

  // The math warps do this, while the loading warps work out their first addresses.
  __device__ void set_up(const Arguments& args, int math_warp) {
    if (math_warp == 0) {
      if (lane_index() < kStages) {
        ptx::mbarrier_init(&full[lane_index()], 1 + (1 + kTokenScaleWarps) * kQuarters);
        ptx::mbarrier_init(&empty[lane_index()], kMathWarps * (kWarpSize + (args.paired ? 1 : 0)));
      }
      if (lane_index() == 0) ptx::mbarrier_init(&inbox_full, kMathWarps * kWarpSize);
      ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    } else if (math_warp == 1 && elect_sync()) {
      prefetch_tensormap(args.weights);
      prefetch_tensormap(args.m >= kTokens ? args.tokens : args.last_tokens);
      if (args.store_by_tma) prefetch_tensormap(args.results);
    } else if (math_warp == 2) {
      prefetch_values(args.weight_scale, args);
    } else if (math_warp == 3) {
      prefetch_values(args.channel_scale, args);
      prefetch_values(args.bias, args);
    }
    wait_for_set_up(args);
  }

  // Every warp calls this once, before it touches a barrier.
  __device__ static void wait_for_set_up(const Arguments& args) {
    __syncwarp();
    bar_sync(0, kThreads);
    if (args.paired || args.slices > 1) {
      ptx::barrier_cluster_arrive(ptx::sem_relaxed);
      ptx::barrier_cluster_wait();
    }
  }

  // ---- The math warps' side ----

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
  __device__ uint32_t partner_barrier(const Arguments& args, const Work& work) const {
    return pinned(args.paired && lane_index() == 0 ? mapa(empty, work.rank ^ 1) : 0);
  }

  // Every lane arrives for its own reads of the scales. That costs no more than electing one, and
  // racecheck can follow it. A partner writes only weights, which the warp reads as one.
  __device__ void release(Position at, uint32_t partner) {
    ptx::mbarrier_arrive(&empty[at.stage]);
    if constexpr (Config::kMathGroups == 2) {
      mbarrier_arrive_cluster(partner + at.stage * sizeof(empty[0]), partner);
    }
  }

  // ---- The loading warpgroup's side ----

  __device__ void load(const Arguments& args, int warp) {
    const Work work(args);
    if (warp == 0) {
      const Origin origin = origin_of<Config>(args, work.first);
      wait_for_set_up(args);
      if (elect_sync()) load_tiles(args, work, origin);
    } else if (warp == 1) {
      const BlockValues& scale = args.weight_scale;
      load_scales<kWeightScales>(
          args, work, scale, weight_scales[0], kWeightScales,
          [&](Origin origin, int lane_slot, int slot) {
            const int row = origin.channel + (lane_slot + slot) * Config::kScaleSpan;
            return min(args.permutation.column_of(row), args.n - 1) >> scale.row_shift;
          });
    } else if (warp - 2 < kTokenScaleWarps) {
      const int first = (warp - 2) * kScaleRows;
      const int last = (args.m - 1) >> args.token_scale.row_shift;
      load_scales<lesser(kTokens, kScaleRows)>(
          args, work, args.token_scale, token_scales[0] + first, kTokens,
          [&](Origin origin, int lane_slot, int slot) {
            const int lane_token = origin.token + first + Config::token_in_slot(lane_slot);
            return min(lane_token + Config::token_in_slot(slot), last);
          });
    } else {
      wait_for_set_up(args);
    }
  }

 private:
  __device__ void wait_until_empty(Position at) { mbarrier_wait(&empty[at.stage], at.phase ^ 1); }

  // Each block of a pair fetches one half of the weight tile for both.
  __device__ static int3 weight_box(const Arguments& args, int channel, int step, int half) {
    constexpr int kChunks = kBlockK / kChunkBytes;
    if (args.preshuffled) return {0, channel / kTileRows, step * kChunks + half * kChunks / 2};
    return {step * kBlockK, channel + half * kChannels / 2, 0};
  }

  // Keeps memory busy while the kernel before this one finishes. That kernel may still be writing
  // the weights: a prefetch is safe because it stops at L2, where those writes land too.
  __device__ static void prefetch_weights(const Arguments& args, const Work& work, int half) {
    int left = args.prefetch_steps;
    for (int tile = work.first; tile < work.end && left > 0; tile += work.stride) {
      const int channel = origin_of<Config>(args, tile).channel;
      for (int step = work.steps.begin; step < work.steps.end && left > 0; ++step, --left) {
        cp_async_bulk_prefetch_tensor(args.weights, weight_box(args, channel, step, half));
      }
    }
  }

  // The grid shares the work, one 32-byte sector to a lane.
  __device__ static void prefetch_values(const BlockValues& values, const Arguments& args) {
    const int64_t last = values.index(args.n - 1, (args.steps - 1) * kBlockK);
    const int64_t offset = (int64_t{blockIdx.x} * kWarpSize + lane_index()) * 32;
    if (values.present() && offset * 8 <= last * bits_of(values.format)) {
      prefetch_l2(static_cast<const uint8_t*>(values.data) + offset);
    }
  }

  __device__ void load_tiles(const Arguments& args, const Work& work, Origin origin) {
    const int half = args.paired ? work.rank : 0;
    // Weights that only one tile reads must not push the tokens out of L2.
    const uint64_t policy = args.weights_are_read_once ? kEvictFirst : kEvictNormal;
    prefetch_weights(args, work, half);
    cudaGridDependencySynchronize();

    Position at;
    for (int tile = work.first; tile < work.end; tile += work.stride) {
      const int rows = min(kTokens, args.m - origin.token);
      const CUtensorMap& token_map = rows == kTokens ? args.tokens : args.last_tokens;
      const bool last_tile = tile + work.stride >= work.end;
      for (int step = work.steps.begin; step < work.steps.end; ++step, at.advance()) {
        // The first stage, and its scales above all, must not queue behind a whole ring of loads.
        if (tile == work.first && step == work.steps.begin + kOpeningStages) {
          mbarrier_wait(full, 0);
        }
        wait_until_empty(at);
        uint64_t* const barrier = &full[at.stage];
        origins[at.stage] = origin;
        mbarrier_arrive_expect_tx(barrier, (rows + kChannels) * kBlockK);
        const int3 box = weight_box(args, origin.channel, step, half);
        if (args.paired) {
          const int32_t coordinates[] = {box.x, box.y, box.z};
          ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global,
                                    weights[at.stage] + half * kChannels * kBlockK / 2,
                                    &args.weights, coordinates, barrier, uint16_t{0b11});
        } else {
          cp_async_bulk_tensor(weights[at.stage], args.weights, box, barrier, policy);
        }
        cp_async_bulk_tensor(tokens[at.stage], token_map, {step * kBlockK, origin.token, 0},
                             barrier, kEvictNormal);
        if (last_tile && step == max(work.steps.begin, work.steps.end - 1 - args.lead_steps)) {
          cudaTriggerProgrammaticLaunchCompletion();
        }
      }
      if (!last_tile) origin = origin_of<Config>(args, tile + work.stride);
    }
    // A block must outlive its partner's last arrivals on its barriers.
    if (args.paired) {
      for (int i = 0; i < kStages; ++i, at.advance()) wait_until_empty(at);
    }
  }

  // Fetches eight K blocks at a time, one to a lane, with a quarter of the rows in each eight
  // lanes. That reads row-major scales in whole sectors, and so takes few cycles of shared memory's
  // bandwidth from wgmma. The next eight are on their way while these are handed out.
  //
  // `row_of` gives the row of `values` for the sum of two slots, the second of them a constant.
  template <int kRows, typename RowOf>
  __device__ void load_scales(const Arguments& args, const Work& work, const BlockValues& values,
                              float* first_stage, int stage_stride, RowOf row_of) {
    constexpr int kShare = kRows / kQuarters;
    // The quarters interleave in runs, so that their stores are adjacent.
    constexpr int kRun = lesser(kShare, 4);
    struct alignas(kRun * sizeof(float)) Run {
      float scales[kRun];
    };
    struct Share {
      float scales[kShare];
    };
    const int first = lane_index() / kScaleSteps * kRun;
    const auto slot_of = [](int i) { return i / kRun * kRun * kQuarters + i % kRun; };
    const int turn = lane_index() % kScaleSteps;
    Position at;
    const auto hand_out = [&](const Share& share, int whose_turn) {
      wait_until_empty(at);
      if (whose_turn == turn) {
#pragma unroll
        for (int i = 0; i < kShare; i += kRun) {
          Run run;
#pragma unroll
          for (int j = 0; j < kRun; ++j) run.scales[j] = share.scales[i + j];
          *reinterpret_cast<Run*>(first_stage + at.stage * stage_stride + first + slot_of(i)) = run;
        }
        ptx::mbarrier_arrive(&full[at.stage]);
      }
      at.advance();
    };

    int tile = work.first;
    int step = work.steps.begin;
    Origin origin = origin_of<Config>(args, tile);
    wait_for_set_up(args);
    Share next = {};
    int coming = 0;
    do {
      const Share current = next;
      const int held = coming;
      if (held > 0) hand_out(current, 0);
      if (step >= work.steps.end && tile + work.stride < work.end) {
        tile += work.stride;
        step = work.steps.begin;
        origin = origin_of<Config>(args, tile);
      }
      coming = min(kScaleSteps, work.steps.end - step);
      if (coming > 0) {
        const uint32_t column = index_in(values, 0, min(step + turn, work.steps.end - 1) * kBlockK);
        if (held == 0) cudaGridDependencySynchronize();  // as late as can be
        gather(next.scales, values, 1.0F, [&](int i) {
          return row_of(origin, first, slot_of(i)) * static_cast<uint32_t>(values.row_stride) +
                 column;
        });
        step += kScaleSteps;
      }
#pragma unroll 1
      for (int i = 1; i < held; ++i) hand_out(current, i);
    } while (coming > 0);
  }
};

}  // namespace torch_ck::hopper
